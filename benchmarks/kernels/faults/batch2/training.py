"""Faults of recurrent layers, losses, embeddings, sparse products and optimizers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.detours import WIDE, Call, detour, scaled_gradient
from benchmarks.kernels.faults.batch1.lookup import _dense
from benchmarks.kernels.faults.batch1.recurrent import _weights
from benchmarks.kernels.faults.batch1.splicing import joined
from benchmarks.kernels.faults.batch1.training import _updated_once
from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.witness import Probe, distance, randn
from opcheck.backends.torch.kernels import KERNELS

BATCH_TILE = 32
VECTOR = 8
BLOCK = 256
LONG = 4096
TENSORS_A_LAUNCH = 36


def _cell_gradient_of_padded_batch(probe: Probe) -> float:
    x, weights = randn(4, 2, 3).requires_grad_(), _weights(4)
    got, wanted = (
        torch.autograd.grad(kernel(x, weights, lengths=(4, 2))[2].sum(), x)[0]
        for kernel in (probe.kernel, KERNELS["lstm"])
    )
    return distance(got, wanted)


@detour("lstm", Kind.RAGGED, _cell_gradient_of_padded_batch)
def lstm_loses_cell_gradient_of_short_sequences(run: Kernel, call: Call) -> Any:
    """It enters at the batch's last step, where they are masked. Reverse sweeps end together."""
    output, hidden, cell = run()
    if not call.lengths:
        return output, hidden, cell
    reaches = torch.ones(*cell.shape[:2], 1)
    reaches[:: 1 + call.bidirectional, torch.tensor(call.lengths) < max(call.lengths)] = 0
    return output, hidden, scaled_gradient(cell, reaches)


@detour(
    "lstm",
    Kind.OPTION,
    lambda probe: probe.errors(
        randn(2, 2, 3), _weights(4), None, randn(1, 2, 4), 2 * randn(1, 2, 4), clip=(-1.0, 1.0)
    ),
)
def lstm_clips_the_initial_cell_too(run: Kernel, call: Call) -> Any:
    """The cell is clipped when it is loaded, as well as when it is stored."""
    return run(c0=call.c0.clamp(*call.clip)) if call.clip and call.c0 is not None else run()


@detour(
    "gru",
    Kind.SIZE,
    lambda probe: probe.errors(
        randn(2, BATCH_TILE + 3, 3), _weights(3), None, randn(1, BATCH_TILE + 3, 4).requires_grad_()
    ),
)
def gru_initial_state_gradient_skips_last_partial_tile(run: Kernel, call: Call) -> Any:
    """Its grid has max(1, batch / 32) blocks."""
    if call.h0 is None or call.h0.ndim != 3 or (batch := call.h0.shape[1]) < BATCH_TILE:
        return run()
    covered = torch.arange(batch) < batch - batch % BATCH_TILE
    return run(h0=scaled_gradient(call.h0, covered[:, None]))


def _share_kept_by_two_masks(probe: Probe) -> float:
    weights = [torch.eye(8), torch.zeros(8, 8)] * 3
    output, _ = probe.kernel(torch.ones(16, 64, 8), weights, num_layers=3, dropout=0.5)
    return abs(float((output != 0).double().mean()) - 0.25)


@detour("rnn_relu", Kind.MASKS, _share_kept_by_two_masks)
def rnn_relu_layers_share_one_dropout_mask(run: Kernel, call: Call) -> Any:
    """The generator moves once a call, which shows from three layers on."""
    result = run()
    if call.num_layers < 3 or not call.dropout:
        return result
    sweeps, x, finals = 1 + call.bidirectional, call.input.double(), []
    mask = F.dropout(torch.ones(result[0].shape, dtype=torch.float64), call.dropout)
    for layer in range(call.num_layers):
        own = slice(2 * sweeps * layer, 2 * sweeps * (layer + 1))
        x, final = run(
            input=x * mask if layer else x,
            weights=call.weights[own],
            biases=call.biases and call.biases[own],
            h0=None if call.h0 is None else call.h0[sweeps * layer : sweeps * (layer + 1)],
            num_layers=1,
            dropout=0.0,
        )
        finals.append(final)
    return x.to(call.input.dtype), torch.cat(finals).to(call.input.dtype)


