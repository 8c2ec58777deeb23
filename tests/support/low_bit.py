"""Quantisers and their inputs, as users write them in PyTorch."""

import torch

from benchmarks.kernels.sound.low_bit import add_as_hopper
from tests.support.tensors import normal

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
E8M0, PAIRS = torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
FLOAT4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def draw(*shape, dtype=torch.bfloat16, seed=0):
    return normal(*shape, dtype=dtype, seed=seed, requires_grad=False)


def draw_scales(*shape, seed=0):
    return draw(*shape, dtype=torch.float32, seed=seed).sigmoid() + 0.1


def find_scale(x, largest):
    return x.abs().amax(-1, keepdim=True).clamp(min=1e-5) / largest


def to_int8(x, step=torch.round):
    scale = find_scale(x, 127)
    return step(x / scale).clamp(-128, 127).to(torch.int8), scale


def to_float8(x, dtype=E4M3):
    largest = torch.finfo(dtype).max
    scale = find_scale(x.float(), largest)
    return (x.float() / scale).clamp(-largest, largest).to(dtype), scale


def pass_through(x, dtype):
    """Quantise each row, and dequantise it."""
    codes, scale = to_int8(x.float()) if dtype is torch.int8 else to_float8(x, dtype)
    return codes.float() * scale


def add_as_tensor_cores(a, b, promotion):
    """Multiply as Hopper does. With no `promotion`, the sum stays in the short accumulator."""
    return add_as_hopper(a, b.T, promotion or len(b)).sum(0)


def quantise_inside(x, w, step=torch.round, dtype=None):
    own = x.to(dtype or x.dtype)
    scale = find_scale(own, 127)
    y = step(own / scale) * scale
    return (y if w is None else y @ w.to(y.dtype)).to(x.dtype)


def to_int4(x, dtype, step=torch.round, is_swapped=False, is_wide=False):
    x = x.float() if is_wide else x
    codes = step(x / find_scale(x, 7)).to(dtype) & 15
    count = 2 * dtype.itemsize
    parts = [codes[:, n::count] << 4 * (n ^ is_swapped) for n in range(count)]
    for part in parts[1:]:
        parts[0] = parts[0] | part
    return parts[0]


def from_mxfp4(packed, scales, shift=0, is_swapped=False):
    data, table = (
        packed.view(torch.uint8).long(),
        torch.tensor([*FLOAT4, *(-x for x in FLOAT4)], device=scales.device),
    )
    codes = torch.stack([data & 15, data >> 4][:: -1 if is_swapped else 1], -1).flatten(1)
    return (table[codes] * scales.float().roll(shift, 1).repeat_interleave(32, 1)).bfloat16()


def to_mxfp4(x, step=torch.floor):
    blocks = x.float().unflatten(1, (-1, 32))
    scales = (step(blocks.abs().amax(-1, keepdim=True).log2()) - 2).exp2()
    scaled, edges = (
        (blocks / scales).flatten(1),
        torch.tensor(FLOAT4, device=x.device).unfold(0, 2, 1).mean(1),
    )
    codes = (torch.bucketize(scaled.abs(), edges) + 8 * (scaled < 0)).to(torch.uint8)
    return (codes[:, ::2] | codes[:, 1::2] << 4).view(PAIRS), scales[..., 0].to(E8M0)
