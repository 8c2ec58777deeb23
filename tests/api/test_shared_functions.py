"""An autograd Function that both the kernel and the reference call."""

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

import opcheck

QUICK = {"level": "quick", "checks": "parity"}


def make_square(factor):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            return factor * ctx.saved_tensors[0] * grad

    return Square


WrongSquare, RightSquare = make_square(3), make_square(2)
wrong_square = WrongSquare.apply


class Inherited(WrongSquare):
    pass


class OwnBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return RightSquare.apply(x)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return grad * (ctx.saved_tensors[0] + ctx.saved_tensors[0])


@pytest.fixture
def x():
    return torch.linspace(-2, 2, 24).view(4, 6).requires_grad_()


KERNELS = {
    "alias": wrong_square,
    "subclass": Inherited.apply,
    "made anew": lambda x: make_square(3).apply(x),
    "checkpoint": lambda x: checkpoint(wrong_square, x, use_reentrant=False),
}


@pytest.mark.parametrize("requires_grad", [True, False])
@pytest.mark.parametrize("name", KERNELS)
def test_it_is_refused_by_name_unless_gradients_are_off(x, name, requires_grad, compare_refusal):
    arguments = (KERNELS[name], lambda x: wrong_square(x), x.requires_grad_(requires_grad))
    text = compare_refusal(*arguments, **QUICK)
    assert "the autograd Function Square" in text
    assert "gradients=False" in text
    assert opcheck.compare(*arguments, gradients=False, **QUICK)


def test_it_is_refused_in_a_large_case(x, compare_refusal, monkeypatch):
    monkeypatch.setattr("opcheck.api.torch.dry_runs.LARGE_ELEMENTS", 0)
    assert "Function Square" in compare_refusal(wrong_square, wrong_square, x, **QUICK)


def test_it_is_refused_in_a_compiled_kernel(x, compare_refusal):
    kernel = torch.compile(lambda x: wrong_square(x), backend="eager")
    assert "Function Square" in compare_refusal(kernel, wrong_square, x, **QUICK)


def test_it_is_refused_if_only_a_parameters_gradient_passes_through_it(x, compare_refusal):
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.linspace(1, 2, 6))

        def forward(self, x):
            return x * wrong_square(self.weight)

    assert "Function Square" in compare_refusal(Scale(), Scale(), x, **QUICK)
    frozen = (Scale().requires_grad_(False) for _ in range(2))
    assert opcheck.compare(*frozen, x, **QUICK)


def test_one_that_only_the_reference_differentiates_is_the_specification(x, compare_failure):
    assert opcheck.compare(OwnBackward.apply, RightSquare.apply, x, **QUICK)
    assert compare_failure(OwnBackward.apply, wrong_square, x, **QUICK)


def test_pytorchs_own_may_be_shared(x):
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda *_: None)
    assert opcheck.compare(layer, layer, x, **QUICK)


def test_a_models_function_cannot_be_wrapped_into_its_own_reference(x, model_failure):
    class Model(nn.Module):
        def forward(self, x):
            return wrong_square(x)

    failure = model_failure(Model(), x, references={WrongSquare: lambda x: wrong_square(x)})
    assert "the autograd Function Square" in str(failure)
