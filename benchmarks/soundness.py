"""Counts false alarms: python -m benchmarks.soundness [--group G] [--seeds N] [--level L]

The groups are sound kernels by other `algorithms`, the `newest` 30 of those, the `twins` of the
planted faults, PyTorch's functions in float64 and `rounded` once, and on a GPU the backend `cupy`.
"""

import argparse
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

from benchmarks.harness import Harness
from benchmarks.kernels.fault import ALL_BLOCKS, Fault
from benchmarks.kernels.faults import batches, faults_in
from benchmarks.kernels.natives import FLOAT64_FAULTS, TORCH_FUNCTIONS
from benchmarks.kernels.parts import rounded_once
from benchmarks.kernels.sound import NEWEST, sound_kernels
from benchmarks.peers import COMPARISONS
from benchmarks.processes import each_apart
from opcheck.backends.base import Backend
from opcheck.backends.cupy.backend import Cupy
from opcheck.backends.torch.function import FunctionBackend
from opcheck.core.dtypes import DEFAULT_FLOATS
from opcheck.core.known.matching import apply_known_issues
from opcheck.reference.ops import OPS


class Sound(NamedTuple):
    """inherits: it is built on PyTorch's function, whose proven faults count for neither side."""

    op: str
    dtypes: Sequence[str]
    backend: Callable[[], Backend]
    inherits: bool = False


@dataclass
class Tally:
    statuses: Counter[str] = field(default_factory=Counter)
    parity: Counter[str] = field(default_factory=Counter)
    alarms: list[str] = field(default_factory=list)
    peers: list[str] = field(default_factory=list)


def algorithms(modules: Sequence[str] = ()) -> dict[str, Sound]:
    return {
        name: Sound(op, DEFAULT_FLOATS, partial(FunctionBackend, op, kernel, "cpu", None))
        for name, (op, kernel) in sound_kernels(modules).items()
    }


def newest() -> dict[str, Sound]:
    return algorithms(NEWEST)


def twins() -> dict[str, Sound]:
    """That of a mutation is `cupy`. A compiler's runs PyTorch's kernels, faulty in 16 bits."""
    return {
        name: Sound(fault.op, dtypes, partial(fault.backend, False), inherits=True)
        for batch in batches()
        for name, fault in faults_in(batch).items()
        if isinstance(fault, Fault) and not fault.missing()
        for dtypes in [["float32"] if fault.op == ALL_BLOCKS else fault.dtypes]
    }


def rounded() -> dict[str, Sound]:
    return {
        op: Sound(op, OPS[op].spec.dtypes, backend, inherits=True)
        for op, function in TORCH_FUNCTIONS.items()
        for backend in [partial(FunctionBackend, op, rounded_once(function), "cpu", None)]
    }


def cupy() -> dict[str, Sound]:
    return {name: Sound(name, op.spec.dtypes, Cupy) for name, op in OPS.items()}


GROUPS = {group.__name__: group for group in (algorithms, newest, twins, rounded, cupy)}


def tally_of(group: str, name: str, options: argparse.Namespace) -> Tally:
    sound, tally = GROUPS[group]()[name], Tally()
    backend = sound.backend()
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        level, checks = options.level, options.check
        harness = Harness(
            sound.op, sound.dtypes, options.sample, level=level, seed=seed, checks=checks
        )
        for _, result in harness.results(backend):
            result = apply_known_issues(result, FLOAT64_FAULTS) if sound.inherits else result
            status = "known" if result.known else result.status.value
            tally.statuses[status] += 1
            tally.parity[status] += result.check == "parity"
            tally.alarms += [f"seed {seed}: {result.message}"] if result.fails() else []
    for peer, comparison in COMPARISONS.items() if options.peers else ():
        calls = comparison.calls(OPS[sound.op], sound.dtypes)
        tally.peers += [peer] * any(comparison.rejects(backend, call) for call in calls)
    return tally


def report(group: str, options: argparse.Namespace) -> None:
    names = [
        n for n in GROUPS[group]() if any(fnmatchcase(n, glob) for glob in options.name or "*")
    ]
    total, failed, imprecise = Tally(), 0, {}
    tallies = each_apart(tally_of, [(group, name, options) for name in names])
    for name, tally in zip(names, tallies, strict=True):
        tally = Tally(alarms=[tally]) if isinstance(tally, str) else tally
        total.statuses += tally.statuses
        total.parity += tally.parity
        total.peers += tally.peers
        imprecise |= {name: count} if (count := tally.statuses["imprecise"]) else {}
        if tally.alarms or not tally.statuses["pass"]:
            failed += 1
            print(f"{name}: {len(tally.alarms)} ALARMS", *tally.alarms[:3], sep="\n", flush=True)
    judged = total.parity.total() - total.parity["unsupported"]
    print(f"{group}: opcheck rejects {failed} of {len(names)} kernels")
    print(f"  {total.statuses.total():,} checks: {dict(total.statuses)}")
    print(f"  inconclusive: {total.parity['inconclusive'] / max(judged, 1):.2%} of parity's")
    print(f"  imprecise: {imprecise}")
    for peer in COMPARISONS if options.peers else ():
        print(f"  {peer}: rejects {total.peers.count(peer)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--group", action="append", choices=GROUPS)
    parser.add_argument("--name", action="append", help="a glob on the kernels' names")
    parser.add_argument("--check", action="append")
    parser.add_argument("--level", default="standard")
    parser.add_argument("--sample", type=int, help="as for `opcheck run`; each seed takes another")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--peers", action="store_true")
    options = parser.parse_args()
    for group in options.group or ["algorithms"]:
        report(group, options)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
