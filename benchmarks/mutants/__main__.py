"""Scores opcheck on a fresh batch of mutants: python -m benchmarks.mutants --seed N --out FILE

A mutant counts once an independent search shows it to differ from its original by more than
rounding. It is caught where it fails a case that its original passes, and `imprecise` is a miss.
Without a GPU, the CUDA mutants run on the emulator, which is slow.
"""

import argparse
import os
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from time import monotonic
from typing import TextIO

from benchmarks.mutants.record import DIFFERS, LEVELS, Mutant, read_records
from benchmarks.mutants.summary import summarise

SOURCES = ("cuda", "python")
# After this share of the time, no mutant is begun. The rest lets the slow ones end: the misses.
_OPEN_SHARE = 0.8
# PyTorch imports these at their first use, which each forked process would pay for.
_PRELOADED = ("torch._dynamo", "torch._decomp", "torch.fx.experimental.symbolic_shapes")


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.mutants", description=__doc__)
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("--seed", type=int, help="draw this batch and score it")
    for name, text in {
        "--show": "merge these records and print their scores",
        "--resume": "finish what these records left unfinished",
        "--rescore": "score these records' misses again, with today's cases",
    }.items():
        task.add_argument(name, type=Path, nargs="+", metavar="RECORD", help=text)
    parser.add_argument("--source", choices=SOURCES, help="by default, one after the other")
    parser.add_argument("--count", type=int, default=160, help="mutants that count, for a source")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=float("inf"), help="for a source")
    parser.add_argument("--name", action="append", help="only this mutant of the records")
    parser.add_argument("--out", type=Path, help="a new file for the record, as JSON lines")
    parser.add_argument("--verbose", action="store_true", help="say which case catches each")
    options = parser.parse_args(arguments)
    if min(options.count, options.workers, options.seconds) <= 0:
        parser.error("--count, --workers and --seconds must be positive")
    if options.out and options.out.exists():
        parser.error(
            f"{options.out} exists, and a first score cannot be had again. Name a new file"
        )
    try:
        known = read_records(options.show or options.resume or options.rescore or ())
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if unknown := {*(options.name or ())} - {mutant.name for mutant in known}:
        parser.error(f"the records hold no mutant {min(unknown)}")
    options.known = [m for m in known if not options.name or m.name in options.name]
    return options


def score_source(source: str, options: argparse.Namespace, start: float) -> Iterator[Mutant]:
    """Yield mutants whenever more is known of them. PyTorch is imported only from here on."""
    import numpy as np

    from benchmarks.mutants.batch import draw_batch, find_sites
    from benchmarks.mutants.cuda_source import CudaKernels
    from benchmarks.mutants.python_source import PythonKernels
    from benchmarks.mutants.workers import score_all

    warnings.simplefilter("ignore")
    np.seterr(all="ignore")
    subject = CudaKernels() if source == "cuda" else PythonKernels()
    for module in () if subject.on_gpu else _PRELOADED:
        import_module(module)
    queue: Iterator[Mutant]
    if options.seed is None:
        queue = (m for m in options.known if m.source == source and _reopen(m, options))
    else:
        queue = draw_batch(find_sites(subject, options.workers), source, options.seed)
    git = ["git", "-C", os.path.dirname(__file__), "describe", "--always", "--dirty", "--exclude=*"]
    commit = (
        subprocess.run(git, capture_output=True, text=True).stdout.strip() or "an unknown commit"
    )
    counted: set[str] = set()

    def take_next() -> Mutant | None:
        is_full = options.seed is not None and len(counted) >= options.count
        if is_full or monotonic() > start + _OPEN_SHARE * options.seconds:
            return None
        if mutant := next(queue, None):
            mutant.commit = commit
        return mutant

    for mutant in score_all(subject, take_next, options.workers, start + options.seconds):
        (counted.add if mutant.verdict == DIFFERS else counted.discard)(mutant.name)
        yield mutant


def _reopen(mutant: Mutant, options: argparse.Namespace) -> bool:
    """True if there is work to do on a recorded mutant."""
    if options.rescore:
        mutant.caught = {j: case for j, case in mutant.caught.items() if case or j not in LEVELS}
        # A case of `standard` may have moved to `quick`, and the other way round.
        if LEVELS[0] not in mutant.caught:
            mutant.caught.pop(LEVELS[1], None)
        mutant.step, mutant.seconds = 0, {}
    mutant.deaths = []
    return not mutant.is_finished and bool(options.resume or mutant.verdict)


def main(arguments: list[str] | None = None) -> None:
    options, start = parse_options(arguments), monotonic()
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    mutants = {mutant.name: mutant for mutant in options.known}
    out: TextIO | None
    with options.out.open("w", buffering=1) if options.out else nullcontext() as out:
        if out:
            out.writelines(mutant.to_line() for mutant in options.known)
        for source in () if options.show else [options.source] if options.source else SOURCES:
            for mutant in score_source(source, options, start):
                mutants[mutant.name] = mutant
                if out:
                    out.write(mutant.to_line())
            start = monotonic()
    print(*summarise(list(mutants.values()), options.verbose), sep="\n")


if __name__ == "__main__":
    main()
