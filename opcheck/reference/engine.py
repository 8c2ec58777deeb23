"""The reference's tensor, its operators, and reverse-mode differentiation over them."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from heapq import heappop, heappush
from itertools import count
from operator import itemgetter
from typing import Any, NamedTuple
from weakref import ref

import numpy as np

from opcheck.core.arrays import Array, Shape, get_device
from opcheck.core.dtypes import max_or_zero
from opcheck.reference.arithmetic import EXACT, Arithmetic

Dims = int | Sequence[int] | None

_arithmetic = ContextVar("arithmetic", default=EXACT)
_recording = ContextVar("recording", default=True)
_creation_order = count()
_MAX_SERIAL_TERMS = 128
_NUMBERS = (int, float)
_ARRAYS = (np.ndarray, np.bool_)
arithmetic, is_recording = _arithmetic.get, _recording.get


class Patch(NamedTuple):
    """A gradient for part of a tensor. Patches are added up at once, without padding each."""

    where: tuple[Any, ...]
    gradient: "Var"


# A vector-Jacobian product: maps a result's gradient to that of one operand.
Vjp = Callable[["Var"], "Var | Patch"]


class Var:
    """A tensor. `samples[0]` is its exact value, and the rest are its noise samples."""

    __slots__ = ("__weakref__", "arithmetic", "order", "requires_grad", "samples", "shape", "vjps")
    __array_ufunc__ = None
    requires_grad: bool

    def __init__(
        self, samples: Array, *vjps: tuple["Var", Vjp], requires_grad: bool = False
    ) -> None:
        self.samples, self.shape = samples, samples.shape[1:]
        self.vjps: list[tuple[Var, Vjp]] = []
        if _recording.get():
            for vjp in vjps:
                if vjp[0].requires_grad:
                    self.vjps.append(vjp)
                    requires_grad = True
        self.requires_grad = requires_grad
        if requires_grad:
            self.arithmetic, self.order = arithmetic(), next(_creation_order)

    @property
    def exact(self) -> Array:
        return self.samples[0, ...]

    @property
    def ndim(self) -> int:
        return self.samples.ndim - 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def integers(self) -> Array:
        return self.exact.astype(np.int64)

    def with_samples(self, samples: Array) -> "Var":
        """Return a tensor with other values, whose gradient passes through to this one."""
        return Var(samples, (self, lambda g: g))

    def collect(self, parts: list["Var | Patch"]) -> "Var":
        """Return this tensor's gradient, given those that have arrived from its uses."""
        return _accumulate(parts, self.shape)

    def __neg__(self) -> "Var":
        return Var(-self.samples, (self, lambda g: -g))

    def __add__(self, other: "Value") -> "Var":
        return combine(np.add, self, as_var(other), lambda g: g, lambda g: g)

    def __sub__(self, other: "Value") -> "Var":
        return combine(np.subtract, self, as_var(other), lambda g: g, lambda g: -g)

    def __mul__(self, other: "Value") -> "Var":
        if isinstance(other, _NUMBERS) and other == 1:
            return self
        factor = _as_factor(other)
        return combine(np.multiply, self, factor, lambda g: g * factor, lambda g: g * self)

    def __truediv__(self, other: "Value") -> "Var":
        divisor = _as_factor(other, divides=True)

        def divisor_vjp(g: Var) -> Var:
            return -g * (self / divisor / divisor)

        return combine(np.divide, self, divisor, lambda g: g / divisor, divisor_vjp, library=True)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: "Value") -> "Var":
        return as_var(other) - self

    def __rtruediv__(self, other: "Value") -> "Var":
        return as_var(other) / self

    def __matmul__(self, other: "Var") -> "Var":
        """Multiply batches of matrices. Both operands have at least two axes."""
        rounding = arithmetic()
        a, b = (rounding.round_matmul_operand(rounding.requantise(x)) for x in align(self, other))
        samples = rounding.round_sum(
            a @ b, lambda: a[:1] ** 2 @ b[:1] ** 2, self.shape[-1], product=True
        )
        return Var(samples, (self, lambda g: g @ other.mT), (other, lambda g: self.mT @ g))

    def __getitem__(self, index: Any) -> "Var":
        where = (slice(None), *(index if isinstance(index, tuple) else (index,)))
        return Var(self.samples[where], (self, lambda g: Patch(where, g)))

    def reshape(self, *shape: int) -> "Var":
        samples = self.samples.reshape(len(self.samples), *shape)
        return Var(samples, (self, lambda g: g.reshape(*self.shape)))

    def flatten(self) -> "Var":
        return self.reshape(self.size)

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
        samples = np.broadcast_to(_pad_rank(self.samples, len(shape)), (len(self.samples), *shape))
        return Var(samples, (self, lambda g: g))

    def axes(self, dim: Dims) -> tuple[int, ...]:
        """Return `dim` as non-negative axes. As in PyTorch, a 0-d tensor accepts 0 and -1."""
        ndim = len(self.shape)
        if dim is None or ndim == 0:
            return tuple(range(ndim))
        return (dim % ndim,) if isinstance(dim, int) else tuple([axis % ndim for axis in dim])

    def sample_axes(self, dim: Dims) -> tuple[int, ...]:
        """Return `dim` as axes of `samples`."""
        return tuple([axis + 1 for axis in self.axes(dim)])

    def count(self, dim: Dims) -> int:
        """Return how many elements a reduction along `dim` combines."""
        return math.prod(map(self.shape.__getitem__, self.axes(dim)))

    def sum(self, dim: Dims = None, keepdim: bool = False) -> "Var":
        axes, terms, samples = self.sample_axes(dim), self.count(dim), self.samples
        if terms != 1:
            total = _sum_pairwise(samples, axes)
            samples = arithmetic().round_sum(
                total, lambda: _sum_pairwise(self.samples[:1] ** 2, axes), terms
            )
        return Var(samples, (self, lambda g: g.broadcast_to(self.shape))).as_reduced(dim, keepdim)

    def mean(self, dim: Dims = None, keepdim: bool = False) -> "Var":
        return self.sum(dim, keepdim) / self.count(dim)

    def as_reduced(self, dim: Dims, keepdim: bool) -> "Var":
        """Drop the size-1 axes that a reduction along `dim` has left, unless `keepdim`."""
        return self if keepdim else self.reshape(*self.exact.squeeze(self.axes(dim)).shape)


