"""`check_model` judges large calls whole: on their device, on the host, or else not at all."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opcheck
from benchmarks.kernels.sound import sound_kernels
from benchmarks.production_parts import skip_diagnosis
from opcheck.api.torch import calls, layers, recording
from opcheck.backends.torch import TorchBackend
from tests.support.modules import UNCHECKED, Apply, Net

SOUND = sound_kernels()
ATTENTION = "scaled_dot_product_attention"


@pytest.fixture(autouse=True)
def no_diagnosis():
    with skip_diagnosis():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def limit(monkeypatch):
    """Set the number of elements above which a call is large."""

    def set_limit(elements):
        monkeypatch.setattr(calls, "MAX_NUMPY_ELEMENTS", elements)
        monkeypatch.setattr("opcheck.api.torch.dry_runs.LARGE_ELEMENTS", elements // 4)
        monkeypatch.setattr("opcheck.api.torch.tensors.LARGE_ELEMENTS", elements // 4)

    set_limit(0)
    return set_limit


@pytest.fixture
def places(monkeypatch):
    """By op, where its last call was judged: a device's type, or None for NumPy."""
    found, run_case = {}, layers._run_case

    def spy(case, *args):
        found[case.op] = case.device and case.device.device.type
        return run_case(case, *args)

    monkeypatch.setattr(layers, "_run_case", spy)
    return found


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def draw(device, dtype, *shapes):
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


@pytest.mark.long
def test_large_calls_keep_their_ops_and_what_is_judged(device, limit, places):
    model, image = Net().to(device), torch.randn(2, 3, 6, 6, device=device)
    large = opcheck.check_model(model, image, skip=UNCHECKED)
    assert set(places.values()) == {device}
    limit(2**20)
    small = opcheck.check_model(model, image, skip=UNCHECKED)
    assert set(places.values()) == {None}
    assert [(r.id, set(r.judged)) for r in large] == [(r.id, set(r.judged)) for r in small]


def attend_with_padding(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, PADDING.to(q.device))


def attend_or_nan(query, key, value, attn_mask):
    return (query @ key.mT / 4).masked_fill(~attn_mask, -torch.inf).softmax(-1) @ value


def normalise_with_offset(x):
    offset = 100 if x.dtype is torch.float32 else 1
    return F.batch_norm(x + offset, x.new_full([6], offset + 0.3), x.new_full([6], 0.7))


PADDING = torch.ones(24, 24, dtype=torch.bool).tril() & (torch.arange(24) > 1)
IMAGE, HEADS = (2, 6, 12, 12), (2, 4, 24, 16)
# The op, a call of it, its tensors' shapes, and a sound kernel that needs one of the allowances.
CALLS = {
    "taps": ("conv2d", F.conv2d, [IMAGE, (8, 6, 3, 3), (8,)], SOUND["im2col conv2d"][1]),
    "transposed taps": (
        "conv_transpose1d",
        F.conv_transpose1d,
        [(2, 6, 99), (6, 4, 3)],
        SOUND["col2im conv_transpose1d"][1],
    ),
    "maxima": ("adaptive_max_pool2d", lambda x: F.adaptive_max_pool2d(x, 40), [IMAGE], None),
    "averages": ("avg_pool2d", lambda x: F.avg_pool2d(x, 5, 1), [IMAGE], None),
    "divisor": (
        "avg_pool2d",
        lambda x: F.avg_pool2d(x, 3),
        [IMAGE],
        SOUND["average by a rounded reciprocal"][1],
    ),
    "padding": ("pad", lambda x: F.pad(x, [9] * 4, "replicate"), [IMAGE], None),
    "scaled source": (
        "index_add",
        lambda x, y: x.index_add(0, torch.arange(40, device=x.device), y, alpha=3),
        [(40, 40)] * 2,
        lambda input, dim, index, source, alpha: input.index_add(dim, index, source * alpha),
    ),
    "folded mean": (
        "batch_norm",
        normalise_with_offset,
        [IMAGE],
        SOUND["folded batch_norm"][1],
    ),
    "elu": ("elu", lambda x: F.elu(x / 64), [IMAGE], SOUND["unfused elu"][1]),
    "soft targets": (
        "binary_cross_entropy_with_logits",
        lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid()),
        [IMAGE] * 2,
        SOUND["textbook binary cross-entropy"][1],
    ),
    "causal groups": (
        ATTENTION,
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True),
        [HEADS, (2, 2, 24, 16), (2, 2, 24, 16)],
        SOUND["flash attention"][1],
    ),
}


@pytest.mark.parametrize(
    "dtype", [pytest.param(torch.float32, marks=pytest.mark.long), torch.bfloat16], ids=str
)
@pytest.mark.parametrize("name", CALLS)
def test_a_large_call_allows_sound_kernels_and_fails_wrong_ones(
    name, dtype, limit, places, model_failure, findings_of
):
    op, function, shapes, kernel = CALLS[name]
    kernel = kernel or getattr(F, op)
    torch.manual_seed(0)
    model, inputs = Call(function), draw("cpu", dtype, *shapes)
    results = opcheck.check_model(model, *inputs, kernels={op: kernel}, strict=True)
    assert places[op] == "cpu"

    def wrong(*args, **kwargs):
        return kernel(*args, **kwargs) * 1.1

    failure = model_failure(model, *inputs, kernels={op: wrong})
    [judged] = (result.judged for result in results if result.op == op)
    assert findings_of(failure) == {(x, "value") for x in judged if not x.startswith("running")}


