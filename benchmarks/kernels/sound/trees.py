"""Sound reductions and scans that combine their terms in trees, or as blocks arrive."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.sound.reductions import checked, fused

Parts = tuple[Tensor, ...]
_BLOCK = 256


def arrival_order(count: int, device: torch.device) -> Tensor:
    """An order that atomic additions might take, and the same one in each run."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(count)).to(device)


def _as_rows(x: Tensor, dim: Any, keepdim: bool) -> tuple[Tensor, list[int]]:
    """Return a row for each result, and the results' shape."""
    named = [dim] if isinstance(dim, int) else list(dim or range(x.ndim))
    axes = sorted({axis % x.ndim for axis in named}) if x.ndim else []
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    moved = x.permute(*kept, *axes) if x.ndim else x
    rows = moved.reshape(moved.shape[: len(kept)].numel(), moved.shape[len(kept) :].numel())
    return rows, [1 if i in axes else n for i, n in enumerate(x.shape) if keepdim or i in kept]


def _add_by_shuffles(rows: Tensor) -> Tensor:
    """Each block folds its upper half onto its lower, and then adds its sum atomically."""
    width = min(_BLOCK, 1 << max(rows.shape[1] - 1, 0).bit_length())
    count = -(-rows.shape[1] // width)
    blocks = F.pad(rows, (0, count * width - rows.shape[1])).reshape(len(rows), count, width)
    while blocks.shape[2] > 1:
        blocks = torch.add(*blocks.chunk(2, 2))
    sums = blocks[:, arrival_order(count, rows.device), 0]
    places = torch.zeros(count, dtype=torch.long, device=rows.device)
    return rows.new_zeros(len(rows), 1).index_add(1, places, sums)


def mean_by_shuffles(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    rows, shape = _as_rows(input, dim, keepdim)
    return (_add_by_shuffles(rows) / rows.shape[1]).reshape(shape)


def var_about_a_refined_mean(
    input: Tensor, dim: Any = None, *, correction: float = 1, keepdim: bool = False
) -> Tensor:
    """Three passes: the mean, the mean of what it leaves, and the squares."""
    rows, shape = _as_rows(input, dim, keepdim)
    count = rows.shape[1]
    centred = rows - _add_by_shuffles(rows.detach() / count)
    centred = centred - _add_by_shuffles(centred) / count
    return (_add_by_shuffles(centred * centred) / max(count - correction, 0)).reshape(shape)


def _scan_by_pairs(combine: Callable[[Parts, Parts], Parts], terms: Parts) -> Parts:
    """Brent and Kung's scan along the last axis. combine: of the earlier and the later."""
    length = terms[0].shape[-1]
    if length < 2:
        return terms

    def cut(parts: Parts, *bounds: int | None) -> Parts:
        return tuple(x[..., slice(*bounds)] for x in parts)

    def weave(first: Tensor, even: Tensor, odd: Tensor) -> Tensor:
        even = torch.cat([first, even], -1)
        pairs = torch.stack([even[..., : length // 2], odd], -1).flatten(-2)
        return torch.cat([pairs, even[..., length // 2 :]], -1)

    odds = _scan_by_pairs(combine, combine(cut(terms, 0, -1, 2), cut(terms, 1, None, 2)))
    evens = combine(cut(odds, (length - 1) // 2), cut(terms, 2, None, 2))
    return tuple(map(weave, cut(terms, 1), evens, odds))


def cumsum_by_pairs(input: Tensor, dim: int) -> Tensor:
    rows = torch.atleast_1d(input).movedim(dim, -1).clone()
    (sums,) = _scan_by_pairs(lambda a, b: (a[0] + b[0],), (rows,))
    return sums.movedim(-1, dim).reshape(input.shape)


def selective_scan_by_pairs(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Any:
    """An associative scan over pairs of a decay and an input."""
    if cu_seqlens is not None or not u.numel():
        raise NotImplementedError("no packed sequences, and no empty input")

    def per_channel(x: Tensor) -> Tensor:
        if x.ndim == 2:
            return wide(x)[..., None]
        grouped = wide(x if x.ndim == 4 else x[:, None])
        return grouped.repeat_interleave(u.shape[1] // grouped.shape[1], 1)

    x, step = wide(u), wide(delta) + (0 if delta_bias is None else delta_bias[:, None])
    step = F.softplus(step) if delta_softplus else step
    decays, inputs = (
        (step[:, :, None] * A[..., None]).exp(),
        (step * x)[:, :, None] * per_channel(B),
    )
    start = torch.zeros_like(inputs[..., 0]) if initial_state is None else initial_state
    first = inputs[..., :1] + decays[..., :1] * start[..., None]
    terms = (decays, torch.cat([first, inputs[..., 1:]], -1))
    states = _scan_by_pairs(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), terms)[1]
    y = (states * per_channel(C)).sum(2) + (0 if D is None else D[:, None] * x)
    y = (y if z is None else y * F.silu(wide(z))).to(u.dtype)
    return (y, states[..., -1].clone()) if return_last_state else y


SOUND: dict[str, tuple[str, Kernel]] = {
    "mean by shuffles and atomics": fused("mean", mean_by_shuffles),
    "var about a refined mean": fused("var", var_about_a_refined_mean),
    "Brent-Kung cumsum": fused("cumsum", cumsum_by_pairs),
    "Brent-Kung selective_scan": checked("selective_scan", selective_scan_by_pairs),
}
