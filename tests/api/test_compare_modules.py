"""`compare` judges the parameters and buffers that its functions hold, and leaves them alone."""

import copy
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import opcheck
from tests.api.test_compare import failure_of, normal, plain, refusal_of
from tests.helpers import findings_of

FEW = {"level": "quick", "checks": "parity", "where": plain}


def scale_gradient(x, factor):
    return x.detach() + (x - x.detach()) * factor


def rms_norm(x, weight, factor=1):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * scale_gradient(weight, factor)


class Norm(nn.Module):
    def __init__(self, width=6, factor=1):
        super().__init__()
        self.weight, self.factor = nn.Parameter(torch.ones(width)), factor

    def forward(self, x):
        return rms_norm(x, self.weight, self.factor)


class Average(nn.Module):
    """Keeps a running mean, in one of the ways in which modules do."""

    def __init__(self, way="in_place", momentum=0.25, persistent=True):
        super().__init__()
        self.way, self.momentum = way, momentum
        self.register_buffer("mean", torch.zeros(6), persistent)

    def forward(self, x):
        y = x * self.mean
        new = self.mean.lerp(x.detach().mean(0), self.momentum)
        if self.way == "in_place":
            y = x * self.mean.clone()
            self.mean.copy_(new)
        elif self.way == "assigned":
            self.mean = new
        elif self.way == "data":
            y = x * self.mean.clone()
            self.mean.data = new
        return y


def stock(width=6):
    return nn.RMSNorm(width, eps=1e-6)


def judged(results):
    return {name for result in results for name in result.judged}


def describe(module):
    tensors = [*module.parameters(), *module.buffers()]
    return (
        [(id(x), x.data_ptr(), x.tolist(), x.requires_grad) for x in tensors],
        [None if x.grad is None else (id(x.grad), x.grad.tolist()) for x in tensors],
        [{name: id(x) for name, x in vars(own).items()} for own in module.modules()],
    )


def test_a_parameters_gradient_is_judged_in_every_check():
    results = opcheck.compare(Norm(), stock(), normal(4, 6))
    assert judged(results) == {"output", "grad.x", "grad.weight"}
    assert any("without_weight" in result.id for result in results)
    assert not any("weight@" in result.id for result in results)
    failure = failure_of(Norm(factor=-100), stock(), normal(4, 6), **FEW)
    assert findings_of(failure) == {("grad.weight", "value")}


@pytest.mark.parametrize("momentum", [0.1, 0.2])
def test_buffers_are_judged_and_both_modules_are_left_as_they_were(momentum):
    kernel, reference = nn.BatchNorm1d(6, momentum=momentum), nn.BatchNorm1d(6)
    kernel.weight.grad = torch.ones(6)
    before = describe(kernel), describe(reference)
    if momentum == 0.1:
        results = opcheck.compare(kernel, reference, normal(9, 6), level="quick")
        assert {"running_mean", "running_var", "num_batches_tracked"} <= judged(results)
    else:
        failure = failure_of(kernel, reference, normal(9, 6), level="quick")
        assert findings_of(failure) == {("running_mean", "value"), ("running_var", "value")}
    assert (describe(kernel), describe(reference)) == before


@pytest.mark.parametrize("theirs", ["in_place", "assigned", "data"])
@pytest.mark.parametrize("ours", ["in_place", "assigned", "data"])
def test_a_buffer_may_be_updated_in_any_way(ours, theirs):
    kernel, reference = Average(ours), Average(theirs)
    before = describe(kernel), describe(reference)
    assert "mean" in judged(opcheck.compare(kernel, reference, normal(4, 6), level="quick"))
    assert (describe(kernel), describe(reference)) == before
    failure = failure_of(Average(ours, 0.5), reference, normal(4, 6), **FEW)
    assert findings_of(failure) == {("mean", "value")}


@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize("ways", [("assigned", "never"), ("in_place", "never"), ("never", "data")])
def test_a_buffer_that_only_one_side_changes_fails(ways, persistent):
    modules = [Average(way, persistent=persistent) for way in ways]
    assert findings_of(failure_of(*modules, normal(4, 6), **FEW)) == {("mean", "value")}


