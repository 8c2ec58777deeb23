"""Compiles an `elementwise` function into one CUDA kernel, by running it on expressions."""

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.cuda import jiterator

from opcheck.core.arrays import Array, DeviceArray

# A kernel for strided inputs is compiled apart, and with many of them slowly and badly.
_MAX_STRIDED = 4
_CHEAP_TO_COPY = 2**22
_FORMULAS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negative": "-{}",
    "square": "{0} * {0}",
    "absolute": "::fabs({})",
    "sqrt": "::sqrt({})",
    "exp": "::exp({})",
    "log": "::log({})",
    "rint": "::rint({})",
    "hypot": "::hypot({}, {})",
    "copysign": "::copysign({}, {})",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "sign": "{0} != {0} ? {0} : T(({0} > 0) - ({0} < 0))",
    "isnan": "{0} != {0}",
    "isinf": "::fabs({}) == infinity",
    "isfinite": "::fabs({}) < infinity",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "greater": "{} > {}",
    "greater_equal": "{} >= {}",
    "bitwise_and": "{} && {}",
    "bitwise_or": "{} || {}",
    "invert": "!{}",
    "where": "{} ? T({}) : T({})",
    "binade": "sizeof(T) == 4"
    " ? T(__int_as_float(__float_as_int({0}) & 0x7F800000))"
    " : T(__longlong_as_double(__double_as_longlong({0}) & 0x7FF0000000000000LL))",
}


class _Expression(DeviceArray):
    """One value of a kernel. Arithmetic on it appends statements to `lines`."""

    __slots__ = ("lines", "name")

    def __init__(self, name: str, lines: list[str]) -> None:
        self.name, self.lines = name, lines

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None) -> Any:
        return self._emit(ufunc.__name__, inputs)

    def __array_function__(
        self, function: Callable[..., Any], types: object, args: Any, kwargs: Any
    ) -> Any:
        return self._emit(function.__name__, args)

    def binade(self) -> Any:
        return self._emit("binade", [self])

    # Any value may occur, so no shortcut is taken.

    def any(self) -> bool:
        return True

    def max_magnitude(self) -> float:
        return math.inf

    def run_elementwise(self, function: Callable[..., Array], args: tuple[Any, ...]) -> Array:
        return function(*args)

    def _emit(self, operation: str, operands: Sequence[Any]) -> "_Expression":
        name, formula = f"v{len(self.lines)}", _FORMULAS[operation]
        self.lines.append(f"auto {name} = {formula.format(*map(_write_operand, operands))};")
        return _Expression(name, self.lines)


def _write_operand(value: Any) -> str:
    if isinstance(value, _Expression):
        return value.name
    if math.isnan(value):
        return "(infinity - infinity)"
    return f"T({float(value)!r})".replace("inf", "infinity")


def write_kernel(function: Callable[..., Array], args: Sequence[Any]) -> str:
    """Return the C++ of a function on one element. `Tensor` and `float` stand for its inputs."""
    lines = ["const T infinity = __int_as_float(0x7F800000);"]
    inputs = [n for kind in (Tensor, float) for n, x in enumerate(args) if x is kind]
    traced = [_Expression(f"x{n}", lines) if n in inputs else x for n, x in enumerate(args)]
    result = _write_operand(function(*traced))
    body = f"({', '.join(f'T x{n}' for n in inputs)}) {{ {' '.join(lines)} return {result}; }}"
    # PyTorch caches kernels by their names.
    name = f"opcheck_{hashlib.blake2b(body.encode(), digest_size=8).hexdigest()}"
    return f"template <typename T> T {name}{body}"


@cache
def _compile(function: Callable[..., Array], args: tuple[Any, ...]) -> Callable[..., Tensor]:
    scalars = {f"x{n}": 0.0 for n, x in enumerate(args) if x is float}
    return jiterator._create_jit_fn(write_kernel(function, args), **scalars)


def run_fused(function: Callable[..., Array], args: Sequence[Any]) -> Tensor:
    """Run the function as one kernel, on its tensors and NumPy scalars."""
    scalars = {f"x{n}": float(x) for n, x in enumerate(args) if isinstance(x, np.generic)}
    kinds = (
        Tensor if isinstance(x, Tensor) else float if isinstance(x, np.generic) else x for x in args
    )
    tensors = torch.broadcast_tensors(*(x for x in args if isinstance(x, Tensor)))
    if len(tensors) > _MAX_STRIDED or tensors[0].numel() <= _CHEAP_TO_COPY:
        tensors = [x.contiguous() for x in tensors]
    return _compile(function, tuple(kinds))(*tensors, **scalars)
