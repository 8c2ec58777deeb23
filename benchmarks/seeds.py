"""False alarms on new seeds: python -m benchmarks.seeds -b BACKEND --seeds FIRST LAST

For each seed it counts the failures of `opcheck run` at `quick` that are no proven fault, which is
to say that no known issue covers them. Beside them stand the ops that `assert_close`, with its
default tolerances, rejects on the same backend and seed with ordinary inputs.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from time import perf_counter

from benchmarks.peers import is_not_close, list_ordinary_calls
from benchmarks.processes import each_apart
from opcheck.backends.discovery import load
from opcheck.backends.torch.kernels import KERNELS
from opcheck.report.reading import read_report
from opcheck.report.summary import CLEAN, INCOMPLETE, WRONG
from opcheck.runner.workers import count_cores

# With fewer workers than this, a run would mostly wait for its costliest ops.
_CORES_A_RUN = 3
_SHOWN = 10


def find_rejected(source: str, seed: int, globs: Sequence[str]) -> dict[str, bool]:
    """Return, for each op that the backend has, whether `assert_close` rejects a kernel of it."""
    backend = load(source)
    backend.setup()
    ops = (op for op in backend.ops if op in KERNELS and any(fnmatchcase(op, g) for g in globs))
    return {
        op: any(
            is_not_close(backend, replace(call, kernel=kernel))
            for call in list_ordinary_calls(op, seed)
            for kernel in backend.kernels(op)
        )
        for op in ops
    }


def run_seed(options: argparse.Namespace, root: Path, workers: int, seed: int) -> int | None:
    """Print the figures of one seed. Return its failures, or None if its run is incomplete."""
    folder, start = root / f"{seed}", perf_counter()
    command = [sys.executable, "-m", "opcheck", "run", f"--backend={options.backend}"]
    command += [f"--seed={seed}", "--level=quick", f"--out={folder}", f"--workers={workers}"]
    command += [f"--op={glob}" for glob in options.op or ()]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode not in (CLEAN, WRONG):
        print(f"seed {seed}: the run is incomplete\n{done.stdout}{done.stderr}", flush=True)
        return None
    taken, [run] = perf_counter() - start, read_report([folder]).runs
    lines = [
        f"seed {seed}: {len(run.failures)} failures that are no proven fault, in "
        f"{len({result.op for result in run.failures})} ops, of {len(run.results):,} cases "
        f"({taken:.0f} s with {workers} workers)",
        *(f"    {result.id}" for result in run.failures[:_SHOWN]),
    ]
    if done.returncode and not run.failures:  # as when a tensor went unjudged
        lines.append(f"    {done.stdout.splitlines()[-1]}")
    print(*lines, sep="\n", flush=True)
    return len(run.failures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-b", "--backend", default="torch-cpu")
    parser.add_argument("--seeds", type=int, nargs=2, required=True, metavar=("FIRST", "LAST"))
    parser.add_argument("--op", action="append", metavar="GLOB")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="gets each seed's results")
    parser.add_argument("--at-once", type=int, help=f"by default one for {_CORES_A_RUN} cores")
    parser.add_argument("--only", choices=("opcheck", "assert_close"))
    options = parser.parse_args()
    if not (seeds := range(options.seeds[0], options.seeds[1] + 1)):
        parser.error("the last seed lies before the first")
    at_once = max(min(options.at_once or count_cores() // _CORES_A_RUN, len(seeds)), 1)
    failures: list[int | None] = []
    if options.only != "assert_close":
        with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(at_once) as threads:
            workers = max(count_cores() // at_once, 1)
            run = partial(run_seed, options, options.keep or Path(scratch), workers)
            failures = list(threads.map(run, seeds))
        counts = [count for count in failures if count is not None]
        print(f"opcheck: {sum(counts)} failures on {len(counts)} complete seeds", flush=True)
    if options.only != "opcheck":
        jobs = [(options.backend, seed, options.op or ["*"]) for seed in seeds]
        for seed, found in zip(seeds, each_apart(find_rejected, jobs), strict=True):
            if isinstance(found, str):
                raise SystemExit(f"seed {seed}, assert_close: {found}")
            ops = [op for op, is_rejected in found.items() if is_rejected]
            print(f"seed {seed}: assert_close rejects {len(ops)} of {len(found)} ops:", *ops)
    sys.exit(INCOMPLETE if None in failures else 0)


if __name__ == "__main__":
    main()
