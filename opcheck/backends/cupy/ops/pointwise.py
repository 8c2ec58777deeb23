"""Pointwise, activation and binary ops, all made from one table of C++ expressions."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce, wraps
from typing import Any, NamedTuple

from opcheck.backends.base import Kernel
from opcheck.backends.cupy.arrays import copy, fill
from opcheck.backends.cupy.autograd import record_vjps
from opcheck.backends.cupy.formulas import Value, allocate_result, evaluate
from opcheck.backends.cupy.ops.arguments import need
from opcheck.backends.cupy.ops.shape import reshape
from opcheck.backends.cupy.tensor import ITEMSIZES, Tensor
from opcheck.core.dtypes import FLOAT_DTYPES, promote_dtypes

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554804934, 1.6732632423543772848

# The value, and then the gradients of x and of b. g is the upstream gradient.
EXPRESSIONS: dict[str, tuple[str, ...]] = {
    "abs": ("magnitude(x)", "g * sign(x)"),
    "neg": ("-x", "-g"),
    "sign": ("sign(x)",),
    "reciprocal": ("1 / x", "-g / x / x"),
    "square": ("x * x", "2 * x * g"),
    "sqrt": ("sqrt(x)", "g * rsqrt(x) / 2"),
    "rsqrt": ("rsqrt(x)", "-g * rsqrt(x) / 2 / x"),
    "cbrt": ("cbrt(x)", "g * square(rcbrt(x)) / 3"),
    "rcbrt": ("rcbrt(x)", "-g * rcbrt(x) / 3 / x"),
    "exp": ("exp(x)", "g * exp(x)"),
    "expm1": ("expm1(x)", "g * exp(x)"),
    "log": ("log(x)", "g / x"),
    "log2": ("log2(x)", "g * T(1 / LN2) / x"),
    "log10": ("log10(x)", "g * T(1 / LN10) / x"),
    "log1p": ("log1p(x)", "g / (1 + x)"),
    "sin": ("sin(x)", "g * cos(x)"),
    "cos": ("cos(x)", "-g * sin(x)"),
    "tan": ("tan(x)", "g * (1 + square(tan(x)))"),
    "asin": ("asin(x)", "g * rsqrt((1 - x) * (1 + x))"),
    "acos": ("acos(x)", "-g * rsqrt((1 - x) * (1 + x))"),
    "atan": ("atan(x)", "g / (1 + x * x)"),
    "sinh": ("sinh(x)", "g * cosh(x)"),
    "cosh": ("cosh(x)", "g * sinh(x)"),
    "tanh": ("tanh(x)", "g * (1 - square(tanh(x)))"),
    "asinh": ("asinh(x)", "g / hypot(x, T(1))"),
    "acosh": ("acosh(x)", "g * rsqrt((x - 1) * (x + 1))"),
    "atanh": ("atanh(x)", "g / ((1 - x) * (1 + x))"),
    "deg2rad": ("x * T(PI / 180)", "g * T(PI / 180)"),
    "rad2deg": ("x * T(180 / PI)", "g * T(180 / PI)"),
    "erf": ("erf(x)", "g * T(2 / SQRT_PI) * exp(-x * x)"),
    "erfinv": ("erfinv(x)", "g * T(SQRT_PI / 2) * exp(square(erfinv(x)))"),
    "gamma": ("tgamma(double(x))", "g * tgamma(double(x)) * digamma(x)"),
    "lgamma": ("lgamma(x)", "g * digamma(x)"),
    "floor": ("floor(x)",),
    "ceil": ("ceil(x)",),
    "trunc": ("trunc(x)",),
    "round": ("rint(x)",),
    "round_half_away": ("round(x)",),
    "smooth_l1": (
        "fabs(x) < beta ? x * x / (2 * beta) : fabs(x) - beta / 2",
        "g * (fabs(x) < beta ? x / beta : sign(x))",
    ),
    "relu": ("larger(x, T(0))", "x > 0 ? g : 0"),
    "leaky_relu": ("x > 0 ? x : x * b", "x > 0 ? g : g * b", "x > 0 ? 0 : g * x"),
    "elu": (
        "scale * (x > 0 ? x : alpha * expm1(x))",
        "g * scale * (x > 0 ? 1 : alpha * exp(x))",
    ),
    "sigmoid": ("sigmoid(x)", "g * sigmoid(x) * sigmoid(-x)"),
    "silu": ("x * sigmoid(x)", "g * sigmoid(x) * (1 + x * sigmoid(-x))"),
    "gelu_none": (
        "x / 2 * (1 + erf(x * T(SQRT_HALF)))",
        "g * ((1 + erf(x * T(SQRT_HALF))) / 2 + x * exp(-x * x / 2) * T(SQRT_HALF / SQRT_PI))",
    ),
    "gelu_tanh": (
        "x * sigmoid(gelu_gate(x))",
        "g * sigmoid(gelu_gate(x)) * (1 + x * sigmoid(-gelu_gate(x)) * gelu_gate_slope(x))",
    ),
    "softsign": ("x / (1 + fabs(x))", "g / square(1 + fabs(x))"),
    "softplus": (
        "x * beta > threshold ? x : softplus(x * beta) / beta",
        "x * beta > threshold ? g : g * sigmoid(x * beta)",
    ),
    "add": ("x + alpha * b", "g", "g * alpha"),
    "mul": ("x * b", "g * b", "g * x"),
    "div_None": ("x / b", "g / b", "-g * (x / b / b)"),
    "div_floor": ("floor(x / b)",),
    "div_trunc": ("trunc(x / b)",),
    "pow": (
        "pow(x, b)",
        "b == 0 ? 0 : g * (b * pow(x, b - 1))",
        "x == 0 && b > 0 ? 0 : g * (pow(x, b) * log(x))",
    ),
    "remainder": (
        "modulo(x, b)",
        "g",
        "-g * (rint((x - fmod(x, b)) / b) - (modulo(x, b) != fmod(x, b)))",
    ),
    "maximum": ("larger(x, b)", "x == b ? g / 2 : g * (x > b)", "x == b ? g / 2 : g * (x < b)"),
    "minimum": ("smaller(x, b)", "x == b ? g / 2 : g * (x < b)", "x == b ? g / 2 : g * (x > b)"),
    "hypot": ("hypot(x, b)", "g * (x / hypot(x, b))", "g * (b / hypot(x, b))"),
    "where": ("condition ? x : b", "condition ? g : 0", "condition ? 0 : g"),
    "at_least": ("larger(x, b)", "x < b ? 0 : g", "x < b ? g : 0"),
    "at_most": ("smaller(x, b)", "x > b ? 0 : g", "x > b ? g : 0"),
    "between": (
        "clamp(x, b, high)",
        "x < b || x > high ? 0 : g",
        "x < b && b <= high ? g : 0",
        "larger(x, b) > high ? g : 0",
    ),
}
PREDICATES = {"eq": "x == b", "ne": "x != b", "lt": "x < b", "le": "x <= b", "gt": "x > b"}
PREDICATES |= {"ge": "x >= b", "logical_and": "x && b", "logical_or": "x || b"}
PREDICATES |= {"logical_xor": "!x != !b"}
_BINARY = ("mul", "pow", "remainder", "maximum", "minimum", "hypot")
_UNARY = """
    abs neg sign reciprocal square sqrt rsqrt cbrt rcbrt exp expm1 log log2 log10 log1p sin cos tan
    asin acos atan sinh cosh tanh asinh acosh atanh deg2rad rad2deg erf erfinv gamma lgamma floor
    ceil trunc round round_half_away relu sigmoid silu softsign
