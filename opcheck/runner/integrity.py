"""Keeps the verdicts of large cases sound, where the kernel and the oracle share a device."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from opcheck.backends.base import classify_exception, is_out_of_memory
from opcheck.checks.verdicts import judge_error
from opcheck.core.arrays import Device
from opcheck.core.call import Outcome
from opcheck.core.checksums import Checksums
from opcheck.core.errors import CheckFailed, DoesNotFit
from opcheck.core.result import Finding, Status, Verdict


class DeviceDamaged(Exception):
    """The kernel has left the data on its device unfit to judge by. `verdict` is its crash."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict.findings[0].text)
        self.verdict = verdict


def execute_beside_oracle(execute: Callable[[], Outcome]) -> Outcome:
    """Make a call of a large case. Raise DeviceDamaged if nothing can be judged after it."""
    checksums = Checksums()
    outcome = execute()
    if outcome.error and is_out_of_memory(outcome.error):
        raise MemoryError(outcome.error.message)
    if outcome.error and outcome.is_crash:
        raise DeviceDamaged(judge_error(outcome.error))
    if verdict := judge_stray_writes(checksums):
        raise DeviceDamaged(verdict)
    return outcome


def judge_stray_writes(checksums: Checksums, when: str = "") -> Verdict | None:
    """Return a crash if any of opcheck's arrays has changed. `when` completes the sentence."""
    if not (changed := checksums.find_changed()):
        return None
    text = (
        f"the kernel wrote memory that it was not given{when}: {changed[0]!r} has changed. "
        "Your own tensors may be damaged too"
    )
    return Verdict(status=Status.CRASH, findings=(Finding("device", "out-of-bounds", text),))


@contextmanager
def forbid_stray_writes() -> Iterator[None]:
    """Raise CheckFailed if a kernel's trial run, which is no case, changes any large input."""
    checksums = Checksums()
    yield
    try:
        verdict = judge_stray_writes(checksums, ", in a trial run before the first case")
    except RuntimeError as error:  # as after an illegal access
        raise CheckFailed(f"the device was lost in a trial run of the kernel: {error}") from None
    if verdict:
        raise CheckFailed(verdict.findings[0].text)


@contextmanager
def refuse_when_out_of_memory(device: Device | None) -> Iterator[None]:
    """In a large case, raise DoesNotFit for a lack of memory, most of which opcheck has taken."""
    try:
        yield
    except Exception as error:
        cause = classify_exception(error, in_backward=False)
        if not (device and (isinstance(error, DoesNotFit) or is_out_of_memory(cause))):
            raise
        traceback.clear_frames(error.__traceback__)  # whoever keeps the error keeps no array
        if isinstance(error, DoesNotFit):
            raise
        raise DoesNotFit(device) from error
