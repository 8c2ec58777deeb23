"""The layers of state-space and linear-attention models."""

import math
from functools import reduce
from operator import add

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.case import Case
from opcheck.reference.definition import op
from opcheck.reference.engine import Var, arithmetic, as_var, using
from opcheck.reference.ops import state_space_cases as cases
from opcheck.reference.ops.activations import silu, softplus
from opcheck.reference.ops.reductions import cumsum
from opcheck.reference.primitives.allowances import (
    add_error,
    no_gradient_at,
    or_nan,
    or_nan_gradient,
    store,
)
from opcheck.reference.primitives.choices import where
from opcheck.reference.primitives.functions import exp, rsqrt
from opcheck.reference.primitives.scans import CHUNK, bias_decay, invert_unit_lower, scan
from opcheck.reference.primitives.shapes import concat, pad, take

FAMILY = "state spaces"
_NORM_EPS = 1e-6


class _Sequences:
    """Moves tensors whose first axes are batch and time to a padded batch, and back."""

    def __init__(self, cu_seqlens: Var | None, batch: int, length: int) -> None:
        self.is_packed, self.count = cu_seqlens is not None, batch
        if cu_seqlens is not None:
            bounds = np.append(cu_seqlens.integers[:-1], length)
            self.count, places = (
                len(bounds) - 1,
                bounds[:-1, None] + np.arange(max(np.diff(bounds))),
            )
            self._is_live = places < bounds[1:, None]
            self._places = np.where(self._is_live, places, length)

    def unpack(self, x: Var) -> Var:
        """Pad with zeros, which leave a state as it is."""
        if not self.is_packed:
            return x
        return take(concat([x[0], as_var(np.zeros((1, *x.shape[2:])))], 0), self._places)

    def pack(self, x: Var) -> Var:
        if not self.is_packed:
            return x
        rows = x.reshape(self._is_live.size, *x.shape[2:])
        return take(rows, np.flatnonzero(self._is_live))[None]


def _list_result_dtypes(case: Case) -> tuple[str, str]:
    return case.dtype, cases.widen(case.dtype)


@op(
    FAMILY,
    cases.causal_conv1d_cases,
    outputs=("output", "final_states"),
    rules={"amp": "narrow", "wide": ("weight", "bias")},
    not_covered=("final_states_out",),
)
def causal_conv1d(
    x: Var,
    weight: Var,
    bias: Var | None = None,
    seq_idx: Var | None = None,
    initial_states: Var | None = None,
    return_final_states: bool = False,
    *,
    activation: str | None = None,
) -> Var | tuple[Var, Var]:
    """As `causal_conv1d_fn` in causal-conv1d. `x` is (batch, channels, length).

    `weight` is (channels, width), and its last tap meets the current step. The states are the
    `width - 1` inputs before and at the end. `seq_idx` (batch, length) numbers packed sequences,
    and a tap in another one counts as zero. `activation` is None or `"silu"`.
    """
    length, history = x.shape[-1], weight.shape[-1] - 1
    extended = pad(x, [(history, 0)]) if initial_states is None else concat([initial_states, x], -1)
    taps = [extended[..., n : n + length] for n in range(history + 1)]
    if seq_idx is not None:
        own = seq_idx.exact[:, None]
        earlier = np.pad(own, [(0, 0), (0, 0), (history, 0)])
        taps = [where(earlier[..., n : n + length] == own, x, 0.0) for n, x in enumerate(taps)]
    y = reduce(add, (tap * weight[:, n, None] for n, tap in enumerate(taps)))
    y = y if bias is None else y + bias[:, None]
    y = silu(y) if activation else y
    return (y, extended[..., length:]) if return_final_states else y


