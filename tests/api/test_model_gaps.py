"""`check_model` is green only if each call was judged, or the user has said to skip it."""

import ctypes
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import opcheck
from opcheck.backends.torch import TorchBackend
from tests.support.modules import Apply, Average, after_linear, scale_gradient
from tests.support.tensors import normal


def make_cube(value=1, slope=3, spoils=False):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.square = x * x
            y = ctx.square * x * value
            if spoils:
                x.data.zero_()
            return y

        @staticmethod
        def backward(ctx, g):
            if slope is None:
                raise NotImplementedError("it is for inference")
            return slope * g * ctx.square

    return Cube


def cube(x):
    return x**3


def test_a_kernel_that_declines_calls_fails_until_they_are_skipped(model_failure):
    def narrow(x):
        if x.shape[-1] > 3:
            raise NotImplementedError("too wide")
        return x.tanh()

    model, x = after_linear(torch.tanh)
    text = str(model_failure(model, x, kernels={"tanh": narrow}))
    assert "no call of tanh was judged" in text
    assert "not checked: tanh in 1: NotImplementedError: too wide" in text
    assert "no call of tanh was" in str(
        model_failure(model, x, kernels={"tanh": narrow}, skip="tanh")
    )
    model.extend([nn.Linear(6, 3), nn.Tanh()])
    assert "skip=['tanh in 1']" in str(model_failure(model, x, kernels={"tanh": narrow}))
    for skip in ("tanh in 1", "1", Apply):
        results = opcheck.check_model(model, x, kernels={"tanh": narrow}, skip=[skip])
        assert [result.op for result in results] == ["linear", "linear", "tanh"]


def test_a_call_that_a_kernel_cannot_be_given_fails(model_failure):
    model, x = after_linear(lambda x: x.tanh() + torch.tanh(x.detach(), out=torch.empty(4, 6)))
    assert "so the kernel cannot be given it" in str(
        model_failure(model, x, kernels={"tanh": torch.tanh})
    )


@pytest.mark.parametrize("way", ["kernels", "backend", "references"])
@pytest.mark.parametrize("spoils", [False, True])
def test_a_kernel_that_zeroes_its_input_fails(way, spoils, findings_of, model_failure):
    def tanh(x):
        y = x.tanh()
        if spoils:
            x.data.zero_()
        return y

    class Acme(TorchBackend):
        name, ops = "acme", {"linear": F.linear, "tanh": tanh}

    options = {way: {"kernels": {"tanh": tanh}, "backend": Acme, "references": {"Cube": cube}}[way]}
    arguments = after_linear(make_cube(spoils=spoils).apply if way == "references" else torch.tanh)
    if spoils:
        assert [symptom for _, symptom in findings_of(model_failure(*arguments, **options))] == [
            "side-effect"
        ]
    else:
        assert len(opcheck.check_model(*arguments, **options)) == 2


@pytest.mark.parametrize("way", ["kernels", "backend", "references"])
@pytest.mark.parametrize("mode", ["plain", "no_grad", "inference_mode", "frozen", "inside"])
def test_a_wrong_backward_pass_fails_whatever_the_grad_mode(mode, way):
    def run(factor, **options):
        class Acme(TorchBackend):
            name, ops = (
                "acme",
                {"linear": F.linear, "tanh": lambda x: scale_gradient(x.tanh(), factor)},
            )

        function = make_cube(slope=3 * factor).apply if way == "references" else torch.tanh
        model, x = after_linear(function)
        model.requires_grad_(mode != "frozen")
        model.forward = torch.no_grad()(model.forward) if mode == "inside" else model.forward
        given = {
            "kernels": {"tanh": Acme.ops["tanh"]},
            "backend": Acme,
            "references": {"Cube": cube},
        }
        with getattr(torch, mode, nullcontext)():
            return opcheck.check_model(model, x.clone(), **{way: given[way]}, **options)

    assert any(name.startswith("grad.") for name in run(1)[-1].judged)
    with pytest.raises(opcheck.CheckFailed, match=r"(?s)wrong: 1 .*grad\."):
        run(2)
    assert run(2, gradients=False)


