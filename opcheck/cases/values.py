"""Draws ordinary and hard values. Each pattern of hard values is aimed at one kind of fault.

The patterns that have no function of their own to describe them:

positive, negative: Draw values of one sign, whose sums grow.
broad, saturated: Scale ordinary values by 8, or by 1,000.
tiny, huge: Make the first operand so small or so large that its powers leave the type's range.
offset: Draw a mean far above the spread, so that a naive variance cancels.
flat, constant: Draw a spread of 0.003, or none, so that an epsilon matters.
ties: Draw few distinct values.
cancelling: Draw small whole numbers that cancel, so that sums are exact.
nan, signed_nan, inf: Plant NaN, NaNs of both signs, or both infinities among ordinary values.
nan_last: Put NaN into the last element.
unused_nan: Put NaN into every element that the answer does not depend on.
all_zeros, all_ones: Fill one operand with that number.
past_53_bits: Draw int64 values that float64 cannot hold.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from opcheck.cases.exact_sums import CANCELLING, Part, draw_cancelling
from opcheck.core.arrays import Array
from opcheck.core.case import ORDINARY, UPSTREAM, Case
from opcheck.core.dtypes import (
    ALL_DTYPES,
    DEFAULT_FLOATS,
    DEFAULT_NUMBERS,
    FLOAT_DTYPES,
    FORMATS,
    HALF_DTYPES,
    INDEX_DTYPES,
    INTEGER_DTYPES,
    numpy_dtype,
    to_float64,
)
from opcheck.core.operand import UNBOUNDED, Operand

# The values are ordinary, until `checks/unused.py` has asked the reference which are unused.
UNUSED_NAN = "unused_nan"
# `checks/long_integers.py` moves this bit of the drawn values past those that float64 holds.
PAST_53_BITS, HIGH_BIT = "past_53_bits", 30
# Squares of these leave float16's range but stay within that of each type's accumulator.
_LARGE = {"float16": 2.0**10, "bfloat16": 2.0**40, "float32": 2.0**40, "float64": 2.0**200}
# A mean this far above a spread of 1 leaves a few bits for the spread.
OFFSET = {"float16": 2.0**5, "bfloat16": 2.0**3, "float32": 2.0**11, "float64": 2.0**20}
# Past float32's exact integers, yet sums and products with a small number do not wrap.
_LARGE_INTEGER = {"int32": 2**25, "int64": 2**40}
# The reference holds integers in float64, so those of int64 stay well under 2**53.
_INTEGER_BITS = {"int32": 30, "int64": 50}


@dataclass(frozen=True)
class Draw:
    """The drawing of one operand. `position` counts the data operands before it."""

    operand: Operand
    dtype: str
    rng: Generator
    position: int = 0

    def ordinary(self) -> Array:
        """Draw values within the operand's domain that are aimed at no fault."""
        shape, (low, high) = self.operand.shape, self.operand.domain
        if self.dtype == "bool":
            return to_float64(self.rng.integers(0, 2, shape))
        if self.operand.coarse:
            return to_float64(self.rng.integers(-1, 2, shape))
        if self.operand.holds_indices:
            self.rng.integers(-9, 10, shape)  # Unused, but the data of stored ids depends on it.
            return to_float64(self.rng.integers(int(low), int(high) + 1, shape))
        # Quantised levels are made by `prepare`, after a draw of floats.
        is_quantised = self.operand.prepare and self.dtype not in INDEX_DTYPES
        if self.dtype in INTEGER_DTYPES and not is_quantised:
            return to_float64(self.rng.integers(int(max(low, -9)), int(min(high, 9)) + 1, shape))
        if math.isfinite(high):
            return self.rng.uniform(low, high, shape)
        if math.isfinite(low):
            return low + self.rng.lognormal(0, 1, shape) * self.operand.scale
        return self.rng.standard_normal(shape) * self.operand.scale


@dataclass(frozen=True)
class Pattern:
    """A way to draw hard values.

    elements: how many the data needs for the pattern to show.
    everywhere: it applies to operands of every role, and not only to data.
    goes_with: an op that declares all of these patterns gets this one too, from `standard` on.
    """

    fill: Callable[[Draw], Array]
    dtypes: tuple[str, ...] = DEFAULT_FLOATS
    elements: int = 0
    everywhere: bool = False
    goes_with: tuple[str, ...] = ()


def _draw_positive(draw: Draw) -> Array:
    return draw.rng.uniform(0.5, 1.5, draw.operand.shape) * draw.operand.scale


def _draw_negative(draw: Draw) -> Array:
    return -_draw_positive(draw) if draw.operand.domain == UNBOUNDED else draw.ordinary()


