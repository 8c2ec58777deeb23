"""Counts the planted faults that opcheck and its peers catch: python -m benchmarks.detection

A fault is caught where it fails a case that its twin does not. `imprecise` is a miss.
`compare` gets the call that benchmarks/usual_calls.py describes. One that it refuses is a miss.
"""

import argparse
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from benchmarks.harness import Harness
from benchmarks.kernels.fault import ALL_BLOCKS, Fault, Kind
from benchmarks.kernels.faults import Planted, batches, faults_in
from benchmarks.peers import COMPARISONS, gradcheck_rejects, ordinary_cases
from benchmarks.processes import DIED, TOO_SLOW, each_apart
from benchmarks.through_compare import caught_by_compare
from opcheck.core.case import LEVELS
from opcheck.core.errors import UsageError
from opcheck.reference.evaluation import Evaluation
from opcheck.runner.catalogue import load_catalogue

PEERS = (*COMPARISONS, "gradcheck")
WAYS = ("check", "compare")
# A batch and a fault's name.
Key = tuple[str, str]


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


class _Twin:
    """A fault whose faulty kernel is its twin."""

    def __init__(self, fault: Planted) -> None:
        self._fault = fault

    def __getattr__(self, name: str) -> Any:
        own = getattr(self._fault, name)
        return (lambda _: own(False)) if name in ("kernel", "backend") else own


def verdict(judge: str, batch: str, name: str, seed: int, faulty: bool = True) -> str | None:
    fault: Any = faults_in(batch)[name] if faulty else _Twin(faults_in(batch)[name])
    way, _, level = judge.partition(" at ")
    if way == "check":
        return caught_at(level, fault, seed)
    if way == "compare":
        try:
            return caught_by_compare(level, fault, seed)
        except UsageError as refusal:
            print(f"compare refuses {name}: {str(refusal).splitlines()[0][:160]}", flush=True)
            return None
    return gradchecked(fault, seed) if judge == "gradcheck" else compared_by(judge, fault, seed)


def caught_by(judge: str, faults: Iterable[Key], options: argparse.Namespace) -> dict[Key, str]:
    """By fault, where it is caught. A death counts only if the twin lives through the same."""
    apart = partial(each_apart, verdict, workers=options.workers, preload=["benchmarks.preloaded"])
    jobs, caught = [(judge, *fault, options.seed) for fault in faults], {}
    for job, where in zip(jobs, apart(jobs), strict=True):
        if where == DIED and next(apart([(*job, False)])) in (DIED, TOO_SLOW):
            print(f"{job[2]} and its twin both die in {judge}", flush=True)
        elif where not in (None, TOO_SLOW):
            caught[job[1:3]] = where
        if job[1:3] not in caught and judge not in PEERS:
            print(f"missed by {judge}:", *job[1:3], flush=True)
        elif options.verbose and job[1:3] in caught:
            print("caught:", *job[1:3], where, flush=True)
    return caught


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", action="append", choices=batches())
    parser.add_argument("--name", action="append", help="a glob on the faults' names")
    parser.add_argument("--only-gpu", action="store_true", help="the faults that need a GPU")
    parser.add_argument("--level", choices=LEVELS, default="standard", help="the highest")
    parser.add_argument("--way", action="append", choices=WAYS, help="by default both")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--only-peers", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, help="by default one for each core")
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

    caught: dict[str, dict[Key, str]] = {}
    ways = () if options.only_peers else options.way or WAYS
    for way in ways:
        so_far: dict[Key, str] = {}
        # A level holds the cases of those below it.
        for level in LEVELS[: LEVELS.index(options.level) + 1]:
            judge, missed = f"{way} at {level}", [fault for fault in faults if fault not in so_far]
            caught[judge] = so_far = so_far | caught_by(judge, missed, options)
    if len(ways) > 1:
        caught["either way"] = {key: where for own in caught.values() for key, where in own.items()}
    for peer in () if options.no_peers else PEERS:
        caught[peer] = caught_by(peer, faults, options)
        print(f"{peer}: catches {len(caught[peer])}", flush=True)

    groups = {batch: [f for f in faults if f[0] == batch] for batch in dict(faults)}
    print(f"{'':32}", *(f"{name:>8}" for name in [*groups, "all"]))
    for judge, found in {"faults": faults, **caught}.items():
        counts = [sum(fault in found for fault in own) for own in [*groups.values(), faults]]
        print(f"{judge:32}", *(f"{n:8}" for n in counts), f"{counts[-1] / len(faults):7.1%}")


if __name__ == "__main__":
    main()
