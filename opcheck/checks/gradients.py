"""Are gradients right in every mode, and are their own derivatives?"""

from collections.abc import Iterator
from dataclasses import replace

from opcheck.cases.generate import CaseGenerator, Stages, generate_cases
from opcheck.cases.space import Point
from opcheck.cases.stacking import stack_triggers
from opcheck.checks import parity
from opcheck.checks.trial import Trial
from opcheck.core.call import Executor
from opcheck.core.case import ACCUMULATE, ON, ONLY, ORDINARY, REPEAT, SECOND, WITHOUT, WRITE, Case
from opcheck.core.dtypes import FLOAT_DTYPES
from opcheck.core.result import SECOND_GRADIENT, Status, Verdict
from opcheck.reference.definition import Op

_ADVICE = "a backward pass that is not meant to be differentiated needs @once_differentiable"


def list_mode_cases(op: Op, dtype: str, level: str) -> list[Case]:
    return _list_cases(_list_mode_points, op, dtype, level)


def list_mode_cases_without_parity(op: Op, dtype: str, level: str) -> list[Case]:
    """List the cases with the op's usual call, since a dtype's few others may judge no gradient."""
    cases = list_mode_cases(op, dtype, level)
    usual = _list_cases(_list_usual_point, op, dtype, "quick") if cases else []
    return [case for case in usual if all(case.id != other.id for other in cases)] + cases


def list_second_cases(op: Op, dtype: str, level: str) -> list[Case]:
    # Where a gradient is judged through a projection, kernels disagree on the first one already.
    return [] if op.gradient_projections else _list_cases(_list_second_points, op, dtype, level)


def run_second(trial: Trial, backend: Executor) -> Verdict:
    verdict = parity.run(trial, backend)
    only_second = all(finding.tensor.startswith(SECOND_GRADIENT) for finding in verdict.findings)
    if verdict.status is Status.FAIL and only_second:
        return replace(verdict, note=_ADVICE)
    return verdict


def is_mode_applicable(case: Case) -> bool:
    """False if the case's gradient mode freezes all or nothing, or does not suit its operands."""
    mode, operands = case.mode, case.operands.values()
    if case.frozen_part and not 0 < len(case.grad_operands) < len(
        replace(case, gradients=ON).grad_operands
    ):
        return False
    if mode == REPEAT:  # the reference updates state only once
        return not any(operand.is_state for operand in operands)
    return mode not in (SECOND, ACCUMULATE) or not any(operand.sparse for operand in operands)


def _list_cases(stages: Stages, op: Op, dtype: str, level: str) -> list[Case]:
    def gives_floats(case: Case) -> bool:
        dtypes = op.result_dtype(case)
        return any(d in FLOAT_DTYPES for d in ([dtypes] if isinstance(dtypes, str) else dtypes))

    cases = generate_cases(stages, op.space, op.spec.name, dtype, level)
    return [case for case in cases if is_mode_applicable(case) and gives_floats(case)]


def _list_usual_point(generator: CaseGenerator) -> Iterator[list[Point]]:
    if generator.grad_arguments:
        yield [{"gradients": WRITE}]


def _list_mode_points(generator: CaseGenerator) -> Iterator[list[Point]]:
    names, ordinary = generator.grad_arguments, {"values": ORDINARY}
    if not names:
        return
    frozen = [WITHOUT + name for name in names] if len(names) > 1 else []
    frozen += [ONLY + name for name in names] if len(names) > 2 else []
    modes = [ACCUMULATE, WRITE, REPEAT, *frozen]
    alone = [{"gradients": mode} for mode in modes]
    factors = generator.options | {"gradients": modes}
    # Fine-tuning adds into some gradients while other operands are frozen.
    tuning = [f"{ACCUMULATE}_{mode}" for mode in frozen if mode.startswith(WITHOUT)]
    aligned = generator.grow({}, generator.space.bulk // 32, multiple=8)
    extra = [*({"gradients": mode} for mode in tuning), *(aligned | mode for mode in alone)]
    yield [
        *stack_triggers(generator, "quick modes", 1 / 6, ordinary, [*modes, *tuning]),
        *extra * generator.is_primary_dtype,
    ]
    yield [
        *alone,
        *extra,
        *generator.cover(factors, "modes"),
        *generator.cover(generator.options, "adds", generator.small_sizes | alone[0]),
        *stack_triggers(generator, "modes", 1 / 2, ordinary, [*modes, *tuning]),
    ]
    factors[next(iter(generator.layouts))] = ("contiguous", "channels_last")
    yield generator.cover(factors, "modes", crosses=lambda *pair: "gradients" in pair)


def _list_second_points(generator: CaseGenerator) -> Iterator[list[Point]]:
    if generator.grad_arguments:
        yield from parity.list_points_around(generator, {"gradients": SECOND})
