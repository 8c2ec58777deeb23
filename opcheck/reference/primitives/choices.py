"""Primitives that choose among values, and those that say where the maths leaves a choice."""

from collections.abc import Callable

import numpy as np

from opcheck.core.dtypes import Array, any_nonzero
from opcheck.reference.engine import Value, Var, align, arithmetic, as_var
from opcheck.reference.primitives.ties import share_between

_ZERO = Var(np.zeros(1))
# For the noise that a result already carries.
_OVERFLOW_MARGIN = 1.25


def where(condition: Var | Array, a: Value, b: Value) -> Var:
    mask = condition if isinstance(condition, Var) else Var(np.array(condition, bool)[None])
    first, second = as_var(a), as_var(b)
    return Var(
        np.where(*align(mask, first, second)),
        (first, lambda g: where(mask, g, _ZERO)),
        (second, lambda g: where(mask, _ZERO, g)),
    )


def apply_step(function: Callable[..., Array], *operands: Value) -> Var:
    """A step function of the operands, such as a comparison or floor. It has no gradient."""
    samples = align(*map(as_var, operands))
    return Var(function(*map(arithmetic().perturb, samples)).astype(np.float64))


def _positive(x: Var) -> Var:
    """Which side of a kink at zero `x` is on. At zero itself, either side is right."""
    return either(apply_step(np.greater, x, 0.0), lambda: apply_step(np.greater_equal, x, 0.0))


def select_by_sign(x: Var, above: Var, below: Var) -> Var:
    """One of two branches that meet at zero. There any slope between theirs is right."""
    y = where(_positive(x), above, below)
    return share_between(y, [above, below], 0, lambda: np.asarray(x.exact == 0))


def kink_vjp(g: Var, margin: Array, below: float, at: float) -> Var:
    """`g` times a slope that jumps from `below` to 1 where `margin` passes zero."""
    side = arithmetic().perturb(margin)
    slope = np.where(side == 0, at, np.where(side < 0, below, np.sign(side)))
    tied = margin[:1] == 0
    if any_nonzero(tied):
        ends = arithmetic().either(
            np.where(side == 0, below, slope), lambda: slope + tied * (1 - at)
        )
        ends[0] = slope[0]
        slope = ends
    return scale_exactly(g, Var(slope))


def scale_exactly(x: Var, factor: Var) -> Var:
    return Var(np.multiply(*align(x, factor)), (x, lambda g: scale_exactly(g, factor)))


def maximum(a: Value, b: Value, share: float = 0.5) -> Var:
    """NaN wins. At a tie `a` gets `share` of the gradient, though any share is valid."""
    first, second = as_var(a), as_var(b)
    x, y = align(first, second)
    samples = np.maximum(x, y)
    if len(samples) > 1:
        # The loser's noise shows wherever the choice is doubtful, though no replay may flip it.
        gap = x - y
        doubtful = (arithmetic().perturb(gap) * gap[:1] < 0) & (gap * gap[:1] > 0)
        samples = np.where(doubtful, samples + np.abs(gap - gap[:1]), samples)
    greater = Var(
        samples,
        (first, lambda g: kink_vjp(g, x - y, below=0, at=share)),
        (second, lambda g: kink_vjp(g, y - x, below=0, at=1 - share)),
    )
    # Against a constant, a near tie has no second share that could make up the first.
    tied = (
        None if first.requires_grad and second.requires_grad else lambda: np.asarray(x[0] == y[0])
    )
    return share_between(greater, [first, second], share, tied)


def minimum(a: Value, b: Value, share: float = 0.5) -> Var:
    return -maximum(-as_var(a), -as_var(b), share)


def clamp(x: Var, low: Value | None, high: Value | None) -> Var:
    x = x if low is None else maximum(x, low, share=1)
    return x if high is None else minimum(x, high, share=1)


