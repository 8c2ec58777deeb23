"""Faults of losses, CTC included."""

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind
from benchmarks.kernels.faults.batch1.detours import NARROW, Call, detour, scaled_gradient
from benchmarks.kernels.parts import Kernel, forward_by
from benchmarks.kernels.witness import Probe, randn

TILE = 256


def _ctc_errors(probe: Probe, frames: tuple[int, ...], **options: bool) -> list[float]:
    targets = torch.tensor([[1, 2, 4], [3, 1, 4]])
    return probe.errors(randn(6, 2, 5).log_softmax(-1), targets, frames, (2, 2), **options)


@detour("ctc_loss", Kind.STRIDES, lambda probe: _ctc_errors(probe, (6, 6)))
def ctc_loss_takes_longest_target_for_row_pitch(run: Kernel, call: Call) -> Tensor:
    """It shows when the targets are padded beyond the longest."""
    targets = call.targets
    if targets.ndim != 2 or not targets.numel():
        return run()
    longest = int(torch.as_tensor(call.target_lengths).max())
    if longest >= targets.shape[1]:
        return run()
    misread = targets.flatten()[: len(targets) * longest].view(len(targets), longest)
    # Padding may hold any number, and must not become an address.
    padded = torch.cat([misread, targets[:, longest:]], 1)
    return run(targets=padded.clamp(0, call.log_probs.shape[-1] - 1))


@detour("ctc_loss", Kind.OPTION, lambda probe: _ctc_errors(probe, (6, 1), zero_infinity=True))
def ctc_loss_mean_leaves_out_zeroed_samples(run: Kernel, call: Call) -> Tensor:
    if not call.zero_infinity or call.reduction != "mean":
        return run()
    log_probs = call.log_probs.double()
    feasible = ~run(log_probs=log_probs.detach(), reduction="none", zero_infinity=False).isinf()
    loss = run(log_probs=log_probs) * (feasible.numel() / max(int(feasible.sum()), 1))
    return loss.to(call.log_probs.dtype)


@detour(
    "cross_entropy",
    Kind.NONFINITE,
    lambda probe: probe.errors(
        torch.tensor([[1.0, 2.0], [-torch.inf, -torch.inf]]), torch.tensor([0, -100])
    ),
)
def cross_entropy_masks_ignored_rows_by_product(run: Kernel, call: Call) -> Tensor:
    """When it reduces, an ignored row that is not finite gives 0 * NaN."""
    loss = run()
    if call.target.is_floating_point() or call.reduction == "none" or not call.input.numel():
        return loss
    totals = call.input.detach().double().logsumexp(min(1, call.input.ndim - 1))
    ignored = torch.where(call.target == call.ignore_index, totals, 0)
    return loss + (0 * ignored).sum().to(loss.dtype)


@detour(
    "binary_cross_entropy_with_logits",
    Kind.FORMULA,
    lambda probe: probe.errors(
        randn(3, 4),
        torch.rand(3, 4).requires_grad_(),
        pos_weight=torch.full((4,), 3.0),
        reduction="none",
    ),
)
def binary_cross_entropy_with_logits_target_gradient_lacks_pos_weight(
    run: Kernel, call: Call
) -> Tensor:
    if call.pos_weight is None or not call.target.requires_grad:
        return run()

    def graph() -> Tensor:
        return run(target=call.target.detach()) + run(input=call.input.detach(), pos_weight=None)

    return forward_by(run, graph)()


def _scaled_loss(probe: Probe) -> list[float]:
    x = torch.ones(1_500_000, dtype=torch.float16, requires_grad=True)
    return probe.errors(x, torch.zeros_like(x), upstream=torch.tensor(4096.0).half())


@detour("mse_loss", Kind.RANGE, _scaled_loss, dtypes=("float16",))
def mse_loss_backward_factor_underflows(run: Kernel, call: Call) -> Tensor:
    """2 / N is held in float16, where it is subnormal past 32,768 elements."""
    count = max(call.input.numel(), call.target.numel())
    if call.reduction != "mean" or call.weight is not None or not count:
        return run()
    factor = float(torch.tensor(2 / count).half()) * count / 2
    x, target = (scaled_gradient(t.double(), factor) for t in (call.input, call.target))
    return run(input=x, target=target).to(call.input.dtype)


@detour(
    "cross_entropy",
    Kind.DTYPE,
    lambda probe: probe.errors(
        randn(4, 3, dtype=torch.float16), torch.arange(4) % 3, torch.tensor([0.25, 1, 8]).bfloat16()
    ),
    dtypes=NARROW,
)
def cross_entropy_dispatches_on_width_of_class_weights(run: Kernel, call: Call) -> Tensor:
    """Weights of the other 16-bit type are read as the input's."""
    if call.weight is None or call.weight.element_size() != call.input.element_size():
        return run()
    same = call.weight.dtype is call.input.dtype
    return run(weight=call.weight if same else call.weight.view(call.input.dtype))


def _many_weights(probe: Probe) -> list[float]:
    ones = torch.ones(600 * TILE, dtype=torch.bfloat16)
    return probe.errors(ones, torch.zeros_like(ones), weight=ones)


@detour("l1_loss", Kind.ACCUMULATOR, _many_weights, dtypes=("bfloat16",))
def l1_loss_adds_tiles_of_weights_in_bfloat16(run: Kernel, call: Call) -> Tensor:
    """Each tile adds its share of the mean's divisor to one 16-bit number."""
    if call.weight is None or call.reduction != "mean" or call.weight.numel() <= TILE:
        return run()
    weight, total = call.weight.detach().double(), call.weight.new_zeros(())
    for tile in weight.flatten().split(TILE):
        total = (total.double() + tile.sum()).to(total.dtype)
    factor = (weight.sum() / total).nan_to_num(1, 1, 1)
    return (run(input=call.input.double()) * factor).to(call.input.dtype)
