"""`check_model` notices code that writes a tensor through its pointer, as C++ extensions do."""

import ctypes

import pytest
import torch
from torch import nn

import opcheck
from opcheck.api.torch.external import ExternalWatch

TARGETS = ["input", "activation", "buffer", "parameter"]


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
        self.weight = nn.Parameter(torch.arange(6.0))

    def forward(self, x):
        y = x.tanh()
        self.swap(dict(zip(TARGETS, [x, y, self.cache, self.weight], strict=True))[self.target])
        return y.exp()


def check(swap, target, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 6), Writer(swap, target), nn.BatchNorm1d(6))
    return opcheck.check_model(model, torch.randn(4, 6), gradients=False, **options)


@pytest.mark.parametrize("target", TARGETS)
def test_a_write_through_a_pointer_is_an_external_kernel(target):
    with pytest.raises(opcheck.CheckFailed, match="not checked: external kernel in 1:"):
        check(swap_through_pointer, target)
    assert check(swap_through_pointer, target, skip=[Writer])


@pytest.mark.parametrize("target", TARGETS)
def test_the_same_write_by_pytorch_is_judged(target):
    assert not check(swap_in_pytorch, target).not_run


@pytest.mark.parametrize("when", ["before its use", "after its use"])
def test_a_write_to_another_layers_parameter_is_noticed_and_undone(when):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(6, 6)

        def forward(self, x):
            y = self.linear(x) if when == "after its use" else None
            swap_through_pointer(self.linear.weight)
            return self.linear(x) if y is None else y

    torch.manual_seed(0)
    model = Model()
    before = model.linear.weight.clone()
    with pytest.raises(opcheck.CheckFailed, match=r"external kernel in \(the model\):"):
        opcheck.check_model(model, torch.randn(4, 6))
    assert torch.equal(model.linear.weight, before)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.neg_(),
        lambda x: x[:, ::2].neg_(),
        lambda x: x[-1, -1].add_(1e-3),
        lambda x: x.copy_(x.T.clone()),
        lambda x: x[3:5].copy_(x[3:5].flip(0)),
    ],
)
def test_a_large_tensors_checksum_shows_signs_single_elements_and_order(write):
    watch = ExternalWatch(lambda: "here")
    x = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    watch.note_changes([x])
    watch.note_changes([x])
    assert not watch.layers
    write(x)
    watch.note_changes([x])
    assert watch.layers == ["here"]