@pytest.mark.parametrize("gradients", [True, False])
def test_a_function_needs_a_reference_or_a_skip(gradients, model_failure, findings_of):
    sound, options = make_cube(), {"gradients": gradients}
    model, x = after_linear(sound.apply)
    text = str(model_failure(model.eval(), x, **options))
    assert "Cube in 1: it has no reference. Give references={'Cube': function}" in text
    assert "skip=['Cube']" in text
    assert "Cube in 1" in opcheck.check_model(model, x, skip=[sound], **options).not_run
    results = opcheck.check_model(model, x, references={sound: cube}, **options)
    assert [result.op for result in results] == ["linear", "compare_Cube"]
    faulty = after_linear(make_cube(value=1.01).apply)
    assert ("output", "value") in findings_of(
        model_failure(*faulty, references={"Cube": cube}, **options)
    )
    assert "makes no call of Cub" in str(
        model_failure(model, x, references={"Cub": cube}, **options)
    )
    assert "apply" not in vars(torch.autograd.function._SingleLevelFunction)


def test_a_function_with_no_backward_pass_needs_gradients_false(model_failure):
    arguments, references = after_linear(make_cube(slope=None).apply), {"Cube": cube}
    assert "pass gradients=False" in str(model_failure(*arguments, references=references))
    assert opcheck.check_model(*arguments, references=references, gradients=False)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_function_that_returns_its_input_is_judged(in_place, judged, findings_of, model_failure):
    def build(slope):
        class Reverse(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                if in_place:
                    ctx.mark_dirty(x)
                return x.mul_(2) if in_place else x.view_as(x)

            @staticmethod
            def backward(ctx, g):
                return g * slope * (1 + in_place)

        return after_linear(Reverse.apply)

    references = {"Reverse": lambda x: scale_gradient(x * (1 + in_place), -1)}
    assert "grad.x" in judged(opcheck.check_model(*build(-1), references=references))
    assert findings_of(model_failure(*build(1), references=references)) == {("grad.x", "value")}


@torch.library.custom_op("opcheck_tests::scaled", mutates_args=())
def scaled(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x * factor


scaled.register_autograd(lambda ctx, g: (2 * g, None))


@torch.library.custom_op("opcheck_tests::scaled_into", mutates_args=["out"])
def scaled_into(x: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(2 * x)


@pytest.mark.parametrize("key", [scaled, torch.ops.opcheck_tests.scaled, "opcheck_tests::scaled"])
def test_a_custom_op_needs_a_reference_or_a_skip(key, model_failure, judged, findings_of):
    arguments, references = (
        after_linear(partial(scaled, factor=2.0)),
        {key: lambda x, factor: x * factor},
    )
    assert "skip=['opcheck_tests::scaled']" in str(model_failure(*arguments))
    assert opcheck.check_model(*arguments, skip=[key])
    assert "grad.x" in judged(opcheck.check_model(*arguments, references=references))
    faulty = after_linear(lambda x: torch.ops.opcheck_tests.scaled(x, 3.0))
    assert findings_of(model_failure(*faulty, references=references)) == {("grad.x", "value")}


def test_what_a_custom_op_writes_is_judged(judged, model_failure, findings_of):
    def layer(x):
        out = torch.zeros_like(x)
        scaled_into(x.detach(), out)
        return out

    def reference(x, out, factor=2):
        out.copy_(factor * x)

    assert "out" in judged(
        opcheck.check_model(*after_linear(layer), references={scaled_into: reference})
    )
    failure = model_failure(
        *after_linear(layer), references={scaled_into: partial(reference, factor=3)}
    )
    assert findings_of(failure) == {("out", "value")}


def launched(x):
    out = torch.empty_like(x)
    ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
    return out


def extension(allocate, x):
    """Writes its output as C++ does, with no call that Python sees."""
    out = allocate(x)
    with torch._C.DisableTorchFunction():
        ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
    return out


def native(function, x):
    with torch._C.DisableTorchFunction():
        return function(x)


@pytest.mark.parametrize(
    "function",
    [
        launched,
        partial(extension, torch.empty_like),
        lambda x: extension(torch.zeros_like, x).tanh(),
        partial(native, launched),
        partial(native, torch.tanh),
        lambda x: torch.from_numpy(np.tanh(x.detach().numpy())),
    ],
)
def test_a_kernel_outside_any_function_needs_a_skip(function, model_failure):
    arguments = after_linear(function)
    text = str(model_failure(*arguments))
    assert "not checked: external kernel in 1" in text
    assert "skip=['external kernel']" in text
    assert opcheck.check_model(*arguments, skip=["external kernel"])


def test_memory_that_pytorch_fills_needs_no_skip():
    def layer(x):
        out = torch.empty_like(x)
        out[:, :3], out[:, 3:] = x[:, 3:], x[:, :3]
        return out + torch.zeros(6) + torch.tensor(2.0) + torch.from_numpy(np.ones(6, "float32"))

    assert not opcheck.check_model(*after_linear(layer)).not_run


def test_a_compiled_function_inside_needs_a_skip(model_failure):
    arguments = after_linear(torch.compile(lambda x: x.tanh(), backend="eager", fullgraph=True))
    assert "skip=['compiled function']" in str(model_failure(*arguments))
    assert len(opcheck.check_model(*arguments, skip="compiled function")) == 2


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_checkpoints_and_backward_hooks_hide_nothing(use_reentrant):
    model, x = after_linear(lambda x: checkpoint(torch.tanh, x, use_reentrant=use_reentrant))
    model[1].register_full_backward_hook(lambda *_: None)
    assert "grad.input" in opcheck.check_model(model, x)[-1].judged


def test_a_backend_must_take_every_call(model_failure):
    class Acme(TorchBackend):
        name, ops = "acme", {"linear": F.linear}

    arguments = after_linear(lambda x: F.mish(x).tanh())
    text = str(model_failure(*arguments, backend=Acme))
    assert "tanh in 1: the backend does not list this op" in text
    assert "skip=['mish', 'tanh']" in text
    assert opcheck.check_model(*arguments, backend=Acme, skip=["mish", "tanh"])


def test_an_inconclusive_call_fails(model_failure):
    def cancelling(x):
        return (x + 2**20) - 2**20

    class Same(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: cancelling(x))

    model, x = after_linear(Same.apply)
    options = {"references": {Same: cancelling}, "gradients": False}
    assert "zeros would pass too" in str(model_failure(model.bfloat16(), x.bfloat16(), **options))
    assert opcheck.check_model(model.double(), x.double(), **options)


def test_dropout_inside_attention_needs_a_skip_and_the_rest_is_checked(model_failure):
    arguments = after_linear(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5))
    assert "skip=['dropout']" in str(model_failure(*arguments))
    assert opcheck.check_model(*arguments, skip="dropout")[-1].op == "scaled_dot_product_attention"


def test_a_kernel_that_ignores_a_fresh_norms_weights_fails(findings_of, model_failure):
    def forgetful(input, normalized_shape, weight, bias, eps):
        return F.layer_norm(input, normalized_shape, None, None, eps)

    arguments, options = (nn.LayerNorm(6), normal(4, 6)), {"gradients": False}
    [result] = opcheck.check_model(*arguments, kernels={"layer_norm": F.layer_norm}, **options)
    assert "with varied weights" in result.note
    assert findings_of(model_failure(*arguments, kernels={"layer_norm": forgetful}, **options))


def test_the_model_and_its_inputs_are_left_as_they_were(describe, model_failure):
    model = nn.Sequential(nn.ReLU(inplace=True), Average("assigned"), nn.BatchNorm1d(6))
    leaf = normal(4, 6)
    x = leaf.exp() - 1
    before = describe(model), x.tolist()
    assert opcheck.check_model(model, x)
    model_failure(model, x, kernels={"relu": torch.abs})
    assert (describe(model), x.tolist()) == before
    x.sum().backward()


def test_a_lazy_model_is_initialised_and_checked():
    assert [r.op for r in opcheck.check_model(nn.LazyLinear(3), normal(4, 6))] == ["linear"]


def test_a_model_that_was_built_under_inference_mode_is_checked_with_gradients(describe, judged):
    with torch.inference_mode():
        model = nn.BatchNorm1d(6)
        before = describe(model)
        assert "grad.weight" in judged(opcheck.check_model(model, torch.randn(4, 6)))
        assert describe(model) == before
