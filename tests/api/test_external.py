"""`check_model` notices code that writes a tensor through its pointer, as C++ extensions do."""

import ctypes

import pytest
import torch
from torch import nn

import opcheck


def swap_through_pointer(x):
    with torch._C.DisableTorchFunction():
        values = (ctypes.c_float * 2).from_address(x.data_ptr())
    values[0], values[1] = values[1], values[0]


def swap_in_pytorch(x):
    x.view(-1)[:2] = x.view(-1)[:2].flip(0)


class Writer(nn.Module):
    def __init__(self, swap, target):
        super().__init__()
        self.swap, self.target = swap, target
        self.register_buffer("cache", torch.arange(4.0))

    def forward(self, x):
        y = x.tanh()
        self.swap({"input": x, "activation": y, "buffer": self.cache}[self.target])
        return y.exp()


def check(swap, target, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 6), Writer(swap, target), nn.BatchNorm1d(6))
    return opcheck.check_model(model, torch.randn(4, 6), gradients=False, **options)


@pytest.mark.parametrize("target", ["input", "activation", "buffer"])
def test_a_write_through_a_pointer_is_an_external_kernel(target):
    with pytest.raises(opcheck.CheckFailed, match="not checked: external kernel in 1:"):
        check(swap_through_pointer, target)
    assert check(swap_through_pointer, target, skip=[Writer])


@pytest.mark.parametrize("target", ["input", "activation", "buffer"])
def test_the_same_write_by_pytorch_is_judged(target):
    assert not check(swap_in_pytorch, target).not_run