@op(
    FAMILY,
    cases.selective_scan_cases,
    outputs=("output", "last_state"),
    result_dtype=_list_result_dtypes,
    rules={"amp": "float32", "wide": ("A", "B", "C", "D", "delta_bias", "initial_state")},
    parts=2,
    not_covered=("complex A",),
)
def selective_scan(
    u: Var,
    delta: Var,
    A: Var,
    B: Var,
    C: Var,
    D: Var | None = None,
    z: Var | None = None,
    delta_bias: Var | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    initial_state: Var | None = None,
    cu_seqlens: Var | None = None,
) -> Var | tuple[Var, Var]:
    """As `selective_scan_fn` in mamba_ssm: h = exp(Δ·A)·h + Δ·B·u, and y = (C·h + D·u)·silu(z).

    `u`, `delta` and `z` are (batch, channels, length), and `A` is (channels, states). `B` and `C`
    are like `A`, or (batch, states, length), or (batch, groups, states, length). What has no axis
    of time is float32 beside 16-bit data, and so is the state between steps. `initial_state` and
    `cu_seqlens`, the bounds of sequences that are packed into a batch of one, are extensions. Even
    without `extensions=True`, `standard` makes a few calls with them, which a kernel may refuse.
    Only with one of them is the gradient through `last_state` checked, which mamba_ssm ignores.
    Above 20, the softplus returns its argument.
    """
    batch, channels, length = u.shape
    sequences = _Sequences(cu_seqlens, batch, length)

    def lead_with_time(x: Var) -> Var:
        return sequences.unpack(x.moveaxis(-1, 1)).moveaxis(1, 0)

    def spread_over_channels(matrix: Var) -> Var:
        if matrix.ndim == 2:
            return matrix
        if matrix.ndim == 3:
            return lead_with_time(matrix[:, None])
        groups = np.arange(channels) // (channels // matrix.shape[1])
        return take(lead_with_time(matrix), groups, 2)

    delta = delta if delta_bias is None else delta + delta_bias[:, None]
    step = lead_with_time(softplus(delta) if delta_softplus else delta)[..., None]
    drive = step * lead_with_time(u)[..., None] * spread_over_channels(B)
    zeros = as_var(np.zeros((1, *drive.shape[1:])))
    with using(arithmetic().in_accumulator):
        first = zeros if initial_state is None else initial_state[None]
        states = scan(concat([zeros, step * A], 0), concat([first, drive], 0))
    y = (store(states[1:]) * spread_over_channels(C)).sum(-1)
    # A chunked kernel spreads a NaN to the earlier steps of its sequence too.
    has_nan = np.asarray(np.isnan(states.exact).any((0, -1)))
    y = sequences.pack(or_nan(or_nan_gradient(y, has_nan), has_nan).moveaxis(0, 1)).mT
    y = y if D is None else y + u * D[:, None]
    y = y if z is None else y * silu(z)
    return (y, states[-1]) if return_last_state else y


@op(
    FAMILY,
    cases.gated_delta_rule_cases,
    outputs=("output", "final_state"),
    result_dtype=_list_result_dtypes,
    rules={"amp": "float32", "wide": ("g", "initial_state")},
    parts=2,
    not_covered=("gates that the kernel computes", "state_v_first"),
)
def gated_delta_rule(
    q: Var,
    k: Var,
    v: Var,
    g: Var,
    beta: Var,
    *,
    scale: float | None = None,
    initial_state: Var | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Var | None = None,
) -> Var | tuple[Var, Var]:
    """As `chunk_gated_delta_rule` in flash-linear-attention. Tensors are (batch, length, heads, ·).

    Each step decays the state S (keys, values) by exp(g), adds β·k·(v - kᵀS), and gives scale·qᵀS.
    `v`, `g` and `beta` may have a multiple of the heads. `g` and the states are float32 beside
    16-bit data. `cu_seqlens` bounds sequences that are packed into a batch of one. The L2 norm adds
    10⁻⁶ under its root. A NaN may spread to the earlier steps of its sequence.
    """
    sequences, value_heads = _Sequences(cu_seqlens, *q.shape[:2]), v.shape[2]
    if use_qk_l2norm_in_kernel:
        with using(arithmetic().with_wide_range):
            q, k = (x * rsqrt((x * x).sum(-1, keepdim=True) + _NORM_EPS) for x in (q, k))
    q = q * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    if q.shape[2] != value_heads:
        heads = np.arange(value_heads) // (value_heads // q.shape[2])
        q, k = take(q, heads, 2), take(k, heads, 2)
    steps = [sequences.unpack(x).moveaxis(1, 2) for x in (q, k, v, g[..., None], beta[..., None])]
    if initial_state is None:
        initial_state = as_var(np.zeros((sequences.count, value_heads, k.shape[-1], v.shape[-1])))
    y, state = _run_delta_rule(initial_state, *steps)
    y = sequences.pack(y.moveaxis(1, 2))
    return (y, state) if output_final_state else y