Value = Var | float | Array


def _sum_pairwise(x: Array, axes: Shape) -> Array:
    """Sum pairwise along any axis. NumPy's own sums along strided axes drift on equal terms."""
    if get_device(x):  # PyTorch adds in a tree along every axis
        return x.sum(axes, keepdims=True)
    serial = [axis for axis in axes if x.strides[axis] != x.itemsize]
    while math.prod([x.shape[axis] for axis in serial]) > _MAX_SERIAL_TERMS:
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
    """Wrap a constant. Kernels may round a Python number, while an array counts as exact."""
    if isinstance(value, Var):
        return value
    samples = np.array(value, dtype=np.float64)[None]
    return Var(samples if isinstance(value, _ARRAYS) else arithmetic().round_constant(samples))


def _as_factor(value: Value, divides: bool = False) -> Var:
    if not isinstance(value, _NUMBERS):
        return as_var(value)
    return Var(arithmetic().round_factor(np.array([value], dtype=np.float64), divides))


def with_output_vjps(samples: Array, *vjps: tuple[Var, Callable[[Var, Var], Var]]) -> Var:
    """Make a tensor whose VJPs also receive the tensor itself, as textbook derivatives do."""

    def bind(vjp: Callable[[Var, Var], Var]) -> Vjp:
        return lambda g: vjp(g, itself())

    y = Var(samples, *[(x, bind(vjp)) for x, vjp in vjps])
    itself: Any = ref(y)  # a cycle would keep large arrays alive until a collection
    return y


def detach(x: Var) -> Var:
    return Var(x.samples)


