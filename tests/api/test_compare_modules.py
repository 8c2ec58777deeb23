"""`compare` judges the parameters and buffers that its functions hold, and leaves them alone."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opcheck
from tests.support.modules import HOLDERS, STOCK, Average, Norm, rms_norm, scale_gradient, stock
from tests.support.tensors import FEW, normal


def test_a_parameters_gradient_is_judged_in_every_check(judged, compare_failure, findings_of):
    results = opcheck.compare(Norm(), stock(), normal(4, 6))
    assert judged(results) == {"output", "grad.x", "grad.weight"}
    assert any("without_weight" in result.id for result in results)
    assert not any("weight@" in result.id for result in results)
    failure = compare_failure(Norm(factor=-100), stock(), normal(4, 6), **FEW)
    assert findings_of(failure) == {("grad.weight", "value")}


@pytest.mark.parametrize("momentum", [0.1, 0.2])
def test_buffers_are_judged_and_both_modules_are_left_as_they_were(
    momentum, describe, judged, compare_failure, findings_of
):
    kernel, reference = nn.BatchNorm1d(6, momentum=momentum), nn.BatchNorm1d(6)
    kernel.weight.grad = torch.ones(6)
    before = describe(kernel), describe(reference)
    if momentum == 0.1:
        results = opcheck.compare(kernel, reference, normal(9, 6), level="quick")
        assert {"running_mean", "running_var", "num_batches_tracked"} <= judged(results)
    else:
        failure = compare_failure(kernel, reference, normal(9, 6), level="quick")
        assert findings_of(failure) == {("running_mean", "value"), ("running_var", "value")}
    assert (describe(kernel), describe(reference)) == before


@pytest.mark.parametrize("theirs", ["in_place", "assigned", "data"])
@pytest.mark.parametrize("ours", ["in_place", "assigned", "data"])
@pytest.mark.usefixtures("undiagnosed")
def test_a_buffer_may_be_updated_in_any_way(
    ours, theirs, describe, judged, compare_failure, findings_of
):
    kernel, reference = Average(ours), Average(theirs)
    before = describe(kernel), describe(reference)
    assert "mean" in judged(opcheck.compare(kernel, reference, normal(4, 6), level="quick"))
    assert (describe(kernel), describe(reference)) == before
    failure = compare_failure(Average(ours, 0.5), reference, normal(4, 6), **FEW)
    assert findings_of(failure) == {("mean", "value")}


@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize("ways", [("assigned", "never"), ("in_place", "never"), ("never", "data")])
@pytest.mark.usefixtures("undiagnosed")
def test_a_buffer_that_only_one_side_changes_fails(ways, persistent, findings_of, compare_failure):
    modules = [Average(way, persistent=persistent) for way in ways]
    assert findings_of(compare_failure(*modules, normal(4, 6), **FEW)) == {("mean", "value")}


def test_a_buffer_that_grows_is_judged_as_an_output(compare_failure, findings_of, compare_refusal):
    class History(nn.Module):
        def __init__(self, factor, start):
            super().__init__()
            self.factor = factor
            self.register_buffer("past", start)

        def forward(self, x):
            new = x.detach() * self.factor
            self.past = new if self.past is None else torch.cat([self.past, new])
            return x.exp()

    for start in (None, normal(2, 6, requires_grad=False)):
        kernel = History(2, start)
        assert opcheck.compare(kernel, History(2, start), normal(4, 6), level="quick")
        assert kernel.past is start
        failure = compare_failure(History(3, start), History(2, start), normal(4, 6), **FEW)
        assert findings_of(failure) == {("output.1", "value")}
    assert "gives past a new shape" in compare_refusal(torch.exp, kernel, normal(4, 6))


@pytest.mark.parametrize("ignored", ["weight", "bias", "running_mean", "running_var"])
@pytest.mark.parametrize("frozen", [True, False])
def test_a_kernel_that_ignores_ones_or_zeros_fails(ignored, frozen, compare_failure, findings_of):
    class Forgetful(nn.BatchNorm1d):
        def forward(self, x):
            names = "running_mean", "running_var", "weight", "bias"
            own = {n: getattr(fresh if n == ignored else self, n) for n in names}
            return F.batch_norm(x, *own.values())

    fresh = SimpleNamespace(**nn.BatchNorm1d(6).state_dict())
    x, options = normal(4, 6), FEW | {"gradients": frozen}
    modules = nn.BatchNorm1d(6), Forgetful(6), nn.BatchNorm1d(6)
    sound, faulty, reference = (own.eval().requires_grad_(not frozen) for own in modules)
    assert opcheck.compare(sound, reference, x, **options)
    failure = compare_failure(faulty, reference, x, **options)
    assert ("output", "value") in findings_of(failure)
    assert "got varied values" in str(failure)


def test_other_modes_fail_and_say_so(compare_failure):
    failure = compare_failure(nn.BatchNorm1d(6).eval(), nn.BatchNorm1d(6), normal(9, 6), **FEW)
    assert "the other in eval mode" in str(failure)


def test_other_values_are_refused_until_they_are_copied(compare_refusal, compare_failure, judged):
    kernel, reference, x = nn.Linear(6, 3), nn.Linear(6, 3), normal(4, 6)
    assert "weight, bias: the two functions hold other values" in compare_refusal(
        kernel, reference, x
    )
    assert "load_state_dict" in str(compare_failure(kernel, reference, x, gradients=False, **FEW))
    assert "[4, 6] in the kernel and [3, 6]" in compare_refusal(nn.Linear(6, 4), reference, x)
    kernel.load_state_dict(reference.state_dict())
    assert "grad.bias" in judged(opcheck.compare(kernel, reference, x, **FEW))


def test_a_wrong_table_is_not_replaced_by_the_references(findings_of, compare_failure):
    class Waves(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.register_buffer("frequencies", base ** -torch.arange(6.0))

        def forward(self, x):
            return (x * self.frequencies).sin()

    assert opcheck.compare(Waves(2), Waves(2), normal(4, 6), **FEW)
    assert ("output", "value") in findings_of(
        compare_failure(Waves(3), Waves(2), normal(4, 6), **FEW)
    )


def test_names_on_one_side_are_refused_but_for_private_caches(compare_refusal):
    class Renamed(nn.Module):
        def __init__(self):
            super().__init__()
            self.gamma = nn.Parameter(torch.ones(6))

        def forward(self, x):
            return rms_norm(x, self.gamma)

    class Caching(Norm):
        def __init__(self, persistent):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()), persistent)
            self.shapes, self.last = [], None

        def forward(self, x):
            self.calls += 1
            self.shapes.append(x.shape)
            self.last = x
            return super().forward(x)

    x = normal(4, 6)
    for gradients in (True, False):
        text = compare_refusal(Renamed(), stock(), x, gradients=gradients)
        assert "only the kernel has gamma, and only the reference has weight" in text
    assert "only the kernel has calls" in compare_refusal(Caching(True), stock(), x)
    untracked = nn.BatchNorm1d(6, track_running_stats=False)
    assert "only the reference has running_mean" in compare_refusal(untracked, nn.BatchNorm1d(6), x)
    kernel, reference = Caching(False), Caching(False)
    assert opcheck.compare(kernel, stock(), x, level="quick")
    assert opcheck.compare(Norm(), reference, x, level="quick")
    for own in (kernel, reference):
        assert (own.calls, own.shapes, own.last) == (0, [], None)


def test_a_function_against_a_module_needs_its_parameters_or_frozen_ones(compare_refusal):
    x, function = normal(4, 6), partial(F.layer_norm, normalized_shape=[6])
    assert "only the reference has weight, bias" in compare_refusal(function, nn.LayerNorm(6), x)
    assert "only the kernel has weight, bias" in compare_refusal(nn.LayerNorm(6), function, x)
    assert opcheck.compare(function, nn.LayerNorm(6).requires_grad_(False), x, **FEW)


def test_frozen_parameters_get_no_gradient_and_must_be_frozen_in_the_reference_too(
    compare_refusal, judged
):
    kernel, x = Norm(factor=-100).requires_grad_(False), normal(4, 6)
    assert "in the reference and not in the kernel" in compare_refusal(kernel, stock(), x)
    results = opcheck.compare(kernel, stock().requires_grad_(False), x, **FEW)
    assert judged(results) == {"output", "grad.x"}


def test_tied_parameters_are_one(judged, findings_of, compare_failure, compare_refusal):
    def build(factor=1, tied=True):
        pair = nn.Sequential(Norm(), Norm(factor=factor))
        pair[1].weight = pair[0].weight if tied else pair[1].weight
        return pair

    x = normal(4, 6)
    assert "grad.module_0_weight" in judged(opcheck.compare(build(), build(), x, **FEW))
    assert findings_of(compare_failure(build(0), build(), x, **FEW)) == {
        ("grad.module_0_weight", "value")
    }
    assert "tied alike" in compare_refusal(build(tied=False), build(), x)
    assert "tied in only one" in compare_refusal(build(tied=False), build(), x, gradients=False)


def test_an_input_without_requires_grad_is_judged_beside_the_parameters(
    judged, findings_of, compare_failure, compare_refusal
):
    class FirstLayer(Norm):
        def forward(self, x):
            return super().forward(x.detach())

    x = normal(4, 6, requires_grad=False)
    assert {"grad.x", "grad.weight"} <= judged(opcheck.compare(Norm(), stock(), x, **FEW))
    assert findings_of(compare_failure(Norm(factor=2), stock(), x, **FEW)) == {
        ("grad.weight", "value")
    }
    assert "gradients of weight, but none of x" in compare_refusal(FirstLayer(), stock(), x)
    assert "grad.weight" in judged(opcheck.compare(FirstLayer(), FirstLayer(), x, **FEW))


@pytest.mark.parametrize("way", HOLDERS)
@pytest.mark.usefixtures("undiagnosed")
def test_a_module_is_found_however_it_is_held(way, describe, judged, compare_failure, findings_of):
    sound, faulty, x = Norm(), Norm(factor=-100), normal(4, 6)
    before = describe(sound)
    results = opcheck.compare(HOLDERS[way](sound), stock(), x, level="quick")
    assert "grad.weight" in judged(results)
    assert describe(sound) == before
    failure = compare_failure(HOLDERS[way](faulty), HOLDERS[way](sound), x, **FEW)
    assert [tensor[-6:] for tensor, _ in findings_of(failure)] == ["weight"]


@pytest.mark.parametrize("is_leaf", [True, False])
def test_a_captured_tensors_gradient_is_judged_and_its_own_is_left_alone(
    is_leaf, judged, compare_failure, findings_of
):
    leaf, x = normal(6, seed=1), normal(4, 6)
    w = leaf if is_leaf else leaf * 2

    def reference(x):
        return rms_norm(x, w)

    by_position = partial(lambda w, x: rms_norm(x, w), w)
    assert "grad.w" in judged(opcheck.compare(by_position, reference, x, level="quick"))
    failure = compare_failure(lambda x: rms_norm(x, w, -100), reference, x, **FEW)
    assert findings_of(failure) == {("grad.w", "value")}
    assert leaf.grad is None
    assert by_position.args[0] is w


def test_a_tensor_inside_an_argument_is_judged(judged, findings_of, compare_failure):
    def build(factor):
        return lambda x, layer: rms_norm(x, layer.weight, factor)

    arguments = normal(4, 6), SimpleNamespace(weight=normal(6, seed=1))
    assert "grad.weight" in judged(opcheck.compare(build(1), build(1), *arguments, **FEW))
    assert findings_of(compare_failure(build(2), build(1), *arguments, **FEW))


def test_a_tensor_out_of_reach_is_refused_and_one_made_in_the_call_is_not(compare_refusal):
    hidden, x = {normal(6)}, normal(4, 6)

    def function(x):
        return x * next(iter(hidden))

    assert "of shape [6], that opcheck cannot reach" in compare_refusal(function, function, x)
    assert opcheck.compare(lambda x: Norm()(x), lambda x: stock()(x), x, **FEW)


def test_both_functions_may_share_a_module_or_be_passed_it_or_its_weight(
    judged, findings_of, compare_failure
):
    layer, x = stock(), normal(4, 6)
    nn.init.normal_(layer.weight)
    for factor in (1, -100):
        for arguments in [
            (lambda x, f=factor: rms_norm(x, layer.weight, f), layer, x),
            (lambda m, x, f=factor: rms_norm(x, m.weight, f), lambda m, x: m(x), layer, x),
            (partial(rms_norm, factor=factor), lambda x, weight: layer(x), x, layer.weight),
        ]:
            if factor == 1:
                assert "grad.weight" in judged(opcheck.compare(*arguments, level="quick"))
            else:
                assert findings_of(compare_failure(*arguments, **FEW)) == {("grad.weight", "value")}


def test_closures_that_reach_both_modules_get_the_ones_that_they_use(findings_of, compare_failure):
    both = nn.ModuleDict({"ours": Norm(), "theirs": stock()})
    functions = (lambda x: both.ours(x)), (lambda x: both.theirs(x))
    assert opcheck.compare(*functions, normal(4, 6), gradients=False, **FEW)
    both.ours.factor = 2
    assert findings_of(compare_failure(*functions, normal(4, 6), **FEW))


def test_dtypes_convert_the_parameters_and_the_reference_may_keep_wider_ones(
    judged, compare_failure, findings_of
):
    options = FEW | {"dtypes": ["bfloat16", "float64"]}
    results = opcheck.compare(Norm(), stock(), normal(4, 6), **options)
    assert {r.dtype for r in results if "grad.weight" in r.judged} == {"bfloat16", "float64"}
    wide, x = stock(), normal(4, 6, dtype=torch.bfloat16)

    def reference(x):
        return wide(x.float()).to(x.dtype)

    assert "grad.weight" in judged(opcheck.compare(Norm().bfloat16(), reference, x, **FEW))
    failure = compare_failure(Norm(factor=2).bfloat16(), reference, x, **FEW)
    assert findings_of(failure) == {("grad.weight", "value")}


def test_a_size_varies_parameters_only_where_it_must(compare_failure, compare_refusal):
    class Narrow(Norm):
        def forward(self, x):
            return super().forward(x) * (1.01 if len(self.weight) > 32 else 1)

    class Fixed(nn.Linear):
        def forward(self, x):
            return super().forward(x).view(-1, self.out_features)

    x, options = normal(4, 6), FEW | {"sizes": {"rows": 4, "width": 6}}
    assert opcheck.compare(Norm(), Norm(), x, **options)
    assert "width=33" in str(compare_failure(Narrow(), Norm(), x, **options))
    assert "takes no width but 6" in compare_refusal(Norm(), stock(), x, **options)
    kernel, reference = Fixed(6, 4), nn.Linear(6, 4)
    kernel.load_state_dict(reference.state_dict())
    assert opcheck.compare(kernel, reference, x, sizes={"rows": 4}, **FEW)


def test_a_module_may_have_more_tensors_than_a_call(judged, compare_failure, findings_of):
    class Many(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor, self.rows = factor, nn.ParameterList(torch.ones(3) for _ in range(70))

        def forward(self, x):
            *rows, last = self.rows
            return x * torch.stack([*rows, scale_gradient(last, self.factor)])

    options = FEW | {"where": "*:float32:"}
    assert len(judged(opcheck.compare(Many(1), Many(1), normal(3), **options))) == 72
    failure = compare_failure(Many(2), Many(1), normal(3), **options)
    assert findings_of(failure) == {("grad.rows_69", "value")}


def test_the_users_own_zeros_are_a_case_too(compare_failure):
    class Shifted(nn.Module):
        def __init__(self, shortcut):
            super().__init__()
            self.shortcut, self.bias = shortcut, nn.Parameter(torch.zeros(6))

        def forward(self, x):
            return x + 0 if self.shortcut and not self.bias.any() else x + self.bias

    assert opcheck.compare(Shifted(False), Shifted(False), normal(4, 6), **FEW)
    failure = compare_failure(Shifted(True), Shifted(False), normal(4, 6), **FEW)
    assert all("state_dict=given" in result.id for result in failure.results if result.fails())


def test_too_many_weights_are_refused_unless_they_are_frozen(monkeypatch, compare_refusal):
    monkeypatch.setattr("opcheck.api.torch.parameters.MAX_PARAMETERS", 1)
    layer, x = nn.Linear(6, 20), normal(4, 6)
    assert "holds 2 parameters and buffers" in compare_refusal(layer, layer, x)
    assert opcheck.compare(layer.requires_grad_(False), layer, x, **FEW)


def test_a_lazy_module_is_refused_until_it_has_run(compare_refusal):
    layer, x = nn.LazyLinear(3), normal(4, 6)
    assert "Call the module once" in compare_refusal(layer, layer, x)
    assert layer.has_uninitialized_params()
    layer(x)
    assert opcheck.compare(layer, layer, x, **FEW)


def test_a_kernel_that_spoils_its_weight_fails_and_the_weight_comes_back(
    compare_failure, findings_of
):
    class Spoiling(Norm):
        def forward(self, x):
            y = rms_norm(x, self.weight.clone())
            self.weight.data.zero_()
            return y

    kernel = Spoiling()
    failure = compare_failure(kernel, stock(), normal(4, 6), checks="memory", where="*guards")
    assert ("weight", "side-effect") in findings_of(failure)
    assert kernel.weight.tolist() == [1] * 6


@pytest.mark.parametrize("name", STOCK)
def test_pytorchs_modules_pass_against_their_copies(name, describe, judged):
    build, x = STOCK[name]
    torch.manual_seed(0)
    reference = build()
    kernel = copy.deepcopy(reference)
    before = describe(kernel), describe(reference)
    results = opcheck.compare(kernel, reference, x, **FEW)
    assert sum(own.startswith("grad.") for own in judged(results)) >= len([*kernel.parameters()])
    assert (describe(kernel), describe(reference)) == before


def test_a_kernel_that_drops_one_of_its_gradients_is_asked_about(compare_refusal, judged):
    x, w = normal(4, 6, requires_grad=False), normal(6, requires_grad=False)

    def reference(x, w):
        return x * w

    def picky(x, w):
        assert not w.requires_grad
        return x * w

    for kernel in (lambda x, w: x * w.detach(), picky):
        assert "of x, but none of w. Which are meant?" in compare_refusal(kernel, reference, x, w)
        assert opcheck.compare(kernel, reference, normal(4, 6), w, **FEW)
    assert "grad.w" in judged(opcheck.compare(reference, reference, x, w, **FEW))

    def masked(x, w):
        return x * (w > 0)

    assert "gradients of w" in opcheck.compare(masked, masked, x, w, **FEW).not_run


def test_a_gradient_through_a_write_in_place_is_judged(judged):
    def scaled(x, w):
        return x.mul_(w)

    def added(x, total):
        total += x

    def stepped(x, w):
        with torch.no_grad():
            x.sub_(w)

    x, w = normal(4, 6), normal(4, 6, seed=1, requires_grad=False)
    assert {"x", "grad.x"} <= judged(opcheck.compare(scaled, scaled, x.clone(), w, **FEW))
    assert {"total", "grad.x"} <= judged(opcheck.compare(added, added, x, w, **FEW))
    assert opcheck.compare(scaled, scaled, x, w, gradients=False, **FEW)
    assert opcheck.compare(stepped, stepped, x, w, **FEW)


@pytest.mark.parametrize(
    ("wanted", "sound", "faulty"),
    [
        (lambda y: {"a": y, "b": -y}, lambda y: {"b": -y, "a": y}, lambda y: {"a": y, "c": -y}),
        (lambda y: {"a": y}, lambda y: {"a": [y]}, lambda y: (y,)),
        (lambda y: (y, None), lambda y: [y, None], lambda y: (None, y)),
        (lambda y: (y, None), lambda y: [y, (None,)], lambda y: y),
        (lambda y: y, lambda y: (y,), lambda y: {"a": y}),
        (lambda y: [{"a": y, "b": None}], lambda y: ({"a": y, "b": None},), lambda y: [{"a": y}]),
        (lambda y: {"a": {"b": y}}, lambda y: {"a": {"b": y}}, lambda y: {"a": {"c": y}}),
        (lambda y: {"a": y, "b": ()}, lambda y: {"a": y, "b": []}, lambda y: {"a": y}),
        (lambda y: {1: y}, lambda y: {1: y}, lambda y: {"1": y}),
    ],
)
def test_keys_and_the_places_of_none_must_match(
    wanted, sound, faulty, compare_failure, findings_of
):
    def reference(x):
        return wanted(x.exp())

    assert opcheck.compare(lambda x: sound(x.exp()), reference, normal(4), **FEW)
    failure = compare_failure(lambda x: faulty(x.exp()), reference, normal(4), **FEW)
    assert findings_of(failure) == {("forward", "missing")}
    assert "wanted (" in str(failure)
