"""Runs a function that is written for NumPy arrays on `Var`s."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

from opcheck.core.dtypes import Array, Shape, any_nonzero
from opcheck.core.errors import Unmodelled
from opcheck.reference.engine import Var, as_var
from opcheck.reference.ops import OPS
from opcheck.reference.primitives import choices, functions
from opcheck.reference.primitives.choices import allow_overflow, apply_step, either, store
from opcheck.reference.primitives.shapes import concat, stack, take
from opcheck.reference.primitives.softmax import log_add
from opcheck.reference.primitives.ties import share_among, share_between
from opcheck.reference.size_limit import check_size

_LISTED = "docs/new-ops.md lists what a reference may use. For more, use opcheck.compare"


class Traced(NDArrayOperatorsMixin):
    """kind: "f", "i" or "b", as in NumPy. tied: where the comparison that made it was a tie."""

    def __init__(self, var: Var, kind: str = "f", tied: Array | None = None) -> None:
        check_size(var.shape)
        self.var, self.kind, self.tied = var, kind, tied

    @property
    def shape(self) -> Shape:
        return self.var.shape

    @property
    def ndim(self) -> int:
        return self.var.ndim

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype({"f": np.float64, "i": np.int64, "b": np.bool_}[self.kind])

    @property
    def T(self) -> Any:
        return _moved(np.transpose, self)

    @property
    def mT(self) -> "Traced":
        return Traced(self.var.mT, self.kind)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        return _moved(np.ndarray.__getitem__, self, index)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise Unmodelled("an assignment into an array", "Use np.where or np.concatenate")

    def __bool__(self) -> NoReturn:
        raise Unmodelled("an `if` on an array's values", "Use np.where")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unmodelled("what is computed after an array is converted or copied", _LISTED)

    __float__ = __int__ = __array__

    def __getattr__(self, name: str) -> Any:
        if name in ("reshape", "transpose", "flatten"):
            return partial(_moved, getattr(np.ndarray, name), self)
        if name.startswith("_"):
            raise AttributeError(name)
        if getattr(np, name, None) not in _FUNCTIONS:
            raise Unmodelled(f"the method {name}", _LISTED)
        return partial(getattr(np, name), self)

    def astype(self, dtype: Any) -> "Traced":
        if np.dtype(dtype).kind != "f":
            raise Unmodelled(f"a conversion to {np.dtype(dtype)}", "Use np.trunc or a comparison")
        return Traced(self.var)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        kwargs.pop("out", None)  # `+=` binds its name to the result anyway
        if method != "__call__" or kwargs or ufunc not in (*_ARITHMETIC, *_TESTS, *_LOGIC):
            raise Unmodelled(f"this call of {ufunc.__name__}", _LISTED)
        operands = list(map(_var, inputs))
        check_size(_result_shape(ufunc, [x.shape for x in operands]))
        if ufunc in _LOGIC:
            if ufunc in (np.invert, *_BITWISE) and set(map(_kind, inputs)) != {"b"}:
                raise Unmodelled(f"{ufunc.__name__} on numbers", "Use it on comparisons")
            return Traced(apply_step(_LOGIC[ufunc], *operands), "b")
        if ufunc in _TESTS:
            return Traced(
                apply_step(ufunc, *operands), "b", operands[0].exact == operands[-1].exact
            )
        if ufunc in _WHOLE and "f" not in map(_kind, inputs):  # indices stay exact
            return Traced(apply_step(ufunc, *map(_exactly, inputs)), "i")
        return Traced(allow_overflow(_ARITHMETIC[ufunc](*operands)))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in _FUNCTIONS:
            raise Unmodelled(f"np.{function.__name__}", _LISTED)
        return _FUNCTIONS[function](*args, **kwargs)


def as_traced(value: Any) -> Traced:
    return value if isinstance(value, Traced) else Traced(_var(value), _kind(value))


def _var(value: Any) -> Var:
    """A kernel would round a table of constants, unless they are whole numbers."""
    if isinstance(value, Traced):
        return value.var
    if isinstance(value, int | float):
        return as_var(value)
    array = np.asarray(value, np.float64)
    return store(as_var(array)) if any_nonzero(array != np.rint(array)) else as_var(array)


def _result_shape(ufunc: np.ufunc, shapes: list[Shape]) -> Shape:
    if ufunc is not np.matmul:
        return np.broadcast_shapes(*shapes)
    a, b = shapes
    return (*np.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])


def _exactly(value: Any) -> Var:
    return value.var if isinstance(value, Traced) else as_var(np.asarray(value))


def _kind(value: Any) -> str:
    kind = value.kind if isinstance(value, Traced) else np.asarray(value).dtype.kind
    return "i" if kind == "u" else kind


def _plain(value: Any) -> Any:
    """An index, as NumPy takes it."""
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if not isinstance(value, Traced):
        return value
    if value.kind != "i":
        raise Unmodelled("an index that is a mask or a computed float", "Use np.where")
    return value.var.integers


def _moved(function: Callable[..., Any], arrays: Any, *args: Any, **kwargs: Any) -> Any:
    """NumPy moves the elements' numbers, from 1 on. Where it writes a 0, the result is zero."""
    parts = list(map(as_traced, arrays if isinstance(arrays, list | tuple) else [arrays]))
    starts = np.cumsum([1, *(part.size for part in parts)])
    places = [n + np.arange(p.size).reshape(p.shape) for n, p in zip(starts, parts, strict=False)]
    given = (
        list(map(np.asarray, places)) if isinstance(arrays, list | tuple) else np.asarray(places[0])
    )
    picks = function(given, *map(_plain, args), **{k: _plain(v) for k, v in kwargs.items()})
    flat = concat([as_var(np.zeros(1)), *(part.var.reshape(part.size) for part in parts)], 0)
    kind = min((part.kind for part in parts), key="fib".index)
    if isinstance(picks, list | tuple):
        return [Traced(take(flat, np.asarray(each)), kind) for each in picks]
    return Traced(take(flat, np.asarray(picks)), kind)


