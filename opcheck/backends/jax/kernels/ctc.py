"""Connectionist temporal classification, as a `lax.scan` over the frames."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from opcheck.backends.jax.kernels.common import require, require_shape, widen
from opcheck.backends.jax.kernels.losses import apply_reduction

Lengths = Array | Sequence[int]


def _log_add(terms: Array) -> Array:
    """Return logsumexp along the first axis, with a gradient even where all terms are -inf."""
    is_void = (terms == -jnp.inf).all(0)
    return jnp.where(is_void, -jnp.inf, jax.nn.logsumexp(jnp.where(is_void, 0, terms), 0))


def _check_lengths(frames: Array, steps: int) -> Array:
    """Return the lengths, or raise from a callback, the only way that a compiled program can."""

    def refuse(lengths: Array) -> None:
        raise ValueError(f"an input length of {lengths.max()} exceeds the {steps} frames")

    result = jax.ShapeDtypeStruct(frames.shape, frames.dtype)
    return lax.cond(
        (frames > steps).any(), lambda: jax.pure_callback(refuse, result, frames), lambda: frames
    )


def _insert_blanks(targets: Array, counts: Array, blank: int, most: int) -> Array:
    """Return each sample's first `most` labels, with a blank before, between and after them."""
    places = jnp.arange(min(targets.shape[-1], most))
    if targets.ndim == 1:
        targets = targets.at[(jnp.cumsum(counts) - counts)[:, None] + places].get(mode="clip")
    labels = jnp.where(places < counts[:, None], targets[:, :most], blank)
    return jnp.full((len(counts), 2 * len(places) + 1), blank, labels.dtype).at[:, 1::2].set(labels)


def ctc_loss(
    log_probs: Array,
    targets: Array,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Array:
    steps, batch, classes = log_probs.shape
    frames, counts = (jnp.asarray(n, jnp.int32) for n in (input_lengths, target_lengths))
    require(0 <= blank < classes, f"the blank {blank} is none of {classes} classes")
    require_shape("input_lengths", frames, [batch])
    live = jnp.arange(steps)[:, None, None] < _check_lengths(frames, steps)[:, None]
    path = _insert_blanks(targets, counts, blank, steps)
    may_skip = path != jnp.roll(path, 2, axis=1)
    emitted = jnp.take_along_axis(jnp.where(live, widen(log_probs), 0), path[None], -1)

    def step(alpha: Array, now: tuple[Array, Array]) -> tuple[Array, None]:
        before = jnp.pad(alpha, [(0, 0), (2, 0)], constant_values=-jnp.inf)
        ways_in = jnp.stack([alpha, before[:, 1:-1], jnp.where(may_skip, before[:, :-2], -jnp.inf)])
        return jnp.where(now[1], _log_add(ways_in) + now[0], alpha), None

    start = jnp.full(path.shape, -jnp.inf, emitted.dtype).at[:, 0].set(0)
    alpha, _ = lax.scan(step, start, (emitted, live))
    back = 2 * counts[:, None] - jnp.arange(path.shape[1])
    is_end = (back >= 0) & (back < 2) & (counts <= steps)[:, None]
    losses = -_log_add(jnp.where(is_end, alpha, -jnp.inf).T)
    losses = jnp.where(losses == jnp.inf, 0, losses) if zero_infinity else losses
    losses = losses / jnp.maximum(counts, 1) if reduction == "mean" else losses
    return apply_reduction(losses, reduction, batch).astype(log_probs.dtype)


KERNELS = {"ctc_loss": ctc_loss}
