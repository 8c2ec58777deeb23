"""A PyTorch tensor that behaves as a NumPy array."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from opcheck.core.arrays import HOST_PIECE, Array, DeviceArray, Shape, split_into_pieces
from opcheck.core.checksums import track
from opcheck.core.dtypes import get_dtype_name, numpy_dtype
from opcheck.core.torch.functions import FUNCTIONS, GIVE_FLOATS, TAKE_NUMBERS, UFUNCS
from opcheck.core.torch.fusion import run_fused

BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_EXPONENT_BITS = {4: 0xFF << 23, 8: 0x7FF << 52}
# Enough work for a kernel to hide the cost of its launch.
_GPU_PIECE = 2**24
_REDUCTIONS = {"add": "sum", "maximum": "max", "minimum": "min"}


@dataclass(frozen=True)
class TorchDevice:
    """The `Device` whose arrays are PyTorch's tensors. It may be the CPU."""

    device: torch.device

    def __str__(self) -> str:
        return str(self.device)

    @property
    def piece_size(self) -> int:
        return HOST_PIECE if self.device.type == "cpu" else _GPU_PIECE

    def put(self, values: Array) -> Array:
        return wrap(to_tensor(values).to(self.device))

    def draw_normal(self, shape: Shape, dtype: DTypeLike, seed: int) -> Array:
        return self._draw(torch.randn, shape, dtype, seed)

    def draw_uniform(self, shape: Shape, dtype: DTypeLike, seed: int) -> Array:
        return self._draw(torch.rand, shape, dtype, seed)

    def _draw(
        self, draw: Callable[..., Tensor], shape: Shape, dtype: DTypeLike, seed: int
    ) -> Array:
        generator = torch.Generator(self.device).manual_seed(seed)
        return wrap(draw(shape, generator=generator, dtype=torch_dtype(dtype), device=self.device))


def wrap(tensor: Tensor) -> Array:
    """Return an array that shares the tensor's memory."""
    array: Any = TorchArray(tensor)
    return array


def to_tensor(values: Array) -> Tensor:
    """Return the tensor behind an array. That of a NumPy array lies on the CPU."""
    if isinstance(values, TorchArray):
        return values.tensor
    values = np.asarray(values)
    if not values.flags.writeable or min(values.strides, default=0) < 0:
        values = values.copy()
    # PyTorch converts none of ml_dtypes' types, so the bits travel as integers.
    return torch.from_numpy(values.view(f"i{values.itemsize}")).view(torch_dtype(values.dtype))


def torch_dtype(dtype: DTypeLike) -> torch.dtype:
    named = numpy_dtype(dtype) if isinstance(dtype, str) else np.dtype(dtype)
    found: torch.dtype = getattr(torch, get_dtype_name(named))
    return found


@cache
def _find_numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return numpy_dtype(str(dtype).removeprefix("torch."))


def _make_method(name: str) -> Any:
    return lambda self, *args, **kwargs: self._apply(name, (self, *args), kwargs)


