"""Runs a function that is written for NumPy arrays on `Var`s."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

from opcheck.core.arrays import Shape
from opcheck.core.dtypes import any_nonzero, numpy_dtype
from opcheck.core.errors import Unmodelled
from opcheck.reference.engine import Dims, Var, align, as_var
from opcheck.reference.frontends import numpy_codes
from opcheck.reference.ops import products, reductions
from opcheck.reference.primitives import choices, functions
from opcheck.reference.primitives.allowances import allow_overflow, either, maybe_detach, store
from opcheck.reference.primitives.choices import apply_step
from opcheck.reference.primitives.codes import add_float8_error
from opcheck.reference.primitives.shapes import concat, stack, take
from opcheck.reference.primitives.softmax import log_add
from opcheck.reference.primitives.ties import share_among, share_between
from opcheck.reference.quantising import Coding
from opcheck.reference.size_limit import check_size
from opcheck.reference.ties.candidates import number_elements

_LISTED = "docs/functions.md lists what a reference may use. For more, use opcheck.compare"
# By NumPy function or ufunc, what runs in its place when an argument is `Traced`.
RULES: dict[Any, Callable[..., Any]] = {}
_KEEP_WHOLE_NUMBERS = (np.add, np.subtract, np.multiply, np.negative, np.maximum, np.minimum)


class Traced(NDArrayOperatorsMixin):
    """Stands in for an array, and redirects NumPy's functions to the reference's primitives.

    kind: "f", "i" or "b", as in NumPy. sides: for the result of <, <=, > or >=, what it compared.
    stored: its dtype, if that is a low-bit one or an integer type that the function has named.
    coding: if it holds quantised values, how.
    """

    def __init__(
        self,
        var: Var,
        kind: str = "f",
        sides: Sequence[Var] = (),
        stored: str | None = None,
        coding: Coding | None = None,
    ) -> None:
        check_size(var.shape)
        self.var, self.kind, self.sides = var, kind, sides
        self.stored, self.coding = stored, coding

    @classmethod
    def from_codes(cls, var: Var, dtype: str, is_packed: bool = False) -> "Traced":
        coding = Coding(is_float8=dtype in ("float8_e4m3fn", "float8_e5m2"), is_packed=is_packed)
        return cls(var, "f" if dtype in numpy_codes.NARROW else "i", (), dtype, coding)

    @property
    def holds_codes(self) -> bool:
        return self.kind == "i" or (self.coding is not None and not self.coding.is_scaled)

    @property
    def is_packed(self) -> bool:
        return self.coding is not None and self.coding.is_packed

    @property
    def shape(self) -> Shape:
        return self.var.shape

    @property
    def ndim(self) -> int:
        return self.var.ndim

    @property
    def size(self) -> int:
        return self.var.size

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.stored or {"f": "float64", "i": "int64", "b": "bool"}[self.kind])

    @property
    def T(self) -> Any:
        return _move(np.transpose, self)

    @property
    def mT(self) -> "Traced":
        return Traced(self.var.mT, self.kind, (), self.stored, self.coding)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        return _move(np.ndarray.__getitem__, self, index)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise Unmodelled("an assignment into an array", "Use np.where or np.concatenate")

    def __bool__(self) -> NoReturn:
        raise Unmodelled("an `if` on an array's values", "Use np.where")

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        """Let codes look values up in a plain array, as in `table[codes]`."""
        return _to_index(self).astype(self.dtype) if self.kind == "i" else self.__float__()

    def __float__(self) -> NoReturn:
        raise Unmodelled("what is computed after an array is converted or copied", _LISTED)

    __int__ = __float__

    def __getattr__(self, name: str) -> Any:
        if name in ("reshape", "transpose", "flatten"):
            return partial(_move, getattr(np.ndarray, name), self)
        if name.startswith("_"):
            raise AttributeError(name)
        function: Any = getattr(np, name, None)
        if function not in RULES or isinstance(function, np.ufunc):
            raise Unmodelled(f"the method {name}", _LISTED)
        return partial(function, self)

    def astype(self, dtype: Any) -> "Traced":
        name = np.dtype(dtype).name
        if np.dtype(dtype).kind == "f" and name not in numpy_codes.NARROW:
            return Traced(self.var, coding=self.coding)
        is_final = self.holds_codes or self.kind == "b"
        return Traced.from_codes(numpy_codes.cast(self.var, name, is_final), name, self.is_packed)

    def view(self, dtype: Any) -> "Traced":
        viewed = numpy_codes.view_bits(self.var, self.stored, name := np.dtype(dtype).name)
        return Traced.from_codes(viewed, name, self.is_packed)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        kwargs.pop("out", None)  # `+=` binds its name to the result anyway
        if method != "__call__" or kwargs or ufunc not in RULES:
            raise Unmodelled(f"this call of {ufunc.__name__}", _LISTED)
        check_size(_infer_shape(ufunc, list(map(np.shape, inputs))))
        has_codes = any(isinstance(x, Traced) and x.coding for x in inputs)
        return _apply_to_codes(ufunc, *inputs) if has_codes else RULES[ufunc](*inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in RULES:
            raise Unmodelled(f"np.{function.__name__}", _LISTED)
        return RULES[function](*args, **kwargs)


def as_traced(value: Any) -> Traced:
    return value if isinstance(value, Traced) else Traced(_to_var(value), _get_kind(value))


def _to_var(value: Any) -> Var:
    """Unwrap or convert a value. A kernel would round a table of constants, unless whole."""
    if isinstance(value, Traced):
        return value.var
    if isinstance(value, int | float):
        return as_var(value)
    array = np.asarray(value, np.float64)
    return store(as_var(array)) if any_nonzero(array != np.rint(array)) else as_var(array)


def _infer_shape(ufunc: np.ufunc, shapes: list[Shape]) -> Shape:
    if ufunc is not np.matmul:
        return np.broadcast_shapes(*shapes)
    a, b = shapes
    return (*np.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])


def _get_kind(value: Any) -> str:
    kind = value.kind if isinstance(value, Traced) else np.asarray(value).dtype.kind
    return "i" if kind == "u" else kind


def _to_index(value: Any) -> Any:
    """Convert an index to one that NumPy takes."""
    if isinstance(value, tuple):
        return tuple(map(_to_index, value))
    if not isinstance(value, Traced):
        return value
    if value.kind != "i":
        raise Unmodelled("an index that is a mask or a computed float", "Use np.where")
    if value.coding and len(value.var.samples) > 1:
        raise Unmodelled("an index that comes from a rounded value", "Use np.choose(codes, table)")
    return value.var.integers


def _compute(maths: Callable[..., Var], *inputs: Any) -> Traced:
    return Traced(allow_overflow(maths(*map(_to_var, inputs))))


def _call_library(ufunc: np.ufunc, *inputs: Any) -> Traced:
    return _compute(getattr(functions, ufunc.__name__.replace("arc", "a")), *inputs)


def _compute_with_integers(ufunc: np.ufunc, maths: Callable[..., Var], *inputs: Any) -> Traced:
    """Keep integers exact, since they may be indices."""
    operands = list(map(_to_var, inputs))
    if "f" in map(_get_kind, inputs):
        return Traced(allow_overflow(maths(*operands)))
    exact = (x.var if isinstance(x, Traced) else np.asarray(x) for x in inputs)
    return Traced(apply_step(ufunc, *exact), "i")


def _compare(ufunc: np.ufunc, *inputs: Any) -> Traced:
    a, b = map(_to_var, inputs)
    return Traced(apply_step(ufunc, a, b), "b", (a, b))


def _test(ufunc: np.ufunc, *inputs: Any) -> Traced:
    return Traced(apply_step(ufunc, *map(_to_var, inputs)), "b")


def _combine_bits(ufunc: np.ufunc, logical: np.ufunc | None, *inputs: Any) -> Traced:
    kinds = set(map(_get_kind, inputs))
    if "f" in kinds:
        raise Unmodelled(f"{ufunc.__name__} on floats", "Use it on comparisons or integers")
    return _test(logical, *inputs) if logical and kinds == {"b"} else _wrap_round(ufunc, *inputs)


def _wrap_round(ufunc: np.ufunc, *inputs: Any) -> Traced:
    """Compute in the operands' own integer type. A shift by whole nibbles packs codes."""
    dtypes, operands = [getattr(x, "dtype", x) for x in inputs], list(map(_to_var, inputs))
    by = operands[-1].exact
    packs = ufunc is np.left_shift and by.any() and not (by % 4).any()
    packs |= ufunc is np.multiply and any(type(x) is int and x == 16 for x in inputs)
    packs |= ufunc is not np.right_shift and any(getattr(x, "is_packed", False) for x in inputs)
    return Traced.from_codes(*numpy_codes.compute_in_integers(ufunc, operands, dtypes), bool(packs))


