"""Sound kernels that select by the bits of a key, and that scatter by atomic additions."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.sound.reductions import fused
from benchmarks.kernels.sound.selection import Ranked, list_scattered, rank_along
from benchmarks.kernels.sound.trees import arrival_order

_SIGNED = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _keys(x: Tensor) -> Tensor:
    """Signed integers in the order of the values, with one zero, and one NaN above all."""
    if not x.is_floating_point():
        return x.short() if x.itemsize == 1 else x
    bits = x.contiguous().view(_SIGNED[x.itemsize])
    greatest = torch.iinfo(bits.dtype).max
    return torch.where(bits < 0, -(bits & greatest), bits).masked_fill(x.isnan(), greatest)


def _order_by_bytes(keys: Tensor) -> Tensor:
    """A stable pass for each byte, from the lowest."""
    order = torch.arange(keys.shape[1], device=keys.device).expand(keys.shape)
    for byte in range(keys.itemsize):
        digits = keys.gather(1, order) >> 8 * byte
        digits = digits.to(torch.int8 if byte == keys.itemsize - 1 else torch.uint8)
        order = order.gather(1, digits.argsort(dim=1, stable=True))
    return order


def radix_sort(
    input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False
) -> Ranked:
    return rank_along(lambda x: _order_by_bytes(~_keys(x) if descending else _keys(x)), input, dim)


def radix_select(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Ranked:
    """Finds the k-th key bit by bit, and takes what beats it and then the last of its equals."""

    if not (input.ndim or k):
        raise NotImplementedError("none of a 0-d tensor")

    def choose(rows: Tensor) -> Tensor:
        if not 0 <= k <= rows.shape[1]:
            raise ValueError(f"k is {k}, and must be from 0 to {rows.shape[1]}")
        keys = _keys(rows) if largest else ~_keys(rows)
        limits = torch.iinfo(keys.dtype)
        cut = torch.where((keys >= 0).sum(1, True) >= k, 0, limits.min).to(keys.dtype)
        for bit in reversed(range(limits.bits - 1)):
            higher = cut | 1 << bit
            cut = torch.where((keys >= higher).sum(1, True) >= k, higher, cut)
        beats, ties = keys > cut, keys == cut
        is_taken = beats | ties & (ties.flip(1).cumsum(1).flip(1) <= k - beats.sum(1, True))
        taken = is_taken.nonzero()[:, 1].reshape(len(rows), k)
        return taken.gather(1, _order_by_bytes(~keys.gather(1, taken))) if sorted else taken

    return rank_along(choose, input, dim)


def argmax_in_two_passes(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The greatest key, and then the least index that holds it."""
    shape = input.detach().argmax(dim, keepdim).shape  # which refuses invalid calls
    x = input.detach()
    keys = _keys(x.flatten() if dim is None else torch.atleast_1d(x).movedim(dim, -1))
    places = torch.arange(keys.shape[-1], device=x.device)
    return places.where(keys == keys.amax(-1, True), len(places)).amin(-1).reshape(shape)


def scatter_add_by_atomics(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    if not index.numel():
        return input.scatter_add(dim, index, src)
    places, terms = list_scattered(input, dim, index, src)
    order = arrival_order(len(places), input.device)
    return input.flatten().index_add(0, places[order], terms[order]).view(input.shape)


def embedding_bag_by_atomics(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: Any = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """A thread for each index adds its row, already weighed, to its bag."""
    if max_norm is not None or scale_grad_by_freq or sparse or mode == "max":
        raise NotImplementedError("only plain sums and means")
    ids, places = input.flatten().long(), arrival_order(input.numel(), input.device)
    if offsets is None:
        count, bags = len(input), places // max(input.shape[1], 1)
    else:
        count = len(offsets) - include_last_offset
        bags = torch.searchsorted(offsets.long().contiguous(), places, right=True) - 1
    counts = (bags >= 0) & (bags < count)
    if padding_idx is not None:
        counts &= ids[places] != padding_idx % len(weight)
    places, bags = places[counts], bags[counts]
    rows = weight[ids[places]]
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.flatten()[places, None]
    if mode == "mean":
        rows = rows * bags.bincount()[bags, None].to(rows.dtype).reciprocal()
    return weight.new_zeros(count, weight.shape[1]).index_add(0, bags, rows)


SOUND: dict[str, tuple[str, Kernel]] = {
    "radix sort": ("sort", radix_sort),
    "topk by radix select": ("topk", radix_select),
    "argmax in two passes": ("argmax", argmax_in_two_passes),
    "scatter_add by atomics": fused("scatter_add", scatter_add_by_atomics),
    "embedding_bag by atomics": fused("embedding_bag", embedding_bag_by_atomics),
}
