"""Reverse-mode differentiation over arrays of lanes, and the primitives behind its operators."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from heapq import heappop, heappush
from itertools import count
from operator import itemgetter
from typing import Any, NamedTuple
from weakref import ref

import numpy as np

from opcheck.core.dtypes import Array, Shape, max_or_zero
from opcheck.reference.arithmetic import EXACT, Arithmetic

_arithmetic = ContextVar("arithmetic", default=EXACT)
_recording = ContextVar("recording", default=True)
_births = count()
_MOST_SERIAL_TERMS = 128
_NUMBERS = (int, float)
_EXACT_KINDS = (np.ndarray, np.bool_)
arithmetic, is_recording = _arithmetic.get, _recording.get


class Patch(NamedTuple):
    """A gradient for part of a tensor. Patches are joined once, not padded with zeros each."""

    where: tuple[Any, ...]
    gradient: "Var"


Vjp = Callable[["Var"], "Var | Patch"]


class Var:
    """A tensor. `lanes[0]` is its exact value; see `arithmetic` for the other lanes."""

    __slots__ = ("__weakref__", "arithmetic", "birth", "requires_grad", "samples", "shape", "vjps")
    __array_ufunc__ = None
    requires_grad: bool

    def __init__(
        self, samples: Array, *vjps: tuple["Var", Vjp], requires_grad: bool = False
    ) -> None:
        """Each pull maps this tensor's gradient to that of one operand."""
        self.samples, self.shape = samples, samples.shape[1:]
        self.vjps: list[tuple[Var, Vjp]] = []
        if _recording.get():
            for vjp in vjps:
                if vjp[0].requires_grad:
                    self.vjps.append(vjp)
                    requires_grad = True
        self.requires_grad = requires_grad
        if requires_grad:
            self.arithmetic, self.birth = arithmetic(), next(_births)

    @property
    def exact(self) -> Array:
        return self.samples[0, ...]

    @property
    def ndim(self) -> int:
        return self.samples.ndim - 1

    @property
    def integers(self) -> Array:
        return self.exact.astype(np.int64)

    def __neg__(self) -> "Var":
        return Var(-self.samples, (self, lambda g: -g))

    def __add__(self, other: "Value") -> "Var":
        return combine(np.add, self, as_var(other), lambda g: g, lambda g: g)

    def __sub__(self, other: "Value") -> "Var":
        return combine(np.subtract, self, as_var(other), lambda g: g, lambda g: -g)

    def __mul__(self, other: "Value") -> "Var":
        if isinstance(other, _NUMBERS) and other == 1:
            return self
        factor = as_var(other)
        return combine(np.multiply, self, factor, lambda g: g * factor, lambda g: g * self)

    def __truediv__(self, other: "Value") -> "Var":
        divisor = as_var(other)

        def to_divisor(g: Var) -> Var:
            return -g * (self / divisor / divisor)

        return combine(np.divide, self, divisor, lambda g: g / divisor, to_divisor, library=True)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: "Value") -> "Var":
        return as_var(other) - self

    def __rtruediv__(self, other: "Value") -> "Var":
        return as_var(other) / self

    def __matmul__(self, other: "Var") -> "Var":
        """A batched product of operands that have at least two axes."""
        rules = arithmetic()
        a, b = map(rules.round_matmul_operand, align(self, other))
        samples = rules.round_sum(
            a @ b, lambda: a[:1] ** 2 @ b[:1] ** 2, self.shape[-1], product=True
        )
        return Var(samples, (self, lambda g: g @ other.mT), (other, lambda g: self.mT @ g))

    def __getitem__(self, index: Any) -> "Var":
        where = (slice(None), *(index if isinstance(index, tuple) else (index,)))
        return Var(self.samples[where], (self, lambda g: Patch(where, g)))

    def reshape(self, *shape: int) -> "Var":
        samples = self.samples.reshape(len(self.samples), *shape)
        return Var(samples, (self, lambda g: g.reshape(*self.shape)))

    def moveaxis(self, source: int, target: int) -> "Var":
        samples = move_axis(self.samples, source % self.ndim + 1, target % self.ndim + 1)
        return Var(samples, (self, lambda g: g.moveaxis(target, source)))

    def permute(self, *axes: int) -> "Var":
        order = [axis % self.ndim for axis in axes]
        samples = self.samples.transpose(0, *(axis + 1 for axis in order))
        return Var(samples, (self, lambda g: g.permute(*np.argsort(order))))

    @property
    def mT(self) -> "Var":
        return Var(self.samples.swapaxes(-1, -2), (self, lambda g: g.mT))

    def broadcast_to(self, shape: Shape) -> "Var":
        samples = np.broadcast_to(_ranked(self.samples, len(shape)), (len(self.samples), *shape))
        return Var(samples, (self, lambda g: g))

    def axes(self, dim: int | Sequence[int] | None) -> tuple[int, ...]:
        """Axes counted from the front. As in PyTorch, a 0-d tensor answers to 0 and -1."""
        ndim = len(self.shape)
        if dim is None or ndim == 0:
            return tuple(range(ndim))
        return (dim % ndim,) if isinstance(dim, int) else tuple([axis % ndim for axis in dim])

    def count(self, dim: int | Sequence[int] | None) -> int:
        return math.prod(map(self.shape.__getitem__, self.axes(dim)))

    def sum(self, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> "Var":
        axes, terms, samples = tuple([a + 1 for a in self.axes(dim)]), self.count(dim), self.samples
        if terms != 1:
            add_up = partial(_added_up, axes=axes)
            samples = arithmetic().round_sum(
                add_up(samples), lambda: add_up(self.samples[:1] ** 2), terms
            )
        return Var(samples, (self, lambda g: g.broadcast_to(self.shape))).as_reduced(dim, keepdim)

    def as_reduced(self, dim: int | Sequence[int] | None, keepdim: bool) -> "Var":
        """A reduction's result, whose reduced axes still have size 1, in its final shape."""
        return self if keepdim else self.reshape(*self.exact.squeeze(self.axes(dim)).shape)


Value = Var | float | Array


def _added_up(x: Array, axes: Shape) -> Array:
    """NumPy adds pairwise only along memory. Added one by one, equal terms all round one way."""
    serial = [axis for axis in axes if x.strides[axis] != x.itemsize]
    while math.prod([x.shape[axis] for axis in serial]) > _MOST_SERIAL_TERMS:
        longest = max(serial, key=x.shape.__getitem__)
        terms = x.swapaxes(0, longest)
        half = len(terms) // 2
        pairs = terms[:half] + terms[half : 2 * half]
        if len(terms) % 2:
            pairs[0] += terms[-1]
        x = pairs.swapaxes(0, longest)
    total: Array = np.add.reduce(x, axis=axes, keepdims=True)
    return total


def as_var(value: Value) -> Var:
    """A Python number is a constant that kernels may round; an array is exact."""
    if isinstance(value, Var):
        return value
    samples = np.array(value, dtype=np.float64)[None]
    return Var(samples if isinstance(value, _EXACT_KINDS) else arithmetic().round_constant(samples))


def with_output_vjps(samples: Array, *vjps: tuple[Var, Callable[[Var, Var], Var]]) -> Var:
    """A tensor whose pulls also take the tensor itself, as textbook derivatives do."""

    def bound(vjp: Callable[[Var, Var], Var]) -> Vjp:
        return lambda g: vjp(g, itself())

    y = Var(samples, *[(x, bound(vjp)) for x, vjp in vjps])
    itself: Any = ref(y)  # a cycle would keep large arrays alive until a collection
    return y


def align(*operands: Var) -> list[Array]:
    """The operands' lanes at one rank, so that broadcasting leaves the lane axis in front."""
    ndim = max([len(operand.shape) for operand in operands])
    return [x.samples if len(x.shape) == ndim else _ranked(x.samples, ndim) for x in operands]


def combine(
    function: Callable[[Array, Array], Array],
    a: Var,
    b: Var,
    to_a: Vjp,
    to_b: Vjp,
    library: bool = False,
) -> Var:
    samples = (
        function(a.samples, b.samples) if len(a.shape) == len(b.shape) else function(*align(a, b))
    )
    return Var(arithmetic().store(samples, library), (a, to_a), (b, to_b))


def move_axis(samples: Array, source: int, target: int) -> Array:
    """`np.moveaxis` for axes counted from the front, without its slow checks."""
    order = list(range(samples.ndim))
    order.insert(target, order.pop(source))
    return samples.transpose(order)


@contextmanager
def using(rules: Arithmetic) -> Iterator[None]:
    """Compute under other arithmetic. The backward pass of what is computed follows it."""
    token = _arithmetic.set(rules)
    try:
        yield
    finally:
        _arithmetic.reset(token)


def backpropagate(
    seeds: Sequence[tuple[Var, Var]], inputs: Sequence[Var], differentiable: bool = False
) -> list[Var]:
    """The gradient of each input, given pairs of an output and its upstream gradient."""
    arriving: dict[Var, list[Var | Patch]] = {}
    queue: list[tuple[int, Var]] = []

    def send(node: Var, gradient: Var | Patch) -> None:
        if node in arriving:
            arriving[node].append(gradient)
        else:
            arriving[node] = [gradient]
            heappush(queue, (-node.birth, node))

    for output, upstream in seeds:
        if output.requires_grad:
            send(output, upstream)

    def walk_back() -> None:
        _recording.set(differentiable)
        while queue:
            _, node = heappop(queue)
            _arithmetic.set(node.arithmetic.backward)
            gradient = _joined(arriving.pop(node), node.shape)
            for operand, vjp in node.vjps:
                send(operand, _unbroadcast(vjp(gradient), operand.shape))
            if not node.vjps:
                found[node] = gradient

    found: dict[Var, Var] = {}
    copy_context().run(walk_back)
    return [found.get(node) or as_var(np.zeros(node.shape)) for node in inputs]


def _ranked(samples: Array, ndim: int) -> Array:
    missing = ndim + 1 - samples.ndim
    return samples[(slice(None),) + (None,) * missing] if missing else samples


def _unbroadcast(gradient: Var | Patch, shape: Shape) -> Var | Patch:
    if isinstance(gradient, Patch) or gradient.shape == shape:
        return gradient
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    return gradient.sum([i for i, n in enumerate(padded) if n == 1], keepdim=True).reshape(*shape)


def _joined(parts: list[Var | Patch], shape: Shape) -> Var:
    """Whole gradients add up one by one in the storage type, as autograd engines add them."""
    if len(parts) == 1 and isinstance(parts[0], Var):
        return parts[0]
    wholes = [part for part in parts if isinstance(part, Var)]
    if len(wholes) < len(parts):
        wholes.append(add_patches([part for part in parts if isinstance(part, Patch)], shape))
    return sum(wholes[1:], wholes[0])


def add_patches(patches: list[Patch], shape: Shape) -> Var:
    """The sum of the patches, each in its place among zeros."""
    samples = np.zeros((max(len(patch.gradient.samples) for patch in patches), *shape))
    hits = np.zeros((1, *shape))
    for where, gradient in patches:
        samples[where] += gradient.samples
        hits[where] += 1.0

    def squares() -> Array:
        total = np.zeros_like(hits)
        for where, gradient in patches:
            total[where] += gradient.samples[:1] ** 2
        return total

    samples = arithmetic().round_sum(samples, squares, hits) if max_or_zero(hits) > 1 else samples
    return Var(
        samples, *[(part, itemgetter(where[1:])) for where, part in patches if part.requires_grad]
    )
