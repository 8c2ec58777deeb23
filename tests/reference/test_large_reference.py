"""A large case's passes, on a device and one at a time, against the host's batches."""

import gc

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from opcheck.api.torch import dry_runs
from opcheck.api.torch.arguments import CallTemplate
from opcheck.api.torch.compared import TorchReference
from opcheck.api.torch.tensors import make_given
from opcheck.core.arrays import to_host
from opcheck.core.errors import DoesNotFit, UsageError
from opcheck.core.precision import Precision
from opcheck.reference.evaluation import Evaluation

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LABELS = torch.arange(48) * 7 % 96


def rotate(x, w):
    angles = torch.outer(torch.arange(48.0), 1e4 ** -torch.linspace(0, 1, 48)).repeat(1, 2)
    return (x * angles.cos() + torch.cat([-x[:, 48:], x[:, :48]], 1) * angles.sin()).to(x.dtype)


def attend(x, w):
    heads = x.view(1, 48, 3, 32).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads.flip(2), heads * 2, is_causal=True)


def write_in_place(x, w):
    y = x * 1
    y[:, ::2] += w[:48, 1::2]
    kept = y.clone()
    y.mul_(0.3)
    return y, kept


REFERENCES = {
    "rms_norm": lambda x, w: F.rms_norm(x, [96], w[0], 1e-6),
    "layer_norm": lambda x, w: F.layer_norm(x, [96], w[0], w[1]),
    "batch_norm": lambda x, w: F.batch_norm(x, None, None, w[0], w[1], training=True),
    "swiglu": lambda x, w: F.silu(x) * w[:48],
    "gelu": lambda x, w: F.gelu(x) + F.gelu(w[:48], approximate="tanh") + F.softplus(x),
    "linear": lambda x, w: F.linear(x, w, w[0]),
    "deep product": lambda x, w: (x * 1.1).view(8, 576) @ w.view(576, 16).sin() @ w[:16],
    "loss": lambda x, w: F.cross_entropy(x @ w / 8, LABELS, reduction="none", label_smoothing=0.1),
    "attention": attend,
    "rotary": rotate,
    "convolution": lambda x, w: F.conv2d(x.view(1, 4, 24, 48), w[:8, :36].reshape(8, 4, 3, 3)),
    "pooling": lambda x, w: F.avg_pool2d(x[None], 3) + F.max_pool2d(x[None] * 1.1, 3),
    "embedding": lambda x, w: F.embedding(LABELS % 5, w) * x,
    "sums": lambda x, w: (x.cumsum(1), x.var(0), x.logsumexp(1), (x / 99 + 1).prod(0)),
    "functions": lambda x, w: (x.abs() + 1).lgamma() + x.tanh().erf() + x.square().log1p() ** 1.5,
    "branches": lambda x, w: torch.maximum(x * 1.1, w[:48]).clamp(-1, 2) + torch.where(x > 0, x, 0),
    "in place": write_in_place,
}


@pytest.fixture
def evaluate(monkeypatch):
    """Make the evaluation of a call. With a device it is large, whatever its size."""

    def make(reference, *inputs, device=None, **point):
        monkeypatch.setattr(dry_runs, "LARGE_ELEMENTS", 0 if device else 2**22)
        template, place = CallTemplate(reference, inputs, {}), torch.ones(0, device=device).device
        given = {name: make_given(name, x.to(place), place) for name, x in template.tensors.items()}
        compared = TorchReference(template.wrap(reference), given, place)
        op = compared.make_op("compare_it", (compared.dtype,))
        return Evaluation(op, op.space.make_case("compare_it", compared.dtype, point), 0)

    return make


def draw(*shape, dtype=torch.bfloat16):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(shape[0]))
    return values.to(dtype).requires_grad_()


def collect(large, name, count):
    rows = [to_host(large.draw_sample(Precision(), 1, n)[name]) for n in range(count)]
    return np.concatenate([rows[0][:1], *(each[-1:] for each in rows)]).astype(np.float64)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", REFERENCES)
