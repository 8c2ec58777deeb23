"""Ops that only move elements."""

from collections.abc import Sequence
from itertools import zip_longest

import torch
import torch.nn.functional as F
from torch import Tensor

from opcheck.backends.base import Kernel

Bounds = Sequence[int | None]


def _slice(input: Tensor, begin: Bounds, end: Bounds, step: Bounds = ()) -> Tensor:
    for dim, bounds in enumerate(zip_longest(begin, end, step)):
        picked = range(input.shape[dim])[slice(*bounds)]
        # PyTorch takes only positive steps.
        ahead = picked if picked.step > 0 else picked[::-1]
        part = slice(ahead.start, ahead.stop, ahead.step) if ahead else slice(0)
        input = input[(*[slice(None)] * dim, part)]
        input = input if picked.step > 0 else input.flip(dim)
    return input


def _slice_like(input: Tensor, like: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    for dim in range(input.ndim) if dims is None else dims:
        input = input.narrow(dim, 0, like.shape[dim])
    return input


def _depth_to_space(input: Tensor, block: int, order: str = "dcr") -> Tensor:
    if order == "crd":
        return F.pixel_shuffle(input, block)
    y = input.unflatten(1, (block, block, input.shape[1] // block**2)).permute(0, 3, 4, 1, 5, 2)
    return y.flatten(4).flatten(2, 3)


def _space_to_depth(input: Tensor, block: int, order: str = "dcr") -> Tensor:
    if order == "crd":
        return F.pixel_unshuffle(input, block)
    y = input.unflatten(3, (input.shape[3] // block, block))
    y = y.unflatten(2, (input.shape[2] // block, block))
    return y.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)


_OWN = ("reshape", "flatten", "squeeze", "unsqueeze", "cat", "split", "flip", "zeros_like")
MOVES: dict[str, Kernel] = {
    **{name: getattr(torch, name) for name in _OWN},
    "pad": F.pad,
    "slice": _slice,
    "slice_like": _slice_like,
    "broadcast_like": lambda input, like: input.expand_as(like),
    "depth_to_space": _depth_to_space,
    "space_to_depth": _space_to_depth,
}