def _draw_large(draw: Draw) -> Array:
    """Draw huge values for the first operand alone, so that products still fit."""
    if draw.position:
        return draw.ordinary()
    if draw.dtype in INTEGER_DTYPES:
        limit = _LARGE_INTEGER[draw.dtype]
        return to_float64(draw.rng.integers(-limit, limit, draw.operand.shape))
    return (draw.ordinary() + draw.operand.scale) * _LARGE[draw.dtype]


def _draw_tiny(draw: Draw) -> Array:
    return draw.ordinary() / (1 if draw.position else _LARGE[draw.dtype])


def _draw_sunken(draw: Draw) -> Array:
    """Draw far below zero, to expose a maximum that starts at 0 or at a narrower type's least."""
    depth = _LARGE_INTEGER.get(draw.dtype) or (2**10 if draw.dtype == "float64" else 2**7)
    return draw.ordinary() - depth


def _draw_deep(draw: Draw) -> Array:
    """Draw below the numbers that kernels take for minus infinity, such as -1e4 and -5e4."""
    depth = {"float16": 56_000, "float64": 2**32}.get(draw.dtype, 2**17)
    return draw.ordinary() * max(depth * 4 * FORMATS[draw.dtype].unit, 1) - depth


def _draw_extremes(draw: Draw) -> Array:
    """Fill most of a tensor with one end of its type's range, at which running extremes start."""
    limits = np.iinfo(draw.dtype) if draw.dtype in INTEGER_DTYPES else None
    high = limits.max if limits else FORMATS[draw.dtype].largest
    low, shape = limits.min if limits else -high, draw.operand.shape
    ends = np.full(shape, float(low))
    ends[..., :1] = high if draw.rng.random() < 0.25 else low
    return np.where(draw.rng.random(shape) < 0.9, ends, float(low) / 2 if shape else ends)


def _draw_in_two_parts(draw: Draw) -> Array:
    return draw.rng.integers(-2, 3, draw.operand.shape) * 2.0**HIGH_BIT + draw.ordinary()


def _draw_zeros(draw: Draw) -> Array:
    """Put about one zero into each row. With two, a product's gradient would vanish."""
    values = draw.ordinary()
    if not (np.ndim(values) and values.size):
        return values * 0
    return np.where(np.abs(values) > np.abs(values).min(-1, keepdims=True), values, 0)


def _draw_zero_rows(draw: Draw) -> Array:
    """Zero the first and the last line along each axis, and the first index of the first axis."""
    values = np.array(draw.ordinary())
    if values.size < 2:
        return values * 0
    values[: len(values) > 1] = 0
    for axis in range(values.ndim) if values.ndim > 1 else ():
        np.moveaxis(values, axis, -1)[(-1,) * (values.ndim - 1)] = 0
    return values


def _draw_holes(draw: Draw) -> Array:
    """Put infinities into the first operand, and zeros, which a kernel may skip, into the rest."""
    if not draw.position:
        return _plant(math.inf, -math.inf)(draw)
    return np.where(draw.rng.random(draw.operand.shape) < 0.5, 0, draw.ordinary())


def _draw_late_nan(draw: Draw) -> Array:
    """Put a NaN into each operand but the first, whose NaN would hide the loss of a later one."""
    return _plant(math.nan)(draw) if draw.position else draw.ordinary()


def _draw_spoilt_upstream(draw: Draw) -> Array:
    """Put an infinity into the upstream gradient, to expose a product with a mask.

    It suits only ops with no parameters, since the upstream gradient is drawn in that role.
    """
    return _plant(math.inf)(draw) if draw.operand.role == "parameter" else draw.ordinary()


def _draw_ties(draw: Draw) -> Array:
    halves = 2 if draw.dtype in FLOAT_DTYPES else 1
    return np.clip(draw.rng.integers(-6, 7, draw.operand.shape) / halves, *draw.operand.domain)


def _draw_near(draw: Draw) -> Array:
    """Draw neighbouring numbers, which only a kernel with the type's full precision tells apart."""
    steps = draw.rng.integers(-2, 3, draw.operand.shape)
    if draw.dtype in INTEGER_DTYPES:
        return to_float64(_LARGE_INTEGER[draw.dtype] + steps)
    return 1.5 + steps * 2 * FORMATS[draw.dtype].unit


def _plant(*specials: float) -> Callable[[Draw], Array]:
    """Return a pattern that puts these special values at random places among ordinary ones."""

    def fill(draw: Draw) -> Array:
        values = np.array(draw.ordinary())
        if values.size:
            values.flat[draw.rng.integers(values.size, size=len(specials))] = specials
        return values

    return fill


