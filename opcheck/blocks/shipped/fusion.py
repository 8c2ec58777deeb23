"""Blocks that exercise the fusion pass."""

from random import Random

from opcheck.blocks.definition import Input
from opcheck.blocks.shipped.parts import IMAGES, ROWS, B, Blocks, Function, T
from opcheck.blocks.shipped.random_graphs import random_graph

BLOCKS = Blocks("fusion")
_NARROWER = {"float64": "float32", "float16": "bfloat16"}


def _add_chains(
    name: str, summary: str, ops: str, between: tuple[float, float] | None = None
) -> None:
    """Add a block in which each op stands between two others, and has an output to itself."""

    @BLOCKS.add(name, summary, x=Input(ROWS, between=between), y=ROWS)
    def chains(b: B, x: T, y: T) -> T:
        names, outputs = ops.split(), []
        for start in range(0, len(names), 10):
            scaled = x * 1.5
            outputs += [getattr(b, op)(scaled) * y for op in names[start : start + 10]]
        return outputs


_add_chains(
    "smooth",
    "each pointwise op that is smooth everywhere, within a chain",
    "neg square exp expm1 sin cos atan sinh cosh tanh asinh deg2rad rad2deg erf clone",
)
_add_chains(
    "domains",
    "each pointwise op that has a pole or a domain, within a chain",
    "reciprocal sqrt rsqrt cbrt rcbrt log log2 log10 log1p tan asin acos atanh erfinv gamma lgamma",
    between=(0.1, 0.6),
)
_add_chains(
    "steps",
    "each pointwise op that has steps or kinks, or is constant, within a chain",
    "abs sign floor ceil trunc round round_half_away smooth_l1 zeros_like ones_like",
)
_add_chains(
    "activations",
    "each activation within a chain",
    "relu leaky_relu elu selu silu gelu sigmoid softsign softplus",
)


@BLOCKS.add(x=IMAGES[1])
def options(b: B, x: T) -> T:
    """ops with options, scalars on either side, prelu and casts"""
    t, other = x * 1.5, _NARROWER.get(b.dtype, "float16")
    return (
        b.prelu(t, b.parameter("slopes", (x.shape[1],))),
        b.leaky_relu(b.elu(t, 0.25), 3.0),
        b.softplus(b.gelu(t, approximate="tanh"), 4.0, 1.5),
        b.clamp(t, -1, 2) - b.clamp(t, None, 0.5) * b.clamp(t, 0.25),
        2 - b.acosh(b.square(t) + 1.5),
        2**t / 3,
        b.cast(b.cast(t, other), b.dtype) * x,
    )


@BLOCKS.add(x=ROWS, y=Input(ROWS, between=(0.5, 2.0)), row=("width",))
def binary(b: B, x: T, y: T, row: T) -> T:
    """each arithmetic op of two tensors within a chain, with broadcasting"""
    s, t = x * 1.5, y + 0.25
    results = (
        *(b.add(s, row, alpha=-0.25), b.sub(row, t), s * row, s / t, t**s, b.remainder(s, t)),
        *(b.maximum(s, t), b.minimum(s, row), b.hypot(s, t), b.add_n([s, t, x])),
    )
    return [-result for result in results]


@BLOCKS.add(x=ROWS, mask=Input(ROWS, dtype="bool"), row=Input(("width",), dtype="bool"))
def bools(b: B, x: T, mask: T, row: T) -> T:
    """bool inputs and outputs, comparisons, logical ops and where"""
    whole, other = b.floor(x), b.logical_xor(mask, row)
    return (
        b.where(other, x * 2, whole) * mask,
        b.logical_and(whole == 0, other),
        b.logical_or(whole != -1, b.logical_not(other)),
        *(b.where(test, x, 0.5) for test in (whole < 0, whole <= 0, whole > 0, whole >= 0)),
        b.cast(b.cast(whole, "bool"), b.dtype) + x,
    )


@BLOCKS.add(x=IMAGES[1], row=("width",))
def views(b: B, x: T, row: T) -> T:
    """each fusable shape op within a chain"""
    flat = b.tanh(b.reshape(b.sin(x), (-1, x.shape[0])))
    spread = b.broadcast_like(b.exp(row), x) * x
    return (
        b.squeeze(b.unsqueeze(b.flatten(flat), 0) * 2, 0),
        b.slice_like(spread, x[:, :1, 1:]) + 1,
        b.sigmoid((x + 1)[:, ::-1, 1::2]) * b.unsqueeze(row[1::2], 0),
    )


@BLOCKS.add(number=(), row=("width",), image=IMAGES[2], six=(2, 1, "batch", 2, 1, "width"))
def ranks(b: B, *inputs: T) -> T:
    """one chain at the ranks 0, 1, 4 and 6, and across them"""
    number, row, image, six = (b.tanh(x * 2 + 1) for x in inputs)
    return number, row, image, six, b.sum(image * row * number, 1), six * number - row


@BLOCKS.add(x=ROWS, y=ROWS, z=ROWS)
def order(b: B, x: T, y: T, z: T) -> T:
    """inputs used in another order than they are given"""
    return (z - x) / (b.exp(y) + 1) - b.sin(x)


@BLOCKS.add(x=ROWS)
def cycle(b: B, x: T) -> T:
    """two branches that would form a cycle if they were merged"""
    left, right = b.sin(x) * 2, b.cos(x) + 1
    return left * b.softmax(right, -1) + 1, right - b.cumsum(left, 0) * 0.5


@BLOCKS.add(points=("batch", 3))
def product_sums(b: B, points: T) -> T:
    """a small matrix times many vectors, on either side, with a sum as each product's epilogue"""
    first, second = (b.parameter(name, (3, 3)) for name in ("first", "second"))
    columns, rows = b.linear(first, points), b.linear(points, second)
    return b.sum(b.square(columns), 0), b.sum(b.square(rows), 1)


@BLOCKS.add(x=ROWS)
def slices(b: B, x: T) -> T:
    """two offset slices of one tensor"""
    t = b.tanh(x)
    return t[:, 1:] - t[:, :-1] * 2


def _make_random_block(seed: int) -> Function:
    return lambda b, *inputs: random_graph(b, inputs, Random(seed), 16)


# Some other seeds give a gradient that is zero by construction, which no check can judge.
for _seed in (2, 3, 7):
    BLOCKS.add(f"random{_seed}", "a random graph", x=IMAGES[2], y=IMAGES[2], row=("width",))(
        _make_random_block(_seed)
    )