def _apply_to_codes(ufunc: np.ufunc, *inputs: Any) -> Traced:
    """Keep arithmetic on whole codes exact, and follow float8 through a scale into a product."""
    operands = list(map(as_traced, inputs))
    if ufunc in _KEEP_WHOLE_NUMBERS:
        if all(x.kind == "i" for x in operands):
            return _wrap_round(ufunc, *inputs)
        are_whole = not any((x.var.samples % 1).any() or x.var.requires_grad for x in operands)
        if are_whole and any(
            x.coding and x.holds_codes and not x.coding.is_float8 for x in operands
        ):
            return Traced(Var(ufunc(*align(*(x.var for x in operands)))), coding=Coding())
    y: Traced = RULES[ufunc](*inputs)
    are_float8 = [bool(x.coding and x.coding.is_float8) for x in operands]
    if ufunc in (np.multiply, np.divide) and any(are_float8):
        y.coding = Coding(is_float8=True, is_scaled=True)
    if ufunc is np.matmul and all(are_float8) and all(x.ndim > 1 for x in operands):
        return Traced(add_float8_error(y.var, operands[0].var, operands[1].var))
    return y


def _round(name: str, x: Traced, decimals: int = 0) -> Traced:
    if decimals:
        raise Unmodelled("np.round to decimals", "Scale the array, and round that")
    return Traced(
        allow_overflow(numpy_codes.round_to_whole(name, x.var, x.holds_codes)), coding=Coding()
    )


