"""What `standard` adds to a call of `compare` finds its kind of fault, and passes a sound twin."""

import re

import pytest
import torch
import torch.nn.functional as F

import opcheck
from opcheck.cases.given_space import GivenCaseGenerator
from tests.support.tensors import normal


@pytest.fixture(autouse=True)
def skip_the_ladders(monkeypatch):
    """Listing their cases takes most of the time, and other tests are about them."""
    monkeypatch.setattr(GivenCaseGenerator.__base__, "standard", lambda _: iter(()))
    monkeypatch.setattr(GivenCaseGenerator, "_list_rungs", lambda *_: iter(()))


def only(pattern, **options):
    def where(case):
        is_plain = not case.layouts and len(case.changed) == len(case.sizes)
        return is_plain or re.search(pattern, case.id)

    return {"checks": "parity", "where": where} | options


def data(*shape, **options):
    return normal(*shape, requires_grad=False, **options)


def rms(x, dtype=torch.float32):
    return x * (x.float().square().mean(-1, keepdim=True).to(dtype) + 1e-3).rsqrt().to(x.dtype)


def shifted_logsumexp(x):
    peak = x.amax(-1, keepdim=True)
    return (x - peak).exp().sum(-1).log() + peak[..., 0]


def add_product(x, a, b, beta=1.0):
    return beta * x + a @ b


def scale_rows(x, weight=None):
    return x * 2 if weight is None else x * weight


def add_all(xs):
    return torch.cat(xs).cumsum(0)


def pad(x, widths):
    return F.pad(x, widths, value=1.0)


def total(x, dim):
    return x.sum(dim)


def top(x, k):
    return x.topk(k).values


def lookup(table, ids):
    return table[ids]


def counted_in_bits(table, ids):
    return table[ids] * (ids.bincount()[ids] < 8)[:, None]


def flush_upstream(x):
    y = x.exp()
    if y.requires_grad:
        y.register_hook(lambda g: g.half().float() if g.abs().max() < 1e-6 else g)
    return y


IDS = torch.tensor([3, 1, 3, 0, 2, 5, 4, 6, 0, 1, 2, 5])
# By a pattern for the failing case's id: the reference, a faulty kernel, the inputs, their sizes.
FAULTS = {
    "inputs=nan.x": (lambda x: x.argmax(-1), lambda x: x.nan_to_num(-9).argmax(-1), [data(5, 9)]),
    "inputs=nan_last.x": (lambda x: x.relu(), lambda x: x.where(x > 0, 0), [data(5, 9)]),
    "inputs=inf.x": (lambda x: x.atan(), lambda x: x.atan() + (x - x), [data(5, 9)]),
    "inputs=minus_inf_lines.x": (lambda x: x.logsumexp(-1), shifted_logsumexp, [data(5, 9)]),
    "inputs=large.x": (lambda x: rms(x), lambda x: rms(x, x.dtype), [data(5, 9).half()]),
    "inputs=huge.x": (lambda x: x.floor(), lambda x: x.floor().int().float(), [data(5, 9)]),
    "inputs=tiny.x": (lambda x: x * 3, lambda x: x.where(x.abs() > 1e-6, 0) * 3, [data(5, 9)]),
    "inputs=widest.x": (lambda x: x.abs(), lambda x: x.square().sqrt(), [data(5, 9)]),
    "inputs=outside.x": (
        lambda x: x.sqrt(),
        lambda x: x.abs().sqrt(),
        [data(5, 9).abs()],
    ),
    "inputs=expanded_last.index": (
        lambda x, index: x.gather(0, index),
        lambda x, index: x.gather(0, index) * (index.stride(1) > 0),
        [data(7, 4), IDS.view(3, 4)],
    ),
    "rows=136,cols=1168,inputs=distinct.x": (
        lambda x: x.amax(-1),
        lambda x: x[:, :1024].amax(-1),
        [data(5, 9)],
        {"rows": 5, "cols": 9},
    ),
    "m=1168,n=136": (
        lambda a, b: a @ b,
        lambda a, b: a @ b * (len(a) <= 1024 or b.shape[1] <= 128),
        [data(5, 9), data(9, 7)],
        {"m": 5, "n": 7},
    ),
    "inputs=all_zeros.x": (lambda x: x * 2, lambda x: x * 2 / x.any(), [data(5, 9)]),
    "inputs=expanded.x": (
        lambda x: x.exp(),
        lambda x: x.exp() * (0 not in x.stride()),
        [data(5, 9)],
    ),
    "inputs=least.scale": (
        lambda x, scale: x * scale.float(),
        lambda x, scale: x * (scale.view(torch.uint8).int() << 23).view(torch.float32),
        [data(5, 9) * 100, torch.ones(5, 1).to(torch.float8_e8m0fnu)],
    ),
    "inputs=repeated.ids": (lookup, counted_in_bits, [data(7, 4), IDS]),
    "values=tiny.upstream": (lambda x: x.exp(), flush_upstream, [normal(5, 9)]),
    "arguments=int32.ids": (
        lookup,
        lambda table, ids: table[ids * (ids.itemsize == 8)],
        [data(7, 4), IDS],
    ),
    "arguments=without.weight": (
        scale_rows,
        lambda x, weight=None: x.clone() if weight is None else x * weight,
        [data(5, 9), data(9)],
    ),
    "arguments=lone_items": (
        add_all,
        lambda xs: add_all(xs) if xs[1:] else xs[0].clone(),
        [[data(3, 4), data(2, 4)]],
    ),
    "arguments=many_items": (
        add_all,
        lambda xs: add_all([x * (i < 128) for i, x in enumerate(xs)]),
        [[data(3, 4), data(2, 4)]],
    ),
    "arguments=empty_last_items": (
        add_all,
        lambda xs: add_all(xs) * bool(len(xs[-1])),
        [[data(3, 4), data(2, 4)]],
    ),
    "k=0.*beta=": (
        add_product,
        lambda x, a, b, beta=1.0: add_product(x, a, b, beta if len(b) else 1),
        [data(5, 7), data(5, 9), data(9, 7)],
        {"k": 9},
    ),
    "beta=0.0": (
        add_product,
        lambda x, a, b, beta=1.0: add_product(x, a, b, beta or 1),
        [data(5, 7), data(5, 9), data(9, 7)],
    ),
    "widths=0x0x1x3": (
        pad,
        lambda x, widths: pad(x, widths) * any(widths[:2]),
        [data(5, 9), (2, 4, 1, 3)],
    ),
    "dim=2": (total, lambda x, dim: x.sum(dim) * (dim != 2), [data(3, 4, 5, 6), 0]),
    "dim=0.*x@transposed": (
        total,
        lambda x, dim: x.sum(dim) * (dim != 0 or x.is_contiguous()),
        [data(5, 9), -1],
    ),
    "k=32": (top, lambda x, k: top(x, k) * (k < 16), [data(5, 9), 4], {"cols": 9}),
}


