"""Loss functions, but for CTC."""

from functools import partial

import jax.numpy as jnp
from jax import Array, nn
from jax.scipy.special import xlogy

from opcheck.backends import Kernel
from opcheck.backends.jax.kernels.common import require, require_shape, widen


def apply_reduction(losses: Array, reduction: str, count: Array | float) -> Array:
    require(reduction in ("mean", "sum", "none"), f"{reduction!r} is not mean, sum or none")
    if reduction == "none":
        return losses
    return losses.sum() / count if reduction == "mean" else losses.sum()


def _penalise(
    penalty: Kernel,
    input: Array,
    target: Array,
    *,
    reduction: str = "mean",
    weight: Array | None = None,
) -> Array:
    losses = penalty(widen(input) - widen(target))
    count = losses.size if weight is None else widen(weight).sum()
    losses = losses if weight is None else losses * widen(weight)
    return apply_reduction(losses, reduction, count).astype(input.dtype)


def _binary_cross_entropy_with_logits(
    input: Array,
    target: Array,
    weight: Array | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Array | None = None,
) -> Array:
    x, wanted = widen(input), widen(target)
    log_positive = (
        nn.log_sigmoid(x) if pos_weight is None else nn.log_sigmoid(x) * widen(pos_weight)
    )
    losses = -wanted * log_positive - (1 - wanted) * nn.log_sigmoid(-x)
    losses = losses if weight is None else losses * widen(weight)
    return apply_reduction(losses, reduction, losses.size).astype(input.dtype)


def _cross_entropy(
    input: Array,
    target: Array,
    weight: Array | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    require(0 <= label_smoothing <= 1, f"label_smoothing cannot be {label_smoothing}")
    axis = min(input.ndim - 1, 1)
    costs, classes = -jnp.moveaxis(nn.log_softmax(widen(input), axis), axis, -1), input.shape[axis]
    require_shape("the weight", weight, [classes])
    shares = jnp.ones(classes, costs.dtype) if weight is None else widen(weight)
    costs *= shares
    if jnp.issubdtype(target.dtype, jnp.floating):
        require_shape("the target", target, input.shape)
        losses = (costs * jnp.moveaxis(widen(target), axis, -1)).sum(-1)
        is_counted, count = jnp.array(True), jnp.array(losses.size, losses.dtype)
    else:
        require_shape("the target", target, costs.shape[:-1])
        is_counted = target != ignore_index
        labels = jnp.where(is_counted, target, 0)
        losses = jnp.take_along_axis(costs, labels[..., None], -1)[..., 0]
        count = shares[labels].sum(where=is_counted)
    if label_smoothing:
        losses = losses * (1 - label_smoothing) + costs.mean(-1) * label_smoothing
    return apply_reduction(jnp.where(is_counted, losses, 0), reduction, count).astype(input.dtype)


def _kl_div(
    input: Array, target: Array, *, reduction: str = "mean", log_target: bool = False
) -> Array:
    x, wanted = widen(input), widen(target)
    losses = jnp.exp(wanted) * (wanted - x) if log_target else xlogy(wanted, wanted) - wanted * x
    if reduction == "batchmean":
        return apply_reduction(losses, "mean", len(jnp.atleast_1d(x))).astype(input.dtype)
    return apply_reduction(losses, reduction, losses.size).astype(input.dtype)


KERNELS: dict[str, Kernel] = {
    "mse_loss": partial(_penalise, jnp.square),
    "l1_loss": partial(_penalise, jnp.abs),
    "binary_cross_entropy_with_logits": _binary_cross_entropy_with_logits,
    "cross_entropy": _cross_entropy,
    "kl_div": _kl_div,
}
