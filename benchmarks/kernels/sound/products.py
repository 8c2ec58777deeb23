"""Sound kernels for matrix products, convolutions and average pooling."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.sound.reductions import block_size, fused

Sizes = tuple[int, ...]
MOST_TAPS = 64


def _k_blocks(a: Tensor, b: Tensor, multiple: int) -> list[Tensor]:
    size = block_size(a.shape[-1], multiple)
    pairs = zip(a.split(size, -1), b.split(size, max(b.ndim - 2, 0)), strict=True)
    return [left @ right for left, right in pairs]


def blocked_matmul(input: Tensor, other: Tensor) -> Tensor:
    first, *rest = _k_blocks(input, other, 16)
    return sum(rest, first)


def stream_k_matmul(input: Tensor, other: Tensor) -> Tensor:
    """Each tile of the output passes from one worker to the next at its own K-block."""
    blocks = _k_blocks(input, other, 32)
    head = tail = torch.zeros_like(blocks[0])
    tiles = torch.arange(head.numel(), device=head.device).reshape(head.shape) // 16
    handover = (tiles * 5 + 1) % len(blocks)
    for k, block in enumerate(blocks):
        head, tail = head + block.where(k < handover, 0), tail + block.where(k >= handover, 0)
    return head + tail


def bias_first_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return sum(_k_blocks(input, weight.t(), 32), input.new_zeros(()) if bias is None else bias)


def _each(value: Any, rank: int) -> Sizes:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * rank if len(values) == 1 else values


def _batched(input: Tensor, weight: Tensor) -> Tensor:
    # Such a weight would meet the zeros that these algorithms add.
    if not (input.numel() and weight.numel() and weight.isfinite().all()):
        raise NotImplementedError("empty operands, or weights that are not finite")
    return input if input.ndim == weight.ndim else input[None]


def _finished(y: Tensor, input: Tensor, bias: Tensor | None) -> Tensor:
    y = y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))
    return y if input.ndim == y.ndim else y[0]


def _padded(x: Tensor, widths: list[tuple[int, int]]) -> Tensor:
    return F.pad(x, [width for pair in reversed(widths) for width in pair])


def _reaches(weight: Tensor, dilation: Sizes) -> list[int]:
    return [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]


def _taps(weight: Tensor, counts: Any, stride: Sizes, dilation: Sizes) -> Iterator[tuple[Any, Any]]:
    """The index of each tap, and that of the positions which it touches."""
    if math.prod(weight.shape[2:]) > MOST_TAPS:
        raise NotImplementedError("too many taps")
    for tap in product(*map(range, weight.shape[2:])):
        axes = zip(tap, counts, stride, dilation, strict=True)
        yield (..., *tap), (..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, n, s, d in axes))


def convolution(
    valid: Kernel,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """valid: the convolution without padding or bias."""
    rank = weight.ndim - 2
    stride, dilation = _each(stride, rank), _each(dilation, rank)
    if padding == "same":
        widths = [(reach // 2, reach - reach // 2) for reach in _reaches(weight, dilation)]
    else:
        widths = [(p, p) for p in _each(0 if padding == "valid" else padding, rank)]
    x = _padded(_batched(input, weight), widths)
    return _finished(valid(x, weight, stride, dilation, groups), input, bias)


def _pointwise(x: Tensor, matrix: Tensor, groups: int) -> Tensor:
    y = matrix.unflatten(0, (groups, -1)) @ x.flatten(2).unflatten(1, (groups, -1))
    return y.reshape(len(x), len(matrix), *x.shape[2:])


def _by_taps(x: Tensor, weight: Tensor, stride: Sizes, dilation: Sizes, groups: int) -> Tensor:
    axes = zip(x.shape[2:], _reaches(weight, dilation), stride, strict=True)
    taps = _taps(weight, [(n - reach - 1) // s + 1 for n, reach, s in axes], stride, dilation)
    return sum((_pointwise(x[at], weight[tap], groups) for tap, at in taps), x.new_zeros(()))


def _im2col(x: Tensor, weight: Tensor, stride: Sizes, dilation: Sizes, groups: int) -> Tensor:
    windows = x.unfold(2, _reaches(weight, dilation)[0] + 1, stride[0])[..., :: dilation[0]]
    return _pointwise(windows.mT.flatten(1, 2), weight.flatten(1), groups)


def _winograd(x: Tensor, weight: Tensor, stride: Sizes, dilation: Sizes, groups: int) -> Tensor:
    """F(2, 3) along each axis. Shorter filters are padded, and strides drop outputs."""
    if max(weight.shape[2:]) > 3 or max(dilation) > 1:
        raise NotImplementedError("only up to 3 adjacent taps")
    data, taps = (max(float(t.detach().nan_to_num(0, 0, 0).abs().max()), 1) for t in (x, weight))
    if data * taps * 128 * weight.shape[1] > torch.finfo(x.dtype).max:
        raise NotImplementedError("the transforms could overflow")
    counts = [n - k + 1 for n, k in zip(x.shape[2:], weight.shape[2:], strict=True)]
    x = _padded(x, [(0, c + c % 2 + 2 - n) for c, n in zip(counts, x.shape[2:], strict=True)])
    weight, rank = _padded(weight, [(0, 3 - k) for k in weight.shape[2:]]), len(counts)
    for axis in range(2, 2 + rank):
        a, b, c, d = x.unfold(axis, 4, 2).unbind(-1)
        x = torch.stack([a - c, b + c, c - b, b - d], -1)
        a, b, c = weight.unbind(2)
        weight = torch.stack([a, (a + b + c) / 2, (a - b + c) / 2, c], -1)
    tiles = x.reshape(len(x), groups, weight.shape[1], -1, 4**rank)
    y = torch.einsum("ngctp,gocp->ngotp", tiles, weight.flatten(2).unflatten(0, (groups, -1)))
    y = y.reshape(len(x), len(weight), *x.shape[2:])
    for axis in reversed(range(2, 2 + rank)):
        a, b, c, d = y.unbind(-1)
        y = torch.stack([a + b + c, b - c - d], axis + 1).flatten(axis, axis + 1)
    return y[(..., *(slice(0, n, s) for n, s in zip(counts, stride, strict=True)))]


def transposed(
    full: Kernel,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    """full: the uncropped result, from a weight with its output channels first."""
    x, rank = _batched(input, weight), weight.ndim - 2
    swapped = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    y = full(x, swapped, _each(stride, rank), _each(dilation, rank), groups)
    y = _padded(y, [(0, extra) for extra in _each(output_padding, rank)])
    return _finished(_padded(y, [(-p, -p) for p in _each(padding, rank)]), input, bias)


def _zero_insertion(
    x: Tensor, weight: Tensor, stride: Sizes, dilation: Sizes, groups: int
) -> Tensor:
    sizes = [(n - 1) * s + 1 for n, s in zip(x.shape[2:], stride, strict=True)]
    spread = x.new_zeros(*x.shape[:2], *sizes)
    spread[(..., *(slice(None, None, s) for s in stride))] = x
    return F.conv2d(
        spread, weight.flip(2, 3), None, 1, _reaches(weight, dilation), dilation, groups
    )


def _col2im(x: Tensor, weight: Tensor, stride: Sizes, dilation: Sizes, groups: int) -> Tensor:
    columns = _pointwise(x, weight.mT.flatten(0, 1), groups)
    length = (x.shape[2] - 1) * stride[0] + _reaches(weight, dilation)[0] + 1
    y = F.fold(columns, (1, length), (1, weight.shape[2]), (1, *dilation), 0, (1, *stride))
    return y[:, :, 0]


def separable_average(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    (kh, kw), (sh, sw), (ph, pw) = (
        _each(v, 2) for v in (kernel_size, stride or kernel_size, padding)
    )
    modes = ceil_mode, count_include_pad
    rows = F.avg_pool2d(input, (1, kw), (1, sw), (0, pw), *modes, divisor_override)
    return F.avg_pool2d(rows, (kh, 1), (sh, 1), (ph, 0), *modes, divisor_override and 1)


def separable_adaptive_average(input: Tensor, output_size: Any) -> Tensor:
    height, width = _each(output_size, 2)
    if 0 in (height, width):
        raise NotImplementedError("an empty output")
    rows = F.adaptive_avg_pool2d(input, (input.shape[-2], width))
    return F.adaptive_avg_pool2d(rows, (height, rows.shape[-1]))


SOUND: dict[str, tuple[str, Kernel]] = {
    "matmul in K-blocks": fused("matmul", blocked_matmul),
    "stream-K matmul": fused("matmul", stream_k_matmul),
    "linear from the bias": fused("linear", bias_first_linear),
    "conv2d by taps": fused("conv2d", partial(convolution, _by_taps)),
    "conv3d by taps": fused("conv3d", partial(convolution, _by_taps)),
    "im2col conv1d": fused("conv1d", partial(convolution, _im2col)),
    "Winograd conv1d": fused("conv1d", partial(convolution, _winograd)),
    "Winograd conv2d": fused("conv2d", partial(convolution, _winograd)),
    "col2im conv_transpose1d": fused("conv_transpose1d", partial(transposed, _col2im)),
    "conv_transpose2d by zero insertion": fused(
        "conv_transpose2d", partial(transposed, _zero_insertion)
    ),
    "separable avg_pool2d": fused("avg_pool2d", separable_average),
    "separable adaptive_avg_pool2d": fused("adaptive_avg_pool2d", separable_adaptive_average),
}
