"""Catalogue ops for calls that are too large for their NumPy maths.

Such an op keeps its name and signature. Its maths is PyTorch's plain function, which the ATen
frontend models on the call's device, with the catalogue's allowances for sound kernels.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opcheck.api.torch.dry_runs import DryRunner
from opcheck.backends.base import Kernel
from opcheck.backends.binding import flatten, invoke
from opcheck.backends.host_memory import measure_host_memory
from opcheck.backends.torch.kernels import KERNELS
from opcheck.backends.torch.kernels.recurrent import LAYERS
from opcheck.backends.torch.kernels.unrolled import unroll_recurrent
from opcheck.core.arrays import LARGE_ELEMENTS, Shape
from opcheck.core.case import Arguments, Case, find_leaves, substitute
from opcheck.core.dtypes import zero_nonfinite
from opcheck.core.errors import DoesNotFit, Unmodelled
from opcheck.core.spec import OpSpec
from opcheck.reference.definition import Op, call_context
from opcheck.reference.engine import Var, arithmetic, as_var, detach, map_gradient, using
from opcheck.reference.frontends.aten.bridge import Pass
from opcheck.reference.primitives.allowances import (
    add_error,
    or_nan,
    or_nan_gradient,
    spread_product,
    store,
)
from opcheck.reference.rounding import Rounded

# The NumPy maths shares no code with PyTorch, so it is kept while it takes seconds and about 1 GB.
MAX_NUMPY_ELEMENTS = 4 * LARGE_ELEMENTS
# What the NumPy maths and its judge need for each element of the largest tensor.
_HOST_BYTES = 1400
# PyTorch computes these in one step, which would get only the general rule's wider budget.
_ON_HOST = ("ctc_loss", "embedding_bag")
# These allow for formulas that PyTorch does not use, and their own maths runs on any device.
_PORTABLE = ("elu", "selu", "sigmoid", "binary_cross_entropy_with_logits")

# Runs the plain function on an op's arguments, and returns its outputs.
Compute = Callable[[Arguments], list[Var]]


def count_largest(spec: OpSpec, arguments: Arguments, outputs: Sequence[Tensor]) -> int:
    """Return the elements of the largest tensor that the NumPy maths would hold in this call."""
    sizes = [x.numel() for x in [*dict(find_leaves(arguments, Tensor)).values(), *outputs]]
    return max(*sizes, _count_intermediate(spec, arguments, outputs[0]) if outputs else 0)


def _count_intermediate(spec: OpSpec, arguments: Arguments, output: Tensor) -> int:
    input: Any = arguments.get("input")
    if spec.family == "attention":  # the scores
        return output.shape[:-1].numel() * arguments["key"].shape[-2]
    if spec.family == "convolution":  # a column of taps for each position
        weight, coarse = arguments["weight"], input if "transpose" in spec.name else output
        return coarse.numel() // len(weight) * weight[0].numel() * arguments.get("groups", 1)
    if window := arguments.get("kernel_size"):
        return output.numel() * int(np.broadcast_to(window, int(spec.name[-2])).prod())
    if spec.family == "recurrent":  # the weights' gradients in each step
        steps = input.shape[arguments["batch_first"]]
        return steps * sum(weight.numel() for weight in arguments["weights"])
    if spec.name == "embedding_bag":  # the rows that it looks up
        return input.numel() * output.shape[-1]
    if spec.name == "ctc_loss":  # three ways into each place of a path, in each frame
        longest = int(torch.as_tensor(arguments["target_lengths"]).max())
        return arguments["log_probs"].shape[:-1].numel() * 3 * (2 * longest + 1)
    return 0


def make_large_case(op: Op, case: Case, device: torch.device, largest: int) -> tuple[Op, Case]:
    """Return the op with PyTorch's maths, and the case on the device that is to judge it.

    Both stay as they are if only the NumPy maths can model the call. Raises DoesNotFit, or
    whatever the plain function does.
    """
    runner, found = DryRunner(partial(_call_plain, op.spec, case.arguments), device), None
    if op.spec.name not in _ON_HOST:
        with suppress(Unmodelled):
            found = runner.run(case.operands, case.dtype, is_noisy=True, with_gradients=True)
    if found is None:
        needed, free = largest * _HOST_BYTES, measure_host_memory()
        if free is not None and needed > free:
            raise DoesNotFit("the host", needed, free)
        return op, case
    shapes: Mapping[str, Shape] = dict(zip(op.spec.outputs, found.shapes, strict=False))
    in_pytorch = partial(compute_in_pytorch, op.spec, case.dtype)
    large = replace(
        op,
        maths=op.maths if op.spec.name in _PORTABLE else in_pytorch,
        result_shapes=lambda _: shapes,
        has_torch_reference=True,
    )
    return large, replace(case, arguments=substitute(case.arguments, found.place(case.operands)))


def compute_in_pytorch(spec: OpSpec, dtype: str, /, **arguments: Any) -> tuple[Var, ...]:
    """Stand in for an op's maths. dtype: the one under test."""

    def compute(arguments: Arguments) -> list[Var]:
        function, inputs = partial(_call_plain, spec, arguments), dict(find_leaves(arguments, Var))
        return Pass(dtype)(function, inputs, call_context.get().dtypes)

    allow = next((f for glob, f in _ALLOWANCES.items() if fnmatchcase(spec.name, glob)), None)
    return tuple(allow(compute, arguments) if allow else compute(arguments))