def test_a_buffer_that_grows_is_judged_as_an_output():
    class History(nn.Module):
        def __init__(self, factor, start):
            super().__init__()
            self.factor = factor
            self.register_buffer("past", start)

        def forward(self, x):
            new = x.detach() * self.factor
            self.past = new if self.past is None else torch.cat([self.past, new])
            return x.exp()

    for start in (None, normal(2, 6, learns=False)):
        kernel = History(2, start)
        assert opcheck.compare(kernel, History(2, start), normal(4, 6), level="quick")
        assert kernel.past is start
        failure = failure_of(History(3, start), History(2, start), normal(4, 6), **FEW)
        assert findings_of(failure) == {("output.1", "value")}
    assert "gives past a new shape" in refusal_of(torch.exp, kernel, normal(4, 6))


@pytest.mark.parametrize("ignored", ["weight", "bias", "running_mean", "running_var"])
@pytest.mark.parametrize("frozen", [True, False])
def test_a_kernel_that_ignores_ones_or_zeros_fails(ignored, frozen):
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
    failure = failure_of(faulty, reference, x, **options)
    assert ("output", "value") in findings_of(failure)
    assert "got varied values" in str(failure)


def test_other_modes_fail_and_say_so():
    failure = failure_of(nn.BatchNorm1d(6).eval(), nn.BatchNorm1d(6), normal(9, 6), **FEW)
    assert "the other in eval mode" in str(failure)


def test_other_values_are_refused_until_they_are_copied():
    kernel, reference, x = nn.Linear(6, 3), nn.Linear(6, 3), normal(4, 6)
    assert "weight, bias: the two functions hold other values" in refusal_of(kernel, reference, x)
    assert "load_state_dict" in str(failure_of(kernel, reference, x, gradients=False, **FEW))
    assert "[4, 6] in the kernel and [3, 6]" in refusal_of(nn.Linear(6, 4), reference, x)
    kernel.load_state_dict(reference.state_dict())
    assert "grad.bias" in judged(opcheck.compare(kernel, reference, x, **FEW))