def _run_delta_rule(state: Var, q: Var, k: Var, v: Var, g: Var, beta: Var) -> tuple[Var, Var]:
    """Run the chunks, but let a NaN reach only what it does step by step.

    The operands are indexed by sequence, head, step and feature.
    """

    def find_nan(x: Var, axis: int) -> Array:
        return np.asarray(np.isnan(x.exact).any(axis, keepdims=True))

    written = np.isnan(v.exact) | find_nan(k, -1) | np.isnan(g.exact + beta.exact)
    is_lost = np.logical_or.accumulate(written, -2) | find_nan(state, -2)
    is_spoilt = np.asarray((is_lost | find_nan(q, -1)).any((-2, -1), keepdims=True))
    if not is_spoilt.any():
        return _run_chunks(state, q, k, v, g, beta)
    given = (no_gradient_at(x, is_spoilt) for x in (state, q, k, v, g, beta))
    y, state = _run_chunks(*(x.with_samples(np.nan_to_num(x.samples)) for x in given))
    at_end = is_lost[..., -1:, :]
    y = or_nan(where(is_lost | find_nan(q, -1), np.array(np.nan), y), at_end)
    return y, where(at_end, np.array(np.nan), state)


def _run_chunks(state: Var, *operands: Var) -> tuple[Var, Var]:
    """Use the chunked form, whose rounding errors are the larger ones."""
    length, outputs = operands[0].shape[2], []
    size, wide = min(CHUNK, length), arithmetic().in_accumulator
    for start in range(0, length, size):
        q, k, v, g, beta = (x[:, :, start : start + size] for x in operands)
        is_past = np.tri(q.shape[2], k=-1, dtype=bool)
        with using(wide):
            # A kernel that goes step by step rounds each decay, and the state that it multiplies.
            total = cumsum(add_error(bias_decay(g), lambda: np.array(4.0)), 2)
            # The diagonal is 1, but its terms in the gates' gradient cancel only up to rounding.
            between = exp(where(is_past.T, 0.0, total - total.mT))
            from_start, to_end = exp(total), exp(total[:, :, -1:] - total)
        written, stored = k * beta, store(state)
        overlaps = _add_gate_error(written @ k.mT * between, total, written, k, between)
        inverse = invert_unit_lower(where(is_past, overlaps, 0.0))
        update = inverse @ (v * beta) - inverse @ (written * from_start) @ stored
        scores = where(is_past.T, 0.0, q @ k.mT * between)
        outputs.append(q * from_start @ stored + scores @ update)
        added = (k * to_end).mT @ update
        with using(wide):
            state = state * from_start[:, :, -1:] + added
    return concat(outputs, 2), state


def _add_gate_error(overlaps: Var, total: Var, written: Var, k: Var, between: Var) -> Var:
    """Let each overlap's two terms in the gradient of the summed gates differ by a rounding.

    They would cancel, but a kernel may compute just one of them from rounded keys.
    """

    def vjp(g: Var) -> Var:
        sizes = np.sqrt(written.exact**2 @ k.exact.swapaxes(-1, -2) ** 2) * between.exact
        terms = g.samples[:1] * sizes
        return Var(arithmetic().with_wide_range.store(terms) - terms)

    return Var(overlaps.samples, (overlaps, lambda g: g), (total.mT, vjp))
