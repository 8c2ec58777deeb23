"""Connectionist temporal classification. The gradient is that of the log-probabilities."""

from collections.abc import Sequence

import numpy as np

from opcheck.backends.cupy import device
from opcheck.backends.cupy.arrays import convert, make_dense, zeros
from opcheck.backends.cupy.autograd import record_vjps, requires_grad
from opcheck.backends.cupy.compiler import Source
from opcheck.backends.cupy.formulas import Value
from opcheck.backends.cupy.ops.arguments import need
from opcheck.backends.cupy.ops.losses import compute_loss
from opcheck.backends.cupy.ops.selection import check_indices
from opcheck.backends.cupy.staging import as_device_tensor, staging
from opcheck.backends.cupy.tensor import Tensor, empty, get_compute_dtype
from opcheck.core.arrays import Array

Lengths = Tensor | Sequence[int]
_WARP, _MAX_THREADS = 32, 1024


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    need(log_probs.ndim == 3, "log_probs must have 3 axes")
    steps, batch, classes = log_probs.shape
    need(0 <= blank < classes, f"blank must lie below {classes}")
    frames, counts = _read_lengths(input_lengths, batch), _read_lengths(target_lengths, batch)
    need(frames.max(initial=0) <= steps, f"an input length is over {steps}")
    table = staging.upload(np.stack([_find_label_offsets(targets, counts), frames, counts]))
    labels = check_indices(as_device_tensor(targets))
    losses = _launch(log_probs, labels, table, 2 * int(counts.max(initial=0)) + 1, blank)
    share = "1 / larger(n, T(1))" if reduction == "mean" else "1"
    terms = [f"isinf(x) && zero_infinity ? 0 : {value} * ({share})" for value in ("x", "T(1)")]
    operands: dict[str, Value] = {"x": losses, "n": table[2], "zero_infinity": zero_infinity}
    return compute_loss(terms, operands, reduction, batch, log_probs.dtype)


def _read_lengths(lengths: Lengths, batch: int) -> Array:
    """Return lengths on the host, waiting for the device if need be: they size the launch."""
    values = np.array(staging.read(lengths) if isinstance(lengths, Tensor) else lengths, np.int64)
    need(values.shape == (batch,), f"there must be {batch} lengths")
    need(values.min(initial=0) >= 0, "a length is negative")
    return values


def _find_label_offsets(targets: Tensor, counts: Array) -> Array:
    if targets.ndim == 1:
        need(targets.size == counts.sum(), "the target lengths must add up to the targets")
        return np.cumsum(counts) - counts
    need(targets.ndim == 2 and targets.shape[0] == len(counts), "targets need a row a sample")
    need(counts.max(initial=0) <= targets.shape[1], "a target length is over the targets' width")
    return np.arange(len(counts)) * targets.shape[1]


def _launch(log_probs: Tensor, labels: Tensor, table: Tensor, states: int, blank: int) -> Tensor:
    (steps, batch, _), dtype = log_probs.shape, log_probs.dtype
    losses = empty((batch,), get_compute_dtype(dtype))
    shared = states * (2 * losses.itemsize + 4)
    if shared > device.get_max_shared_bytes():
        raise NotImplementedError(f"{states // 2:,} labels do not fit the card's shared memory")
    shares = (
        empty((batch, steps + 1, 3, states), losses.dtype) if requires_grad(log_probs) else None
    )
    problem = (log_probs, log_probs.strides, labels, table[0], table[1], table[2])
    ctc = (problem, log_probs.shape, states, blank, losses, shares)
    block = {"threads": min(-(-states // _WARP) * _WARP, _MAX_THREADS), "shared": shared}
    device.launch(Source("ctc.cu", f"ctc_forward<{dtype}>"), batch, ctc, **block)

    def vjp(g: Tensor) -> Tensor:
        gradient = zeros(log_probs.shape, dtype)
        scratch = empty((batch, steps, states), losses.dtype), empty((batch, states), "int32")
        arguments = (ctc, scratch, make_dense(convert(g, losses.dtype)), gradient)
        device.launch(Source("ctc.cu", f"ctc_visits<{dtype}>"), batch, arguments, **block)
        device.launch_each(
            Source("ctc.cu", f"ctc_gradient<{dtype}>"), batch * steps * _WARP, arguments
        )
        return gradient

    return record_vjps(losses, (log_probs, vjp))


KERNELS = {"ctc_loss": ctc_loss}
