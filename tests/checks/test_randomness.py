"""The check `random`: bad masks fail, and sound ones of any origin pass."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opcheck
from opcheck.backends.torch.kernels import KERNELS
from opcheck.checks import CHECKS
from opcheck.judge import masks
from opcheck.reference.ops import OPS

OPTIONS = {"checks": "random", "dtypes": "float16"}


def with_uniform(draw):
    def kernel(x, p=0.5, training=True):
        return x * (draw(x.numel()).view(x.shape) >= p) / (1 - p)

    return kernel


def from_generator(seed):
    return lambda n: torch.rand(n, generator=torch.Generator().manual_seed(seed()))


def overlapping(n):
    """The counter moves on by less than a call uses."""
    stream = torch.rand(n + 64, generator=torch.Generator().manual_seed(torch.initial_seed()))
    return stream[int(torch.randint(1, 64, ())) :][:n]


def other_mask_backward(x, p=0.5):
    other = F.dropout(x, p)
    return F.dropout(x, p).detach() + (other - other.detach())


def last_column_kept(x, p=0.5):
    y = F.dropout(x, p)
    return torch.cat([y[..., :-1], x[..., -1:] / (1 - p)], -1)


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (with_uniform(lambda n: torch.rand(n) + 0.01), "is dropped, wanted"),
        (with_uniform(lambda n: torch.rand(1024).repeat(n // 1024 + 1)[:n]), "1,024 apart"),
        (with_uniform(lambda n: torch.rand(n).repeat_interleave(2)[:n]), "1 apart"),
        (with_uniform(from_generator(torch.initial_seed)), "like another's"),
        (with_uniform(from_generator(lambda: 7)), "like another's"),
        (with_uniform(from_generator(iter(range(999)).__next__)), "same seed gives other masks"),
        (with_uniform(overlapping), "apart are not dropped independently"),
        (last_column_kept, "at position"),
    ],
)
def test_bad_masks_fail(kernel, words, failure_of, findings_of):
    failure = failure_of("dropout", kernel, **OPTIONS)
    assert findings_of(failure) == {("output", "randomness")}
    assert any(words in result.message for result in failure.results)


@pytest.mark.parametrize(
    ("kernel", "tensor"),
    [(lambda x, p=0.5: F.dropout(x, p) * (1 - p), "output"), (other_mask_backward, "grad.input")],
)
def test_the_rest_must_fit_the_mask(kernel, tensor, findings_of, failure_of):
    assert (tensor, "value") in findings_of(failure_of("dropout", kernel, **OPTIONS))


def test_a_mask_must_be_shared_along_its_axes(failure_of):
    failure = failure_of(
        "dropout", lambda x, p=0.5, axes=(): F.dropout(x, p), extensions=True, **OPTIONS
    )
    assert all("axes=" in result.id for result in failure.results if result.fails())
    assert "not shared along the axes" in str(failure)


@pytest.mark.parametrize(
    ("op", "rate"), [("gru", "dropout"), ("scaled_dot_product_attention", "dropout_p")]
)
@pytest.mark.usefixtures("undiagnosed")
def test_dropout_inside_a_layer_is_held_to_its_rate(op, rate, findings_of, failure_of):
    def halved(*args, **kwargs):
        return KERNELS[op](*args, **kwargs | {rate: kwargs[rate] / 2})

    assert {r.status for r in opcheck.check(op, KERNELS[op], level="quick", **OPTIONS)} == {"pass"}
    assert ("output", "randomness") in findings_of(failure_of(op, halved, level="quick", **OPTIONS))


def test_sound_masks_pass_and_the_callers_generator_is_left_alone():
    before = torch.get_rng_state()
    results = opcheck.check("dropout", with_uniform(torch.rand), **OPTIONS)
    others = [result.note for result in results if result.status != "pass"]
    assert others == ["the masks are too small to tell"] * 2
    assert torch.equal(before, torch.get_rng_state())


def test_independent_draws_never_fail():
    rng = np.random.default_rng(0)
    for rate in np.tile([0.125, 0.5, 0.75], 100):
        kept = rng.random((3, 40, 50)) >= rate
        assert list(masks.find_faults(kept, np.tri(40, 50, dtype=bool), rate)) == []


def test_a_whole_run_has_under_one_false_alarm_in_a_million():
    count = sum(
        len(CHECKS["random"].list_cases(op, d, "full"))
        for op in OPS.values()
        for d in op.spec.dtypes
    )
    assert 0 < count * 4 * masks.FALSE_ALARM < 1e-6  # attention has four kernels


def test_a_filter_finds_every_size_and_option_in_random_cases_too():
    for op in OPS.values():
        for case in CHECKS["random"].list_cases(op, "float32", "quick"):
            assert case.params.keys() >= op.space.usual.keys()
