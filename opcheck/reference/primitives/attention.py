"""The softmax-weighted mean of values that all attention ops share."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from opcheck.core.arrays import Array
from opcheck.reference.engine import Var, arithmetic, as_var, detach, map_gradient, using
from opcheck.reference.primitives.allowances import (
    add_error,
    add_slope_error,
    either,
    no_gradient_at,
    or_nan,
    scale_scores,
    store,
)
from opcheck.reference.primitives.choices import where
from opcheck.reference.primitives.dropout import apply_dropout
from opcheck.reference.primitives.exponentials import raise_uncertain
from opcheck.reference.primitives.functions import exp, log, tanh
from opcheck.reference.primitives.shapes import concat, pad, take
from opcheck.reference.primitives.softmax import flush_weights, subtract_max

MASKED = np.array(-np.inf)


class Attended(NamedTuple):
    """Attention's result. It means nothing for a query that sees no key.

    peak: each query's greatest exact score. total: its sum of exp(score - peak).
    """

    output: Var
    peak: Array
    total: Var
    sees_nothing: Array


def attend(
    query: Var,
    key: Var,
    value: Var,
    scale: float | None,
    modify_scores: Callable[[Var], Var],
    dropout_p: float = 0.0,
) -> Attended:
    """Attend over the last two axes. `modify_scores` adds biases and masks to the scaled scores."""
    # Kernels differ in whether a NaN query reaches the keys that it may not see.
    has_nan = np.array(np.isnan(query.exact).any((-2, -1), keepdims=True))
    key, value = no_gradient_at(key, has_nan), no_gradient_at(value, has_nan)
    query = no_gradient_at(query, np.array(np.isnan(query.exact).any(-1, keepdims=True)))
    # A value that is rounded again on another grid gets a bias, which would hide a wrong scale.
    on_one_grid = arithmetic().fix_grid() if arithmetic().is_16_bit else arithmetic()
    with using(on_one_grid.with_wide_range):
        scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
        if arithmetic().is_16_bit:  # kernels may scale the query, and round it for the product
            query = query.with_samples(store(detach(query)).samples)
        scores = modify_scores(scale_scores(query @ key.mT, scale))
        sees_nothing = (scores.exact == -np.inf).all(-1, keepdims=True)
        gaps = subtract_max(where(sees_nothing, 0.0, scores), -1)
        gaps = flush_weights(raise_uncertain(gaps), -1)
    with using(on_one_grid):
        weights = exp(gaps)
        stored = store(weights)
    if arithmetic().is_16_bit:  # kernels round the weights for the product, but not for their sum
        stored = stored.with_samples(exp(detach(gaps)).samples)
    with using(on_one_grid):
        # Dividing last gives the backward pass of the fused kernels, which starts from the output.
        weighted = apply_dropout(stored, dropout_p) @ value
        total = weights.sum(-1, keepdim=True)
        y = weighted / total
    # They also compute the weights again, from a rounded logsumexp of the scores.
    peak = np.where(sees_nothing, 0, scores.exact.max(-1, keepdims=True))
    y = map_gradient(y, lambda g: add_error(g, lambda: 2 * np.abs(peak) * g.samples[:1]))
    return Attended(y, peak, total, sees_nothing)


def attend_padded(
    query: Var,
    key: Var,
    value: Var,
    visible: Array,
    distance: Array,
    *,
    scale: float | None,
    softcap: float,
    alibi_slopes: Var | None,
    sinks: Var | None,
) -> tuple[Var, Var]:
    """Return the output and the logsumexp for (batch, heads, positions, head) tensors.

    visible, distance: for each (batch, 1, query, key), the mask and what ALiBi's slopes multiply.
    """
    heads = query.shape[1]
    key, value = repeat_heads(key, heads), repeat_heads(value, heads)

    def modify_scores(scores: Var) -> Var:
        scores = cap_softly(scores, softcap)
        if alibi_slopes is not None:
            slopes = detach(alibi_slopes)[..., None, None]
            # Kernels may count from the first key, and leave the softmax to cancel the difference.
            scores = add_error(scores - slopes * distance, lambda: slopes.exact * key.shape[-2])
        scores = where(visible, scores, MASKED)
        if sinks is None:
            return scores
        return concat([scores, store(sinks)[:, None, None].broadcast_to((*query.shape[:3], 1))], -1)

    value = value if sinks is None else pad(value, [(0, 1), (0, 0)])
    y, peak, total, sees_nothing = attend(query, key, value, scale, modify_scores)
    if sinks is not None:
        # Kernels may scale by s = sigmoid(lse - sink), whose slope s * (1 - s) cancels near 1.
        share = add_error(as_var(np.ones(peak.shape)), lambda: np.array(1.0))
        scaled = Var(share.samples * np.where(np.isfinite(y.exact), y.exact, 0))
        y = add_slope_error(y, sinks[:, None, None].broadcast_to(y.shape), scaled)
    with using(arithmetic().with_wide_range):
        lse = mark_empty(log(total) + peak, sees_nothing)
    # FlashAttention takes a sum that is NaN for one of no terms.
    if (is_nan := np.isnan(lse.exact)).any():
        lse = either(lse, partial(where, is_nan, -MASKED, lse))
    # An additive mask lets a NaN query through, even where it sees no key.
    has_nan = np.array(np.isnan(query.exact).any(-1, keepdims=True))
    # Only a few samples take that NaN, so that the others keep both infinities.
    as_nan = np.where(has_nan & ~is_nan, np.nan, lse.samples)
    lse = lse.with_samples(arithmetic().rarely(lse.samples, as_nan))
    return or_nan(where(sees_nothing, 0.0, y), has_nan), lse[..., 0]


def repeat_heads(x: Var, heads: int) -> Var:
    """Repeat each key or value head for its group of query heads."""
    return take(x, np.arange(heads) // (heads // x.shape[-3]), -3)


def cap_softly(x: Var, cap: float | None) -> Var:
    """Return cap * tanh(x / cap), or `x` if there is no cap."""
    if not cap:
        return x
    # Kernels without a tanh make it of exponentials, which cancel near zero.
    return add_error(tanh(x / cap), lambda: np.array(2.0)) * cap


def mark_empty(lse: Var, is_empty: Array) -> Var:
    """Give a sum of no terms a logarithm of -inf, or the +inf that FlashAttention 2 writes."""
    if not is_empty.any():
        return lse
    return either(where(is_empty, MASKED, lse), lambda: where(is_empty, -MASKED, lse))


def gather_padded(x: Var, rows: Array, is_valid: Array) -> Var:
    """Turn (rows, heads, head) into (batch, heads, positions, head), with zeros where not valid."""
    with_zeros = pad(x, [(0, 1), (0, 0), (0, 0)])
    return take(with_zeros, np.where(is_valid, rows, x.shape[0])).moveaxis(1, 2)