def _choose(codes: Any, table: Any) -> Traced:
    values = np.asarray(table, np.float64)
    if values.ndim != 1 or _get_kind(codes) != "i":
        raise Unmodelled("this call of np.choose", "Give it integers and a list of numbers")
    indices = _to_var(codes).samples.astype(np.int64)
    return Traced(Var(values.take(indices, mode="clip")), coding=Coding())


def _move(function: Callable[..., Any], arrays: Any, *args: Any, **kwargs: Any) -> Any:
    """Apply a function that only moves elements, by running it on their numbers from 1 on.

    Where it writes a 0, as `np.tril` does, the result is zero.
    """
    is_list = isinstance(arrays, list | tuple)
    parts = list(map(as_traced, arrays if is_list else [arrays]))
    starts = accumulate((part.size for part in parts), initial=1)
    numbers = [np.asarray(next(starts) + number_elements(part.shape)) for part in parts]
    options = {name: _to_index(value) for name, value in kwargs.items()}
    picks = function(numbers if is_list else numbers[0], *map(_to_index, args), **options)
    flat = concat([as_var(np.zeros(1)), *(part.var.flatten() for part in parts)], 0)
    kind = min((part.kind for part in parts), key="fib".index)
    forms = {(part.stored, part.coding) for part in parts}
    stored, coding = forms.pop() if len(forms) == 1 else (None, None)

    def pick(numbers: Any) -> Traced:
        return Traced(take(flat, np.asarray(numbers)), kind, (), stored, coding)

    return list(map(pick, picks)) if isinstance(picks, list | tuple) else pick(picks)


