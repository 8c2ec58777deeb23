"""The cases of the checks beside parity. Each level includes the ones below it."""

from collections.abc import Iterator
from dataclasses import replace

from opcheck.cases.generate import CaseGenerator
from opcheck.cases.space import Point
from opcheck.cases.stacking import stack_triggers
from opcheck.core.case import ACCUMULATE, ON, ONLY, ORDINARY, REPEAT, SECOND, WITHOUT, WRITE, Case

# Big enough that a large case is not made of billions of tiny rows.
_TILE_ELEMENTS = 2**12
_PLAIN = {"values": ORDINARY}


def mode_applies(case: Case) -> bool:
    mode, operands = case.mode, case.operands.values()
    if case.frozen_part and not 0 < len(case.grad_operands) < len(
        replace(case, gradients=ON).grad_operands
    ):
        return False
    if mode == REPEAT:  # the reference runs once
        return not any(operand.is_state for operand in operands)
    return mode not in (SECOND, ACCUMULATE) or not any(operand.sparse for operand in operands)


def gradient_modes(generator: CaseGenerator) -> Iterator[list[Point]]:
    learning = generator.grad_arguments
    if not learning:
        return
    frozen = [WITHOUT + name for name in learning] if len(learning) > 1 else []
    frozen += [ONLY + name for name in learning] if len(learning) > 2 else []
    modes = [ACCUMULATE, WRITE, REPEAT, *frozen]
    alone = [{"gradients": mode} for mode in modes]
    factors = generator.options | {"gradients": modes}
    # Fine-tuning adds into some gradients while other operands are frozen.
    tuning = [f"{ACCUMULATE}_{mode}" for mode in frozen if mode.startswith(WITHOUT)]
    aligned = generator.grow({}, generator.space.bulk // 32, multiple=8)
    typeless = [*({"gradients": mode} for mode in tuning), *(aligned | mode for mode in alone)]
    yield [
        *stack_triggers(generator, "quick modes", 1 / 6, _PLAIN, [*modes, *tuning]),
        *typeless * generator.is_primary_dtype,
    ]
    yield [
        *alone,
        *typeless,
        *generator.cover(factors, "modes"),
        *generator.cover(generator.options, "adds", generator.small_sizes() | alone[0]),
        *stack_triggers(generator, "modes", 1 / 2, _PLAIN, [*modes, *tuning]),
    ]
    factors[next(iter(generator.layouts))] = ("contiguous", "channels_last")
    yield generator.cover(factors, "modes", crosses=lambda *pair: "gradients" in pair)


def second_derivatives(generator: CaseGenerator) -> Iterator[list[Point]]:
    return around(generator, {"gradients": SECOND}) if generator.grad_arguments else iter(())


def around(generator: CaseGenerator, held: Point) -> Iterator[list[Point]]:
    """The usual case, then every option value, then every pair of them."""
    options = generator.options
    yield [held, *(point | held for point in generator.option_cover[:2])]
    yield [generator.small_sizes() | held, *generator.cover(options, "around", held)]
    yield generator.cover(options, "around", held, lambda a, b: True)


def random_masks(generator: CaseGenerator) -> Iterator[list[Point]]:
    options, bulk = generator.options, generator.space.bulk
    main_layouts = dict(list(generator.crossed_layouts.items())[:1])
    varied = [{}, *generator.cover(options | main_layouts, "random"), *generator.isolated_options()]
    aligned = [generator.grow(point, bulk // 4, multiple=8) for point in varied]
    # Masks for 16-bit data are often drawn with fewer bits.
    every = generator.is_primary_dtype or generator.dtype == "float16"
    yield [*aligned, generator.grow({}, bulk)] if every else aligned[:1]
    yield [*aligned, generator.grow({}, bulk)]
    yield [generator.grow({}, 4 * bulk, multiple) for multiple in (1, 8)]


def large(generator: CaseGenerator) -> Iterator[list[Point]]:
    points = []
    for declared in generator.space.large:
        point = dict(declared.point)
        if declared.multiple:
            point = generator.grow(point, _TILE_ELEMENTS, declared.multiple) | point
            # With a tile of 2**k elements, an offset that wraps round would find the same data.
            first = next(iter(generator.space.sizes))
            point[first] = point.get(first, 3) | 1
        points += [point | {"large": declared}] if declared.dtype == generator.dtype else []
    yield from ([], [], points)
