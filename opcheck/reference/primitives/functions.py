"""Library functions, each with its textbook derivative in terms of input `x` and output `y`."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import scipy
from packaging.version import Version
from scipy import special

from opcheck.core.arrays import Array, elementwise
from opcheck.core.dtypes import zero_nonfinite
from opcheck.core.errors import UsageError
from opcheck.reference.engine import (
    Value,
    Var,
    align,
    arithmetic,
    combine,
    is_recording,
    with_output_vjps,
)
from opcheck.reference.primitives.allowances import add_error, add_slope_error, either
from opcheck.reference.primitives.choices import kink_vjp, where
from opcheck.reference.primitives.ties import share_between

if Version(scipy.__version__).release < (1, 15):
    raise UsageError(
        f"SciPy {scipy.__version__} gives wrong values at gamma's poles, so the reference would be "
        "wrong. Run: pip install 'scipy>=1.15'"
    )

Function = Callable[[Var], Var]


def _define(
    function: Callable[[Array], Array],
    slope: Callable[[Var, Var], Value],
    exponent: Callable[[Array], Array] | None = None,
    terms: Callable[[Array], Array] | None = None,
) -> Function:
    """Make a primitive of a NumPy function and its derivative.

    A sound implementation may round intermediate values, whose size these give:
    exponent: a value that is then exponentiated, as in exp2(x * log2(e)).
    terms: values that are then added up, though they cancel.
    """

    def apply(x: Var) -> Var:
        y, rounding = function(x.samples), arithmetic()
        if exponent:
            y = rounding.add_error(y, lambda: exponent(x.samples[:1]), relative=True)
        if terms:
            y = rounding.add_error(y, lambda: terms(x.samples[:1]))
        y = rounding.store(y, library=True, overwrite=True)
        return with_output_vjps(y, (x, lambda g, y: g * _allow_other_form(slope(x, y), x)))

    return apply


def _allow_other_form(slope: Value, x: Var) -> Value:
    """Let a slope's own derivative err by a rounding of the slope, as that of another form does.

    Of tanh's 4 * sigmoid(2x) * sigmoid(-2x), for one, it is a difference that cancels near zero.
    """
    if not (is_recording() and isinstance(slope, Var) and arithmetic().is_rounded):
        return slope
    size = zero_nonfinite(slope.samples[:1] / np.maximum(np.abs(x.samples[:1]), 1))
    return add_slope_error(slope, x, add_error(Var(np.zeros_like(size)), lambda: size))


def _log_gamma_terms(x: Array) -> Array:
    """Return the size of what cancels in the reflection formula and near the zeros at 1 and 2."""
    size = np.abs(_log_gamma(np.abs(x))) + 1
    return np.where(x < -1e-300, 4 * (size + np.abs(x * special.digamma(x))), size)


def _digamma_terms(x: Array) -> Array:
    reflected = np.abs(x) * (math.pi / np.sin(math.pi * x)) ** 2
    return 8 + np.where(x < 0, reflected, 0)


@elementwise
def _sigmoid(x: Array) -> Array:
    y: Array = np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))
    return y


def _gamma(x: Array) -> Array:
    """Compute gamma. SciPy's own gives zero where the result is subnormal."""
    direct = np.where(x == -np.inf, np.nan, special.gamma(x))
    return np.where(direct == 0, special.gammasgn(x) * np.exp(special.gammaln(x)), direct)


def _log_gamma(x: Array) -> Array:
    """Compute lgamma. SciPy's own overflows at subnormal inputs and is negative at -inf."""
    return np.where(
        np.abs(x) < 1e-300, -np.log(np.abs(x)), special.gammaln(np.where(np.isinf(x), np.inf, x))
    )