def _pad(array: Traced, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise Unmodelled(f"np.pad in the mode {mode}", _LISTED)
    padded = _moved(np.pad, array, pad_width, mode)
    inside = np.pad(np.ones(array.shape, bool), pad_width, constant_values=mode != "constant")
    return _where(inside, padded, constant_values)


def _where(condition: Any, x: Any, y: Any) -> Traced:
    """At a tie between sides that agree, the gradient of either is right."""
    test, a, b = as_traced(condition), _var(x), _var(y)
    mask = test.var
    if test.tied is not None and any_nonzero(kink := np.asarray(test.tied & (a.exact == b.exact))):
        mask = mask.broadcast_to(kink.shape)
        mask = either(mask, lambda: apply_step(np.logical_xor, test.var, kink))
    chosen = choices.where(mask, a, b)
    if test.tied is not None:
        chosen = share_between(chosen, [a, b], 0.5, lambda: kink)
    return Traced(chosen, min(_kind(x), _kind(y), key="fib".index))


def _reduction(maths: Callable[[Var, Any, bool], Var]) -> Callable[..., Traced]:
    def reduced(
        a: Traced, axis: int | Sequence[int] | None = None, *, keepdims: bool = False
    ) -> Any:
        np.broadcast_to(0, a.shape).sum(axis)  # it refuses an axis that is not there
        return Traced(allow_overflow(maths(a.var, axis, keepdims)))

    return reduced


def _amax(x: Var, axis: Any, keepdims: bool) -> Var:
    if not x.count(axis):
        raise ValueError("an empty axis has no extreme")
    axes = x.axes(axis)
    y, order = OPS["amax"].maths(input=x, dim=axis, keepdim=keepdims), [*range(x.ndim)]
    order.sort(key=axes.__contains__)
    taps = x.permute(*order).reshape(*y.shape, x.count(axis))
    places = partial(np.ndarray.reshape, np.arange(x.exact.size), taps.shape)
    return choices.maybe_detach(share_among(y, taps, np.array(True), taps, places)[0])


def _variance(a: Traced, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Traced:
    return Traced(OPS["var"].maths(input=a.var, dim=axis, correction=ddof, keepdim=keepdims))


def _cumsum(a: Traced, axis: int | None = None) -> Traced:
    x = a.var.reshape(a.size) if axis is None else a.var
    return Traced(OPS["cumsum"].maths(input=x, dim=axis or 0))


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    bounds = (min if a_min is None else a_min, max if a_max is None else a_max)
    low, high = (None if bound is None else _var(bound) for bound in bounds)
    return Traced(choices.clamp(_var(a), low, high))


def _of_pair(name: str, a: Var, b: Var) -> Var:
    return OPS[name].maths(input=a, other=b)


def _log_add_exp(a: Var, b: Var) -> Var:
    both = [x.broadcast_to(np.broadcast_shapes(a.shape, b.shape)) for x in (a, b)]
    return log_add(stack(both))


_AS_NAMED = "sqrt cbrt reciprocal exp expm1 log log2 log10 log1p sin cos tan sinh cosh tanh hypot"
_ARITHMETIC: dict[Any, Callable[..., Var]] = {
    np.add: Var.__add__,
    np.subtract: Var.__sub__,
    np.multiply: Var.__mul__,
    np.divide: Var.__truediv__,
    np.negative: Var.__neg__,
    np.positive: lambda x: x,
    np.square: lambda x: x * x,
    np.power: functions.power,
    np.exp2: lambda x: functions.power(as_var(2), x),
    np.absolute: functions.absolute,
    np.maximum: choices.maximum,
    np.minimum: choices.minimum,
    np.remainder: functions.remainder,
    np.floor_divide: lambda a, b: apply_step(np.floor, a / b),
    np.logaddexp: _log_add_exp,
    np.matmul: partial(_of_pair, "matmul"),
    **{step: partial(apply_step, step) for step in (np.sign, np.floor, np.ceil, np.trunc, np.rint)},
    **{getattr(np, name): getattr(functions, name) for name in _AS_NAMED.split()},
    **{
        getattr(np, f"arc{name}"): getattr(functions, f"a{name}")
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
    special.erf: functions.erf,
    special.erfinv: functions.erfinv,
    special.expit: functions.sigmoid,
    special.log_expit: functions.log_sigmoid,
    special.gamma: functions.gamma,
    special.gammaln: functions.lgamma,
    special.digamma: functions.digamma,
}
_WHOLE = {np.add, np.subtract, np.multiply, np.negative, np.floor_divide, np.remainder}
_WHOLE |= {np.maximum, np.minimum, np.absolute}
_TESTS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
_BITWISE = {np.bitwise_and: np.logical_and, np.bitwise_or: np.logical_or}
_LOGIC: dict[Any, Any] = {
    **_BITWISE,
    np.invert: np.logical_not,
    **{f: f for f in (np.logical_and, np.logical_or, np.logical_xor, np.logical_not)},
    **{f: f for f in (np.isnan, np.isinf, np.isfinite)},
}
_MOVES = """
    reshape ravel transpose swapaxes moveaxis squeeze expand_dims broadcast_to flip roll repeat tile
    take take_along_axis diagonal tril triu split array_split concatenate stack copy
"""
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{
        f: partial(_moved, f)
        for f in (*map(vars(np).get, _MOVES.split()), sliding_window_view)
        if f
    },
    **dict.fromkeys((np.max, np.amax), _reduction(_amax)),
    **dict.fromkeys((np.min, np.amin), _reduction(lambda x, *rest: -_amax(-x, *rest))),
    np.sum: _reduction(Var.sum),
    np.mean: _reduction(lambda x, axis, keepdims: x.sum(axis, keepdims) / x.count(axis)),
    np.var: _variance,
    np.std: lambda *args, **kwargs: Traced(functions.sqrt(_variance(*args, **kwargs).var)),
    np.cumsum: _cumsum,
    np.dot: lambda a, b: Traced(_of_pair("dot", _var(a), _var(b))),
    np.where: _where,
    np.clip: _clip,
    np.pad: _pad,
    np.zeros_like: lambda a: np.zeros(a.shape, a.dtype),
    np.ones_like: lambda a: np.ones(a.shape, a.dtype),
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
}
