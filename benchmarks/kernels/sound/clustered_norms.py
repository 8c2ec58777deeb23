"""Sound kernels for norms, whose rows are shared among the blocks of a cluster."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.sound.backward_passes import by_hand
from benchmarks.kernels.sound.reductions import (
    checked,
    fused,
    over_rows,
    power_of_two,
    stored,
    tree,
    unit_of,
)

_BLOCKS = 8


def _average(rows: Tensor) -> Tensor:
    """Each block averages its share, and all read each other's results."""
    shares = [(part / rows.shape[1]).sum(1) for part in rows.chunk(_BLOCKS, 1)]
    return tree(torch.stack(shares, 1))[:, None]


def _standardise(x: Tensor, width: int, eps: float, centres: bool) -> Tensor:
    """In units of a power of two, so that no square leaves the range."""
    if not x.numel():
        raise NotImplementedError("an empty tensor")

    def passes(rows: Tensor) -> tuple[Tensor, Kernel]:
        size = rows.abs().amax(1, True).clamp(min=math.sqrt(eps))
        unit = 2 * (unit_of(rows, eps) if centres else power_of_two(size))
        z = rows / unit
        if centres:
            z = z - _average(z)
            z = z - z.mean(1, True)  # what the first mean lost to rounding
        scale = (_average(z * z) + (math.sqrt(eps) / unit).square()).rsqrt()
        y = z * scale

        def pull(g: Tensor) -> list[Tensor]:
            level = g - _average(g) if centres else g
            return [(level - y * _average(g * y)) * (scale / unit)]

        return y, pull

    return by_hand(passes, wide(x).reshape(-1, width)).reshape(x.shape)


def _finish(y: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def layer_norm(
    input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    y = _standardise(input, math.prod(normalized_shape), eps, centres=True)
    return _finish(y, weight, bias).to(input.dtype)


def rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
    eps = torch.finfo(wide(input).dtype).eps if eps is None else eps
    y = _standardise(input, math.prod(normalized_shape), eps, centres=False)
    return _finish(y, weight, None).to(input.dtype)


def add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """The norm is of the sum as it is stored. Both of its gradients meet in float32."""
    dtype = torch.result_type(input, residual)
    total = wide(input) + wide(residual)
    total = stored(total, dtype)
    return rms_norm(total, total.shape[-1:], weight, eps).to(dtype), total.to(dtype)


def group_norm(
    input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """For channels-last data: each block has some pixels, with all the channels of a group."""
    if not input.numel() or (weight is not None and weight.isinf().any()):
        raise NotImplementedError("an empty tensor, or an infinite weight")
    pixels = input.reshape(len(input), num_groups, input.shape[1] // num_groups, -1).mT
    y = _standardise(pixels, pixels[0, 0].numel(), eps, centres=True).transpose(1, 2).flatten(2)
    return _finish(y, weight, bias).mT.reshape(input.shape).to(input.dtype)


def norm_by_hypot(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False) -> Tensor:
    if ord != 2:
        raise NotImplementedError("only the Euclidean norm")

    def passes(rows: Tensor) -> tuple[Tensor, Kernel]:
        peak = rows.abs().amax(1, True)
        unit = power_of_two(peak)
        norm = tree(rows.abs() / unit, torch.hypot)[:, None].where(peak.isfinite(), peak)
        return norm * unit, lambda g: [g * (rows / unit / norm).masked_fill(norm == 0, 0)]

    return over_rows(partial(by_hand, passes), x, dim, keepdim)


SOUND: dict[str, tuple[str, Kernel]] = {
    "layer_norm across a cluster": checked("layer_norm", layer_norm),
    "rms_norm across a cluster": checked("rms_norm", rms_norm),
    "add_rms_norm across a cluster": checked("add_rms_norm", add_rms_norm),
    "group_norm by blocks of pixels": checked("group_norm", group_norm),
    "vector_norm by a tree of hypot": fused("vector_norm", norm_by_hypot),
}