class TorchArray(DeviceArray):
    """Has the part of NumPy's interface that opcheck uses. See `functions` for the list.

    It differs from NumPy in one way: floats of the host, like Python's, never widen a float32
    array. As in NumPy, a reduction to one number gives a scalar on the host.
    """

    __slots__ = ("__weakref__", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        track(self)

    def __repr__(self) -> str:
        return f"<{self.dtype} {list(self.shape)} on {self.tensor.device}>"

    @property
    def device(self) -> TorchDevice:
        return TorchDevice(self.tensor.device)

    @property
    def shape(self) -> Shape:
        return tuple(self.tensor.shape)

    @property
    def strides(self) -> Shape:
        return tuple(stride * self.itemsize for stride in self.tensor.stride())

    @property
    def ndim(self) -> int:
        return self.tensor.ndim

    @property
    def size(self) -> int:
        return self.tensor.numel()

    @property
    def dtype(self) -> np.dtype[Any]:
        return _find_numpy_dtype(self.tensor.dtype)

    @property
    def itemsize(self) -> int:
        return self.tensor.itemsize

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __float__(self) -> float:
        return float(self.tensor)

    def item(self, index: int | None = None) -> Any:
        return self.tensor[() if index is None else np.unravel_index(index, self.shape)].item()

    def tolist(self) -> Any:
        return self.tensor.tolist()

    def to_host(self) -> Array:
        return self.tensor.view(BITS[self.itemsize]).cpu().numpy().view(self.dtype)

    # Views and copies

    def __getitem__(self, index: Any) -> Any:
        found = self.tensor[self._convert(index)]
        has_ellipsis = any(i is ... for i in (index if isinstance(index, tuple) else [index]))
        return TorchArray(found) if has_ellipsis else _wrap_result(found)

    def __setitem__(self, index: Any, values: Any) -> None:
        values = self._convert(values)
        if isinstance(values, Tensor):
            values = values.to(self.tensor.dtype)
        self.tensor[self._convert(index)] = values

    def reshape(self, *shape: Any) -> Array:
        return wrap(self.tensor.reshape(*shape or [()]))

    def ravel(self) -> Array:
        return self.reshape(-1)

    def flatten(self) -> Array:
        return self.copy().ravel()

    def squeeze(self, axes: Shape) -> Array:
        return wrap(self.tensor.squeeze(axes))

    def transpose(self, *order: Any) -> Array:
        return wrap(self.tensor.permute(*order))

    def swapaxes(self, first: int, second: int) -> Array:
        return wrap(self.tensor.swapaxes(first, second))

    def as_strided(self, shape: Shape, strides: Shape, offset: int) -> Array:
        """View a flat array. The strides and the offset count elements."""
        return wrap(self.tensor.as_strided(shape, strides, self.tensor.storage_offset() + offset))

    def view(self, dtype: DTypeLike) -> Array:
        return wrap(self.tensor.view(torch_dtype(dtype)))

    def copy(self) -> Array:
        return wrap(self.tensor.clone(memory_format=torch.contiguous_format))

    def astype(self, dtype: DTypeLike, copy: bool = True) -> Array:
        return wrap(self.tensor.to(torch_dtype(dtype), copy=copy))

    # Arithmetic

    def max_magnitude(self) -> float:
        least, most = torch.aminmax(self.tensor) if self.size else (0.0, 0.0)
        return float(np.maximum(-float(least), float(most)))

    def binade(self) -> Array:
        bits = self.tensor.view(BITS[self.itemsize]) & _EXPONENT_BITS[self.itemsize]
        return wrap(bits.view(self.tensor.dtype))

    def run_elementwise(self, function: Callable[..., Array], args: tuple[Any, ...]) -> Array:
        shape = np.broadcast_shapes(*(x.shape for x in args if isinstance(x, _ARRAYS)))
        # One number from the host stays a scalar, which costs no memory traffic.
        converted = [np.float64(x.item()) if _is_one_number(x) else x for x in args]
        places = [n for n, x in enumerate(converted) if isinstance(x, _ARRAYS)]
        tensors = self._convert_operands([converted[n] for n in places], as_floats=True)
        rank = len(shape)
        tensors = [x if x.ndim == rank else x[(None,) * (rank - x.ndim)] for x in tensors]

        def fill_in(values: Iterable[Any]) -> list[Any]:
            by_place = dict(zip(places, values, strict=True))
            return [by_place.get(n, x) for n, x in enumerate(converted)]

        if self.tensor.is_cuda:
            return wrap(run_fused(function, fill_in(tensors)))
        result = self.tensor.new_empty(shape, dtype=_find_float_dtype(tensors))
        for piece in split_into_pieces(shape, self.device.piece_size):
            parts = [x[_skip_broadcast_axes(piece, x.shape)] for x in tensors] if piece else tensors
            result[piece] = to_tensor(function(*fill_in(map(TorchArray, parts))))
        return wrap(result)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any
    ) -> Any:
        name = ufunc.__name__
        if method == "reduce":
            return self._apply(_REDUCTIONS[name], inputs, {"axis": 0} | options)
        if method != "__call__" or options or name not in UFUNCS:
            return NotImplemented
        operands = self._convert_operands(inputs, name in GIVE_FLOATS)
        takes_number = name in TAKE_NUMBERS and type(inputs[1]) in (int, float, np.float64)
        if takes_number and operands[1].dtype == operands[0].dtype:
            operands[1] = inputs[1] if type(inputs[1]) is int else float(inputs[1])
        if out is None:
            return TorchArray(UFUNCS[name](*operands))
        if isinstance(out[0], TorchArray):
            UFUNCS[name](*operands, out=out[0].tensor)
            return out[0]
        return TorchArray(UFUNCS[name](*operands))  # `host += device` gives a new array

    def __array_function__(
        self, function: Callable[..., Any], types: object, args: Any, kwargs: Any
    ) -> Any:
        name = function.__name__
        if name == "where":
            mask = torch.as_tensor(self._convert(args[0]), device=self.tensor.device)
            first, second = self._convert_operands(args[1:])
            return TorchArray(torch.where(mask.bool(), first, second))
        if name in ("zeros", "ones", "empty", "full", "arange", "asarray", "array"):  # by `like=`
            return self._create(function, *args, **kwargs)
        if name not in FUNCTIONS:
            return NotImplemented
        return self._apply(name, args, kwargs)

    sum, mean, prod, dot, clip = map(_make_method, ("sum", "mean", "prod", "dot", "clip"))
    any, all, max, min, take = map(_make_method, ("any", "all", "max", "min", "take"))
    argmax, argmin, cumsum = map(_make_method, ("argmax", "argmin", "cumsum"))

    def compress(self, mask: Array, axis: int) -> Any:
        return self._apply("compress", (mask, self, axis), {})

    def _apply(self, name: str, args: Any, kwargs: Any) -> Any:
        options = {k: torch_dtype(v) if k == "dtype" else v for k, v in kwargs.items()}
        found = FUNCTIONS[name](*self._convert(args), **options)
        if isinstance(found, tuple):
            return list(map(TorchArray, found))
        if not isinstance(found, Tensor):
            return found
        return TorchArray(found) if name.endswith(("_like", "_to")) else _wrap_result(found)

    def _create(self, function: Callable[..., Any], first: Any, *args: Any, **kwargs: Any) -> Any:
        name, device = function.__name__, self.tensor.device
        if name in ("asarray", "array"):
            is_own = isinstance(first, TorchArray)
            made = self.device.put(first if is_own else np.asarray(first))
            dtype = args[0] if args else kwargs.get("dtype") or made.dtype
            return made.astype(dtype, copy=name == "array")
        if name == "arange":
            return TorchArray(torch.arange(first, *args, device=device))
        one = function((), *args, **kwargs)  # NumPy's own choice of dtype
        tensor = torch.empty(first, dtype=torch_dtype(one.dtype), device=device)
        return TorchArray(tensor if name == "empty" else tensor.fill_(one.item()))

    def _convert(self, value: Any) -> Any:
        """Replace the arrays in an argument or an index by tensors on this array's device."""
        if isinstance(value, tuple | list):
            return type(value)(map(self._convert, value))
        if isinstance(value, TorchArray):
            return value.tensor.to(self.tensor.device)
        if isinstance(value, np.ndarray):
            return to_tensor(value).to(self.tensor.device, non_blocking=True)
        return value.item() if isinstance(value, np.generic) else value

    def _convert_operands(self, operands: Any, as_floats: bool = False) -> list[Any]:
        """Return the operands of an elementwise function as tensors, the floats in one dtype."""
        own = [x.tensor for x in operands if isinstance(x, TorchArray)]
        if len(own) == len(operands) and own[0].is_floating_point():
            dtype = own[0].dtype
            if all(x.dtype is dtype for x in own):  # as in most calls
                return own
        floats = _find_float_dtype(own)

        def convert(x: Any) -> Tensor:
            if isinstance(x, TorchArray):
                tensor = x.tensor
                return tensor.to(floats) if as_floats or tensor.is_floating_point() else tensor
            host = to_tensor(x)
            if as_floats or host.is_floating_point() or any(y.is_floating_point() for y in own):
                host = host if host.dtype is torch.bool else host.to(floats)
            elif type(x) is int and own and own[0].dtype is not torch.bool:
                host = host.to(own[0].dtype)
            return host.to(self.tensor.device, non_blocking=True)

        return list(map(convert, operands))


_ARRAYS = (np.ndarray, TorchArray)


def _is_one_number(x: object) -> bool:
    return isinstance(x, np.ndarray | np.generic) and x.size == 1


def _find_float_dtype(tensors: list[Tensor]) -> torch.dtype:
    dtypes = [x.dtype for x in tensors if x.is_floating_point()]
    return reduce(torch.promote_types, dtypes) if dtypes else torch.float64


def _wrap_result(tensor: Tensor) -> Any:
    array = TorchArray(tensor)
    return array if tensor.ndim else array.to_host()[()]


def _skip_broadcast_axes(piece: tuple[slice, ...], shape: Shape) -> tuple[slice, ...]:
    return tuple(part if n > 1 else slice(None) for part, n in zip(piece, shape, strict=False))
