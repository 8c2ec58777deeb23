"""Mutations of the CUDA kernels for activations, pooling, bags and CTC."""

import torch
from torch import bfloat16, nan, tensor

from benchmarks.kernels.fault import Kind
from benchmarks.kernels.mutation import Mutation
from benchmarks.kernels.witness import Probe, distance, randn

softplus_adds_one_before_its_logarithm = Mutation(
    "softplus",
    Kind.CANCELLATION,
    "log1p(exp(-fabs(x)))",
    "log(1 + exp(-fabs(x)))",
    lambda probe: probe.errors(tensor([-15.0, -18.0])),
    ("float32",),
)
gelu_tanh_gradient_has_a_four_digit_constant = Mutation(
    "gelu",
    Kind.FORMULA,
    "0.134145",
    "0.1341",
    lambda probe: probe.errors(torch.linspace(-3, 3, 25).requires_grad_(), approximate="tanh"),
    ("float32",),
)
embedding_bag_maximum_keeps_only_a_leading_nan = Mutation(
    "embedding_bag",
    Kind.NONFINITE,
    "best < 0 || x > peak || x != x",
    "best < 0 || x > peak",
    lambda probe: distance(
        probe.kernel(tensor([[0, 1]]), tensor([[1.0], [nan]]), mode="max"), tensor([[nan]])
    ),
    ("float32",),
)
# With dilation, the first tap inside the input need not be its first element.
max_pool3d_clamps_a_dilated_window_to_the_edge = Mutation(
    "max_pool3d",
    Kind.OPTION,
    "span.begin += (dilation - 1 - span.begin) / dilation * dilation;",
    "span.begin = 0;",
    lambda probe: probe.errors(randn(1, 1, 5, 5, 5), 3, 1, 1, 2),
    ("float32",),
)
ctc_loss_takes_classes_for_neighbours = Mutation(
    "ctc_loss",
    Kind.STRIDES,
    "frame[labels[s] * a.class_step]",
    "frame[labels[s]]",
    lambda probe: probe.errors(
        randn(2, 5, 6).log_softmax(1).permute(2, 0, 1), tensor([[1, 2], [3, 4]]), [6, 6], [2, 2]
    ),
    ("float32",),
)


def _drift_over_frames(probe: Probe) -> float:
    """Each frame's gradient adds up to -1. Rounded visits drift from that, frame by frame."""
    frames, labels = 600, 60
    log_probs = torch.zeros(frames, 1, 5).log_softmax(2).to(bfloat16).requires_grad_()
    targets = torch.arange(labels)[None] % 4 + 1
    loss = probe.kernel(log_probs, targets, [frames], [labels], reduction="sum")
    [gradient] = torch.autograd.grad(loss, log_probs)
    return distance(gradient.double().sum(2), -torch.ones(frames, 1))


# The visits are a running product over all frames, so this is a narrow accumulator.
ctc_loss_carries_visits_in_storage_type = Mutation(
    "ctc_loss",
    Kind.ACCUMULATOR,
    "total += later[s + w] * shares[w * a.states + s + w];",
    "total = widened(convert<S>(total + later[s + w] * shares[w * a.states + s + w]));",
    _drift_over_frames,
    ("bfloat16",),
)