def test_a_wrong_table_is_not_replaced_by_the_references():
    class Waves(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.register_buffer("frequencies", base ** -torch.arange(6.0))

        def forward(self, x):
            return (x * self.frequencies).sin()

    assert opcheck.compare(Waves(2), Waves(2), normal(4, 6), **FEW)
    assert ("output", "value") in findings_of(failure_of(Waves(3), Waves(2), normal(4, 6), **FEW))


def test_names_on_one_side_are_refused_but_for_private_caches():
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
        text = refusal_of(Renamed(), stock(), x, gradients=gradients)
        assert "only the kernel has gamma, and only the reference has weight" in text
    assert "only the kernel has calls" in refusal_of(Caching(True), stock(), x)
    untracked = nn.BatchNorm1d(6, track_running_stats=False)
    assert "only the reference has running_mean" in refusal_of(untracked, nn.BatchNorm1d(6), x)
    kernel, reference = Caching(False), Caching(False)
    assert opcheck.compare(kernel, stock(), x, level="quick")
    assert opcheck.compare(Norm(), reference, x, level="quick")
    for own in (kernel, reference):
        assert (own.calls, own.shapes, own.last) == (0, [], None)


def test_a_function_against_a_module_needs_its_parameters_or_frozen_ones():
    x, function = normal(4, 6), partial(F.layer_norm, normalized_shape=[6])
    assert "only the reference has weight, bias" in refusal_of(function, nn.LayerNorm(6), x)
    assert "only the kernel has weight, bias" in refusal_of(nn.LayerNorm(6), function, x)
    assert opcheck.compare(function, nn.LayerNorm(6).requires_grad_(False), x, **FEW)


def test_frozen_parameters_get_no_gradient_and_must_be_frozen_in_the_reference_too():
    kernel, x = Norm(factor=-100).requires_grad_(False), normal(4, 6)
    assert "in the reference and not in the kernel" in refusal_of(kernel, stock(), x)
    results = opcheck.compare(kernel, stock().requires_grad_(False), x, **FEW)
    assert judged(results) == {"output", "grad.x"}


def test_tied_parameters_are_one():
    def build(factor=1, tied=True):
        pair = nn.Sequential(Norm(), Norm(factor=factor))
        pair[1].weight = pair[0].weight if tied else pair[1].weight
        return pair

    x = normal(4, 6)
    assert "grad.module_0_weight" in judged(opcheck.compare(build(), build(), x, **FEW))
    assert findings_of(failure_of(build(0), build(), x, **FEW)) == {
        ("grad.module_0_weight", "value")
    }
    assert "tied alike" in refusal_of(build(tied=False), build(), x)
    assert "tied in only one" in refusal_of(build(tied=False), build(), x, gradients=False)


def test_an_input_without_requires_grad_is_judged_beside_the_parameters():
    class FirstLayer(Norm):
        def forward(self, x):
            return super().forward(x.detach())

    x = normal(4, 6, learns=False)
    assert {"grad.x", "grad.weight"} <= judged(opcheck.compare(Norm(), stock(), x, **FEW))
    assert findings_of(failure_of(Norm(factor=2), stock(), x, **FEW)) == {("grad.weight", "value")}
    assert "gradients of weight, but none of x" in refusal_of(FirstLayer(), stock(), x)
    assert "grad.weight" in judged(opcheck.compare(FirstLayer(), FirstLayer(), x, **FEW))


class Holder:
    def __init__(self, layer):
        self.layer = layer

    def run(self, x):
        return self.layer(x)

    def __call__(self, x):
        return rms_norm(x, self.layer.weight, self.layer.factor)


def behind_a_cache(layer):
    find = cache(lambda: layer)
    find()
    del find.__wrapped__
    return lambda x: find()(x)


HOLDERS = {
    "forward": lambda layer: layer.forward,
    "method": lambda layer: Holder(layer).run,
    "object": Holder,
    "closure": lambda layer: lambda x: layer(x),
    "default": lambda layer: lambda x, own=layer: own(x),
    "global": lambda layer: eval("lambda x: layer(x)", {"layer": layer}),
    "partial": lambda layer: partial(rms_norm, weight=layer.weight, factor=layer.factor),
    "partial_of_module": lambda layer: partial(lambda own, x: own(x), layer),
    "wrapper": nn.Sequential,
    "attribute": lambda layer: lambda x: rms_norm(x, layer.weight, layer.factor),
    "checkpoint": lambda layer: lambda x: checkpoint(layer, x, use_reentrant=False),
    "unseen": behind_a_cache,
}


@pytest.mark.parametrize("way", HOLDERS)
def test_a_module_is_found_however_it_is_held(way):
    sound, faulty, x = Norm(), Norm(factor=-100), normal(4, 6)
    before = describe(sound)
    results = opcheck.compare(HOLDERS[way](sound), stock(), x, level="quick")
    assert "grad.weight" in judged(results)
    assert describe(sound) == before
    failure = failure_of(HOLDERS[way](faulty), HOLDERS[way](sound), x, **FEW)
    assert [tensor[-6:] for tensor, _ in findings_of(failure)] == ["weight"]


@pytest.mark.parametrize("is_leaf", [True, False])
def test_a_captured_tensors_gradient_is_judged_and_its_own_is_left_alone(is_leaf):
    leaf, x = normal(6, seed=1), normal(4, 6)
    w = leaf if is_leaf else leaf * 2

    def reference(x):
        return rms_norm(x, w)

    by_position = partial(lambda w, x: rms_norm(x, w), w)
    assert "grad.w" in judged(opcheck.compare(by_position, reference, x, level="quick"))
    failure = failure_of(lambda x: rms_norm(x, w, -100), reference, x, **FEW)
    assert findings_of(failure) == {("grad.w", "value")}
    assert leaf.grad is None
    assert by_position.args[0] is w


def test_a_tensor_inside_an_argument_is_judged():
    def build(factor):
        return lambda x, layer: rms_norm(x, layer.weight, factor)

    arguments = normal(4, 6), SimpleNamespace(weight=normal(6, seed=1))
    assert "grad.weight" in judged(opcheck.compare(build(1), build(1), *arguments, **FEW))
    assert findings_of(failure_of(build(2), build(1), *arguments, **FEW))


def test_a_tensor_out_of_reach_is_refused_and_one_made_in_the_call_is_not():
    hidden, x = {normal(6)}, normal(4, 6)

    def function(x):
        return x * next(iter(hidden))

    assert "of shape [6], that opcheck cannot reach" in refusal_of(function, function, x)
    assert opcheck.compare(lambda x: Norm()(x), lambda x: stock()(x), x, **FEW)


def test_both_functions_may_share_a_module_or_be_passed_it_or_its_weight():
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
                assert findings_of(failure_of(*arguments, **FEW)) == {("grad.weight", "value")}


def test_closures_that_reach_both_modules_get_the_ones_that_they_use():
    both = nn.ModuleDict({"ours": Norm(), "theirs": stock()})
    functions = (lambda x: both.ours(x)), (lambda x: both.theirs(x))
    assert opcheck.compare(*functions, normal(4, 6), gradients=False, **FEW)
    both.ours.factor = 2
    assert findings_of(failure_of(*functions, normal(4, 6), **FEW))


def test_dtypes_convert_the_parameters_and_the_reference_may_keep_wider_ones():
    options = FEW | {"dtypes": ["bfloat16", "float64"]}
    results = opcheck.compare(Norm(), stock(), normal(4, 6), **options)
    assert {r.dtype for r in results if "grad.weight" in r.judged} == {"bfloat16", "float64"}
    wide, x = stock(), normal(4, 6, dtype=torch.bfloat16)

    def reference(x):
        return wide(x.float()).to(x.dtype)

    assert "grad.weight" in judged(opcheck.compare(Norm().bfloat16(), reference, x, **FEW))
    failure = failure_of(Norm(factor=2).bfloat16(), reference, x, **FEW)
    assert findings_of(failure) == {("grad.weight", "value")}


def test_a_size_varies_parameters_only_where_it_must():
    class Narrow(Norm):
        def forward(self, x):
            return super().forward(x) * (1.01 if len(self.weight) > 32 else 1)

    class Fixed(nn.Linear):
        def forward(self, x):
            return super().forward(x).view(-1, self.out_features)

    x, options = normal(4, 6), FEW | {"sizes": {"rows": 4, "width": 6}}
    assert opcheck.compare(Norm(), Norm(), x, **options)
    assert "width=33" in str(failure_of(Narrow(), Norm(), x, **options))
    assert "takes no width but 6" in refusal_of(Norm(), stock(), x, **options)
    kernel, reference = Fixed(6, 4), nn.Linear(6, 4)
    kernel.load_state_dict(reference.state_dict())
    assert opcheck.compare(kernel, reference, x, sizes={"rows": 4}, **FEW)


def test_a_module_may_have_more_tensors_than_a_call():
    class Many(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor, self.rows = factor, nn.ParameterList(torch.ones(3) for _ in range(70))

        def forward(self, x):
            *rows, last = self.rows
            return x * torch.stack([*rows, scale_gradient(last, self.factor)])

    options = FEW | {"where": "*:float32:"}
    assert len(judged(opcheck.compare(Many(1), Many(1), normal(3), **options))) == 72
    failure = failure_of(Many(2), Many(1), normal(3), **options)
    assert findings_of(failure) == {("grad.rows_69", "value")}


def test_the_users_own_zeros_are_a_case_too():
    class Shifted(nn.Module):
        def __init__(self, shortcut):
            super().__init__()
            self.shortcut, self.bias = shortcut, nn.Parameter(torch.zeros(6))

        def forward(self, x):
            return x + 0 if self.shortcut and not self.bias.any() else x + self.bias

    assert opcheck.compare(Shifted(False), Shifted(False), normal(4, 6), **FEW)
    failure = failure_of(Shifted(True), Shifted(False), normal(4, 6), **FEW)
    assert all("state_dict=given" in result.id for result in failure.results if result.fails())


def test_weights_over_the_limit_are_refused_unless_they_are_frozen(monkeypatch):
    monkeypatch.setattr("opcheck.api.torch.parameters.MAX_ELEMENTS", 50)
    layer, x = nn.Linear(6, 20), normal(4, 6)
    assert "The largest is weight" in refusal_of(layer, layer, x)
    assert opcheck.compare(layer.requires_grad_(False), layer, x, **FEW)


def test_a_lazy_module_is_refused_until_it_has_run():
    layer, x = nn.LazyLinear(3), normal(4, 6)
    assert "Call the module once" in refusal_of(layer, layer, x)
    assert layer.has_uninitialized_params()
    layer(x)
    assert opcheck.compare(layer, layer, x, **FEW)


def test_a_kernel_that_spoils_its_weight_fails_and_the_weight_comes_back():
    class Spoiling(Norm):
        def forward(self, x):
            y = rms_norm(x, self.weight.clone())
            self.weight.data.zero_()
            return y

    kernel = Spoiling()
    failure = failure_of(kernel, stock(), normal(4, 6), checks="memory", where="*guards")
    assert ("weight", "side-effect") in findings_of(failure)
    assert kernel.weight.tolist() == [1] * 6


STOCK = {
    "embedding": (lambda: nn.Embedding(9, 6), torch.tensor([[1, 8], [3, 3]])),
    "lstm": (lambda: nn.LSTM(6, 3), normal(3, 2, 6)),
    "encoder": (lambda: nn.TransformerEncoderLayer(6, 2, 8, dropout=0), normal(3, 2, 6)),
    "group_norm": (lambda: nn.GroupNorm(2, 6), normal(3, 6, 4)),
    "instance_norm": (lambda: nn.InstanceNorm1d(6, track_running_stats=True), normal(3, 6, 4)),
    "prelu": (nn.PReLU, normal(4, 6)),
    "spectral": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3)), normal(4, 6)),
}