def _draw_masked(draw: Draw) -> Array:
    """Put -inf into a block that leads along every axis, but leave each row a finite number."""
    values = np.array(draw.ordinary())
    values[tuple(slice(n * 3 // 4) for n in values.shape)] = -np.inf
    return values


def _draw_masked_tail(draw: Draw) -> Array:
    """Put -inf into a block that ends every axis, so that whole tiles follow a finite one."""
    return np.flip(_draw_masked(draw))


def _draw_broad_last(draw: Draw) -> Array:
    """Raise the last element along every axis. By chance, a long row's tail holds no maximum."""
    values = np.array(draw.ordinary())
    for axis in range(values.ndim):
        np.moveaxis(values, axis, 0)[-1:] += 2**7
    return values


def _draw_last_nan(draw: Draw) -> Array:
    values = np.array(draw.ordinary())
    values.flat[values.size - 1 :] = np.nan
    return values


def _draw_halves(draw: Draw) -> Array:
    """Make the first half of each row false, since kernels skip tiles that a mask leaves out."""
    shape = draw.operand.shape
    return to_float64(
        np.broadcast_to(np.arange(shape[-1]) >= shape[-1] // 2, shape) if shape else np.ones(())
    )


def _draw_few_unmasked(draw: Draw) -> Array:
    """Put -inf into all but three elements, so that whole rows are masked."""
    values = np.full(draw.operand.shape, -np.inf)
    if values.size:
        values.flat[draw.rng.integers(values.size, size=3)] = draw.rng.standard_normal(3)
    return values


def _draw_wide(draw: Draw) -> Array:
    """Draw both signs, with exponents over the type's whole range or, for half of them, near 0."""
    shape = draw.operand.shape
    signs = draw.rng.choice([-1, 1], shape)
    if draw.dtype in INTEGER_DTYPES:
        return np.floor(np.exp2(draw.rng.uniform(0, _INTEGER_BITS[draw.dtype], shape))) * signs
    form = FORMATS[draw.dtype]
    smallest = 2 * form.unit * form.tiny
    anywhere = draw.rng.uniform(math.log2(smallest), math.log2(form.largest), shape)
    exponent = np.where(draw.rng.random(shape) < 0.5, anywhere, draw.rng.uniform(-14, 10, shape))
    return np.exp2(exponent) * signs


def _draw_edges(draw: Draw) -> Array:
    """Lay out every special value, so that two operands meet in every pair of them."""
    form = FORMATS[draw.dtype]
    unit, overflow = form.unit, math.log(form.largest)
    magnitudes = [0, 2 * unit * form.tiny, form.tiny, unit, 0.5 - unit / 2, 0.5, 1 - unit, 1]
    magnitudes += [1 + 2 * unit, 1.5, math.pi / 2, 2, 2.5, 3, math.pi, overflow - 0.5]
    magnitudes += [overflow + 0.5, 0.5 / unit + 1, 2 * math.sqrt(form.largest), form.largest]
    edges = np.array([math.nan, math.inf, -math.inf, *magnitudes, *(-float(m) for m in magnitudes)])
    index = np.arange(draw.operand.size) // len(edges) ** (draw.position % 2)
    return edges[index % len(edges)].reshape(draw.operand.shape)


def _draw_cancelling(draw: Draw) -> Array:
    operand = draw.operand
    if operand.role == "constant" or any(map(math.isfinite, operand.domain)):
        return draw.ordinary()
    # The upstream gradient is drawn as a parameter with no data before it.
    first = Part.INPUT if operand.role == "data" else Part.UPSTREAM
    part = Part.WEIGHT if draw.position else first
    return draw_cancelling(operand.shape, part, draw.dtype, draw.rng)


def _draw_every(draw: Draw) -> Array:
    """Shuffle all finite values of a 16-bit type."""
    every = to_float64(np.arange(2**16, dtype=np.uint16).view(numpy_dtype(draw.dtype)))
    return np.resize(draw.rng.permutation(every[np.isfinite(every)]), draw.operand.shape)


PATTERNS = {
    ORDINARY: Pattern(Draw.ordinary, ALL_DTYPES),
    "positive": Pattern(_draw_positive, everywhere=True),
    "broad": Pattern(lambda draw: draw.ordinary() * 8, elements=256),
    "saturated": Pattern(lambda draw: draw.ordinary() * 1000, elements=64),
    "large": Pattern(_draw_large, DEFAULT_NUMBERS),
    "tiny": Pattern(_draw_tiny),
    "offset": Pattern(lambda draw: draw.ordinary() + OFFSET[draw.dtype], elements=256),
    "sunken": Pattern(_draw_sunken, DEFAULT_NUMBERS, elements=64),
    "flat": Pattern(lambda draw: draw.ordinary() * 0.003),
    "constant": Pattern(lambda draw: np.full(draw.operand.shape, draw.rng.uniform(0.5, 1.5))),
    "ties": Pattern(_draw_ties, DEFAULT_NUMBERS, elements=128),
    "near": Pattern(_draw_near, DEFAULT_NUMBERS, elements=64),
    CANCELLING: Pattern(_draw_cancelling, everywhere=True),
    "nan": Pattern(_plant(math.nan)),
    # On x86, 0/0 has its sign bit set, which a sort by bits takes for the least of all.
    "signed_nan": Pattern(_plant(math.nan, -math.nan, -math.nan)),
    "late_nan": Pattern(_draw_late_nan),
    "inf": Pattern(_plant(math.inf, -math.inf)),
    "spoilt_upstream": Pattern(_draw_spoilt_upstream, everywhere=True),
    "holes": Pattern(_draw_holes),
    "masked": Pattern(_draw_masked),
    "few_unmasked": Pattern(_draw_few_unmasked, goes_with=("masked", "offset")),
    "wide": Pattern(_draw_wide, DEFAULT_NUMBERS, elements=2048),
    "edges": Pattern(_draw_edges, elements=2048),
    "every": Pattern(_draw_every, HALF_DTYPES, elements=2**16),
    "zeros": Pattern(_draw_zeros),
    "zero_rows": Pattern(_draw_zero_rows),
    "all_zeros": Pattern(lambda draw: np.zeros(draw.operand.shape), ALL_DTYPES),
    "all_ones": Pattern(lambda draw: np.ones(draw.operand.shape), ALL_DTYPES),
    "halves": Pattern(_draw_halves, ("bool",)),
    "masked_tail": Pattern(_draw_masked_tail, goes_with=("masked",)),
    "broad_last": Pattern(_draw_broad_last, DEFAULT_NUMBERS, goes_with=("sunken",)),
    "nan_last": Pattern(_draw_last_nan, goes_with=("nan",)),
    "negative": Pattern(_draw_negative, goes_with=("positive", "nan")),
    # Squares still fit float32, and the cube of a reciprocal root does not.
    "huge": Pattern(
        lambda draw: _draw_large(draw) * 2 ** (8 * (not draw.position)),
        ("float32", "bfloat16"),
        goes_with=("large", "flat"),
    ),
    "deep": Pattern(_draw_deep, goes_with=("sunken", "offset")),
    "extremes": Pattern(_draw_extremes, (*DEFAULT_FLOATS, "int32"), goes_with=("ties", "masked")),
    PAST_53_BITS: Pattern(_draw_in_two_parts, ("int64",)),
    UNUSED_NAN: Pattern(Draw.ordinary, goes_with=("nan",)),
}
_ZEROS = ("zeros", "zero_rows", "all_zeros")
# Patterns give these to the first data operand, or to all at once, where one hides the others.
_SIZES, _NONFINITE = ("large", "tiny"), ("nan", "inf")


def list_lone_patterns(case: Case, declared: Collection[str]) -> Iterator[str]:
    """Yield the patterns that one argument of the case may have alone, as in "zeros.weight"."""
    for name, operand in case.operands.items():
        if operand.dtype == "bool" and not operand.prepare:
            yield from (f"{values}.{name}" for values in ("all_zeros", "all_ones", "halves"))
    if case.dtype not in DEFAULT_FLOATS:
        return
    own = {n.partition(".")[0]: x for n, x in case.operands.items() if x.dtype is None}
    data = [name for name, operand in own.items() if operand.role == "data"]
    for name, operand in own.items():
        if operand.prepare:
            continue
        if operand.domain == UNBOUNDED or (operand.is_state and operand.domain[0] == 0):
            yield from (f"{values}.{name}" for values in _ZEROS)
        if operand.domain != UNBOUNDED or name in data[:1]:
            continue
        # References say what NaN and infinity may do only in data.
        suited = [*_SIZES, *_NONFINITE] if name in data else _SIZES * (operand.role == "parameter")
        yield from (f"{values}.{name}" for values in suited if values in declared)
    if case.grad_operands:
        # Loss scaling makes an upstream gradient large, and a mean over a batch makes it tiny.
        scaled = ("large", "tiny") * (case.dtype != "float16")
        yield from (f"{values}.{UPSTREAM}" for values in ("zero_rows", *scaled))


def draw_values(draw: Draw, pattern_name: str, argument: str = "") -> Array:
    """Return the float64 values of an operand, which belongs to `argument`, under a pattern."""
    pattern_name, _, alone = pattern_name.partition(".")
    pattern, operand = PATTERNS[pattern_name], draw.operand
    hard = alone == argument if alone else operand.role == "data" or pattern.everywhere
    hard &= draw.dtype in pattern.dtypes
    draw = replace(draw, position=0) if alone else draw
    values = to_float64(pattern.fill(draw) if hard else draw.ordinary())
    return to_float64(operand.prepare(values, draw.rng)) if operand.prepare else values