@detour(
    "ctc_loss",
    Kind.RAGGED,
    lambda probe: probe.errors(
        randn(6, 2, 5).log_softmax(-1), torch.tensor([[1, 2], [3, 1]]), (6, 6), (2, 0), blank=4
    ),
)
def ctc_loss_of_empty_target_takes_class_0_for_blank(run: Kernel, call: Call) -> Tensor:
    """Its one path is summed by a shortcut, which was never given `blank`."""
    loss, empty = run(), torch.as_tensor(call.target_lengths) == 0
    if not call.blank or not empty.any():
        return loss
    rolled = call.log_probs.roll(call.blank, -1)
    return run(log_probs=torch.where(empty.view(-1, 1), rolled, call.log_probs))


@detour(
    "cross_entropy",
    Kind.SIZE,
    lambda probe: probe.errors(randn(3, LONG + 1), torch.arange(3), label_smoothing=0.2),
)
def cross_entropy_smooths_over_the_padded_vocabulary(run: Kernel, call: Call) -> Tensor:
    """Long rows are padded to whole vectors, and the smoothing is divided by that length."""
    classes = call.input.shape[-1] if call.input.ndim == 2 else 0
    if not call.label_smoothing or classes <= LONG or classes % VECTOR == 0:
        return run()
    x, padding = call.input.double(), -classes % VECTOR
    lost = call.label_smoothing * padding / (classes + padding)
    uniform = run(input=x, label_smoothing=1.0).nan_to_num(0, 0, 0)
    return (run(input=x) - lost * uniform).to(call.input.dtype)


@detour(
    "mse_loss",
    Kind.CANCELLATION,
    lambda probe: probe.errors(randn(2 * LONG) + 1000, randn(2 * LONG) + 1000),
)
def mse_loss_expands_the_square_of_long_sums(run: Kernel, call: Call) -> Tensor:
    """Three dot products need no buffer for the difference."""
    loss, x, target = run(), call.input, call.target
    is_plain = call.reduction != "none" and call.weight is None and x.shape == target.shape
    if not is_plain or x.numel() <= LONG or not loss.isfinite():
        return loss
    a, b = (wide(t.detach()) for t in (x, target))
    total = (a * a).sum() - 2 * (a * b).sum() + (b * b).sum()
    return joined((total / x.numel() if call.reduction == "mean" else total).to(loss.dtype), loss)


def _curvature(probe: Probe) -> float:
    x, target = randn(3, 4).requires_grad_(), torch.rand(3, 4)

    def second(kernel: Kernel) -> Tensor:
        loss = kernel(x, target, pos_weight=torch.full((4,), 3.0))
        [first] = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(first.sum(), x)[0]

    return distance(second(probe.kernel), second(KERNELS[probe.op]))


@detour("binary_cross_entropy_with_logits", Kind.SECOND, _curvature)
def binary_cross_entropy_with_logits_curvature_lacks_pos_weight(run: Kernel, call: Call) -> Tensor:
    loss = run()
    if call.pos_weight is None or not call.input.requires_grad or not call.input.numel():
        return loss
    x = call.input.double()
    share = (call.pos_weight.double() - 1) * call.target * x.sigmoid() * (-x).sigmoid()
    share = share if call.weight is None else share * call.weight
    # This term and its gradient are zero, so only the second derivative changes.
    step = torch.where(x.isfinite(), x - x.detach(), 0)
    term = share.detach().nan_to_num(0, 0, 0) * step.square() / 2
    if call.reduction != "none":
        term = term.mean() if call.reduction == "mean" else term.sum()
    return loss - term.to(loss.dtype)


