"""The checks `modes` and `second`, each against a fault that parity passes."""

from contextlib import nullcontext

import pytest
import torch
from torch.autograd.function import once_differentiable

import opcheck

OPTIONS = {"dtypes": "float32", "where": lambda case: case.values == "normal"}


def product(backward):
    """`mul` with a backward pass of its own."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            ctx.calls = []
            return a * b

    Product.backward = staticmethod(backward)

    def kernel(a, b):
        if not (torch.is_tensor(a) and torch.is_tensor(b) and a.dtype == b.dtype):
            raise NotImplementedError
        return Product.apply(*torch.broadcast_tensors(a, b))

    return kernel


def sound(ctx, g):
    a, b = ctx.saved_tensors
    return g * b, g * a


def adds_to_its_last_result(ctx, g):
    ctx.calls.append(sound(ctx, g))
    return tuple(map(sum, zip(*ctx.calls, strict=True)))


def consumes_its_workspace(ctx, g):
    ctx.calls.append(g)
    return sound(ctx, g * (len(ctx.calls) == 1))


def skips_both_when_one_is_frozen(ctx, g):
    return sound(ctx, g * all(ctx.needs_input_grad))


def overwrites_the_gradient(a, b):
    if torch.is_tensor(a) and a.requires_grad:
        a.register_hook(lambda g: setattr(a, "grad", None))
    return a * b


def writes_into_frozen_inputs(a, b):
    if torch.is_tensor(a) and torch.is_tensor(b) and b.requires_grad and not a.requires_grad:
        a.grad = torch.ones_like(a)
    return a * b


def static_gradient():
    buffers = {}

    class Static(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, g):
            return buffers.setdefault(g.shape, torch.empty(g.shape)).copy_(g).view(g.shape)

    return Static.apply


@pytest.mark.parametrize(
    ("op", "kernel", "modes", "finding"),
    [
        ("mul", product(adds_to_its_last_result), {"write", "accumulate"}, "value"),
        ("mul", product(consumes_its_workspace), {"write", "accumulate"}, "value"),
        (
            "mul",
            product(skips_both_when_one_is_frozen),
            {"without_input", "without_other"},
            "value",
        ),
        ("mul", overwrites_the_gradient, {"accumulate", "repeat"}, "value"),
        ("mul", writes_into_frozen_inputs, {"without_input"}, "side-effect"),
        ("clone", static_gradient(), {"repeat"}, "value"),
    ],
)
def test_a_fault_in_a_mode_fails_in_that_mode(op, kernel, modes, finding, failure_of, findings_of):
    failure = failure_of(op, kernel, checks="modes", **OPTIONS)
    failed = {r.id.rpartition("gradients=")[2] for r in failure.results if r.fails()}
    assert {mode for mode in failed if not mode.startswith("accumulate_")} == modes
    # Adding into one gradient while the other is frozen meets the faults of either mode.
    assert all({"accumulate", mode.removeprefix("accumulate_")} & modes for mode in failed)
    assert {symptom for _, symptom in findings_of(failure)} == {finding}
    assert opcheck.check(op, kernel, checks="parity", level="quick", **OPTIONS)


def test_a_sound_backward_pass_is_right_in_every_mode_and_twice():
    results = opcheck.check("mul", product(sound), checks=["modes", "second"], **OPTIONS)
    taken = {(r.check, r.status) for r in results if r.status != "unsupported"}
    assert taken == {("modes", "pass"), ("second", "pass")}


def test_a_wrong_second_derivative_fails(failure_of, findings_of):
    def detaches(ctx, g):
        a, b = ctx.saved_tensors
        return g * b.detach(), g * a

    failure = failure_of("mul", product(detaches), **OPTIONS)
    assert {r.check for r in failure.results if r.fails()} == {"second"}
    assert findings_of(failure) <= {("grad.grad.other", "missing"), ("grad.grad.other", "value")}
    assert "@once_differentiable" in str(failure)


@pytest.mark.parametrize(
    "backward",
    [once_differentiable(sound), lambda ctx, g: tuple(t.detach() for t in sound(ctx, g))],
)
def test_a_kernel_need_not_offer_second_derivatives(backward):
    results = opcheck.check("mul", product(backward), level="quick", **OPTIONS)
    assert {r.status for r in results if r.check == "second"} == {"unsupported"}


@pytest.mark.parametrize(("error", "passes"), [(0, True), (1e-4, False)])
def test_a_second_derivative_may_cancel_as_that_of_another_form_of_the_slope_does(error, passes):
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.tanh()

        @staticmethod
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            return g * (4 * (2 * x).sigmoid() * (-2 * x).sigmoid() + error * (x - x.detach()))

    with nullcontext() if passes else pytest.raises(opcheck.CheckFailed, match="FAIL"):
        opcheck.check("tanh", Tanh.apply, dtypes="float32", checks="second")
