"""Each way of writing a call reaches the catalogue's op in the form that its kernel takes."""

import pytest
import torch

import opcheck


@pytest.mark.parametrize(
    "flip",
    [
        lambda x: x.flip(0),
        lambda x: x.flip(0, 1),
        lambda x: x.flip([1]),
        lambda x: x.flip(dims=(1,)),
        lambda x: torch.flip(x, (0,)),
    ],
)
def test_axes_may_be_listed_one_by_one(flip):
    class Model(torch.nn.Module):
        def forward(self, x):
            return flip(x)

    results = opcheck.check_model(Model(), torch.arange(12.0).view(3, 4).requires_grad_())
    assert [(result.op, result.status) for result in results] == [("flip", "pass")]
