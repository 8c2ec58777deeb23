"""The cases of the determinism, memory and toggle checks. Each level includes the ones below it."""

from collections.abc import Iterable, Iterator

from opcheck.cases.generate import Techniques
from opcheck.cases.space import Point
from opcheck.cases.stacking import stacked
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
from opcheck.core.dtypes import FLOATS, INTEGERS

# Enough terms into one place that many blocks of threads add to it at once.
_COLLIDING = 4097
# One past a warp, a vector and most tiles.
_RAGGED = 33
_PLAIN = {"values": ORDINARY}


def determinism(techniques: Techniques) -> Iterator[list[Point]]:
    bulk, options = techniques.space.bulk, techniques.options
    varied = [
        techniques.grown(point, bulk // 3) for point in techniques.covering(options, "repeats")
    ]
    yield [
        *_through([techniques.grown({}, bulk // 8)], REPEATS, STRICT),
        *_through([techniques.grown({}, bulk // 32, multiple=8)], FRESH),
        *_through(varied * techniques.is_leading, REPEATS),
    ]

    yield [
        *_through([techniques.grown({}, bulk, multiple=8)], REPEATS, BUSY),
        *_through([*_long(techniques), *varied], REPEATS),
        *_through(_one_sample(techniques), BATCH),
    ]

    strided = techniques.covering(options | _main_layout(techniques), "full repeats")
    others = [*strided, *techniques.apart()]
    yield [
        *_through([techniques.grown({}, 4 * bulk)], REPEATS, BUSY, STRICT),
        *_through([techniques.grown(point, bulk // 4, multiple=8) for point in others], REPEATS),
        *_through([techniques.grown({}, bulk)], FRESH),
    ]


def seeded(techniques: Techniques) -> Iterator[list[Point]]:
    """For an op's random calls."""
    point = techniques.grown({}, techniques.space.bulk // 4, multiple=8)
    yield from (_through([point], SEEDED), _through([point], SEEDED_FRESH))


def memory(techniques: Techniques) -> Iterator[list[Point]]:
    options, sizes, bulk = techniques.options, techniques.space.sizes, techniques.space.bulk
    ragged = techniques.grown({}, bulk // 64)
    alternations = [
        *_through([{}], *_new_data(techniques), *_other_dtypes(techniques.dtype)),
        *_through(techniques.varied, AFTER_DATA),
        # Inference keeps packed weights and folded statistics.
        *_through([{"gradients": OFF}] if techniques.learning else [], *_new_data(techniques)),
        *_new_strides(techniques),
        *(point | techniques.equal() for point in _new_options(techniques, most=2)),
    ]
    yield [
        *_through([{}], GUARDS, HELD, AFTER_DATA, SIDE_STREAM),
        *_through([ragged, *stacked(techniques, "quick guards", 1 / 16, _PLAIN)], GUARDS),
        *alternations * techniques.is_leading,
    ]

    edges = [{name: _RAGGED} for name, size in sizes.items() if size.most >= _RAGGED]
    edges += [{name: 0} for name, size in sizes.items() if size.least == 0]
    views = techniques.covering(options | techniques.crossed_layouts, "guards")
    rare = [row for odd in techniques.apart() for row in techniques.covering(options, "", odd)[:2]]
    yield [
        *alternations,
        *_new_options(techniques, most=1),
        *_through([*edges, *views, *rare, *stacked(techniques, "guards", 1 / 4, _PLAIN)], GUARDS),
        *_through([techniques.varied[0]], HELD),
        *_through([techniques.grown({}, bulk // 16)], GUARDS, SIDE_STREAM),
    ]

    varied = techniques.covering(options | _main_layout(techniques), "full memory")
    yield [
        *_new_options(techniques, most=None),
        *_through(techniques.covering(options, "full memory"), HELD, AFTER_DATA, SIDE_STREAM),
        *_through([techniques.grown(point, bulk // 16, multiple=8) for point in varied], GUARDS),
        *_through([*techniques.apart(), *_long(techniques), techniques.grown({}, bulk)], GUARDS),
    ]


def toggled(techniques: Techniques) -> Iterator[list[Point]]:
    """Aligned sizes reach tensor cores and whole vectors, and ragged ones the tails."""
    bulk = techniques.space.bulk
    yield [techniques.grown({}, bulk // 32, multiple=8)]
    yield [techniques.varied[0]]
    # Past the size at which a CPU's kernels use several threads.
    yield [techniques.grown({}, bulk * 5 // 8)]


def _through(points: Iterable[Point], *ordeals: str) -> list[Point]:
    """A point's ordeals follow each other, so that they share its data and its reference."""
    return [point | {"ordeal": ordeal} for point in points for ordeal in ordeals]


def _long(techniques: Techniques) -> list[Point]:
    sizes = techniques.space.sizes
    return [techniques.rung(name, min(size.most, _COLLIDING)) for name, size in sizes.items()]


def _main_layout(techniques: Techniques) -> dict[str, tuple[str, ...]]:
    return {next(iter(techniques.layouts)): ("contiguous", "transposed", "channels_last")}


def _one_sample(techniques: Techniques) -> list[Point]:
    if techniques.space.batching is None:
        return []
    tiling, options = techniques.space.batching

    def batch_size(point: Point) -> int:
        case = techniques.case(point)
        operands = case.operands.items() if case else ()
        return next((o.shape[t.axes[0]] for name, o in operands if (t := tiling.of(name))), 0)

    point = techniques.grown(options, techniques.space.bulk, multiple=8) | {"gradients": OFF}
    shrunk = (point | {name: 1} for name in techniques.space.sizes)
    return sorted(filter(batch_size, (point, *shrunk)), key=batch_size)[:1]


def _new_data(techniques: Techniques) -> list[str]:
    usual = techniques.case({})
    names = dict.fromkeys(name.partition(".")[0] for name in (usual.operands if usual else ()))
    return [f"{AFTER_DATA}.{n}" for n in names if len(names) > 1 and f"@{n}" in techniques.layouts]


def _other_dtypes(dtype: str) -> list[str]:
    """First the one that it is most easily taken for."""
    kin = next((kind for kind in (FLOATS, INTEGERS) if dtype in kind), ())
    return [f"{AFTER_DTYPE}.{kin[kin.index(dtype) ^ step]}" for step in range(1, len(kin))]


def _new_strides(techniques: Techniques) -> list[Point]:
    operands = [name for name in techniques.layouts if name != "@upstream"][:2]
    points = [{name: layout} for name in operands for layout in ("transposed", "stepped")]
    effective = [p for p in points if (case := techniques.case(p)) and case.layouts]
    # One for each operand, and transposed where that differs.
    return _through({next(iter(p)): p for p in reversed(effective)}.values(), AFTER_STRIDES)


def _new_options(techniques: Techniques, most: int | None) -> list[Point]:
    """The options that change a scalar and leave the tensors as they are."""

    def tensors(point: Point) -> object:
        case = techniques.case(point)
        return case and {name: (o.shape, o.dtype) for name, o in case.operands.items()}

    usual = tensors({})
    return [
        {name: value, "ordeal": f"{AFTER_OPTION}.{name}"}
        for name, values in techniques.options.items()
        for value in [value for value in values[1:] if tensors({name: value}) == usual][:most]
    ]
