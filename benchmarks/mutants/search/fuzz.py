"""Draws the sizes, options, values and views of one random call."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.call import Buffer
from opcheck.core.dtypes import FLOAT_DTYPES, numpy_dtype

Shape = tuple[int, ...]
_PATTERNS = "normal positive negative offset spread whole halves constant ramp sparse".split()  # noqa: SIM905
_SPECIALS = "nan inf -inf masked masked zeros outlier extremes extremes".split()  # noqa: SIM905
_VIEWS = "permuted permuted last padded stepped shifted expanded".split()  # noqa: SIM905
_ROUND = (2, 4, 8, 8, 16, 32, 64, 128)


class Fuzz:
    """The source of one call. An op's generator draws from it, and may set what follows.

    is_elementwise: each element is judged alone. is_exact: its outputs have no rounding to excuse
    a step. upstream_dtype: that of its outputs. in_float64: options that replace the call's own for
    the float64 answer. is_differentiable: it has gradients.
    """

    def __init__(self, seed: str, dtypes: Sequence[str], most_elements: int) -> None:
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(self.random.getrandbits(64))
        self.dtype = self.upstream_dtype = self.pick(*dtypes)
        self.elements = 16 * (most_elements / 16) ** self.random.random() ** 1.5
        self.has_gradients, self._is_round = self.chance(0.75), self.chance(0.35)
        self._views, self._patterns = self.pick(0, 0, 0.3, 0.7), self.pick(0, 0.3, 0.6, 1)
        self._specials, self._scales = self.pick(0, 0, 0.4, 0.9), self.pick(0, 0, 0.4, 1)
        self._options = self.pick(0.2, 0.5, 0.8)
        self.is_elementwise = self.is_exact = False
        self.is_differentiable = True
        self.in_float64: dict[str, Any] = {}
        self.change_gradient: Callable[[Array], Array] = lambda gradient: gradient
        self.notes: dict[int, str] = {}

    @property
    def wide(self) -> str:
        return "float64" if self.dtype == "float64" else "float32"

    def pick(self, *choices: Any) -> Any:
        return self.random.choice(choices)

    def chance(self, probability: float = 0.5) -> bool:
        return self.random.random() < probability

    def between(self, low: int, high: int) -> int:
        return self.random.randint(low, max(low, high))

    def up_to(self, high: float) -> int:
        """Log-uniform from 1."""
        return max(min(int((high + 1) ** self.random.random()), int(high)), 1)

    def options(self, **given: Any) -> dict[str, Any]:
        """Keep some. The others stay at the kernel's defaults."""
        return {name: value for name, value in given.items() if self.chance(self._options)}

    def axis(self, rank: int) -> int:
        return self.between(-max(rank, 1), max(rank, 1) - 1)

    def sizes(self, count: int, cost: float = 1, least: int = 1) -> Shape:
        """Lengths whose product is about the call's number of elements, over `cost`."""
        shares: Any = self.numbers.dirichlet([self.pick(0.3, 1, 4)] * count) if count else []
        sizes = [self._snap(max(self.elements / cost, 4) ** share) for share in shares]
        if sizes and not least and self.chance(0.03):
            sizes[self.axis(count)] = 0
        return tuple(max(n, least) for n in sizes)

    def shape(self, low: int = 0, high: int = 4, cost: float = 1, least: int = 0) -> Shape:
        rank = self.between(low, high) if self.chance(0.3) else self.between(max(low, 1), 3)
        return self.sizes(min(rank, high), cost, least)

    def _snap(self, size: float) -> int:
        if self.chance(0.25) and size > 3:
            return 2 ** round(math.log2(size)) + (0 if self._is_round else self.pick(-1, 0, 1))
        step = self.pick(*_ROUND) if self._is_round else 1
        while step > 2 * size:
            step //= 2
        return max(round(size / step), 1) * step

    def broadcast(self, shape: Shape) -> Shape:
        """A shape that broadcasts to this one."""
        if self.chance(0.6):
            return shape
        return tuple(1 if self.chance(0.4) else n for n in shape[self.between(0, len(shape)) :])

    def tensor(
        self,
        shape: Shape,
        domain: Callable[[Array], Array] = lambda x: x,
        dtype: str | None = None,
        learns: bool = True,
        is_state: bool = False,
        is_finite: bool = False,
        scale: float = 1,
    ) -> Buffer:
        """domain: maps any values to valid ones. is_state: the op writes it."""
        dtype = dtype or self.dtype
        pattern = self.pick(*_PATTERNS) if self.chance(self._patterns) else "normal"
        if self.chance(self._scales):
            decades = 4 if dtype == "float16" else self.pick(1, 2, 2, 6, 18, 36)
            scale *= 10 ** self.random.uniform(-decades, decades)
        if dtype not in FLOAT_DTYPES:
            scale = self.pick(1, 3, 100, 10**4, 2**26) if dtype.startswith("int") else 1
        values: Array
        values, note = self._draw(pattern, shape) * scale, f"{pattern} x {scale:.2g}"
        if dtype == "bool":
            values = values > 0
        elif (
            dtype in FLOAT_DTYPES and values.size and not is_finite and self.chance(self._specials)
        ):
            special = self.pick(*_SPECIALS)
            note += f" with {special}"
            self._plant(special, values, ml_dtypes.finfo(numpy_dtype(dtype)))
        return self.place(domain(values), dtype, learns and not is_state, is_state, note)

    def indices(self, shape: Shape, high: int, dtype: str = "int64", low: int = 0) -> Buffer:
        return self.place(self.integers(shape, high, low), dtype)

    def integers(self, shape: Shape, high: int, low: int = 0) -> Array:
        """From `low` to below `high`: all of them, or a few that repeat."""
        pool = self.numbers.integers(low, max(high, low + 1), self.up_to(8))
        if self.chance(0.3):
            return np.asarray(self.numbers.choice(pool, shape))
        return np.asarray(self.numbers.integers(low, max(high, low + 1), shape))

    def bounds(self, total: int, parts: int) -> Array:
        """Where each of some consecutive parts begins, and the last one ends."""
        return np.array([0, *sorted(self.between(0, total) for _ in range(parts - 1)), total])

    def place(
        self, values: Any, dtype: str, learns: bool = False, is_state: bool = False, note: str = ""
    ) -> Buffer:
        """Lay values out in memory. All of it is read back, since a mutant may write anywhere."""
        values, is_float = np.asarray(values), dtype in FLOAT_DTYPES
        view = self.pick(*_VIEWS) if values.size and self.chance(self._views) else "dense"
        if view == "expanded" and (is_state or not note):  # it would change the values
            view = "dense"
        order, strides = list(range(values.ndim)), [0] * values.ndim
        if view == "permuted":
            self.random.shuffle(order)
        elif view == "last" and values.ndim > 1:
            order.append(order.pop(1 if values.ndim > 2 else 0))
        size = self.pick(2, 3) if view == "stepped" else 1
        for axis in reversed(order):
            if not (view == "expanded" and self.chance()):
                strides[axis] = size
                size *= max(values.shape[axis], 1)
                size += self.pick(0, 1, 3, 8, 16) if view == "padded" else 0
        offset = self.pick(1, 2, 4, 8) if view == "shifted" else 0
        base = np.full(size + offset, np.nan if is_float else 1, numpy_dtype(dtype))
        learns = learns and is_float and self.has_gradients and self.chance(0.85)
        buffer = Buffer(base, values.shape, tuple(strides), offset, learns, is_state=True)
        buffer.write(values.astype(base.dtype))
        self.notes[id(base)] = " ".join(filter(None, [view, note]))
        return buffer

    def _draw(self, pattern: str, shape: Shape) -> Array:
        x = self.numbers.standard_normal(math.prod(shape))
        match pattern:
            case "positive" | "negative":
                x = (abs(x) + self.pick(0, 0.1, 1)) * (1 if pattern == "positive" else -1)
            case "offset":
                x += self.pick(-1, 1) * self.up_to(3000)
            case "spread":
                x *= 10 ** (self.numbers.uniform(-1, 1, x.size) * self.pick(1, 2, 4, 12))
            case "whole" | "halves":
                x = np.round(x * self.pick(1, 3, 20)) / (1 if pattern == "whole" else 2)
            case "constant":
                x[:] = self.pick(0, 1, -1, self.random.gauss(0, 2))
            case "ramp":
                x = np.sort(x) * self.pick(-1, 1) * self.up_to(100)
            case "sparse":
                x *= self.numbers.random(x.size) < self.pick(0.02, 0.5)
        return x.reshape(shape)

    def _plant(self, special: str, values: Array, limits: Any) -> None:
        if not values.ndim:
            return
        where = self.numbers.random(values.shape) < self.pick(0, 0, 0.05, 0.5)
        where.flat[self.pick(0, -1, self.between(0, values.size - 1))] = True
        if special == "masked":
            rows = np.moveaxis(values, self.pick(-1, self.axis(values.ndim)), 0)
            rows[:: self.pick(1, -1)][: self.between(0, len(rows) - 1)] = -np.inf
        elif special == "outlier":
            values[where] *= self.up_to(10**4)
        elif special == "extremes":
            ends = [float(x) for x in (limits.max, limits.tiny, limits.eps)]
            ends += [ends[0] / 3, ends[0] ** 0.5, ends[1] / 4, ends[1] ** 0.5, 1, 1 - ends[2]]
            values[where] = self.numbers.choice([*ends, *(-x for x in ends)], where.sum())
        else:
            values[where] = 0 if special == "zeros" else float(special)
