"""Tells a planted fault from its twin with `opcheck.compare`, against PyTorch's own function."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import opcheck
from benchmarks.kernels.fault import ALL_BLOCKS
from benchmarks.kernels.faults import Planted
from benchmarks.kernels.parts import Kernel
from benchmarks.usual_calls import UsualCall, with_signature
from opcheck.api.schedule import Schedule
from opcheck.backends.torch.kernels import KERNELS
from opcheck.core.result import Result
from opcheck.runner.catalogue import load_catalogue

# A check's name and a case's id.
Key = tuple[str, str]


class _Enough(BaseException):
    """No handler within opcheck is to take it for a kernel's error."""


def list_results(
    call: UsualCall, kernel: Kernel, stops_at: Callable[[Key], bool], **options: Any
) -> dict[Key, Result]:
    """Run `compare` up to the first failure that `stops_at`. It is not shown the others.

    As the manual advises, it gets `sizes=`, or a factory where that cannot name them or is refused.
    """
    results, run = dict[Key, Result](), Schedule.run

    def watch(schedule: Schedule, cases: Any, plan: Any) -> Iterator[Result | None]:
        for (check, case), result in zip(cases, run(schedule, cases, plan), strict=False):
            if result:
                results[check, case.id] = result
                if result.fails() and stops_at((check, case.id)):
                    raise _Enough
            yield None if result and result.fails() else result

    functions = [with_signature(call.op, f) for f in (kernel, KERNELS[call.op.spec.name])]
    options["seed"] = call.seed
    with patch.object(Schedule, "run", watch), suppress(_Enough, opcheck.CheckFailed):
        if call.has_lengths_of_its_own():
            with suppress(opcheck.UsageError):
                opcheck.compare(*functions, kwargs=call.make(), sizes=call.sizes, **options)
        if not results:
            opcheck.compare(*functions, opcheck.InputFactory(call.make, **call.sizes), **options)
    return results


def caught_by_compare(level: str, fault: Planted, seed: int = 0) -> str | None:
    """The id of the first case that tells it from its twin. UsageError if the call is refused."""
    if fault.op == ALL_BLOCKS:
        raise opcheck.UsageError("a compiler's fault has no op to compare")
    call = UsualCall.like_witness(fault, load_catalogue()[fault.op], seed)

    def find_failures(faulty: bool, stops_at: Callable[[Key], bool], **options: Any) -> list[Key]:
        results = list_results(call, fault.kernel(faulty), stops_at, level=level, **options)
        return [key for key, result in results.items() if result.fails()]

    if not (failures := find_failures(True, lambda _: True)):
        return None
    check, case = failures[0]
    if find_failures(False, lambda _: True, checks=check, where=lambda own: own.id == case):
        shared = find_failures(False, lambda _: False)
        print(f"a twin fails {len(shared)} cases of compare, such as {check}:{case}", flush=True)
        failures = find_failures(True, lambda key: key not in shared)
        failures = [key for key in failures if key not in shared]
    return ":".join(failures[0]) if failures else None
