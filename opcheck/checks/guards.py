"""Does a kernel stay within its buffers, leave its inputs alone and write all of its outputs?"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from zlib import crc32

import numpy as np

from opcheck.cases.generate import CaseGenerator
from opcheck.cases.space import Point
from opcheck.cases.stacking import stack_triggers
from opcheck.checks import parity
from opcheck.checks.scenario import Scenario, list_long_points, register, vary_main_layout
from opcheck.checks.trial import Trial
from opcheck.checks.verdicts import PASSED, add_findings, combine_verdicts
from opcheck.core.arrays import Array, DeviceArray, get_device, move_to
from opcheck.core.call import Buffer, Call, Executor, Outcome
from opcheck.core.case import ON, ORDINARY
from opcheck.core.clues import Diagnosis
from opcheck.core.dtypes import all_finite, any_nonzero, to_float64
from opcheck.core.result import Finding, Status, Verdict
from opcheck.judge.bits import describe_difference, describe_differences, name_tensors

# A multiple of every alignment, so that the kernel takes the same path as without bands.
_BAND_BYTES = 1024
# One past a warp, a vector and most tiles.
_RAGGED = 33
# As floats of any type: NaN, and huge numbers of either sign, which max and min do not ignore.
NAN_POISON, HUGE_POISONS = 0xFF, (0x7B, 0xFB)
_CHANGED = "the kernel changed it: "
_CAUSES = (
    "it reads outside its inputs, where the guard bands hold poison",
    "it reads or returns memory that it allocated and never wrote",
)


@register
class Guards(Scenario):
    """Two runs, each with another poison around the inputs and in what the kernel allocates."""

    name, check = "guards", "memory"

    def list_points(self, generator: CaseGenerator) -> Iterator[list[Point]]:
        options, sizes, bulk = generator.options, generator.space.sizes, generator.space.bulk
        ordinary = {"values": ORDINARY}
        ragged = generator.grow({}, bulk // 64)
        yield [{}, ragged, *stack_triggers(generator, "quick guards", 1 / 16, ordinary)]

        apart = generator.isolated_options
        yield [
            *({name: _RAGGED} for name, size in sizes.items() if size.most >= _RAGGED),
            *({name: 0} for name, size in sizes.items() if size.least == 0),
            *generator.cover(options | generator.crossed_layouts, "guards"),
            *(row for point in apart for row in generator.cover(options, "", point)[:2]),
            *stack_triggers(generator, "guards", 1 / 4, ordinary),
            generator.grow({}, bulk // 16),
        ]

        varied = vary_main_layout(generator, "full memory")
        aligned = [generator.grow(point, bulk // 16, multiple=8) for point in varied]
        yield [*aligned, *apart, *list_long_points(generator), generator.grow({}, bulk)]

    def run(self, trial: Trial, backend: Executor) -> Verdict:
        """Compare the runs, and ask the reference only if they differ or are not finite."""
        call, outcomes = trial.evaluation.call.with_contract(trial.case.contract), []
        findings: dict[tuple[str, str], Finding] = {}
        huge = HUGE_POISONS[crc32(trial.case.id.encode()) % 2]
        for poison in (NAN_POISON, huge):
            outcome, found = run_guarded(call, backend, poison, poison)
            if verdict := parity.judge_incomplete(trial, outcome):
                return verdict
            findings = {(finding.tensor, finding.symptom): finding for finding in found} | findings
            outcomes.append(outcome)

        verdict = PASSED
        finite = all(map(_is_finite, name_tensors(outcomes[0], call).values()))
        if not finite or describe_differences(outcomes[0], outcomes[1], call):
            verdict = combine_verdicts(parity.judge_outcome(trial, outcome) for outcome in outcomes)
        if verdict.status is Status.FAIL:
            verdict = replace(verdict, diagnose=partial(_diagnose, call, backend, huge))
        elif outcomes[0].bands is None:
            note = "the backend does not poison the memory that the kernel allocates"
            verdict = Verdict(status=Status.UNSUPPORTED, note=note)
        return add_findings(verdict, list(findings.values()))


def list_overwritten(findings: Iterable[Finding]) -> list[str]:
    """List the inputs and upstream gradients that these findings say the kernel changed."""
    return [
        f.tensor for f in findings if f.symptom == "side-effect" and f.text.startswith(_CHANGED)
    ]


def find_overwritten(trial: Trial, backend: Executor) -> list[str]:
    """Make one plain run, and list what it changes though the contract does not allow that."""
    call = replace(trial.evaluation.call, mode=ON, initial_gradients={})
    findings = run_guarded(
        call.with_contract(trial.case.contract), backend, NAN_POISON, NAN_POISON
    )[1]
    return list_overwritten(findings)


def _is_finite(values: Array) -> bool:
    return all_finite(values if isinstance(values, DeviceArray) else to_float64(values))


def run_guarded(
    call: Call, backend: Executor, around: int, within: int
) -> tuple[Outcome, list[Finding]]:
    """Run with the poison `around` the inputs, and the poison `within` what the kernel gets."""
    banded = {name: _add_bands(buffer, around) for name, buffer in call.all_buffers.items()}
    outcome = backend.execute(replace(call.with_buffers(banded), poison=within))
    return _remove_bands(outcome, call, banded), _find_stray_writes(outcome, banded, call)


def _diagnose(call: Call, backend: Executor, huge: int) -> Diagnosis:
    """Change one poison at a time, to see which one the kernel reads."""
    first, *others = (
        run_guarded(call, backend, *two)[0]
        for two in ((NAN_POISON, NAN_POISON), (huge, NAN_POISON), (NAN_POISON, huge))
    )
    causes = [
        cause
        for cause, other in zip(_CAUSES, others, strict=True)
        if describe_differences(first, other, call)
    ]
    return Diagnosis(", or ".join(causes) or "it is wrong whatever the poison")


def _add_bands(buffer: Buffer, poison: int) -> Buffer:
    """Return the buffer with poison before, after and between its elements."""
    if buffer.entries:
        return buffer
    dtype, band = buffer.base.dtype, _BAND_BYTES // buffer.base.itemsize
    base = np.full(buffer.base.nbytes + 2 * _BAND_BYTES, poison, np.uint8, like=buffer.base).view(
        dtype
    )
    if dtype.kind in "biu":  # as an index it should give a wrong answer, and no crash
        base[...] = poison == NAN_POISON
    banded = replace(buffer, base=base, offset=buffer.offset + band)
    banded.write(buffer.view())
    return banded


def _remove_bands(outcome: Outcome, call: Call, banded: dict[str, Buffer]) -> Outcome:
    """Put the updated state back into the layout that the reference knows, and drop the rest."""
    buffers, state = call.buffers if outcome.state else {}, {}
    for name, after in outcome.state.items():
        state[name] = move_to(get_device(after), buffers[name].base).copy()
        buffers[name].write(banded[name].view(after), state[name])
    return replace(outcome, state=state, memory={})


def _find_stray_writes(outcome: Outcome, banded: dict[str, Buffer], call: Call) -> list[Finding]:
    """Find changed inputs, and writes into the guard bands of inputs and allocations."""
    findings = []
    for name, after in (outcome.memory | outcome.state).items():
        buffer = banded[name]
        if buffer.entries:
            before = buffer.view()[buffer.entries.indices]
        else:
            if outside := _describe_writes_outside(buffer, after):
                findings.append(Finding(name, "out-of-bounds", outside))
            before, after = buffer.view(), buffer.view(after)
        must_stay = not (buffer.is_state or call.contract.may_overwrite(name))
        if must_stay and (text := describe_difference(before, after)):
            findings.append(Finding(name, "side-effect", _CHANGED + text))
    if outcome.bands is not None and any_nonzero(outcome.bands.written):
        index, side = np.argwhere(outcome.bands.written)[0]
        count, allocation = outcome.bands.written[index, side], outcome.bands.allocations[index]
        text = f"the kernel wrote {count} bytes {('before', 'after')[side]} its own {allocation}"
        findings.append(Finding("allocation", "out-of-bounds", text))
    return findings


def _describe_writes_outside(buffer: Buffer, after: Array) -> str | None:
    """Say where the kernel wrote to memory that is not the tensor's, if it did."""
    changed = buffer.find_writes_outside(after)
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