def test_single_samples_have_the_values_and_the_noise_of_a_batch(evaluate, name, dtype, device):
    inputs = draw(48, 96, dtype=dtype), draw(96, 96, dtype=dtype)
    small = evaluate(REFERENCES[name], *inputs)
    large = evaluate(REFERENCES[name], *inputs, device=device)
    large._upstream = small._upstream  # a device draws other ones
    batch = small.draw_samples(Precision(), 1, 0, 16)
    singles = [large.draw_sample(Precision(), 1, n) for n in range(16)]
    assert (list(singles[0]), large.outputs) == (list(batch), small.outputs)
    for tensor, wanted in batch.items():
        rows = np.stack([to_host(each[tensor])[[0, -1]] for each in singles])
        assert rows.dtype == (np.float32 if dtype is torch.bfloat16 else np.float64)
        scale, bound = np.abs(wanted[0]).max(), 1e-4 if dtype is torch.bfloat16 else 1e-11
        np.testing.assert_allclose(rows[0, 0], wanted[0], rtol=0, atol=bound * scale)
        got, due = np.std(rows[:, 1] - rows[:, 0], 0), np.std(wanted[-16:] - wanted[0], 0)
        ratio = np.median(got[due > 0] / due[due > 0]) if due.any() else 1 + got.max()
        assert ratio == pytest.approx(1, 0.3), tensor


@pytest.mark.parametrize("device", DEVICES)
def test_a_sample_repeats_whatever_the_callers_flags(evaluate, device):
    large = evaluate(
        lambda x, w: F.embedding(LABELS % 2, w) @ x, draw(96, 96), draw(96, 96), device=device
    )
    first = collect(large, "grad.w", 1)
    torch.set_float32_matmul_precision("medium")
    try:
        assert np.array_equal(collect(large, "grad.w", 1), first)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert not torch.are_deterministic_algorithms_enabled()


def test_half_of_the_samples_round_equal_values_alike(evaluate):
    large = evaluate(lambda x: x * 3, torch.full((40, 50), 1.1).bfloat16(), device="cpu")
    distinct = [len(np.unique(row)) for row in collect(large, "output", 8)[1:]]
    assert distinct[:4] == [1] * 4
    assert min(distinct[4:]) > 1000


@pytest.mark.parametrize(
    ("reference", "scale", "precision"),
    [
        (torch.square, 2.0**40, Precision()),
        (torch.square, 2.0**-40, Precision()),
        (torch.square, 1, Precision(storage="float32")),
        (lambda x: x * (torch.arange(9.0, dtype=torch.float64) + 1e9).sin(), 1, Precision()),
    ],
)
def test_float64_is_used_where_float32_would_not_do(evaluate, reference, scale, precision):
    large = evaluate(reference, draw(8, 9).detach() * scale, device="cpu")
    assert large.draw_sample(precision, 1, 0)["output"].dtype == np.float64


def test_a_reference_can_read_values_that_lie_only_in_the_samples(evaluate):
    def reference(x):
        y = x * 2
        return y * (y.tolist()[70][3] + torch.tensor([y.sum(), y.max()])[1] + y[5, 5].item())

    x = draw(80, 80, dtype=torch.float64).detach()
    got = to_host(evaluate(reference, x, device="cpu").exact("output"))
    np.testing.assert_allclose(got, reference(x), 1e-6)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "look_up",
    [
        F.embedding,
        lambda i, w: w[:, i],
        lambda i, w: w.gather(0, i[:, None]),
        lambda i, w: F.cross_entropy(w[:2], i),
    ],
)
def test_a_bad_index_is_refused_before_the_device_sees_it(evaluate, look_up, device):
    with pytest.raises(UsageError, match="index 9 is out of bounds for a length of 9"):
        evaluate(look_up, torch.tensor([0, 9]), draw(9, 9), device=device)


def test_a_pass_frees_its_samples_without_a_collection(evaluate):
    def count_arrays():
        return sum(type(x) is torch.Tensor and x.numel() >= 48 * 96 for x in gc.get_objects())

    large = evaluate(REFERENCES["attention"], draw(48, 96), draw(96, 96), device="cpu")
    large.draw_sample(Precision(), 1, 0)
    gc.collect()
    gc.disable()
    try:
        before = count_arrays()
        large.draw_sample(Precision(), 1, 1)
        assert count_arrays() == before
    finally:
        gc.enable()


def test_a_call_that_cannot_fit_is_refused_before_its_product_is_made(evaluate):
    x = draw(2**20, 1)
    with pytest.raises(DoesNotFit, match=r"needs at least [\d,.]+ GB on cpu, and") as refusal:
        evaluate(lambda x: x @ x.T, x, device="cpu")
    assert refusal.value.needed > 8 * 2**40


def test_samples_that_are_rounded_in_pieces_share_one_grid(evaluate, monkeypatch):
    monkeypatch.setattr("opcheck.core.torch.array.HOST_PIECE", 20)
    large = evaluate(lambda x: x * 3, torch.full((40, 50), 1.1).bfloat16(), device="cpu")
    exact, *noisy = collect(large, "output", 8)
    assert [len(np.unique(row)) for row in noisy[:4]] == [1] * 4
    assert all((row != exact).mean() > 0.99 for row in noisy)
