"""The cases of the checks beside parity. Each level includes the ones below it."""

from collections.abc import Iterator
from dataclasses import replace

from opcheck.cases.generate import Techniques
from opcheck.cases.space import Point
from opcheck.cases.stacking import stacked
from opcheck.core.case import ACCUMULATE, ON, ONLY, ORDINARY, REPEAT, SECOND, WITHOUT, WRITE, Case

# Big enough that a large case is not made of billions of tiny rows.
_TILE_ELEMENTS = 2**12
_PLAIN = {"values": ORDINARY}


def mode_applies(case: Case) -> bool:
    mode, operands = case.mode, case.operands.values()
    if case.freezing and not 0 < len(case.learning) < len(replace(case, gradients=ON).learning):
        return False
    if mode == REPEAT:  # the reference runs once
        return not any(operand.is_state for operand in operands)
    return mode not in (SECOND, ACCUMULATE) or not any(operand.sparse for operand in operands)


def gradient_modes(techniques: Techniques) -> Iterator[list[Point]]:
    learning = techniques.learning
    if not learning:
        return
    frozen = [WITHOUT + name for name in learning] if len(learning) > 1 else []
    frozen += [ONLY + name for name in learning] if len(learning) > 2 else []
    modes = [ACCUMULATE, WRITE, REPEAT, *frozen]
    alone = [{"gradients": mode} for mode in modes]
    factors = techniques.options | {"gradients": modes}
    # Fine-tuning adds into some gradients while other operands are frozen.
    tuning = [f"{ACCUMULATE}_{mode}" for mode in frozen if mode.startswith(WITHOUT)]
    aligned = techniques.grown({}, techniques.space.bulk // 32, multiple=8)
    typeless = [*({"gradients": mode} for mode in tuning), *(aligned | mode for mode in alone)]
    yield [
        *stacked(techniques, "quick modes", 1 / 6, _PLAIN, [*modes, *tuning]),
        *typeless * techniques.is_leading,
    ]
    yield [
        *alone,
        *typeless,
        *techniques.covering(factors, "modes"),
        *techniques.covering(techniques.options, "adds", techniques.smallest() | alone[0]),
        *stacked(techniques, "modes", 1 / 2, _PLAIN, [*modes, *tuning]),
    ]
    factors[next(iter(techniques.layouts))] = ("contiguous", "channels_last")
    yield techniques.covering(factors, "modes", crosses=lambda *pair: "gradients" in pair)


def second_derivatives(techniques: Techniques) -> Iterator[list[Point]]:
    return around(techniques, {"gradients": SECOND}) if techniques.learning else iter(())


def around(techniques: Techniques, held: Point) -> Iterator[list[Point]]:
    """The usual case, then every option value, then every pair of them."""
    options = techniques.options
    yield [held, *(point | held for point in techniques.varied[:2])]
    yield [techniques.smallest() | held, *techniques.covering(options, "around", held)]
    yield techniques.covering(options, "around", held, lambda a, b: True)


def random_masks(techniques: Techniques) -> Iterator[list[Point]]:
    options, bulk = techniques.options, techniques.space.bulk
    main_layouts = dict(list(techniques.crossed_layouts.items())[:1])
    varied = [{}, *techniques.covering(options | main_layouts, "random"), *techniques.apart()]
    aligned = [techniques.grown(point, bulk // 4, multiple=8) for point in varied]
    # Masks for 16-bit data are often drawn with fewer bits.
    every = techniques.is_leading or techniques.dtype == "float16"
    yield [*aligned, techniques.grown({}, bulk)] if every else aligned[:1]
    yield [*aligned, techniques.grown({}, bulk)]
    yield [techniques.grown({}, 4 * bulk, multiple) for multiple in (1, 8)]


def large(techniques: Techniques) -> Iterator[list[Point]]:
    points = []
    for declared in techniques.space.large:
        point = dict(declared.point)
        if declared.multiple:
            point = techniques.grown(point, _TILE_ELEMENTS, declared.multiple) | point
            # With a tile of 2**k elements, an offset that wraps round would find the same data.
            first = next(iter(techniques.space.sizes))
            point[first] = point.get(first, 3) | 1
        points += [point | {"large": declared}] if declared.dtype == techniques.dtype else []
    yield from ([], [], points)
