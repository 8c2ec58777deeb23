"""Does a kernel stay within its buffers, leave its inputs alone and write all of its outputs?"""

from dataclasses import replace
from functools import partial
from zlib import crc32

import numpy as np

from opcheck.checks import parity
from opcheck.checks.runs import PASSED, cut_short
from opcheck.checks.trial import Trial, worst
from opcheck.core.call import Buffer, Call, Executor, Outcome
from opcheck.core.dtypes import Array, all_finite, any_nonzero, to_float64
from opcheck.core.result import Finding, Status, Verdict
from opcheck.judge.bits import describe_difference, describe_differences, name_tensors

# A multiple of every alignment, so that the kernel takes the same path as without bands.
_BAND_BYTES = 1024
# As floats of any type: NaN, and huge numbers of either sign, which max and min do not ignore.
_NAN, _HUGE = 0xFF, (0x7B, 0xFB)
_CAUSES = (
    "it reads outside its inputs, where the guard bands hold poison",
    "it reads or returns memory that it allocated and never wrote",
)


def run(trial: Trial, backend: Executor) -> Verdict:
    """A sound kernel's answer does not depend on the poison, so most cases need no reference."""
    call, outcomes = trial.evaluation.call, []
    findings: dict[tuple[str, str], Finding] = {}
    huge = _HUGE[crc32(trial.case.id.encode()) % 2]
    for poison in (_NAN, huge):
        outcome, found = _poisoned(call, backend, poison, poison)
        if verdict := cut_short(trial, outcome):
            return verdict
        if outcome.bands is None:
            return Verdict(status=Status.UNSUPPORTED, note="the backend does not poison memory")
        findings = {(finding.tensor, finding.symptom): finding for finding in found} | findings
        outcomes.append(outcome)

    verdict = PASSED
    finite = all(all_finite(to_float64(x)) for x in name_tensors(outcomes[0], call).values())
    if not finite or describe_differences(outcomes[0], outcomes[1], call):
        verdict = worst(parity.judged(trial, outcome) for outcome in outcomes)
    if verdict.status is Status.FAIL:
        verdict = replace(verdict, diagnose=partial(_cause, call, backend, huge))
    if not findings:
        return verdict
    verdict = verdict if verdict.status is Status.FAIL else Verdict(status=Status.FAIL)
    return replace(verdict, findings=(*findings.values(), *verdict.findings))


def _poisoned(
    call: Call, backend: Executor, around: int, within: int
) -> tuple[Outcome, list[Finding]]:
    """With one poison around the inputs, and one in what the kernel allocates."""
    banded = {name: _banded(buffer, around) for name, buffer in call.all_buffers.items()}
    outcome = backend.execute(replace(call.with_buffers(banded), poison=within))
    return _without_bands(outcome, call, banded), _trespasses(outcome, banded)


def _cause(call: Call, backend: Executor, huge: int) -> str:
    """Changes one poison at a time, to see which one the kernel reads."""
    first, *others = (
        _poisoned(call, backend, *two)[0] for two in ((_NAN, _NAN), (huge, _NAN), (_NAN, huge))
    )
    causes = [
        cause
        for cause, other in zip(_CAUSES, others, strict=True)
        if describe_differences(first, other, call)
    ]
    return ", or ".join(causes) or "it is wrong whatever the poison"


def _banded(buffer: Buffer, poison: int) -> Buffer:
    """With poison before, after and between its elements."""
    if buffer.entries:
        return buffer
    dtype, band = buffer.base.dtype, _BAND_BYTES // buffer.base.itemsize
    base = np.frombuffer(bytearray([poison]) * (buffer.base.nbytes + 2 * _BAND_BYTES), dtype)
    if dtype.kind in "biu":  # as an index it should give a wrong answer, and no crash
        base[...] = poison == _NAN
    banded = replace(buffer, base=base, offset=buffer.offset + band)
    banded.view()[...] = buffer.view()
    return banded


def _without_bands(outcome: Outcome, call: Call, banded: dict[str, Buffer]) -> Outcome:
    if not outcome.state:
        return outcome
    buffers, state = call.buffers, {}
    for name, after in outcome.state.items():
        state[name] = buffers[name].base.copy()
        buffers[name].view(state[name])[...] = banded[name].view(after)
    return replace(outcome, state=state)


def _trespasses(outcome: Outcome, banded: dict[str, Buffer]) -> list[Finding]:
    findings = []
    for name, after in (outcome.memory | outcome.state).items():
        buffer = banded[name]
        if buffer.entries:
            before = buffer.view()[buffer.entries.indices]
        else:
            before, outside, after = buffer.view(), _written(buffer, after), buffer.view(after)
            findings += [Finding(name, "out-of-bounds", outside)] if outside else []
        if not buffer.is_state and (text := describe_difference(before, after)):
            findings.append(Finding(name, "side-effect", f"the kernel changed it: {text}"))
    if outcome.bands is None or not any_nonzero(outcome.bands.written):
        return findings
    for index, side in np.argwhere(outcome.bands.written)[:1]:
        count, allocation = outcome.bands.written[index, side], outcome.bands.allocations[index]
        text = f"the kernel wrote {count} bytes {('before', 'after')[side]} its own {allocation}"
        findings.append(Finding("allocation", "out-of-bounds", text))
    return findings


def _written(buffer: Buffer, after: Array) -> str | None:
    """Where memory that is not the tensor's was written."""
    changed = buffer.written_outside(after)
    if not changed.size:
        return None
    end = len(after) - _BAND_BYTES // after.itemsize
    counts = {
        "before its start": (changed < buffer.offset).sum(),
        "between its elements": ((changed >= buffer.offset) & (changed < end)).sum(),
        "past its end": (changed >= end).sum(),
    }
    places = (f"{count} elements {place}" for place, count in counts.items() if count)
    return f"the kernel wrote {' and '.join(places)}"