@pytest.mark.parametrize("name", STOCK)
def test_pytorchs_modules_pass_against_their_copies(name):
    build, x = STOCK[name]
    torch.manual_seed(0)
    reference = build()
    kernel = copy.deepcopy(reference)
    before = describe(kernel), describe(reference)
    results = opcheck.compare(kernel, reference, x, **FEW)
    assert sum(own.startswith("grad.") for own in judged(results)) >= len([*kernel.parameters()])
    assert (describe(kernel), describe(reference)) == before


def test_a_kernel_that_drops_one_of_its_gradients_is_asked_about():
    x, w = normal(4, 6, learns=False), normal(6, learns=False)

    def reference(x, w):
        return x * w

    def picky(x, w):
        assert not w.requires_grad
        return x * w

    for kernel in (lambda x, w: x * w.detach(), picky):
        assert "of x, but none of w. Which are meant?" in refusal_of(kernel, reference, x, w)
        assert opcheck.compare(kernel, reference, normal(4, 6), w, **FEW)
    assert "grad.w" in judged(opcheck.compare(reference, reference, x, w, **FEW))

    def masked(x, w):
        return x * (w > 0)

    assert "gradients of w" in opcheck.compare(masked, masked, x, w, **FEW).not_run


def test_a_gradient_through_a_write_in_place_is_refused():
    def scaled(x, w):
        return x.mul_(w)

    def added(x, total):
        total += x

    def stepped(x, w):
        with torch.no_grad():
            x.sub_(w)

    x, w = normal(4, 6), normal(4, 6, seed=1, learns=False)
    assert "writes x in place" in refusal_of(scaled, scaled, x.clone(), w)
    assert "writes total in place" in refusal_of(added, added, x, w)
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
def test_keys_and_the_places_of_none_must_match(wanted, sound, faulty):
    def reference(x):
        return wanted(x.exp())

    assert opcheck.compare(lambda x: sound(x.exp()), reference, normal(4), **FEW)
    failure = failure_of(lambda x: faulty(x.exp()), reference, normal(4), **FEW)
    assert findings_of(failure) == {("forward", "missing")}
    assert "wanted (" in str(failure)