@pytest.mark.parametrize("pattern", FAULTS)
def test_a_fault_that_needs_such_a_case_is_found_and_its_twin_passes(pattern):
    reference, faulty, inputs, *sizes = FAULTS[pattern]
    options = only(pattern, sizes=sizes[0] if sizes else {}, gradients="upstream" in pattern)
    results = opcheck.compare(reference, reference, *inputs, **options)
    assert any(re.search(pattern, r.id) and r.status == "pass" for r in results)
    with pytest.raises(opcheck.CheckFailed) as caught:
        opcheck.compare(faulty, reference, *inputs, **options)
    assert caught.value.results[0].status == "pass"
    assert any(re.search(pattern, r.id) and r.fails() for r in caught.value.results)


def list_ids(function, *inputs, **options):
    results = opcheck.compare(function, function, *inputs, **only("", gradients=False, **options))
    return " ".join(result.id for result in results)


def test_a_kernel_may_decline_another_index_type_and_the_result_says_so():
    def kernel(table, ids):
        assert ids.dtype == torch.int64
        return table[ids]

    options = only("int32", sizes={"width": 4}, gradients=False)
    results = opcheck.compare(kernel, lookup, data(7, 4), IDS, **options)
    assert "arguments=int32.ids" in results.not_run["hard inputs that the kernel declines"]
    assert results.not_run["longer sizes"].startswith("width above ")


def test_a_kernel_may_take_its_rank_and_the_sizes_that_are_not_named_for_granted():
    def kernel(x):
        return x[:5, : x.size(1)].exp()

    options = only("", sizes={"cols": 9}, gradients=False)
    assert {r.status for r in opcheck.compare(kernel, torch.exp, data(5, 9), **options)} >= {"pass"}


def test_a_nan_that_only_the_formula_makes_is_not_asked_for():
    keep = torch.arange(9) < 2
    assert "=nan." not in list_ids(lambda x: x * keep, data(5, 9))
    assert "=inf." not in list_ids(lambda x: x.softmax(-1), data(5, 9))


def test_values_on_which_the_reference_itself_overflows_are_not_tried():
    assert "=large." not in list_ids(lambda x: x * x.square().sum().rsqrt(), data(5, 9).half())


def test_a_zero_that_may_mean_off_is_not_tried():
    assert "cap=0" not in list_ids(lambda x, cap: cap * (x / cap).tanh(), data(5, 9), 30.0)


def test_a_convolution_by_fft_may_blur_exact_zeros():
    def by_fft(x, weight):
        spectra = (torch.fft.rfft(each, 16) for each in (x[:, None], weight.flip(-1)))
        return torch.fft.irfft(torch.mul(*spectra).sum(2), 16)[..., 2:7]

    inputs = normal(3, 2, 7), normal(4, 2, 3, seed=1)
    results = opcheck.compare(by_fft, lambda x, w: F.conv1d(x, w), *inputs, **only("zero"))
    assert any("zero_rows" in result.id for result in results)


def test_a_call_that_the_references_backward_pass_refuses_is_left_out():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.factor = factor
            return x * factor

        @staticmethod
        def backward(ctx, g):
            assert ctx.factor == 2
            return g * 2, None

    results = opcheck.compare(torch.mul, Double.apply, normal(5, 3), 2, **only("input1"))
    assert not any("input1" in result.id for result in results)


def test_an_expanded_input_fails_for_the_same_cause_as_any_other_view(compare_failure):
    def kernel(x):
        room = x.untyped_storage().nbytes() // x.itemsize - x.storage_offset()
        flat = x.as_strided([room], [1])
        return flat[torch.arange(x.numel()) % room].view(x.shape).exp()

    options = only("x@|expanded|overlapping", gradients=False)
    text = str(compare_failure(kernel, lambda x: x.exp(), data(5, 9), **options))
    assert text.startswith("compare_kernel: the strides of x are ignored")
    assert "Every failing case has a view as x" in text
    assert "no cause" not in text


def test_a_frozen_argument_gets_no_gradient_by_sharing_memory_with_one_that_learns():
    def normalise(x, mean, weight):
        return F.batch_norm(x, mean, torch.ones(9), weight)

    inputs = normal(5, 9), data(9, seed=1), normal(9, seed=2)
    results = opcheck.compare(normalise, normalise, *inputs, **only("alias"))
    assert any("alias=" in result.id and result.status == "pass" for result in results)
