"""Quantisers and their inputs, as users write them in PyTorch."""

import torch

from benchmarks.kernels.sound.low_bit import add_as_hopper
from tests.support.tensors import normal

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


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