def _call_plain(spec: OpSpec, arguments: Arguments, /, **tensors: Tensor) -> list[Tensor]:
    return flatten(invoke(_PLAIN[spec.name], spec.signature, substitute(arguments, tensors)))


def _convolve(compute: Compute, arguments: Arguments, is_transposed: bool) -> list[Var]:
    """Errors may spread as Winograd's or an FFT's do, and the bias may join a rounded result.

    Where the taps overlap, in the input's gradient or in a transposed convolution's output, each
    tap's part may be rounded before they are added. Rounding the weight errs by as much.
    """
    input, weight, spread = spread_product(arguments["input"], arguments["weight"])

    def run(input: Var, weight: Var) -> Var:
        return compute(arguments | {"input": input, "weight": weight, "bias": None})[0]

    if math.prod(weight.shape[2:]) == 1 or not (is_transposed or input.requires_grad):
        y = run(input, weight)
    elif is_transposed:
        y = run(input, weight).with_samples(run(detach(input), store(detach(weight))).samples)
    else:
        y, by_taps = run(detach(input), weight), run(input, store(detach(weight)))
        y = Var(y.samples, (y, lambda g: g), (by_taps, lambda g: g))
    y, bias = spread(y), arguments.get("bias")
    return [y if bias is None else y + bias.reshape(bias.size, *[1] * (weight.ndim - 2))]


def _sum_in_storage(compute: Compute, arguments: Arguments) -> list[Var]:
    """The gradients of overlapping windows, or of padding's copies, may be added in that type."""
    rounding = arithmetic()
    if isinstance(rounding, Rounded):
        storage = rounding.precision.storage_type(call_context.get().dtypes["input"])
        rounding = replace(rounding, precision=replace(rounding.precision, accumulator=storage))
    with using(rounding):
        return compute(arguments)


def _pool_averages(compute: Compute, arguments: Arguments) -> list[Var]:
    """Only gradients may be added in the storage type. The divisor may be rounded."""
    [y] = compute(arguments | {"input": detach(arguments["input"])})
    if arguments["input"].requires_grad:
        y = _sum_in_storage(compute, arguments)[0].with_samples(y.samples)
    return [y / store(as_var(np.array(1.0)))]


def _normalise_batch(compute: Compute, arguments: Arguments) -> list[Var]:
    """In inference the mean may be folded into the bias, which rounds it once more."""
    if arguments.get("training"):
        return compute(arguments)
    return compute(arguments | {"running_mean": store(arguments["running_mean"])})


def _add_at_indices(compute: Compute, arguments: Arguments) -> list[Var]:
    """The scaled source may be rounded before it is added."""
    source = arguments["source"] * arguments.get("alpha", 1)
    return compute(arguments | {"source": source, "alpha": 1})


def _attend(compute: Compute, arguments: Arguments) -> list[Var]:
    """The weights may be computed again from a rounded logsumexp, and hidden rows may be NaN."""
    y, peak = compute(arguments)
    sees_nothing, size = peak.exact == -np.inf, 2 * np.abs(zero_nonfinite(peak.exact))
    y = map_gradient(y, lambda g: add_error(g, lambda: size * g.samples[:1]))
    return [or_nan(or_nan_gradient(y, sees_nothing), sees_nothing)]


def _compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the output and each row's greatest score.

    Dividing last gives the backward pass of the fused kernels, which starts from the output.
    """
    q, k, v = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (query, key, value))
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        future = torch.arange(q.shape[-2])[:, None] < torch.arange(k.shape[-2])
        scores = scores.masked_fill(future, -math.inf)
    if attn_mask is not None:
        is_bool = attn_mask.dtype is torch.bool
        scores = torch.where(attn_mask, scores, -math.inf) if is_bool else scores + attn_mask
    peak = scores.detach().amax(-1, keepdim=True)
    sees_nothing = peak.isneginf()
    weights = (scores - peak.masked_fill(sees_nothing, 0)).exp()
    total = weights.sum(-1, keepdim=True).masked_fill(sees_nothing, 1)
    return (weights @ v / total).to(query.dtype), peak


_PLAIN: dict[str, Kernel] = {
    **KERNELS,
    **{name: partial(unroll_recurrent, name, max_steps=math.inf) for name in LAYERS},
    "scaled_dot_product_attention": _compute_attention,
}
# By a glob on the op's name.
_ALLOWANCES: dict[str, Callable[[Compute, Arguments], list[Var]]] = {
    "conv?d": partial(_convolve, is_transposed=False),
    "conv_transpose?d": partial(_convolve, is_transposed=True),
    "*max_pool?d": _sum_in_storage,
    "pad": _sum_in_storage,
    "*avg_pool?d": _pool_averages,
    "index_add": _add_at_indices,
    "batch_norm": _normalise_batch,
    "scaled_dot_product_attention": _attend,
}