def max_last_axis(x: Var, real: Array) -> tuple[Var, Array, Array]:
    """Return the greatest real element of the last axis, its first place, and whether it is tied.

    At a tie any of them may get the gradient.
    """
    samples = np.where(real, x.samples, -np.inf)
    peak = samples.max(-1, keepdims=True, initial=-np.inf)
    strayed = arithmetic().perturb(samples)
    hits = real & (strayed == strayed.max(-1, keepdims=True, initial=-np.inf))
    first = hits & (hits.cumsum(-1) == 1)
    count = hits.sum(-1, keepdims=True)

    def vjp(g: Var) -> Var:
        shares = arithmetic().choose_randomly(first.astype(np.float64), hits & (count > 1))
        return scale_exactly(g[..., None], Var(np.where(np.isnan(peak) & real, np.nan, shares)))

    equal = real & ((samples[0] == peak[0]) | np.isnan(samples[0]))
    place = equal.argmax(-1) if x.shape[-1] else np.zeros(x.shape[:-1], int)
    return Var(peak[..., 0], (x, vjp)), place, equal.sum(-1) > 1


def relu(x: Var) -> Var:
    return maximum(x, 0.0, share=0)


def either(x: Var, other: Callable[[], Var]) -> Var:
    """`x`, though `other` is as valid. The gradient is that of `x`."""
    return Var(arithmetic().either(x.samples, lambda: align(other(), x)[0]), (x, lambda g: g))


def or_nan(x: Var, mask: Array) -> Var:
    return either(x, lambda: where(mask, np.array(np.nan), x)) if any_nonzero(mask) else x


def allow_overflow(y: Var) -> Var:
    """A result that is too large for its type is infinite, unless a fused kernel keeps it wide."""
    beyond = arithmetic().find_overflows(y.exact * _OVERFLOW_MARGIN) & np.isfinite(y.exact)
    if not any_nonzero(beyond):
        return y
    return either(y, lambda: where(beyond, np.asarray(np.copysign(np.inf, y.exact)), y))


def no_gradient_at(x: Var, mask: Array) -> Var:
    """`x`, with its gradient undefined, and so not judged, under the mask."""
    if not any_nonzero(mask):
        return x
    return Var(x.samples, (x, lambda g: scale_exactly(g, as_var(np.where(mask, np.nan, 1)))))


def or_nan_gradient(x: Var, mask: Array) -> Var:
    """`x`, whose gradient under the mask must be right or else not finite, as must all it reaches.

    The judge takes NaN in a few replays to mean that, and NaN in many to mean undefined.
    """
    if not any_nonzero(mask):
        return x

    def vjp(g: Var) -> Var:
        factor = np.where(mask, np.nan, 1)[None]
        return scale_exactly(g, Var(arithmetic().rarely(np.ones_like(factor), factor)))

    return Var(x.samples, (x, vjp))


def add_error(x: Var, scale: Callable[[], Array]) -> Var:
    """`x`, with the error of one float32 (or float64) rounding of a number as large as `scale`."""
    return Var(arithmetic().add_error(x.samples, scale), (x, lambda g: g))


def spread_error(x: Var) -> Var:
    """`x` and its gradient, as through a transform that mixes the elements, such as Winograd's."""
    return Var(arithmetic().spread_error(x.samples), (x, spread_error))


def store(x: Var) -> Var:
    """One more rounding, forward and backward, for a value that kernels may write out."""
    return Var(arithmetic().store(x.samples), (x, store))


def detach(x: Var) -> Var:
    """`x` as a constant."""
    return Var(x.samples)


def map_gradient(x: Var, change: Callable[[Var], Var]) -> Var:
    """`x`, for ops whose documented gradient is not the derivative."""
    return Var(x.samples, (x, change))


def maybe_detach(x: Var) -> Var:
    """`x`, which a kernel may hold constant if its gradient comes to zero, as softmax's peak does.

    The gradient through it would cancel the rounding errors of the rest, which that kernel keeps.
    """
    return map_gradient(x, lambda g: Var(arithmetic().mirror_errors(g.samples), (g, lambda h: h)))


def add_slope_error(y: Var, x: Var, rounded: Var) -> Var:
    """`y`, whose slope in `x` is off by as much as `rounded` is."""
    error = Var(rounded.samples - rounded.samples[:1])
    return Var(y.samples, (y, lambda g: g), (x, lambda g: scale_exactly(g, error)))