def _pad(array: Traced, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise Unmodelled(f"np.pad in the mode {mode}", _LISTED)
    padded = _move(np.pad, array, pad_width, mode)
    inside = np.pad(np.ones(array.shape, bool), pad_width, constant_values=mode != "constant")
    return _where(inside, padded, constant_values)


def _where(condition: Any, x: Any, y: Any) -> Traced:
    """Select. Where the branches meet at a tie of the condition, either one's gradient is right."""
    traced, a, b = as_traced(condition), _to_var(x), _to_var(y)
    mask, kind = traced.var, min(_get_kind(x), _get_kind(y), key="fib".index)
    # Branches that share no input with what was compared, as under a mask, meet only by chance.
    if not (traced.sides and _find_inputs(*traced.sides) & _find_inputs(a, b)):
        return Traced(choices.where(mask, a, b), kind)
    left, right = traced.sides
    if any_nonzero(kink := np.asarray((left.exact == right.exact) & (a.exact == b.exact))):
        mask = mask.broadcast_to(kink.shape)
        mask = either(mask, lambda: apply_step(np.logical_xor, traced.var, kink))
    return Traced(share_between(choices.where(mask, a, b), [a, b], 0.5, lambda: kink), kind)


def _find_inputs(*results: Var) -> set[Var]:
    """Return the inputs that the gradients of these results reach."""
    pending, reached = [y for y in results if y.requires_grad], set[Var]()
    while pending:
        if (y := pending.pop()) not in reached:
            reached.add(y)
            pending += [operand for operand, _ in y.vjps]
    return {x for x in reached if not x.vjps}


def _reduce(
    maths: Callable[..., Var], a: Traced, axis: Dims = None, *, keepdims: bool = False
) -> Traced:
    np.broadcast_to(0, a.shape).sum(axis)  # NumPy refuses an axis that is not there
    return Traced(allow_overflow(maths(a.var, axis, keepdims)))


def _amax(x: Var, axis: Any, keepdims: bool) -> Var:
    if not x.count(axis):
        raise ValueError("an empty axis has no extreme")
    y = reductions.amax(x, axis, keepdims)
    order = sorted(range(x.ndim), key=x.axes(axis).__contains__)
    taps = x.permute(*order).reshape(*y.shape, x.count(axis))
    offsets = partial(number_elements, taps.shape)
    return maybe_detach(share_among(y, taps, np.array(True), taps, offsets)[0])


def _variance(a: Traced, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Traced:
    return Traced(reductions.var(a.var, axis, correction=ddof, keepdim=keepdims))


def _cumsum(a: Traced, axis: int | None = None) -> Traced:
    return Traced(reductions.cumsum(a.var.flatten() if axis is None else a.var, axis or 0))


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    bounds = (min if a_min is None else a_min, max if a_max is None else a_max)
    low, high = (None if bound is None else _to_var(bound) for bound in bounds)
    if isinstance(a, Traced) and a.coding and a.holds_codes and all(map(np.isscalar, bounds)):
        return Traced(Var(a.var.samples.clip(*bounds)), a.kind, (), a.stored, a.coding)
    return Traced(choices.clamp(_to_var(a), low, high))


def _floor_divide(a: Var, b: Var) -> Var:
    return apply_step(np.floor, a / b)


def _log_add_exp(a: Var, b: Var) -> Var:
    both = [x.broadcast_to(np.broadcast_shapes(a.shape, b.shape)) for x in (a, b)]
    return log_add(stack(both))


def _register(rule: Callable[..., Any], names: str) -> None:
    """Give each of these NumPy functions a rule, which takes the function as its first argument."""
    for function in (getattr(np, name) for name in names.split()):
        RULES[function] = partial(rule, function)


_register(_move, "reshape ravel transpose swapaxes moveaxis squeeze expand_dims broadcast_to flip")
_register(_move, "roll repeat tile take take_along_axis diagonal tril triu split array_split")
_register(_move, "concatenate stack copy")
_register(_compare, "less less_equal greater greater_equal")
_register(_test, "equal not_equal")
_register(_test, "logical_and logical_or logical_xor logical_not isnan isinf isfinite")
_register(lambda step, x: _compute(partial(apply_step, step), x), "sign")
_register(lambda step, x: _round(step.__name__, x), "floor ceil trunc")
_register(_call_library, "sqrt cbrt reciprocal exp expm1 log log2 log10 log1p hypot power")
_register(_call_library, "sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh")
RULES |= {
    np.add: partial(_compute_with_integers, np.add, Var.__add__),
    np.subtract: partial(_compute_with_integers, np.subtract, Var.__sub__),
    np.multiply: partial(_compute_with_integers, np.multiply, Var.__mul__),
    np.negative: partial(_compute_with_integers, np.negative, Var.__neg__),
    np.absolute: partial(_compute_with_integers, np.absolute, functions.absolute),
    np.maximum: partial(_compute_with_integers, np.maximum, choices.maximum),
    np.minimum: partial(_compute_with_integers, np.minimum, choices.minimum),
    np.remainder: partial(_compute_with_integers, np.remainder, functions.remainder),
    np.floor_divide: partial(_compute_with_integers, np.floor_divide, _floor_divide),
    np.divide: partial(_compute, Var.__truediv__),
    np.positive: partial(_compute, lambda x: x),
    np.square: partial(_compute, lambda x: x * x),
    np.exp2: partial(_compute, lambda x: functions.power(as_var(2), x)),
    np.logaddexp: partial(_compute, _log_add_exp),
    np.matmul: partial(_compute, products.matmul),
    special.erf: partial(_compute, functions.erf),
    special.erfinv: partial(_compute, functions.erfinv),
    special.expit: partial(_compute, functions.sigmoid),
    special.log_expit: partial(_compute, functions.log_sigmoid),
    special.gamma: partial(_compute, functions.gamma),
    special.gammaln: partial(_compute, functions.lgamma),
    special.digamma: partial(_compute, functions.digamma),
    np.bitwise_and: partial(_combine_bits, np.bitwise_and, np.logical_and),
    np.bitwise_or: partial(_combine_bits, np.bitwise_or, np.logical_or),
    np.bitwise_xor: partial(_combine_bits, np.bitwise_xor, np.logical_xor),
    np.left_shift: partial(_combine_bits, np.left_shift, None),
    np.right_shift: partial(_combine_bits, np.right_shift, None),
    **dict.fromkeys((np.rint, np.round), partial(_round, "round")),
    np.choose: _choose,
    np.invert: partial(_combine_bits, np.invert, np.logical_not),
    sliding_window_view: partial(_move, sliding_window_view),
    **dict.fromkeys((np.max, np.amax), partial(_reduce, _amax)),
    **dict.fromkeys((np.min, np.amin), partial(_reduce, lambda x, *rest: -_amax(-x, *rest))),
    np.sum: partial(_reduce, Var.sum),
    np.mean: partial(_reduce, Var.mean),
    np.var: _variance,
    np.std: lambda *args, **kwargs: Traced(functions.sqrt(_variance(*args, **kwargs).var)),
    np.cumsum: _cumsum,
    np.dot: lambda a, b: Traced(products.dot(_to_var(a), _to_var(b))),
    np.where: _where,
    np.clip: _clip,
    np.pad: _pad,
    np.zeros_like: lambda a: np.zeros(a.shape, a.dtype),
    np.ones_like: lambda a: np.ones(a.shape, a.dtype),
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
}
