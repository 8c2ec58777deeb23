"""The copies that stand in for a module's weights have their attributes, type and hooks."""

from copy import deepcopy

import pytest
import torch
from torch import nn

import opcheck

X = torch.linspace(-2, 2, 54).view(9, 6)
QUICK = {"level": "quick", "checks": "parity"}


class Scaled(nn.Linear):
    def forward(self, x):
        assert isinstance(self.weight, nn.Parameter)
        return nn.functional.linear(x, self.weight * getattr(self.weight, "scale", 1), self.bias)


def pair():
    torch.manual_seed(0)
    reference = Scaled(6, 4)
    return deepcopy(reference), reference


def test_an_attribute_of_a_weight_reaches_each_function():
    kernel, reference = pair()
    kernel.weight.scale = 2.0
    with pytest.raises(opcheck.CheckFailed, match="output: got"):
        opcheck.compare(kernel, reference, X, **QUICK)
    reference.weight.scale = 2.0
    assert opcheck.compare(kernel, reference, X, **QUICK)
    assert vars(kernel.weight) == {"scale": 2.0}


@pytest.mark.parametrize("factor", [1, -100])
def test_a_hook_on_a_weight_takes_part_in_its_gradient(factor):
    kernel, reference = pair()
    kernel.weight.register_hook(lambda grad: grad * factor)
    if factor == 1:
        assert opcheck.compare(kernel, reference, X, level="quick")
    else:
        with pytest.raises(opcheck.CheckFailed, match=r"grad\.weight: got"):
            opcheck.compare(kernel, reference, X, **QUICK)


class Times(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        ctx.scale = weight.scale
        return x * weight * weight.scale

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight * ctx.scale, (grad * x).sum(0) * ctx.scale


class Model(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.weight.scale = 2.0

    def forward(self, x):
        return Times.apply(x, self.weight)


@pytest.mark.parametrize("weight", [torch.ones(6), torch.linspace(1, 2, 6)])
def test_a_models_function_reads_the_attributes_of_its_weight(weight):
    references = {Times: lambda x, weight: x * weight * weight.scale}
    assert opcheck.check_model(Model(weight), X, references=references)
    with pytest.raises(opcheck.CheckFailed, match="output: got"):
        opcheck.check_model(Model(weight), X, references={Times: lambda x, weight: x * weight})


def test_a_function_cannot_be_its_own_reference():
    with pytest.raises(opcheck.UsageError, match="its own reference"):
        opcheck.check_model(Model(torch.ones(6)), X, references={Times: Times.apply})