""".split()  # noqa: SIM905


class Term(NamedTuple):
    """An op's expressions, with their operands in the order of the gradients.

    Operands are numbers and tensors, or the values that stand for tensors in a fused group.
    """

    expressions: Sequence[str]
    operands: Mapping[str, Any]
    is_predicate: bool = False


def _bind(name: str, /, **operands: Any) -> Term:
    need(name in EXPRESSIONS, f"there is no op {name}")
    return Term(EXPRESSIONS[name], operands)


def apply_formula(expressions: Sequence[str], operands: Mapping[str, Value]) -> Tensor:
    value, *slopes = expressions
    dtype = promote_dtypes(x.dtype for x in operands.values() if isinstance(x, Tensor))
    if dtype not in FLOAT_DTYPES and any(isinstance(x, float) for x in operands.values()):
        dtype = "float32"

    def vjp(slope: str, g: Tensor) -> Tensor:
        return g if slope == "g" else evaluate(slope, dtype, g=g, **operands)

    vjps = [(x, partial(vjp, slope)) for x, slope in zip(operands.values(), slopes, strict=False)]
    return record_vjps(evaluate(value, dtype, **operands), *vjps)


def cast(input: Tensor, dtype: str) -> Tensor:
    need(dtype in ITEMSIZES, f"there is no dtype {dtype!r}")
    y = copy(allocate_result(dtype, input), input)
    return record_vjps(y, (input, lambda g: g)) if dtype in FLOAT_DTYPES else y


def as_dtype(x: Tensor, dtype: str) -> Tensor:
    return x if x.dtype == dtype else cast(x, dtype)


def add_n(inputs: Sequence[Tensor]) -> Tensor:
    need(len({x.shape for x in inputs}) == 1, "the inputs must have one shape")
    return reduce(add, inputs[1:], inputs[0])


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    channels = input.shape[1] if input.ndim > 1 else 1
    need(weight.size in (1, channels), f"the weight must have 1 or {channels} elements")
    slopes = reshape(weight, (weight.size, *[1] * (input.ndim - 2))[: input.ndim])
    return KERNELS["leaky_relu"](input, slopes)


def _build_add(input: Any, other: Any, *, alpha: float = 1) -> Term:
    if alpha == 1:
        return Term(("x + b", "g", "g"), {"x": input, "b": other})
    return _bind("add", x=input, b=other, alpha=alpha)


def _build_clamp(input: Any, min: Any = None, max: Any = None) -> Term:
    if min is not None and max is not None:
        return _bind("between", x=input, b=min, high=max)
    if min is not None:
        return _bind("at_least", x=input, b=min)
    need(max is not None, "clamp needs min or max")
    return _bind("at_most", x=input, b=max)


def _define_unary(name: str) -> Callable[..., Term]:
    return lambda input: _bind(name, x=input)


def _define_binary(name: str) -> Callable[..., Term]:
    return lambda input, other: _bind(name, x=input, b=other)


def _define_predicate(expression: str) -> Callable[..., Term]:
    return lambda input, other: Term([expression], {"x": input, "b": other}, is_predicate=True)


def _build_kernel(build_term: Callable[..., Term]) -> Kernel:
    @wraps(build_term)
    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        expressions, operands, is_predicate = build_term(*args, **kwargs)
        if is_predicate:
            return evaluate(expressions[0], "bool", **operands)
        return apply_formula(expressions, operands)

    return kernel


TERMS: dict[str, Callable[..., Term]] = {
    **{name: _define_unary(name) for name in _UNARY},
    **{name: _define_binary(name) for name in _BINARY},
    **{name: _define_predicate(expression) for name, expression in PREDICATES.items()},
    "add": _build_add,
    "clamp": _build_clamp,
    "where": lambda condition, input, other: _bind("where", x=input, b=other, condition=condition),
    "logical_not": lambda input: Term(["!x"], {"x": input}, is_predicate=True),
    "smooth_l1": lambda input, beta=1.0: _bind("smooth_l1", x=input, beta=beta),
    "leaky_relu": lambda input, negative_slope=0.01: _bind("leaky_relu", x=input, b=negative_slope),
    "elu": lambda input, alpha=1.0: _bind("elu", x=input, alpha=alpha, scale=1),
    "selu": lambda input: _bind("elu", x=input, alpha=_SELU_ALPHA, scale=_SELU_SCALE),
    "gelu": lambda input, approximate="none": _bind(f"gelu_{approximate}", x=input),
    "softplus": lambda input, beta=1.0, threshold=20.0: _bind(
        "softplus", x=input, beta=beta, threshold=threshold
    ),
    "sub": lambda input, other, alpha=1: _build_add(input, other, alpha=-alpha),
    "div": lambda input, other, rounding_mode=None: _bind(f"div_{rounding_mode}", x=input, b=other),
}
KERNELS: dict[str, Kernel] = {
    **{name: _build_kernel(build_term) for name, build_term in TERMS.items()},
    **{kernel.__name__: kernel for kernel in (add_n, cast, prelu)},
    "clone": lambda input: cast(input, input.dtype),
    "zeros_like": lambda input: fill(allocate_result(input.dtype, input), 0),
    "ones_like": lambda input: fill(allocate_result(input.dtype, input), 1),
}
add, mul, where = KERNELS["add"], KERNELS["mul"], KERNELS["where"]
