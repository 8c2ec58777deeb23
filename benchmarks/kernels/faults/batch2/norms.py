"""Faults in normalisation layers and attention."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.plumbing import exactly
from benchmarks.kernels.faults.batch1.second import _second_errors
from benchmarks.kernels.faults.batch1.splicing import exact, hooked, joined, learning, spliced
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.witness import Probe, randn

ATTENTION = "scaled_dot_product_attention"


def _trained_between_evaluations(probe: Probe) -> list[float]:
    given = (randn(4, 3) + 5, torch.zeros(3), torch.ones(3))
    probe.kernel(*given)
    probe.kernel(*given, training=True)
    return probe.errors(*given)


@fault("batch_norm", Kind.STALE, _trained_between_evaluations)
def batch_norm_evaluates_with_statistics_from_before_training(faulty: bool) -> Kernel:
    """The folded statistics follow version counters, which its own update does not advance."""
    last: dict[str, Any] = {}

    def kernel(
        input: Tensor,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        state = [running_mean, running_var]
        if faulty and not training and all(x is not None and not x.is_inference() for x in state):
            if last.get("key") != (key := [(id(x), x._version) for x in state]):
                # Holding the tensors keeps their ids from being reused.
                last.update(key=key, owners=state, folded=[x.clone() for x in state])
            state = last["folded"]
        return exact(F.batch_norm)(input, *state, weight, bias, training, momentum, eps)

    return kernel


def _recalibrated(probe: Probe) -> list[float]:
    with torch.no_grad():
        return probe.errors(randn(4, 3), torch.zeros(3), torch.ones(3), training=True)


@fault("batch_norm", Kind.OPTION, _recalibrated)
def batch_norm_training_without_grad_mode_skips_the_running_statistics(faulty: bool) -> Kernel:
    """They are written by the step that saves the batch's statistics for the backward pass."""

    def kernel(
        input: Tensor, running_mean: Any, running_var: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        state = [running_mean, running_var]
        if faulty and not torch.is_grad_enabled():
            state = [None if x is None else x.clone() for x in state]
        return exact(F.batch_norm)(input, *state, *args, **kwargs)

    return kernel


@fault("layer_norm", Kind.SECOND, _second_errors((3, 5), normalized_shape=(5,)))
def layer_norm_double_backward_takes_the_slope_of_its_scale_for_a_constant(faulty: bool) -> Kernel:
    def change(
        y: Tensor,
        input: Tensor,
        normalized_shape: Sequence[int],
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
    ) -> Tensor:
        if not (y.requires_grad and y.numel()):
            return y
        x, axes = input.double(), tuple(range(-len(normalized_shape), 0))
        centred = x - x.mean(axes, keepdim=True)
        saved = centred.detach()
        scale = (saved.square().mean(axes, keepdim=True) + eps).rsqrt()
        # The scale's tangent at the input: the same first derivative, and no second.
        tangent = scale * (1 - (saved * scale * (centred - saved) * scale).mean(axes, keepdim=True))
        scaled = centred * tangent * (1 if weight is None else weight)
        return joined(y, scaled if bias is None else scaled + bias)

    return spliced(faulty, exact(F.layer_norm), change)


@fault(
    "group_norm",
    Kind.RANGE,
    lambda probe: probe.errors((randn(2, 4, 8) * 1000).half().requires_grad_(), 2),
)
def group_norm_saved_variance_overflows_float16(faulty: bool) -> Kernel:
    """The output is right, but a group that spreads wider than 256 passes no gradient back."""

    def kernel(
        input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Tensor:
        if not input.numel():
            raise NotImplementedError
        if faulty and input.dtype == torch.float16:
            groups = input.detach().double().reshape(len(input), num_groups, -1)
            saved = groups.var(-1, correction=0, keepdim=True).half()
            lost = saved.isinf().expand_as(groups).reshape(input.shape)
            input = hooked(input, lambda grad: grad.masked_fill(lost, 0))
        gain = input.new_ones(input.shape[1]) if weight is None else weight
        return exact(F.group_norm)(input, num_groups, gain, bias, eps)

    return kernel


@fault(
    "instance_norm",
    Kind.FORMULA,
    lambda probe: probe.errors(
        randn(2, 3, 5), randn(3), torch.ones(3), learning(3), use_input_stats=False
    ),
)
def instance_norm_evaluation_weight_gradient_omits_the_running_mean(faulty: bool) -> Kernel:
    """The forward pass folds the mean into the shift, and the backward pass sees the scale."""
    norm = exact(F.instance_norm)

    def kernel(
        input: Tensor,
        running_mean: Any = None,
        running_var: Any = None,
        weight: Any = None,
        bias: Any = None,
        use_input_stats: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not input.numel():
            raise NotImplementedError
        rest = (weight, bias, use_input_stats, momentum, eps)
        y = norm(input, running_mean, running_var, *rest)
        if faulty and not use_input_stats:
            return joined(y, norm(input, torch.zeros_like(running_mean), running_var, *rest))
        return y

    return kernel


def _heads() -> list[Tensor]:
    return [randn(2, 2, 4, 8) for _ in range(3)]


@fault(ATTENTION, Kind.OVERWRITE, lambda probe: probe.errors(*_heads(), learning(1, 2, 4, 4)))
def scaled_dot_product_attention_shared_bias_gradient_keeps_the_last_sample(faulty: bool) -> Kernel:
    """A bias for each head has a batch stride of zero, and each sample stores its tile."""
    attend = exactly(ATTENTION)

    def kernel(
        query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        learned = attn_mask is not None and attn_mask.requires_grad
        if faulty and learned and query.ndim == attn_mask.ndim == 4 and len(attn_mask) == 1:
            earlier = attn_mask.detach().expand(max(len(query) - 1, 0), *attn_mask.shape[1:])
            attn_mask = torch.cat([earlier, attn_mask])
        return attend(query, key, value, attn_mask, *args, **kwargs)

    return kernel


@fault(
    ATTENTION,
    Kind.FORMULA,
    lambda probe: probe.errors(randn(2, 4, 8), learning(2, 5, 8), randn(2, 5, 8)),
)
def scaled_dot_product_attention_frozen_query_skips_the_row_sums(faulty: bool) -> Kernel:
    """Without a mask the query's gradient kernel makes them, and the key's finds zeros."""

    def change(
        y: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        fused = attn_mask is None and not dropout_p and query.numel() and key.numel()
        if not fused or query.requires_grad or not key.requires_grad:
            return y
        q, k, v = query.double(), key.double(), value.double()
        if enable_gqa:
            k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
        scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
        if is_causal:
            scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -math.inf)
        return joined(y, (scores - scores.detach().logsumexp(-1, keepdim=True)).exp() @ v)

    return spliced(faulty, exactly(ATTENTION), change)


@fault(
    ATTENTION,
    Kind.NONFINITE,
    lambda probe: probe.errors(*(x * 300 for x in _heads()), torch.ones(4, 4).tril().bool()),
)
def scaled_dot_product_attention_masks_by_subtracting_ten_thousand(faulty: bool) -> Kernel:
    """A hidden key with a large score shows through. Rows that see no key are handled apart."""
    attend = exactly(ATTENTION)

    def kernel(
        query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        if faulty and attn_mask is not None and attn_mask.dtype == torch.bool:
            hidden = torch.where(attn_mask.any(-1, keepdim=True), -1e4, -math.inf)
            attn_mask = torch.where(attn_mask, 0, hidden).to(query.dtype)
        return attend(query, key, value, attn_mask, *args, **kwargs)

    return kernel
