"""Do the `out=` and in-place forms of an op leave its results, and only those, in given memory?

`out=` finds an element left unwritten, a result added to what was there, and a view that is taken
as contiguous. In place, the faults are a write to a contiguous copy, a scan that reads what it
wrote, and a backward pass that needs the overwritten input.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from zlib import crc32

import numpy as np

from opcheck.cases.generate import CaseGenerator
from opcheck.cases.space import Point, Space
from opcheck.cases.views import CONTIGUOUS, keeps_contract, lay_out, layout_applies
from opcheck.checks import parity
from opcheck.checks.gradients import is_mode_applicable
from opcheck.checks.guards import HUGE_POISONS, NAN_POISON, run_guarded
from opcheck.checks.scenario import Scenario, get_scenario, list_scenario_cases, register
from opcheck.checks.trial import Trial
from opcheck.checks.verdicts import add_cause, add_findings, combine_verdicts
from opcheck.core.arrays import Array, Shape
from opcheck.core.call import Buffer, Call, Executor, Outcome
from opcheck.core.case import INPLACE, OFF, ON, OUT, REPEATING, UPSTREAM, WITHOUT, Case
from opcheck.core.contract import Contract
from opcheck.core.dtypes import numpy_dtype
from opcheck.core.operand import Operand
from opcheck.core.result import Status, Verdict
from opcheck.judge.bits import describe_differences
from opcheck.reference.definition import Op
from opcheck.reference.evaluation import Evaluation

_VIEWS = ("stepped", "transposed", "padded", "offset", "channels_last")
# In the variant `over_NAME`, the operand NAME is also `out`.
_OVER = "over_"
_MISFIT = Verdict(status=Status.UNSUPPORTED, note="a result does not fit its operand")


def list_cases(form: str, op: Op, dtype: str, level: str) -> list[Case]:
    return [case for case in list_scenario_cases(form, op, dtype, level) if can_take_form(op, case)]


def is_conceivable(form: str, op: Op, case: Case) -> bool:
    """False if no backend could offer the case, since its results do not fit over its operands."""
    if form == OUT or op.spec.rules.layout == "any":
        return True
    reference = Evaluation(op, case, seed=0)
    return _results_fit(reference, _list_first_arguments(reference))


def can_take_form(op: Op, case: Case) -> bool:
    """False if the case's tensors rule its form out, as far as that shows without the reference."""
    if case.extension or op.sparse_results(case) or any(x.sparse for x in case.operands.values()):
        return False
    if not is_mode_applicable(case):
        return False
    is_inplace, variant = get_scenario(case.ordeal).check == INPLACE, _get_variant(case)
    if not is_inplace and (case.gradients != OFF or not variant.startswith(_OVER)):
        return case.gradients == OFF
    name = _get_first_argument(op) if is_inplace else variant.removeprefix(_OVER)
    operand, dtypes = case.arguments.get(name), op.result_dtype(case)
    if not isinstance(operand, Operand) or operand.is_state or case.layouts.get(name) in REPEATING:
        return False
    is_elementwise = op.spec.rules.layout == "any"
    if is_elementwise and operand.shape != _broadcast_operands(case):
        return False
    # A comparison in place leaves zeros and ones of its operand's dtype.
    fitting = (operand.dtype or case.dtype, *["bool"] * is_inplace)
    dtype = dtypes if isinstance(dtypes, str) else dtypes[0]
    return dtype in fitting and (is_inplace or is_elementwise)