def test_winograds_transform_is_imprecise_at_worst_in_a_large_call(limit):
    torch.manual_seed(0)
    x, weight = draw("cpu", torch.float32, IMAGE, (8, 6, 3, 3))
    x = (x * torch.where(torch.arange(12) % 5 == 0, 1, 1e-3)).detach().requires_grad_()
    weight = (weight * torch.tensor([1, 1e-3, 1e-3])).detach().requires_grad_()
    kernels = {"conv2d": SOUND["Winograd conv2d"][1]}
    [result] = opcheck.check_model(Call(F.conv2d), x, weight, kernels=kernels)
    assert result.status == "imprecise"


def test_a_query_that_sees_no_key_may_give_nan_in_a_large_call(device, limit, model_failure):
    def attend_to_all(query, key, value, attn_mask):
        return attend_or_nan(query, key, value, attn_mask | ~attn_mask.any(-1, keepdim=True))

    model, inputs = Call(attend_with_padding), draw(device, torch.float32, *[HEADS] * 3)
    assert opcheck.check_model(model, *inputs)
    assert opcheck.check_model(model, *inputs, kernels={ATTENTION: attend_or_nan})
    assert "first layer" in str(model_failure(model, *inputs, kernels={ATTENTION: attend_to_all}))


def test_intermediate_tensors_make_a_call_large(limit, places):
    limit(4096)
    for length, place in ((64, None), (65, "cpu")):
        inputs = draw("cpu", torch.float32, *[(1, 1, length, 8)] * 3)
        opcheck.check_model(Call(F.scaled_dot_product_attention), *inputs)
        assert places[ATTENTION] == place


def last_row_off(input, weight, bias=None):
    y = F.linear(input, weight, bias)
    return torch.cat([y[:-1], y[-1:] * 1.01])


def test_a_fault_in_the_last_row_of_millions_of_elements_is_found(device, places, model_failure):
    def neg(x):
        return torch.cat([-x[:-1], x[-1:]])

    x = torch.randn(4200, 1024, device=device)
    failure = model_failure(Apply(torch.neg), x, kernels={"neg": neg}, gradients=False)
    assert "<float32 [4200, 1024]>" in str(failure)
    assert "at [4199, " in str(failure)
    assert places == {"neg": device}


def test_backends_and_known_issues_apply_to_a_large_call(limit, model_failure, tmp_path):
    class Acme(TorchBackend):
        name, ops = "acme", {"linear": last_row_off}

    model, x = nn.Linear(8, 16), torch.randn(40, 8)
    assert "(linear)" in str(model_failure(model, x, backend=Acme))
    (known := tmp_path / "known.toml").write_text(
        'format = 2\n[[issue]]\nname = "last-row"\nops = ["linear"]\nsymptoms = ["value"]\n'
        'ceiling = 0.5\nreason = "The last row is scaled."\n'
    )
    [result] = opcheck.check_model(model, x, backend=Acme, known=known)
    assert result.known == "last-row"


def lose_ctc(log_probs):
    return F.ctc_loss(log_probs, torch.tensor([[1, 2, 2], [3, 1, 0]]), (9, 8), (3, 2))


ON_HOST = {
    "ctc_loss": (lambda: Apply(lose_ctc), torch.arange(72.0).sin().view(9, 2, 4).log_softmax(-1)),
    "embedding": (lambda: nn.Embedding(1000, 4, sparse=True), torch.tensor([0, 999, 500])),
    "embedding_bag": (lambda: nn.EmbeddingBag(1000, 4), torch.tensor([[0, 999, 500]])),
}


@pytest.mark.parametrize("op", ON_HOST)
def test_what_only_numpy_models_is_judged_whole_or_is_a_gap(
    op, limit, places, model_failure, monkeypatch
):
    make_model, x = ON_HOST[op]
    [result] = opcheck.check_model(make_model(), x)
    assert (result.op, result.status, places[op]) == (op, "pass", None)
    monkeypatch.setattr("opcheck.api.torch.large_ops.measure_host_memory", lambda: 10**5)
    gap = f"not checked: {op} in (the model): judging this call needs at least"
    assert gap in str(model_failure(make_model(), x))


def test_a_call_that_does_not_fit_its_device_is_a_gap(limit, model_failure, monkeypatch):
    monkeypatch.setattr("opcheck.api.torch.memory.measure_free_memory", lambda _: 10**5)
    model = nn.Sequential(nn.Linear(100, 100), nn.Tanh())
    failure = model_failure(model, torch.randn(2, 100))
    assert "not checked: linear in 0: judging this call needs at least" in str(failure)
    assert [result.op for result in failure.results] == ["tanh"]


def test_no_call_is_checked_after_a_kernel_has_damaged_memory(limit, model_failure):
    def write_astray(input, weight, bias):
        model[0].weight.data[0] += 1
        return F.linear(input, weight, bias)

    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    failure = model_failure(model, torch.randn(3, 4), kernels={"linear": write_astray})
    assert [result.status for result in failure.results] == ["crash"]
    assert "not checked: tanh in 1: an earlier call" in str(failure)


def test_recorded_copies_are_freed_as_their_calls_are_checked(limit, monkeypatch):
    copies, alive, copy, run_case = [], [], recording.copy_with_layout, layers._run_case

    def note_copy(x):
        copies.append(weakref.ref((y := copy(x)).untyped_storage()))
        return y

    def count_alive():
        gc.collect()
        alive.append(sum(memory() is not None for memory in copies))

    monkeypatch.setattr(recording, "copy_with_layout", note_copy)
    monkeypatch.setattr(layers, "_run_case", lambda *args: count_alive() or run_case(*args))
    results = opcheck.check_model(nn.Sequential(nn.Mish(), nn.Tanh(), nn.SiLU()), torch.randn(4, 9))
    count_alive()
    assert (len(results), alive) == (3, [3, 2, 1, 0])
