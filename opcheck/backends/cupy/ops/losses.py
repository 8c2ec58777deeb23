"""Loss functions, but for CTC. Each sums its terms before anything is rounded."""

from collections.abc import Mapping, Sequence
from functools import partial

from opcheck.backends.base import Kernel
from opcheck.backends.cupy.arrays import arange, replace_axis, view_or_copy
from opcheck.backends.cupy.autograd import record_vjps
from opcheck.backends.cupy.formulas import Value, evaluate, reduce_sum, reduce_terms
from opcheck.backends.cupy.indexing import view_along_axis
from opcheck.backends.cupy.ops.arguments import need, need_shape
from opcheck.backends.cupy.ops.reductions import split_logsumexp
from opcheck.backends.cupy.ops.shape import squeeze
from opcheck.backends.cupy.tensor import Tensor
from opcheck.core.dtypes import INDEX_DTYPES

_REDUCTIONS = ("none", "mean", "sum")
# Labels are compared as float32.
_MAX_CLASSES = 2**24


def compute_loss(
    expressions: Sequence[str],
    operands: Mapping[str, Value],
    reduction: str,
    count: Value,
    dtype: str,
    always: Sequence[int] = (),
) -> Tensor:
    """Evaluate and reduce a loss, given its term and then its slope in each leading operand.

    `count` divides the mean. The axes `always` are summed and dropped even without a reduction.
    """
    need(reduction in _REDUCTIONS, f"reduction must be one of {', '.join(_REDUCTIONS)}")
    (term, *slopes), divisor = expressions, count if reduction == "mean" else 1
    rank = max(x.ndim for x in operands.values() if isinstance(x, Tensor))
    axes = always if reduction == "none" else range(rank)
    if axes or reduction != "none":
        y = evaluate("x / n", dtype, x=reduce_sum(term, axes, **operands), n=divisor)
    else:
        y = evaluate(term, dtype, **operands)

    def vjp(x: Tensor, slope: str, g: Tensor) -> Tensor:
        # The mean of no terms is NaN, and depends on nothing.
        scaled = f"divisor == 0 ? 0 : g / divisor * ({slope})"
        return evaluate(scaled, x.dtype, **operands, g=g, divisor=divisor)

    pairs = zip(operands.values(), slopes, strict=False)
    vjps = [(x, partial(vjp, x, slope)) for x, slope in pairs if isinstance(x, Tensor)]
    return squeeze(record_vjps(y, *vjps), axes)


def _penalise(
    expressions: Sequence[str],
    input: Tensor,
    target: Tensor,
    *,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    need_shape(target, input.shape, "target")
    need_shape(weight, input.shape, "weight")
    count = reduce_sum("x", range(weight.ndim), x=weight) if weight else input.size
    operands: dict[str, Value] = {"x": input, "t": target, "w": weight or 1}
    return compute_loss(expressions, operands, reduction, count, input.dtype)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    need_shape(target, input.shape, "target")
    expressions = (
        "w * (pos_weight * t * softplus(-x) + (1 - t) * softplus(x))",
        "w * ((1 - t) * sigmoid(x) - pos_weight * t * sigmoid(-x))",
        "w * (pos_weight * softplus(-x) - softplus(x))",
    )
    factors = {"w": weight, "pos_weight": pos_weight}
    operands: dict[str, Value] = {"x": input, "t": target}
    operands |= {name: x.broadcast(input.shape) if x else 1 for name, x in factors.items()}
    return compute_loss(expressions, operands, reduction, input.size, input.dtype)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    need(input.ndim, "the input needs an axis of classes")
    need(0 <= label_smoothing <= 1, "label_smoothing must lie between 0 and 1")
    axis = min(input.ndim - 1, 1)
    classes, cost = input.shape[axis], "(rest - (x - peak))"
    need_shape(weight, (classes,), "weight")
    operands: dict[str, Value] = {"x": input, "t": target, **split_logsumexp(input, (axis,))}
    operands |= {"w": view_along_axis(weight, axis, input.ndim) if weight else 1}
    operands |= {"confidence": 1 - label_smoothing, "smoothing": label_smoothing / classes}
    count: Value = input.size // classes
    if target.dtype in INDEX_DTYPES:
        need_shape(target, replace_axis(input.shape, axis), "target")
        if classes > _MAX_CLASSES:
            raise NotImplementedError(f"there are more than {_MAX_CLASSES:,} classes")
        labels = view_or_copy(target, replace_axis(input.shape, axis, 1))
        labels = evaluate(
            "t == ignored ? -1 : checked(t, n)", "int32", t=labels, ignored=ignore_index, n=classes
        )
        operands |= {"t": labels, "own": view_along_axis(arange(classes), axis, input.ndim)}
        share = "(t < 0 ? 0 : w * ((t == own) * confidence + smoothing))"
        axes = range(input.ndim)
        [count] = reduce_terms(["w * (t == own)"], axes, "Sum", input.dtype, **operands)
    else:
        need_shape(target, input.shape, "target")
        share = "(w * (t * confidence + smoothing))"
    [operands["shares"]] = reduce_terms([share], [axis], "Sum", input.dtype, **operands)
    # A class that is masked with -inf costs nothing unless it has a share.
    term = f"{share} == 0 ? 0 : {share} * {cost}"
    expressions = (term, f"exp(-{cost}) * shares - {share}", f"w * confidence * {cost}")
    return compute_loss(expressions, operands, reduction, count, input.dtype, [axis])


KERNELS: dict[str, Kernel] = {
    "mse_loss": partial(_penalise, ("w * square(x - t)", "2 * w * (x - t)", "2 * w * (t - x)")),
    "l1_loss": partial(_penalise, ("w * fabs(x - t)", "w * sign(x - t)", "w * sign(t - x)")),
    "binary_cross_entropy_with_logits": binary_cross_entropy_with_logits,
    "cross_entropy": cross_entropy,
}