sqrt: Function = _define(np.sqrt, lambda x, y: 0.5 / y)
rsqrt: Function = _define(lambda x: 1 / np.sqrt(x), lambda x, y: -0.5 * (y * y * y))
reciprocal = _define(np.reciprocal, lambda x, y: -(y * y))
cbrt = _define(np.cbrt, lambda x, y: 1 / (3 * (y * y)), lambda x: np.log(np.abs(x)) / 3)
exp: Function = _define(np.exp, lambda x, y: y, np.abs)
expm1 = _define(np.expm1, lambda x, y: y + 1, lambda x: np.maximum(x, 0))
log = _define(np.log, lambda x, y: 1 / x)
log2 = _define(np.log2, lambda x, y: 1 / (x * math.log(2)))
log10 = _define(np.log10, lambda x, y: 1 / (x * math.log(10)))
log1p = _define(np.log1p, lambda x, y: 1 / (x + 1))
sin: Function = _define(np.sin, lambda x, y: cos(x))
cos: Function = _define(np.cos, lambda x, y: -sin(x))
tan = _define(np.tan, lambda x, y: 1 + y * y)
asin = _define(np.arcsin, lambda x, y: rsqrt(1 - x * x))
acos = _define(np.arccos, lambda x, y: -rsqrt(1 - x * x))
atan = _define(np.arctan, lambda x, y: 1 / (1 + x * x))
sinh: Function = _define(np.sinh, lambda x, y: cosh(x), np.abs)
cosh: Function = _define(np.cosh, lambda x, y: sinh(x), np.abs)
tanh = _define(np.tanh, lambda x, y: 1 - y * y)
asinh = _define(np.arcsinh, lambda x, y: rsqrt(x * x + 1))
acosh = _define(np.arccosh, lambda x, y: rsqrt(x * x - 1))
atanh = _define(np.arctanh, lambda x, y: 1 / (1 - x * x))
erf = _define(special.erf, lambda x, y: 2 / math.sqrt(math.pi) * exp(-(x * x)))
erfinv = _define(special.erfinv, lambda x, y: math.sqrt(math.pi) / 2 * exp(y * y))
trigamma = _define(
    partial(special.polygamma, 1),
    lambda x, y: Var(special.polygamma(2, x.samples)),
    terms=lambda x: np.where(x < 0, 8 + np.abs(x * special.polygamma(2, x)), 0),
)
digamma = _define(special.digamma, lambda x, y: trigamma(x), terms=_digamma_terms)
gamma = _define(_gamma, lambda x, y: y * digamma(x), _log_gamma_terms)
lgamma = _define(_log_gamma, lambda x, y: digamma(x), terms=_log_gamma_terms)
sigmoid = _define(
    lambda x: arithmetic().flush_subnormals(_sigmoid(x)),
    lambda x, y: (1 - y) * y,
    lambda x: np.minimum(x, 0),
)
log_sigmoid = _define(special.log_expit, lambda x, y: 1 - sigmoid(x), lambda x: np.maximum(x, 0))


def absolute(x: Var) -> Var:
    y = Var(np.abs(x.samples), (x, lambda g: kink_vjp(g, x.samples, below=-1, at=0)))
    if not x.requires_grad:
        return y
    return share_between(y, [x, -x], 0.5, lambda: np.asarray(x.exact == 0))


def hypot(a: Var, b: Var) -> Var:
    def make_vjp(leg: Var) -> Callable[[Var, Var], Var]:
        return lambda g, y: either(g * (leg / y), lambda: g * leg / y)

    samples = arithmetic().store(np.hypot(*align(a, b)), library=True)
    return with_output_vjps(samples, (a, make_vjp(a)), (b, make_vjp(b)))


def power(base: Var, exponent: Var) -> Var:
    a, b = align(base, exponent)
    exact = np.power(a, b)
    samples = arithmetic().add_error(exact, lambda: np.log(np.abs(exact[:1])), relative=True)
    samples = arithmetic().store(samples, library=True, overwrite=True)

    def base_vjp(g: Var, y: Var) -> Var:
        # A whole exponent must stay whole, or a negative base would give NaN in every sample.
        less, own = exponent - 1, exponent.samples
        is_exact = (own % 1 == 0) & (np.abs(own) < 256)  # even in bfloat16
        less = less.with_samples(np.where(is_exact, own - 1, less.samples))
        return where(Var(b == 0), 0.0, g * (exponent * power(base, less)))

    def exponent_vjp(g: Var, y: Var) -> Var:
        # Every positive power of zero is zero, though the formula gives 0 times infinity.
        return where(Var((a == 0) & (b > 0)), 0.0, g * (y * log(base)))

    return with_output_vjps(samples, (base, base_vjp), (exponent, exponent_vjp))


def remainder(a: Var, b: Var) -> Var:
    """Return the remainder with the sign of the divisor. It is exact, as C's fmod is."""
    x, divisor = align(a, b)
    quotient = np.floor_divide(arithmetic().perturb(x), arithmetic().perturb(divisor))

    def divisor_vjp(g: Var) -> Var:
        return -g * Var(arithmetic().store(quotient, library=True))

    y = combine(np.remainder, a, b, lambda g: g, divisor_vjp)
    if len(quotient) == 1:
        return y
    # Rounded operands may land on the other side of a multiple.
    jump = np.sign(np.floor_divide(x, divisor) - quotient) * divisor
    return y.with_samples(y.samples + zero_nonfinite(jump))
