import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opcheck
from opcheck.api.torch.recording import record_step
from opcheck.api.torch.tensors import list_tensors
from opcheck.backends.torch import TorchBackend
from tests.support.modules import UNCHECKED, Apply, Net, Odd


@pytest.fixture
def net():
    torch.manual_seed(0)
    return Net(), torch.randn(2, 3, 6, 6).to(memory_format=torch.channels_last)


def test_each_distinct_call_is_checked_and_the_gaps_are_listed(net, model_failure):
    model, image = net
    before, random = {k: x.clone() for k, x in model.state_dict().items()}, torch.get_rng_state()
    gaps = str(model_failure(model, image, shift=0.5))
    assert "not checked: Odd in (the model): it has no reference" in gaps
    assert "not checked: dropout in drop: its mask is random" in gaps
    assert "not checked: normal in (the model): cannot model" in gaps
    assert f"To go without, pass skip={UNCHECKED}" in gaps
    results = opcheck.check_model(model, image, shift=0.5, skip=UNCHECKED)
    layers = {tuple(results.layers[result.id]): result for result in results}
    # The add is batch norm's count of batches.
    assert [result.op for result in results][:5] == ["conv2d", "add", "batch_norm", "relu", "lstm"]
    assert {result.status for result in results} == {"pass"}
    assert layers["first", "second"].op == "layer_norm"
    assert "strides [108, 1, 18, 3]" in layers["stem.0",].note
    assert "mish" in results.lacking
    assert "compare_mish" in [result.op for result in results]
    assert "not checked: dropout in drop: it is in skip=" in str(results)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(random, torch.get_rng_state())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not any(module._forward_hooks for module in model.modules())


def test_the_first_wrong_layer_is_named(net, model_failure):
    def wide_rows_off(x, shape, weight, bias, eps):
        return F.layer_norm(x, shape, weight, bias, eps) * (1.001 if shape[0] > 64 else 1)

    failure = model_failure(*net, kernels={"layer_norm": wide_rows_off})
    assert str(failure).startswith("the first layer that is wrong: wide (layer_norm)")


def test_a_fault_in_the_models_own_values_is_found_in_a_repeated_call(net, model_failure):
    def kernel(input, normalized_shape, weight, bias, eps):
        return F.layer_norm(input.clamp(-20, 20), normalized_shape, weight, bias, eps)

    failure = model_failure(*net, kernels={"layer_norm": kernel})
    assert "the first layer that is wrong: second" in str(failure)
    assert opcheck.check_model(
        *net, kernels={"layer_norm": kernel}, every_call=False, skip=UNCHECKED
    )
    results = opcheck.check_model(nn.Sequential(nn.Tanh(), nn.Tanh()), net[1], every_call=True)
    assert [*results.layers.values()] == [["0"], ["1"]]


def test_a_backend_gets_the_models_calls_with_their_upstream_layouts(net, model_failure):
    class Relu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.relu()

        @staticmethod
        def backward(ctx, g):
            flat = g.as_strided([g.numel()], [1]).view(g.shape)
            return flat * (ctx.saved_tensors[0] > 0)

    class Acme(TorchBackend):
        name, ops = "acme", {"conv2d": F.conv2d, "relu": Relu.apply}

    failure = model_failure(*net, backend=Acme)
    assert "the first layer that is wrong: stem.2 (relu)" in str(failure)
    assert {result.status for result in failure.results} == {"pass", "fail", "unsupported"}


def test_calls_under_autocast_are_checked_in_the_types_that_they_ran_in():
    with torch.autocast("cpu", torch.bfloat16):
        results = opcheck.check_model(nn.Linear(8, 4), torch.randn(3, 8))
    assert [(result.op, result.dtype, result.status) for result in results] == [
        ("linear", "bfloat16", "pass")
    ]


def test_a_step_that_checks_nothing_fails(net, model_failure):
    assert "nothing was checked" in str(model_failure(nn.Identity(), torch.ones(3)))
    assert "makes no call of gelu" in str(model_failure(*net, kernels={"gelu": F.gelu}))


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (torch.relu, {}, "torch.nn.Module"),
        (nn.ReLU(), {"kernels": {"rlu": F.relu}}, "Nearest: relu"),
        (nn.ReLU(), {"backend": "torch-cpu", "kernels": {"relu": F.relu}}, "its own kernels"),
        (nn.ReLU(), {"backend": 3}, "backend= takes"),
        (nn.ReLU(), {"kernels": {Odd: F.relu}}, "references= takes"),
        (nn.ReLU(), {"references": {Odd: "relu"}}, "references= takes"),
        (nn.ReLU(), {"skip": [3]}, "skip= takes"),
    ],
)
def test_bad_input_is_refused(model, options, words):
    with pytest.raises(opcheck.UsageError, match=words):
        opcheck.check_model(model, torch.ones(3), **options)


def test_recording_copies_a_tensor_once_and_only_for_the_calls_that_are_checked():
    class Block(nn.Linear):
        def forward(self, x):
            return F.gelu(x) + x @ self.weight.T

    def record(kept):
        calls = record_step(model, [torch.randn(3, 8)], {}, True, lambda c: c.name in kept).calls
        held = {x.untyped_storage() for call in calls for x in list_tensors(call.args)}
        return [call.name for call in calls], held - {x.untyped_storage() for x in weights}

    model = nn.Sequential(*(Block(8, 8) for _ in range(5)))
    weights = list(model.parameters())
    model[0].register_forward_pre_hook(lambda _, args: args[0].requires_grad_())
    names, copies = record([])
    assert names == ["gelu", "matmul", "add"]
    assert len(copies) == 3
    names, copies = record(["gelu"])
    assert names == ["gelu", "matmul", "add", *["gelu"] * 4]
    assert len(copies) == 7


def test_a_tensor_that_changes_between_two_calls_is_recorded_with_each_value():
    def twice(x):
        return x.tanh() + x.mul_(2).tanh()

    x = torch.randn(3, 8)
    calls = record_step(Apply(twice), [x], {}, False, lambda _: True).calls
    first, second = (call.args[0] for call in calls if call.name == "tanh")
    assert torch.equal(first, x)
    assert torch.equal(second, 2 * x)
