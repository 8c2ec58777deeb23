"""The cases of the determinism, memory and toggle checks. Each level includes the ones below it."""

from collections.abc import Iterable, Iterator

from opcheck.cases.generate import CaseGenerator
from opcheck.cases.space import Point
from opcheck.cases.stacking import stack_triggers
from opcheck.core.case import (
    AFTER_DATA,
    AFTER_DTYPE,
    AFTER_OPTION,
    AFTER_STRIDES,
    BATCH,
    BUSY,
    FRESH,
    GUARDS,
    HELD,
    OFF,
    ORDINARY,
    REPEATS,
    SEEDED,
    SEEDED_FRESH,
    SIDE_STREAM,
    STRICT,
)
from opcheck.core.dtypes import DEFAULT_FLOATS, DEFAULT_INTEGERS

# Enough terms into one place that many blocks of threads add to it at once.
_COLLIDING = 4097
# One past a warp, a vector and most tiles.
_RAGGED = 33
_PLAIN = {"values": ORDINARY}


def determinism(generator: CaseGenerator) -> Iterator[list[Point]]:
    bulk, options = generator.space.bulk, generator.options
    varied = [generator.grow(point, bulk // 3) for point in generator.cover(options, "repeats")]
    yield [
        *_through([generator.grow({}, bulk // 8)], REPEATS, STRICT),
        *_through([generator.grow({}, bulk // 32, multiple=8)], FRESH),
        *_through(varied * generator.is_primary_dtype, REPEATS),
    ]

    yield [
        *_through([generator.grow({}, bulk, multiple=8)], REPEATS, BUSY),
        *_through([*_long(generator), *varied], REPEATS),
        *_through(_one_sample(generator), BATCH),
    ]

    strided = generator.cover(options | _main_layout(generator), "full repeats")
    others = [*strided, *generator.isolated_options()]
    yield [
        *_through([generator.grow({}, 4 * bulk)], REPEATS, BUSY, STRICT),
        *_through([generator.grow(point, bulk // 4, multiple=8) for point in others], REPEATS),
        *_through([generator.grow({}, bulk)], FRESH),
    ]


def seeded(generator: CaseGenerator) -> Iterator[list[Point]]:
    """For an op's random calls."""
    point = generator.grow({}, generator.space.bulk // 4, multiple=8)
    yield from (_through([point], SEEDED), _through([point], SEEDED_FRESH))


def memory(generator: CaseGenerator) -> Iterator[list[Point]]:
    options, sizes, bulk = generator.options, generator.space.sizes, generator.space.bulk
    ragged = generator.grow({}, bulk // 64)
    alternations = [
        *_through([{}], *_new_data(generator), *_other_dtypes(generator.dtype)),
        *_through(generator.option_cover, AFTER_DATA),
        # Inference keeps packed weights and folded statistics.
        *_through([{"gradients": OFF}] if generator.grad_arguments else [], *_new_data(generator)),
        *_new_strides(generator),
        *(point | generator.equal_sizes() for point in _new_options(generator, most=2)),
    ]
    yield [
        *_through([{}], GUARDS, HELD, AFTER_DATA, SIDE_STREAM),
        *_through([ragged, *stack_triggers(generator, "quick guards", 1 / 16, _PLAIN)], GUARDS),
        *alternations * generator.is_primary_dtype,
    ]

    edges = [{name: _RAGGED} for name, size in sizes.items() if size.most >= _RAGGED]
    edges += [{name: 0} for name, size in sizes.items() if size.least == 0]
    views = generator.cover(options | generator.crossed_layouts, "guards")
    rare = [
        row for odd in generator.isolated_options() for row in generator.cover(options, "", odd)[:2]
    ]
    yield [
        *alternations,
        *_new_options(generator, most=1),
        *_through(
            [*edges, *views, *rare, *stack_triggers(generator, "guards", 1 / 4, _PLAIN)], GUARDS
        ),
        *_through([generator.option_cover[0]], HELD),
        *_through([generator.grow({}, bulk // 16)], GUARDS, SIDE_STREAM),
    ]

    varied = generator.cover(options | _main_layout(generator), "full memory")
    yield [
        *_new_options(generator, most=None),
        *_through(generator.cover(options, "full memory"), HELD, AFTER_DATA, SIDE_STREAM),
        *_through([generator.grow(point, bulk // 16, multiple=8) for point in varied], GUARDS),
        *_through(
            [*generator.isolated_options(), *_long(generator), generator.grow({}, bulk)], GUARDS
        ),
    ]


def toggled(generator: CaseGenerator) -> Iterator[list[Point]]:
    """Aligned sizes reach tensor cores and whole vectors, and ragged ones the tails."""
    bulk = generator.space.bulk
    yield [generator.grow({}, bulk // 32, multiple=8)]
    yield [generator.option_cover[0]]
    # Past the size at which a CPU's kernels use several threads.
    yield [generator.grow({}, bulk * 5 // 8)]


def _through(points: Iterable[Point], *ordeals: str) -> list[Point]:
    """A point's ordeals follow each other, so that they share its data and its reference."""
    return [point | {"ordeal": ordeal} for point in points for ordeal in ordeals]


def _long(generator: CaseGenerator) -> list[Point]:
    sizes = generator.space.sizes
    return [generator.resize(name, min(size.most, _COLLIDING)) for name, size in sizes.items()]


def _main_layout(generator: CaseGenerator) -> dict[str, tuple[str, ...]]:
    return {next(iter(generator.layouts)): ("contiguous", "transposed", "channels_last")}


def _one_sample(generator: CaseGenerator) -> list[Point]:
    if generator.space.batching is None:
        return []
    tiling, options = generator.space.batching

    def batch_size(point: Point) -> int:
        case = generator.make_case(point)
        operands = case.operands.items() if case else ()
        return next(
            (o.shape[t.axes[0]] for name, o in operands if (t := tiling.find_tile(name))), 0
        )

    point = generator.grow(options, generator.space.bulk, multiple=8) | {"gradients": OFF}
    shrunk = (point | {name: 1} for name in generator.space.sizes)
    return sorted(filter(batch_size, (point, *shrunk)), key=batch_size)[:1]


def _new_data(generator: CaseGenerator) -> list[str]:
    usual = generator.make_case({})
    names = dict.fromkeys(name.partition(".")[0] for name in (usual.operands if usual else ()))
    return [f"{AFTER_DATA}.{n}" for n in names if len(names) > 1 and f"@{n}" in generator.layouts]


def _other_dtypes(dtype: str) -> list[str]:
    """First the one that it is most easily taken for."""
    kin = next((kind for kind in (DEFAULT_FLOATS, DEFAULT_INTEGERS) if dtype in kind), ())
    return [f"{AFTER_DTYPE}.{kin[kin.index(dtype) ^ step]}" for step in range(1, len(kin))]


def _new_strides(generator: CaseGenerator) -> list[Point]:
    operands = [name for name in generator.layouts if name != "@upstream"][:2]
    points = [{name: layout} for name in operands for layout in ("transposed", "stepped")]
    effective = [p for p in points if (case := generator.make_case(p)) and case.layouts]
    # One for each operand, and transposed where that differs.
    return _through({next(iter(p)): p for p in reversed(effective)}.values(), AFTER_STRIDES)


def _new_options(generator: CaseGenerator, most: int | None) -> list[Point]:
    """The options that change a scalar and leave the tensors as they are."""

    def tensors(point: Point) -> object:
        case = generator.make_case(point)
        return case and {name: (o.shape, o.dtype) for name, o in case.operands.items()}

    usual = tensors({})
    return [
        {name: value, "ordeal": f"{AFTER_OPTION}.{name}"}
        for name, values in generator.options.items()
        for value in [value for value in values[1:] if tensors({name: value}) == usual][:most]
    ]
