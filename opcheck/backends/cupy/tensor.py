"""A strided view of device memory. Nothing here launches a kernel."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from opcheck.backends.cupy import device
from opcheck.core.arrays import Shape
from opcheck.core.dtypes import DTYPE_TABLE, FLOAT_DTYPES, NARROW_DTYPES

ITEMSIZES = {name: row.bits // 8 for name, row in DTYPE_TABLE.items()}


class Tensor:
    """A tensor of the backend `cupy`. Strides count elements, and may be zero or negative.

    memory: keeps the address valid. origin: for autograd, a node and which of its outputs this is.
    """

    __slots__ = ("address", "dtype", "memory", "on_host", "origin", "shape", "strides")

    def __init__(
        self, address: int, memory: object, dtype: str, shape: Shape, strides: Shape
    ) -> None:
        self.address, self.memory, self.dtype = address, memory, dtype
        self.shape, self.strides = shape, strides
        self.on_host = False
        self.origin: Any = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def order(self) -> Shape:
        return sort_axes(self.strides)

    def is_dense(self, order: Shape | None = None) -> bool:
        dense = dense_strides(self.shape, order)
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense, strict=True)
        )

    def strided(self, shape: Shape, strides: Shape, offset: int = 0) -> "Tensor":
        address = self.address + offset * ITEMSIZES[self.dtype]
        view = Tensor(address, self.memory, self.dtype, shape, strides)
        view.on_host = self.on_host
        return view

    def alias(self) -> "Tensor":
        return self.strided(self.shape, self.strides)

    def bits(self) -> "Tensor":
        """View the elements as integers, which a kernel moves unchanged."""
        return self.reinterpret(f"int{8 * self.itemsize}")

    def reinterpret(self, dtype: str) -> "Tensor":
        """View the elements' bits as another dtype of the same size."""
        view = self.alias()
        view.dtype = dtype
        return view

    def permute(self, axes: Sequence[int]) -> "Tensor":
        shape, strides = (tuple(own[axis] for axis in axes) for own in (self.shape, self.strides))
        return self.strided(shape, strides)

    def broadcast(self, shape: Shape) -> "Tensor":
        return self.strided(shape, broadcast_strides(self.shape, self.strides, shape))

    def along(self, axis: int, part: int | slice) -> "Tensor":
        return self[(*[slice(None)] * axis, part)]

    def __getitem__(self, index: int | slice | tuple[int | slice | None, ...] | None) -> "Tensor":
        shape, strides, offset, axis = [], [], 0, 0
        for part in index if isinstance(index, tuple) else (index,):
            if part is None:
                shape.append(1)
                strides.append(0)
                continue
            picked, stride = range(self.shape[axis])[part], self.strides[axis]
            if isinstance(picked, range):
                shape.append(len(picked))
                strides.append(stride * picked.step)
            offset += stride * (picked.start if isinstance(picked, range) else picked)
            axis += 1
        return self.strided((*shape, *self.shape[axis:]), (*strides, *self.strides[axis:]), offset)

    def try_view(self, shape: Shape) -> "Tensor | None":
        """Return a view in another shape, or None if that needs a copy."""
        strides = _find_view_strides(self.shape, self.strides, shape)
        return None if strides is None else self.strided(shape, strides)


def empty(shape: Shape, dtype: str, order: Shape | None = None) -> Tensor:
    """Allocate a dense tensor. order: its axes in memory, the slowest first."""
    address, memory = device.allocate(math.prod(shape) * ITEMSIZES[dtype])
    return Tensor(address, memory, dtype, shape, dense_strides(shape, order))


@lru_cache(maxsize=1024)
def sort_axes(strides: Shape) -> Shape:
    """Return the axes from the slowest to the fastest."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -(abs(strides[axis]) or math.inf)))


@lru_cache(maxsize=1024)
def dense_strides(shape: Shape, order: Shape | None = None) -> Shape:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = stride
        stride *= shape[axis] or 1
    return tuple(strides)


def broadcast_strides(shape: Shape, strides: Shape, target: Shape) -> Shape:
    if shape == target:
        return strides
    missing = len(target) - len(shape)
    if missing < 0 or any(n not in (1, m) for n, m in zip(shape, target[missing:], strict=True)):
        raise ValueError(f"the shape {shape} does not broadcast to {target}")
    return (*[0] * missing, *(0 if n == 1 else s for n, s in zip(shape, strides, strict=True)))


def get_compute_dtype(dtype: str) -> str:
    """Return the type in which kernels compute on tensors of this dtype."""
    if ITEMSIZES[dtype] >= 4:
        return dtype
    return "float32" if dtype in FLOAT_DTYPES + NARROW_DTYPES else "int32"


def _find_view_strides(shape: Shape, strides: Shape, target: Shape) -> Shape | None:
    if 0 in shape:
        return dense_strides(target)
    old = [(n, stride) for n, stride in zip(shape, strides, strict=True) if n != 1]
    found, left, stride = [], 1, 1
    for n in reversed(target):
        if left == 1 and n != 1:
            left, stride = old.pop()
        while left % n:
            size, outer = old.pop()
            if outer != stride * left:
                return None
            left *= size
        found.append(stride)
        left, stride = left // n, stride * n
    return tuple(reversed(found))
