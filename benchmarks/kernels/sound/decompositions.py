"""Sound products, convolutions and pools that are put together from smaller ones."""

from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.parts import Kernel, forward_by, wide
from benchmarks.kernels.sound.reductions import checked, fused
from benchmarks.kernels.sound.trees import arrival_order
from opcheck.backends.torch.kernels import KERNELS
from opcheck.backends.torch.kernels.low_bit import decode


def _per_axis(option: Any, rank: int) -> list[int]:
    values = [option] if isinstance(option, int) else list(option)
    return values * rank if len(values) == 1 else values


def addmm_by_atomics(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """Each of eight parts of the depth scales its product, and adds it to the scaled input."""
    total = (
        input.masked_fill(input.new_ones((), dtype=torch.bool), 0) if beta == 0 else input * beta
    )
    left, right = mat1.tensor_split(8, 1), mat2.tensor_split(8, 0)
    for part in arrival_order(8, input.device).tolist():
        total = total + alpha * (left[part] @ right[part])
    return total


def _bfloat16_pieces(x: Tensor) -> list[Tensor]:
    """Three numbers of 8 bits that add up to each element, the least first."""
    high = (x.view(torch.int32) & -(2**16)).view(x.dtype)
    middle = ((x - high).view(torch.int32) & -(2**16)).view(x.dtype)
    return [x - high - middle, middle, high]


def matmul_by_nine_products(input: Tensor, other: Tensor) -> Tensor:
    """Float32 emulated on bfloat16 tensor cores. What is not finite is computed again."""

    def value(a: Tensor, b: Tensor) -> Tensor:
        if a.dtype is not torch.float32:
            return a @ b
        pairs = product(_bfloat16_pieces(a), _bfloat16_pieces(b))
        total = torch.zeros(()) + sum(left @ right for left, right in pairs)
        return total if total.isfinite().all() else a @ b

    return forward_by(value, torch.matmul)(input, other)


def grouped_mm_as_a_padded_batch(
    mat_a: Tensor, mat_b: Tensor, *, offs: Tensor | None = None
) -> Tensor:
    """Each group's rows are padded with zeros to the longest, for one batched product."""
    if offs is None or (mat_a.ndim, mat_b.ndim) != (2, 3) or not len(offs):
        raise NotImplementedError("only groups of rows")
    sizes = offs.diff(prepend=offs.new_zeros(1))
    is_row = torch.arange(int(sizes.max()), device=offs.device) < sizes[:, None]
    used = int(offs[-1])
    batch = mat_a.new_zeros(*is_row.shape, mat_a.shape[1]).index_put((is_row,), mat_a[:used])
    return F.pad((batch @ mat_b)[is_row], (0, 0, 0, len(mat_a) - used))


def int4_mm_on_rounded_weights(
    input: Tensor, weight: Tensor, scale: Tensor, zero: Tensor | None = None, group_size: int = 32
) -> Tensor:
    """One fused multiply-add makes each weight in the input's type, as tensor cores need it."""
    KERNELS["int4_mm"](input, weight, scale, zero, group_size)  # to refuse invalid calls
    codes = decode(weight, "int4").double()
    groups = torch.arange(codes.shape[1], device=input.device) // group_size
    weights = (codes * scale[:, groups] + (0 if zero is None else zero[:, groups])).to(input.dtype)
    parts = zip(wide(input).tensor_split(3, 1), wide(weights).tensor_split(3, 1), strict=True)
    return torch.stack([x @ w.T for x, w in parts]).flip(0).sum(0).to(input.dtype)


def conv1d_by_fft(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """Overlap and save. Its error follows a tile's norm. What is not finite is computed again."""
    if isinstance(padding, str) or not (input.numel() and weight.numel()):
        raise NotImplementedError("only explicit padding, and no empty operand")
    (step,), (margin,), (gap,) = (_per_axis(x, 1) for x in (stride, padding, dilation))
    taps = F.pad(weight[..., None], (0, gap - 1)).flatten(2)[..., : (weight.shape[2] - 1) * gap + 1]
    span, x = taps.shape[2], F.pad(input if input.ndim == 3 else input[None], (margin, margin))
    size = max(16, 1 << (2 * span - 1).bit_length())
    hop, length = size - span + 1, x.shape[2] - span + 1
    tiles = torch.fft.rfft(F.pad(x, (0, -length % hop)).unfold(2, size, hop))
    filters = torch.fft.rfft(taps, size).conj().unflatten(0, (groups, -1))
    spectra = torch.einsum("ngctf,gocf->ngotf", tiles.unflatten(1, (groups, -1)), filters)
    y = torch.fft.irfft(spectra.flatten(1, 2), size)[..., :hop].flatten(2)[..., :length:step]
    if not y.isfinite().all():
        return F.conv1d(input, weight, bias, stride, padding, dilation, groups)
    y = y if bias is None else y + bias[:, None]
    return (y if input.ndim == 3 else y[0]).contiguous()


def conv_transpose3d_by_planes(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    """Each plane of the filter is a 2-d transposed convolution, added to the planes it reaches."""
    if not (input.numel() and weight.numel()):
        raise NotImplementedError("no empty operand")
    steps, margins, extras, gaps = (
        _per_axis(x, 3) for x in (stride, padding, output_padding, dilation)
    )
    x = input if input.ndim == 5 else input[None]
    planes, depth = x.transpose(1, 2).flatten(0, 1).contiguous(), x.shape[2]
    options = (None, steps[1:], margins[1:], extras[1:], groups, gaps[1:])
    parts = [F.conv_transpose2d(planes, w.contiguous(), *options) for w in weight.unbind(2)]
    full = (depth - 1) * steps[0] + (len(parts) - 1) * gaps[0] + 1 + extras[0]
    y = x.new_zeros(len(x), full, *parts[0].shape[1:])
    for tap, part in enumerate(parts):
        reached = torch.arange(depth, device=x.device) * steps[0] + tap * gaps[0]
        y = y.index_add(1, reached, part.unflatten(0, (len(x), depth)))
    y = y[:, margins[0] : full - margins[0]].transpose(1, 2)
    y = y if bias is None else y + bias[:, None, None, None]
    return (y if input.ndim == 5 else y[0]).contiguous()


def separable_max_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Down the columns and then along the rows, so that ties fall otherwise than in PyTorch."""
    options = [_per_axis(x, 2) for x in (kernel_size, stride or kernel_size, padding, dilation)]
    y, found = wide(input).contiguous(), []
    for axis in range(2):
        along = [
            [value if i == axis else idle for i, value in enumerate(option)]
            for option, idle in zip(options, (1, 1, 0, 1), strict=True)
        ]
        size, _, margin, gap = (option[axis] for option in options)
        if size > 1 and margin and gap > y.shape[axis - 2]:
            raise NotImplementedError("a window may hold only padding")
        y, indices = F.max_pool2d(y, *along, ceil_mode, True)
        found.append(indices.flatten(-2))
    y = y.to(input.dtype)
    return (y, found[0].gather(-1, found[1]).view(y.shape)) if return_indices else y


SOUND: dict[str, tuple[str, Kernel]] = {
    "split-K addmm by atomics": fused("addmm", addmm_by_atomics),
    "matmul by nine bfloat16 products": fused("matmul", matmul_by_nine_products),
    "grouped_mm as a padded batch": fused("grouped_mm", grouped_mm_as_a_padded_batch),
    "int4_mm on rounded weights": ("int4_mm", int4_mm_on_rounded_weights),
    "FFT conv1d": fused("conv1d", conv1d_by_fft),
    "conv_transpose3d by planes": fused("conv_transpose3d", conv_transpose3d_by_planes),
    "separable max_pool2d": checked("max_pool2d", separable_max_pool2d),
}