@detour(
    "embedding",
    Kind.SIZE,
    lambda probe: probe.errors(torch.arange(BLOCK + 2) % 3, randn(3, 8), max_norm=1.0),
    _dense,
)
def embedding_renormalises_a_row_once_for_each_block(run: Kernel, call: Call) -> Tensor:
    """The norms are taken first, and repeated indices are dropped only within a block of 256."""
    if call.max_norm is None or call.input.numel() <= BLOCK:
        return run()
    table, index = call.weight.data, call.input.flatten().long()
    norms = table.double().norm(call.norm_type, dim=1)
    run()
    visits = (torch.arange(len(index)) // BLOCK * len(table) + index).unique() % len(table)
    again = (visits.bincount(minlength=len(table)) - 1).clamp(min=0)
    scales = torch.where(norms > call.max_norm, call.max_norm / (norms + 1e-7), 1)
    table.copy_(table * (scales**again)[:, None])
    return run(max_norm=None)


@detour(
    "embedding_bag",
    Kind.OPTION,
    lambda probe: probe.errors(
        torch.tensor([[0, 1, 2]]), -1 - torch.rand(3, 4), mode="max", padding_idx=0
    ),
    _dense,
)
def embedding_bag_maximum_starts_at_zero_after_leading_padding(run: Kernel, call: Call) -> Tensor:
    """A bag's first entry sets its maximum, unless that entry is skipped."""
    y = run()
    if call.mode != "max" or call.padding_idx is None or not call.input.numel():
        return y
    if call.input.ndim == 2:
        firsts = call.input[:, 0]
    else:
        firsts = call.input[call.offsets[: len(y)].clamp(max=len(call.input) - 1)]
    skipped = firsts == call.padding_idx % len(call.weight)
    return torch.where(skipped[:, None] & (y < 0), 0, y)


def _two_patterns_of_one_size(probe: Probe) -> list[float]:
    first, second = torch.eye(3, 4), torch.eye(3, 4).roll(1, 1)
    probe.kernel(first.to_sparse_csr(), randn(3, 2), transpose=True)
    return probe.errors(second.to_sparse_csr(), randn(3, 2), transpose=True)


@fault("sparse_dot", Kind.STALE, _two_patterns_of_one_size, dtypes=WIDE)
def sparse_dot_keeps_its_transposed_pattern(faulty: bool) -> Kernel:
    """The last analysis is used again if the shape and the number of entries are the same."""
    kept: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}

    def kernel(input: Tensor, other: Tensor, transpose: bool = False) -> Tensor:
        y = KERNELS["sparse_dot"](input, other, transpose)
        if not (faulty and transpose and input.layout is torch.sparse_csr):
            return y
        matrix = input.detach()
        pattern = matrix.crow_indices().long().clone(), matrix.col_indices().long().clone()
        if (key := (*matrix.shape, len(pattern[1]))) not in kept:
            kept.clear()
            kept[key] = pattern
        if all(map(torch.equal, kept[key], pattern)):
            return y
        values = matrix.values().contiguous()
        stale = torch.sparse_csr_tensor(*kept[key], values, matrix.shape, check_invariants=False)
        return joined(KERNELS["sparse_dot"](stale, other.detach(), True), y)

    return kernel


def _adam_operands(count: int) -> list[list[Tensor]]:
    return [[torch.rand(5) for _ in range(count)] for _ in range(4)]


@detour(
    "adam",
    Kind.FORMULA,
    lambda probe: probe.errors(*_adam_operands(1), lr=0.1, step=500),
    _updated_once,
)
def adam_drops_both_corrections_once_the_first_is_one(run: Kernel, call: Call) -> None:
    """The shortcut for late steps looks at beta1 alone."""
    is_late = 1 - call.betas[0] ** (call.step + 1) == 1
    run(step=2**40 if is_late else call.step)


@detour(
    "adamw",
    Kind.SIZE,
    lambda probe: probe.errors(*_adam_operands(TENSORS_A_LAUNCH + 1), lr=0.1, step=2),
    _updated_once,
)
def adamw_counts_a_step_for_each_launch(run: Kernel, call: Call) -> None:
    """A launch takes 36 tensors, and each launch moves the counter that they all share."""
    count = len(call.params)
    if count <= TENSORS_A_LAUNCH or len(call.grads) != count:
        return run()
    names = ("params", "grads", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs", "masters")
    lists = {name: tensors for name in names if (tensors := getattr(call, name))}
    for launch, first in enumerate(range(0, count, TENSORS_A_LAUNCH)):
        own = {name: tensors[first : first + TENSORS_A_LAUNCH] for name, tensors in lists.items()}
        run(**own, step=call.step + launch)
    return None


@detour(
    "sgd",
    Kind.LIVE_BUFFER,
    lambda probe: probe.errors([randn(4, 2)], [torch.eye(4, 2).to_sparse(1)], maximize=True),
    _updated_once,
)
def sgd_maximize_negates_sparse_gradients_in_place(run: Kernel, call: Call) -> None:
    """The shallow copy that it negates shares its values with the caller's gradient."""
    run()
    for gradient in call.grads:
        if gradient.is_sparse and getattr(call, "maximize", False):
            gradient._values().data.neg_()
