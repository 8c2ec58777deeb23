"""Sound kernels that join runs of doubling length, or compare keys in place of numbers."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.sound.reductions import checked
from benchmarks.kernels.sound.state_spaces import selective_scan


def _as_keys(x: Tensor) -> Tensor:
    """Integers in the order of the numbers, with one zero and with NaN above all."""
    if not x.is_floating_point():
        return x.long()
    bits = (x.detach() + 0.0).view(getattr(torch, f"int{8 * x.itemsize}"))
    greatest = torch.iinfo(bits.dtype).max
    return bits.where(bits >= 0, bits ^ greatest).masked_fill(x.isnan(), greatest).long()


def merge_sort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> tuple[Tensor, Tensor]:
    """Each key's place in a merged run is its own, plus its rank in the other run."""
    if not (input.ndim and input.numel()):
        values, indices = torch.sort(input, dim=dim, stable=True)
        return values, indices
    keys = _as_keys(input).movedim(dim, -1)
    length, levels = keys.shape[-1], (keys.shape[-1] - 1).bit_length()
    padding = keys.new_full((*keys.shape[:-1], 2**levels - length), torch.iinfo(torch.int64).max)
    keys = torch.cat([~keys if descending else keys, padding], -1)
    shape, order = keys.shape, torch.arange(2**levels, device=keys.device).expand_as(keys)
    for run in (2**level for level in range(levels)):
        keys, order = keys.reshape(-1, 2 * run), order.reshape(-1, 2 * run)
        first, second = (half.contiguous() for half in keys.chunk(2, 1))
        ranks = torch.searchsorted(second, first), torch.searchsorted(first, second, right=True)
        places = torch.cat(ranks, 1) + torch.arange(run, device=keys.device).repeat(2)
        keys, order = (x.scatter(1, places, x) for x in (keys, order))
    order = order.reshape(shape)[..., :length].movedim(-1, dim).contiguous()
    return input.gather(dim, order), order


def moe_topk(
    gating_output: Tensor, topk: int, renormalize: bool = False, scoring: str = "softmax"
) -> tuple[Tensor, Tensor]:
    """A logit and its expert are one key, and renormalising is a softmax over the winners."""
    logits = wide(gating_output)
    if logits.dtype is torch.float64:
        raise NotImplementedError("float64 leaves no room for the expert")
    last = logits.shape[1] - 1
    keys = _as_keys(logits) * 2**32 + torch.arange(last, -1, -1, device=logits.device)
    ids = last - keys.topk(topk).values % 2**32
    if scoring == "softmax" and not renormalize:
        return logits.softmax(1).gather(1, ids), ids.int()
    winners = logits.gather(1, ids)
    if not renormalize:
        return winners.sigmoid(), ids.int()
    return (winners if scoring == "softmax" else F.logsigmoid(winners)).softmax(1), ids.int()


def _scan_as_sklansky(state: Tensor, log_decay: Tensor, drive: Tensor) -> tuple[Tensor, Tensor]:
    """In each round, every second run takes in the last step of the run before it."""
    length, levels = drive.shape[1], (drive.shape[1] - 1).bit_length()
    decay = log_decay.exp()
    if any(x.isinf().any() for x in (state, decay, drive)):
        raise NotImplementedError("infinities, which another order of products turns into NaN")
    drive = torch.cat([drive[:, :1] + decay[:, :1] * state[:, None], drive[:, 1:]], 1)
    decay, drive = (F.pad(x, (0, 0, 0, 0, 0, 2**levels - length)) for x in (decay, drive))
    for level in range(levels):
        runs = (x.unflatten(1, (2 ** (levels - level - 1), 2, 2**level)) for x in (decay, drive))
        (early, late), (first, second) = (x.unbind(2) for x in runs)
        drive = torch.stack([first, second + late * first[:, :, -1:]], 2).flatten(1, 3)
        decay = torch.stack([early, late * early[:, :, -1:]], 2).flatten(1, 3)
    return drive[:, :length], drive[:, length - 1]


SOUND: dict[str, tuple[str, Kernel]] = {
    "merge sort by ranks": ("sort", merge_sort),
    "moe_topk by packed keys": checked("moe_topk", moe_topk),
    "Sklansky selective_scan": checked(
        "selective_scan", partial(selective_scan, advance=_scan_as_sklansky, chunk=256)
    ),
}
