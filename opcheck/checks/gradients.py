"""Are gradients right in every mode, and are second and forward-mode derivatives?"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, cycle, islice

from opcheck.cases.generate import CaseGenerator, Stages, generate_cases
from opcheck.cases.space import Point
from opcheck.cases.stacking import stack_triggers
from opcheck.cases.triples import lengthen, take_share
from opcheck.checks import parity
from opcheck.checks.trial import Trial
from opcheck.core.call import Executor
from opcheck.core.case import (
    ACCUMULATE,
    JVP,
    ON,
    ONLY,
    ORDINARY,
    REPEAT,
    REPEATING,
    SECOND,
    UPSTREAM,
    WITHOUT,
    WRITE,
    Case,
)
from opcheck.core.dtypes import FLOAT_DTYPES
from opcheck.core.result import SECOND_GRADIENT, Status, Verdict
from opcheck.reference.definition import Op

_ADVICE = "a backward pass that is not meant to be differentiated needs @once_differentiable"
_MOST_FROZEN = 40
_JVP_LAYOUTS = ("contiguous", "transposed", "stepped", "channels_last")
_JVP_VALUES = ("positive", "broad", "ties")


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


def list_jvp_cases(op: Op, dtype: str, level: str) -> list[Case]:
    return [c for c in _list_cases(_list_jvp_points, op, dtype, level) if has_tangents(op, c)]


def has_tangents(op: Op, case: Case) -> bool:
    """False where the op's gradient is not its derivative, so that no tangent follows from it."""
    is_altered = op.gradient_projections or case.arguments.keys() & op.gradient_options
    return not (is_altered or op.spec.is_block or case.device)


def run_jvp(trial: Trial, backend: Executor) -> Verdict:
    outcome = backend.execute(trial.evaluation.call)
    if not (outcome.error or outcome.tangents):
        return Verdict(status=Status.UNSUPPORTED, note="the kernel's outputs get no tangent")
    return parity.judge_outcome(trial, outcome)


def is_mode_applicable(case: Case) -> bool:
    """False if the case's gradient mode freezes all or nothing, or does not suit its operands."""
    mode, operands = case.mode, case.operands.values()
    if case.frozen_part and not 0 < len(case.grad_operands) < len(
        replace(case, gradients=ON).grad_operands
    ):
        return False
    if mode == REPEAT:  # the reference updates state only once
        return not any(operand.is_state for operand in operands)
    if mode == JVP and any(layout in REPEATING for layout in case.layouts.values()):
        return False  # a tangent takes the strides of its tensor, and needs all of its elements
    return mode not in (SECOND, ACCUMULATE, JVP) or not any(operand.sparse for operand in operands)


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
        *_list_frozen_points(generator, [*frozen, *tuning]),
    ]
    factors[next(iter(generator.layouts))] = ("contiguous", "channels_last")
    yield generator.cover(factors, "modes", crosses=lambda *pair: "gradients" in pair)


def _list_frozen_points(generator: CaseGenerator, modes: list[str]) -> list[Point]:
    """Try each mode in the plainest call that has its argument, and then with options and sizes."""

    def applies(point: Point) -> bool:
        case = generator.make_case(point)
        return bool(case and is_mode_applicable(case))

    options, sizes = generator.options, generator.space.sizes
    plain = [{}, *({name: value} for name, own in options.items() for value in own[1:])]
    first: list[Point] = []
    others: list[Point] = []
    for turn, held in enumerate({"gradients": mode} for mode in modes):
        rows = list(filter(applies, generator.cover(options, f"{held}", held)))
        calls = chain((point | held for point in plain), rows)
        first += islice(filter(applies, calls), 1)
        if not generator.space.generator:  # blocks and a user's own calls are costly
            others += rows
            pairs = zip(sizes, cycle(rows))
            others += (lengthen(generator, row, name, turn % 2 + 1) for name, row in pairs)
    return first + take_share(
        others, generator.dtype, min(_MOST_FROZEN, generator.space.bulk // 2**9)
    )


def _list_second_points(generator: CaseGenerator) -> Iterator[list[Point]]:
    if generator.grad_arguments:
        yield from parity.list_points_around(generator, {"gradients": SECOND})


def _list_jvp_points(generator: CaseGenerator) -> Iterator[list[Point]]:
    names, options, held = generator.grad_arguments, generator.options, {"gradients": JVP}
    if not names:
        return
    # An input with no tangent takes another branch of the formula.
    frozen = [{"gradients": f"{JVP}_{WITHOUT}{name}"} for name in names if names[1:]]
    frozen += [{"gradients": f"{JVP}_{ONLY}{name}"} for name in names if names[2:]]
    layouts = {name: _JVP_LAYOUTS for name in generator.layouts if name != f"@{UPSTREAM}"}
    is_primary = generator.is_primary_dtype
    yield [held, *[generator.option_cover[0] | held, *frozen[:1]] * is_primary]
    yield [
        *frozen,
        *_list_frozen_points(generator, [point["gradients"] for point in frozen])[: len(frozen)],
        generator.small_sizes | held,
        generator.grow(held, generator.space.bulk // 32),
        *generator.cover(options | layouts, "jvp", held),
        *(point | held for point in generator.isolated_options),
        *(held | {"values": name} for name in generator.patterns if name in _JVP_VALUES),
    ]
    yield [
        *generator.cover(options, "jvp", held, lambda a, b: True),
        *(point for mode in frozen for point in generator.cover(options, "jvp", mode)),
    ]