def map_gradient(x: Var, change: Callable[[Var], Var]) -> Var:
    """Return `x` unchanged, and pass its gradient through `change`."""
    return Var(x.samples, (x, change))


def scale_exactly(x: Var, factor: Var) -> Var:
    """Multiply by a constant without rounding, as by a mask or a sign."""
    return Var(np.multiply(*align(x, factor)), (x, lambda g: scale_exactly(g, factor)))


def align(*operands: Var) -> list[Array]:
    """Return the operands' samples at one rank, so that they broadcast behind the sample axis."""
    ndim = max([len(operand.shape) for operand in operands])
    return [x.samples if len(x.shape) == ndim else _pad_rank(x.samples, ndim) for x in operands]


def combine(ufunc: np.ufunc, a: Var, b: Var, vjp_a: Vjp, vjp_b: Vjp, library: bool = False) -> Var:
    """Apply a binary function element by element, and round its result."""
    samples = ufunc(a.samples, b.samples) if len(a.shape) == len(b.shape) else ufunc(*align(a, b))
    return Var(arithmetic().store(samples, library, overwrite=True), (a, vjp_a), (b, vjp_b))


def move_axis(samples: Array, source: int, target: int) -> Array:
    """Move an axis as `np.moveaxis` does, without its slow checks. No axis may be negative."""
    order = list(range(samples.ndim))
    order.insert(target, order.pop(source))
    return samples.transpose(order)


@contextmanager
def using(rounding: Arithmetic) -> Iterator[None]:
    """Compute with another arithmetic, which the backward pass of these steps then uses too."""
    token = _arithmetic.set(rounding)
    try:
        yield
    finally:
        _arithmetic.reset(token)


def backpropagate(
    seeds: Sequence[tuple[Var, Var]], inputs: Sequence[Var], differentiable: bool = False
) -> list[Var]:
    """Return the gradient of each input, given pairs of an output and its upstream gradient."""
    arriving: dict[Var, list[Var | Patch]] = {}
    queue: list[tuple[int, Var]] = []

    def send(node: Var, gradient: Var | Patch) -> None:
        if node in arriving:
            arriving[node].append(gradient)
        else:
            arriving[node] = [gradient]
            heappush(queue, (-node.order, node))

    for output, upstream in seeds:
        if output.requires_grad:
            send(output, upstream)

    def walk_back() -> None:
        _recording.set(differentiable)
        while queue:
            _, node = heappop(queue)
            _arithmetic.set(node.arithmetic.backward)
            gradient = node.collect(arriving.pop(node))
            for operand, vjp in node.vjps:
                send(operand, _unbroadcast(vjp(gradient), operand.shape))
            if not node.vjps:
                found[node] = gradient

    found: dict[Var, Var] = {}
    copy_context().run(walk_back)
    return [found.get(node) or as_var(np.zeros(node.shape)) for node in inputs]


def _pad_rank(samples: Array, ndim: int) -> Array:
    missing = ndim + 1 - samples.ndim
    return samples[(slice(None),) + (None,) * missing] if missing else samples


def _unbroadcast(gradient: Var | Patch, shape: Shape) -> Var | Patch:
    if isinstance(gradient, Patch) or gradient.shape == shape:
        return gradient
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    return gradient.sum([i for i, n in enumerate(padded) if n == 1], keepdim=True).reshape(*shape)


def _accumulate(parts: list[Var | Patch], shape: Shape) -> Var:
    """Add a tensor's gradients one by one in the storage type, as autograd engines do."""
    if len(parts) == 1 and isinstance(parts[0], Var):
        return parts[0]
    wholes = [part for part in parts if isinstance(part, Var)]
    if len(wholes) < len(parts):
        wholes.append(add_patches([part for part in parts if isinstance(part, Patch)], shape))
    return sum(wholes[1:], wholes[0])


def add_patches(patches: list[Patch], shape: Shape) -> Var:
    """Add the patches into a tensor of zeros."""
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
    return Var(samples, *[(part, itemgetter(at[1:])) for at, part in patches if part.requires_grad])
