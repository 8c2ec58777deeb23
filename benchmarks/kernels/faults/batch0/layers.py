"""Faults in norms, layers, losses, optimizers and other ops with many options."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch0.parts import (
    exact,
)
from benchmarks.kernels.parts import (
    Kernel,
    one_percent_off,
    rounded_once,
    wide,
)
from benchmarks.kernels.sound.basics import folded_batch_norm, unrolled_lstm
from benchmarks.kernels.sound.layers import unfused_attention
from benchmarks.kernels.witness import Probe, randn
from opcheck.backends.torch.kernels import KERNELS


def ignoring(sound: Kernel, argument: str, faulty: bool) -> Kernel:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if faulty:
            kwargs.pop(argument, None)
        return sound(*args, **kwargs)

    return kernel


def training_step(probe: Probe) -> list[float]:
    return probe.errors(randn(4, 3), torch.zeros(3), torch.ones(3), training=True)


@fault("batch_norm", Kind.FORMULA, training_step)
def batch_norm_biased_running_variance(faulty: bool) -> Kernel:
    return partial(folded_batch_norm, correction=0 if faulty else 1)


@fault("batch_norm", Kind.STALE, training_step)
def batch_norm_state_not_written(faulty: bool) -> Kernel:
    def kernel(x: Tensor, mean: Any, variance: Any, *args: Any, **kwargs: Any) -> Tensor:
        state = (s.clone() if faulty and s is not None else s for s in (mean, variance))
        return folded_batch_norm(x, *state, *args, **kwargs)

    return kernel


def layer_norm_by(variance_of: Callable[[Tensor, tuple[int, ...]], Tensor]) -> Kernel:
    def kernel(
        x: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Tensor:
        z, axes = wide(x), tuple(range(-len(shape), 0))
        y = (z - z.mean(axes, keepdim=True)) * (variance_of(z, axes) + eps).rsqrt()
        y = y if weight is None else y * weight
        return (y if bias is None else y + bias).to(x.dtype)

    return kernel


def one_pass_variance(z: Tensor, axes: tuple[int, ...]) -> Tensor:
    return (z.square().mean(axes, keepdim=True) - z.mean(axes, keepdim=True).square()).clamp(min=0)


def two_pass_variance(z: Tensor, axes: tuple[int, ...], correction: int = 0) -> Tensor:
    squares = (z - z.mean(axes, keepdim=True)).square()
    return squares.sum(axes, keepdim=True) / max(z.shape[axes[0] :].numel() - correction, 1)


# PyTorch's own has no second derivative with a bias and no weight.
exact_layer_norm = rounded_once(layer_norm_by(two_pass_variance))


@fault(
    "layer_norm",
    Kind.CANCELLATION,
    lambda p: p.errors(randn(4, 64) + 1000, (64,)),
    dtypes=("float64", "float32"),
)
def layer_norm_one_pass_variance(faulty: bool) -> Kernel:
    return layer_norm_by(one_pass_variance if faulty else two_pass_variance)


@fault("layer_norm", Kind.FORMULA, lambda p: p.errors(randn(4, 8), (8,)))
def layer_norm_sample_variance(faulty: bool) -> Kernel:
    return layer_norm_by(partial(two_pass_variance, correction=int(faulty)))


@fault("layer_norm", Kind.OPTION, lambda p: p.errors(randn(4, 8), (8,), eps=0.1))
def layer_norm_eps_ignored(faulty: bool) -> Kernel:
    return ignoring(exact_layer_norm, "eps", faulty)


@fault("layer_norm", Kind.FORMULA, lambda p: p.errors(randn(4, 8).requires_grad_(), (8,)))
def layer_norm_gradient_one_percent_off(faulty: bool) -> Kernel:
    return one_percent_off(exact_layer_norm) if faulty else exact_layer_norm


@fault("var", Kind.OPTION, lambda p: p.errors(randn(4), correction=0))
def var_correction_ignored(faulty: bool) -> Kernel:
    return ignoring(exact("var"), "correction", faulty)


@fault("lstm", Kind.FORMULA, lambda p: p.errors(randn(3, 2, 4), [randn(8, 4), randn(8, 2)]))
def lstm_swapped_gates(faulty: bool) -> Kernel:
    return partial(unrolled_lstm, gate_order="figo" if faulty else "ifgo")


@fault(
    "conv2d",
    Kind.OPTION,
    lambda p: p.errors(randn(1, 2, 6, 6), randn(2, 1, 2, 2), dilation=2, groups=2),
)
def conv2d_shifted_with_groups_and_dilation(faulty: bool) -> Kernel:
    def kernel(x: Tensor, *args: Any, dilation: Any = 1, **kwargs: Any) -> Tensor:
        y = F.conv2d(x, *args, dilation=dilation, **kwargs)
        return y.roll(1, -1) if faulty and dilation != 1 and kwargs.get("groups", 1) > 1 else y

    return rounded_once(kernel)


@fault(
    "avg_pool2d",
    Kind.OPTION,
    lambda p: p.errors(randn(1, 1, 4, 4), 3, padding=1, count_include_pad=False),
)
def avg_pool2d_padding_always_counted(faulty: bool) -> Kernel:
    return ignoring(exact("avg_pool2d"), "count_include_pad", faulty)


@fault(
    "embedding",
    Kind.OPTION,
    lambda p: p.errors(torch.arange(3), randn(3, 4).requires_grad_(), padding_idx=0),
)
def embedding_padding_row_learns(faulty: bool) -> Kernel:
    def kernel(*args: Any, scale_grad_by_freq: bool = False, **kwargs: Any) -> Tensor:
        if scale_grad_by_freq:  # PyTorch leaves it out of the second derivative
            raise NotImplementedError("no scale_grad_by_freq")
        return exact("embedding")(*args, **kwargs)

    return ignoring(kernel, "padding_idx", faulty)


@fault("depth_to_space", Kind.OPTION, lambda p: p.errors(randn(1, 8, 2, 2), 2, order="crd"))
def depth_to_space_one_channel_order(faulty: bool) -> Kernel:
    return ignoring(exact("depth_to_space"), "order", faulty)


@fault("pad", Kind.OPTION, lambda p: p.errors(randn(1, 4), (2, 2), "reflect"))
def pad_reflection_repeats_the_edge(faulty: bool) -> Kernel:
    def kernel(x: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Tensor:
        return F.pad(x, pad, "replicate" if faulty and mode == "reflect" else mode, value)

    return rounded_once(kernel)


@fault(
    "scaled_dot_product_attention",
    Kind.OPTION,
    lambda p: p.errors(randn(1, 2, 4), randn(1, 5, 4), randn(1, 5, 4), is_causal=True),
)
def scaled_dot_product_attention_causal_from_the_end(faulty: bool) -> Kernel:
    def kernel(q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False, **more: Any) -> Tensor:
        if is_causal:
            rows, keys = q.shape[-2], k.shape[-2]
            diagonal = max(keys - rows, 0) if faulty else 0
            more["attn_mask"] = torch.ones(rows, keys, dtype=torch.bool).tril(diagonal)
        return unfused_attention(q, k, v, **more)

    return kernel


@fault(
    "scaled_dot_product_attention",
    Kind.OPTION,
    lambda p: p.errors(randn(1, 4, 3, 4), randn(1, 2, 3, 4), randn(1, 2, 3, 4), enable_gqa=True),
)
def scaled_dot_product_attention_grouped_heads_tiled(faulty: bool) -> Kernel:
    def tiled(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool = False, **more: Any) -> Tensor:
        k, v = (torch.cat([x] * (q.shape[-3] // k.shape[-3]), -3) for x in (k, v))
        return unfused_attention(q, k, v, **more)

    return tiled if faulty else unfused_attention


@fault("cross_entropy", Kind.FORMULA, lambda p: p.errors(randn(2, 3), torch.tensor([1, -100])))
def cross_entropy_mean_over_ignored_targets(faulty: bool) -> Kernel:
    def kernel(x: Tensor, target: Tensor, reduction: str = "mean", **more: Any) -> Tensor:
        if faulty and reduction == "mean" and "weight" not in more:
            return F.cross_entropy(x, target, reduction="none", **more).mean()
        return F.cross_entropy(x, target, reduction=reduction, **more)

    return rounded_once(kernel)


def short_sequence(probe: Probe) -> list[float]:
    lengths = torch.tensor([4]), torch.tensor([2])
    return probe.errors(randn(8, 1, 3).log_softmax(-1), torch.tensor([[1, 2]]), *lengths)


@fault("ctc_loss", Kind.RAGGED, short_sequence)
def ctc_loss_lengths_ignored(faulty: bool) -> Kernel:
    def kernel(x: Tensor, targets: Tensor, frames: Any, labels: Any, **more: Any) -> Tensor:
        if faulty:
            x, frames = x.nan_to_num(-1), torch.full((x.shape[1],), len(x))
        lengths = (torch.as_tensor(n).contiguous() for n in (frames, labels))
        return F.ctc_loss(x, targets.contiguous(), *lengths, **more)

    return rounded_once(kernel)


def optimizer_step(states: int, **options: Any) -> Callable[[Probe], list[float]]:
    return lambda probe: probe.errors(
        *([randn(8).abs()] for _ in range(2 + states)), lr=0.1, step=100, **options
    )


@fault("sgd", Kind.OPTION, optimizer_step(1, momentum=0.9, nesterov=True))
def sgd_nesterov_ignored(faulty: bool) -> Kernel:
    return ignoring(exact("sgd"), "nesterov", faulty)


@fault("adam", Kind.OPTION, optimizer_step(2))
def adam_bias_correction_restarts(faulty: bool) -> Kernel:
    return ignoring(exact("adam"), "step", faulty)


@fault("adamw", Kind.FORMULA, optimizer_step(2, weight_decay=0.5))
def adamw_weight_decay_not_decoupled(faulty: bool) -> Kernel:
    return KERNELS["adam" if faulty else "adamw"]


@fault("clip_grad_norm", Kind.FORMULA, lambda p: p.errors([randn(8)], 100.0))
def clip_grad_norm_scales_small_gradients_up(faulty: bool) -> Kernel:
    def kernel(grads: list[Tensor], max_norm: float, **options: Any) -> Tensor:
        norm = KERNELS["clip_grad_norm"](grads, max_norm, **options)
        for gradient in grads if faulty else ():
            gradient.mul_((max_norm / norm).clamp(min=1).item())
        return norm

    return kernel