@register
class Out(Scenario):
    """Two calls into buffers that hold another poison each, or one call over an operand.

    A variant names the buffers' layout, or that operand.
    """

    name = check = OUT

    def get_space(self, op: Op) -> Space | None:
        is_taken = OUT in op.spec.signature.parameters
        return op.space if _has_forms(op) and not is_taken else None

    def list_points(self, generator: CaseGenerator) -> Iterator[list[Point]]:
        names = [name[1:] for name in _list_operand_layouts(generator)]
        views, aliases = (
            [f"{OUT}.{variant}" for variant in variants]
            for variants in (_VIEWS, [_OVER + name for name in names])
        )
        held, bulk = {"gradients": OFF}, generator.space.bulk
        alone = [held | {"ordeal": ordeal} for ordeal in (*views, *aliases)]
        yield [held, *[alone[0], alone[len(views)]] * generator.is_primary_dtype]

        factors = generator.options | {"ordeal": (OUT, *views)}
        empty = [name for name, size in generator.space.sizes.items() if size.least == 0]
        ragged, aligned = (generator.grow({}, bulk // 32, multiple) for multiple in (1, 8))
        yield [
            *alone,
            *generator.cover(factors, OUT, held),
            *(held | point for point in generator.isolated_options),
            # An empty sum must still write its zeros.
            *(held | {name: 0} for name in empty),
            *(held | ragged | {"ordeal": ordeal} for ordeal in (OUT, *aliases)),
            *(held | aligned | {"ordeal": ordeal} for ordeal in (OUT, f"{OUT}.offset")),
        ]

        factors = generator.options | _list_operand_layouts(generator)
        factors["ordeal"] = (OUT, *views, *aliases)
        yield generator.cover(factors, OUT, held, lambda *pair: "ordeal" in pair)

    def find_breach(self, contract: Contract, case: Case) -> str | None:
        variant = _get_variant(case)
        if not variant.startswith(_OVER):
            is_kept = not variant or keeps_contract(contract, OUT, variant)
            return None if is_kept else "aligned" if variant == "offset" else "contiguous"
        return None if contract.aliasing else "aliasing"

    def run(self, trial: Trial, backend: Executor) -> Verdict:
        variant = _get_variant(trial.case)
        if variant.startswith(_OVER):
            return _run_over(trial, backend, OUT, [variant.removeprefix(_OVER)])
        judged: list[tuple[Outcome, Verdict]] = []
        for poison in (NAN_POISON, HUGE_POISONS[crc32(trial.case.id.encode()) % 2]):
            call = _add_buffers(trial, variant or CONTIGUOUS, poison)
            outcome, findings = run_guarded(call, backend, poison, poison)
            is_new = not judged or describe_differences(judged[0][0], outcome, call)
            verdict = _judge(trial, call, outcome) if is_new or outcome.error else judged[0][1]
            judged.append((outcome, add_findings(verdict, findings)))
            if outcome.error:
                return judged[-1][1]
        verdict = combine_verdicts(each for _, each in judged)
        if describe_differences(judged[0][0], judged[1][0], call) and not backend.may_vary:
            return add_cause(verdict, "the result depends on what memory held before the call")
        return verdict


@register
class InPlace(Scenario):
    """One call whose results replace the first operands. Gradients are then taken through those."""

    name = check = INPLACE

    def get_space(self, op: Op) -> Space | None:
        return op.space if _has_forms(op) else None

    def list_points(self, generator: CaseGenerator) -> Iterator[list[Point]]:
        layouts, names = _list_operand_layouts(generator), generator.grad_arguments
        first, off = next(iter(layouts)), {"gradients": OFF if names else ON}
        strided = {first: "stepped"}
        yield [off, *[strided] * generator.is_primary_dtype]

        factors = generator.options | layouts | {"gradients": (ON, off["gradients"])}
        bulk = generator.space.bulk
        yield [
            {},
            strided,
            *(off | {first: layout} for layout in _VIEWS),
            *({"gradients": WITHOUT + name} for name in names[:1] if names[1:]),
            *generator.cover(factors, INPLACE),
            *generator.isolated_options,
            # A scan or a tiled kernel may read what it has already overwritten.
            *(generator.grow(off, bulk // 32, multiple) for multiple in (1, 8)),
        ]

        yield generator.cover(factors, INPLACE, crosses=lambda *pair: first in pair)

    def run(self, trial: Trial, backend: Executor) -> Verdict:
        return _run_over(trial, backend, INPLACE, _list_first_arguments(trial.evaluation))


def _has_forms(op: Op) -> bool:
    return bool(op.spec.outputs) and not (op.spec.is_block or op.space.is_given)


def _get_variant(case: Case) -> str:
    return str(case.ordeal).partition(".")[2]


def _get_first_argument(op: Op) -> str:
    return next(iter(op.spec.signature.parameters))


def _list_first_arguments(reference: Evaluation) -> list[str]:
    return [*reference.op.spec.signature.parameters][: len(reference.outputs)]


def _results_fit(reference: Evaluation, names: list[str]) -> bool:
    return len(names) == len(reference.outputs) and all(
        name in reference.inputs
        and reference.shape(output) == reference.shape(name)
        and reference.dtype(output) in (reference.dtype(name), "bool")
        for name, output in zip(names, reference.outputs, strict=True)
    )


def _broadcast_operands(case: Case) -> Shape:
    return np.broadcast_shapes(*(operand.shape for operand in case.operands.values()))


def _list_operand_layouts(generator: CaseGenerator) -> dict[str, Sequence[str]]:
    return {name: (CONTIGUOUS, *_VIEWS) for name in generator.layouts if name != f"@{UPSTREAM}"}


def _add_buffers(trial: Trial, layout: str, poison: int) -> Call:
    """Return the case's call with an argument `out`, whose every byte is the poison."""
    reference, buffers = trial.evaluation, []
    for name in reference.outputs:
        shape, dtype = reference.shape(name), numpy_dtype(reference.dtype(name))
        byte = poison == NAN_POISON if dtype.kind == "b" else poison
        values = np.broadcast_to(np.full(dtype.itemsize, byte, np.uint8).view(dtype)[0], shape)
        own = layout if layout_applies(layout, shape) else CONTIGUOUS
        buffers.append(lay_out(values, own, is_state=True))
    call = reference.call.with_contract(trial.case.contract)
    arguments = call.arguments | {OUT: buffers if buffers[1:] else buffers[0]}
    into = tuple(f"{OUT}.{index}" for index in range(len(buffers))) if buffers[1:] else (OUT,)
    return replace(call, arguments=arguments, form=OUT, into=into)


def _run_over(trial: Trial, backend: Executor, form: str, names: list[str]) -> Verdict:
    """Run a form that writes its results over the operands of these names."""
    reference = trial.evaluation
    if not _results_fit(reference, names):
        return _MISFIT
    buffers = {name: replace(reference.inputs[name], is_state=True) for name in names}
    call = reference.call.with_buffers(buffers)
    call = replace(call.with_contract(trial.case.contract), form=form, into=tuple(names))
    outcome, findings = run_guarded(call, backend, NAN_POISON, NAN_POISON)
    return add_findings(_judge(trial, call, outcome), findings)


def _judge(trial: Trial, call: Call, outcome: Outcome) -> Verdict:
    """Judge what the given memory holds, since a kernel may have moved its tensor elsewhere."""
    reference, buffers = trial.evaluation, call.buffers
    outputs = [
        _read_result(buffers[name], outcome.state[name], reference.dtype(output))
        if name in outcome.state and got.shape == buffers[name].shape
        else got
        for name, output, got in zip(call.into, reference.outputs, outcome.outputs, strict=False)
    ]
    return parity.judge_outcome(trial, replace(outcome, outputs=outputs))


def _read_result(buffer: Buffer, memory: Array, dtype: str) -> Array:
    values = buffer.view(memory)
    return values != 0 if dtype == "bool" and ((values == 0) | (values == 1)).all() else values
