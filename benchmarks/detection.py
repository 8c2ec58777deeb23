"""Counts the planted faults that opcheck and its peers catch: python -m benchmarks.detection

A fault is caught where it fails a case that its twin does not. `imprecise` is a miss.
"""

import argparse
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import partial

from benchmarks.harness import Harness
from benchmarks.kernels.fault import ALL_BLOCKS, Fault, Kind
from benchmarks.kernels.faults import Planted, batches, faults_in
from benchmarks.peers import COMPARISONS, gradcheck_rejects, ordinary_cases
from benchmarks.processes import TOO_SLOW, each_apart
from opcheck.core.case import LEVELS
from opcheck.reference.evaluation import Evaluation
from opcheck.runner.catalogue import load_catalogue

PEERS = (*COMPARISONS, "gradcheck")


def caught_at(level: str, fault: Planted, seed: int = 0) -> str | None:
    """The id of the first case that tells it from its twin."""
    checks, dtypes = None, fault.dtypes
    if fault.kind is Kind.OFFSETS and level == "full":
        checks = ["large"]
        dtypes = tuple(
            {large.dtype for large in load_catalogue()[fault.op].space.large} & {*dtypes}
        )
        if not dtypes:
            return None
    harness = Harness(fault.op, dtypes, level=level, seed=seed, checks=checks)
    for case, result in harness.results(fault.backend(True)):
        if result.status == "crash" or (
            result.fails() and not harness.result(fault.backend(False), result.check, case).fails()
        ):
            return f"{result.check}:{case.id}"
    return None


def compared_by(peer: str, fault: Planted, seed: int) -> str | None:
    comparison, faulty, twin = COMPARISONS[peer], fault.backend(True), fault.backend(False)
    for name, op in load_catalogue().items():
        for call in comparison.calls(op, fault.dtypes, seed) if fnmatchcase(name, fault.op) else ():
            if comparison.rejects(faulty, call) and not comparison.rejects(twin, call):
                return name
    return None


def gradchecked(fault: Planted, seed: int) -> str | None:
    """On the small ordinary input. No compiler's fault is in a backward pass alone."""
    if fault.op == ALL_BLOCKS or "float64" not in (op := load_catalogue()[fault.op]).spec.dtypes:
        return None
    call = Evaluation(op, ordinary_cases(op, "float64")[0], seed).call
    device = fault.device if isinstance(fault, Fault) else "cpu"
    rejects = partial(gradcheck_rejects, call=call, device=device)
    return fault.op if rejects(fault.kernel(True)) and not rejects(fault.kernel(False)) else None


def verdict(judge: str, batch: str, name: str, seed: int) -> str | None:
    fault = faults_in(batch)[name]
    if judge in LEVELS:
        return caught_at(judge, fault, seed)
    return gradchecked(fault, seed) if judge == "gradcheck" else compared_by(judge, fault, seed)


def caught_by(
    judge: str, faults: Iterable[tuple[str, str]], seed: int
) -> dict[tuple[str, str], str]:
    jobs = [(judge, *fault, seed) for fault in faults]
    found = zip(jobs, each_apart(verdict, jobs), strict=True)
    return {job[1:3]: where for job, where in found if where not in (None, TOO_SLOW)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", action="append", choices=batches())
    parser.add_argument("--name", action="append", help="a glob on the faults' names")
    parser.add_argument("--only-gpu", action="store_true", help="the faults that need a GPU")
    parser.add_argument("--level", choices=LEVELS, default="standard", help="the highest")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--only-peers", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="say which case catches each")
    options = parser.parse_args()
    chosen = {
        (batch, name): fault
        for batch in options.batch or batches()
        for name, fault in faults_in(batch).items()
        if any(fnmatchcase(name, glob) for glob in options.name or "*")
        and (fault.device == "cuda" or not options.only_gpu)
    }
    faults = [key for key, fault in chosen.items() if not fault.missing()]
    if left := len(chosen) - len(faults):
        print(f"{left} faults cannot run here, for want of a GPU or g++")

    # A level holds the cases of those below it.
    caught: dict[str, dict[tuple[str, str], str]] = {}
    so_far: dict[tuple[str, str], str] = {}
    for level in () if options.only_peers else LEVELS[: LEVELS.index(options.level) + 1]:
        missed = [fault for fault in faults if fault not in so_far]
        caught[level] = so_far = so_far | caught_by(level, missed, options.seed)
        for fault in missed:
            if fault not in so_far:
                print(f"missed at {level}:", *fault, flush=True)
    for fault, where in so_far.items() if options.verbose else ():
        print("caught:", *fault, where, flush=True)
    for peer in () if options.no_peers else PEERS:
        caught[peer] = caught_by(peer, faults, options.seed)
        print(f"{peer}: catches {len(caught[peer])}", flush=True)

    groups = {batch: [f for f in faults if f[0] == batch] for batch in dict(faults)}
    print(f"{'':32}", *(f"{name:>8}" for name in [*groups, "all"]))
    for judge, found in {"faults": faults, **caught}.items():
        counts = [sum(fault in found for fault in own) for own in [*groups.values(), faults]]
        print(f"{judge:32}", *(f"{n:8}" for n in counts), f"{counts[-1] / len(faults):7.1%}")


if __name__ == "__main__":
    main()
