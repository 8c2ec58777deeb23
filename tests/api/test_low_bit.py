"""`compare` on float8, int8 and 4-bit tensors, as inputs, outputs and intermediates."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opcheck
from benchmarks.kernels.sound.low_bit import add_as_hopper
from tests.support.low_bit import (
    E4M3,
    E5M2,
    add_as_tensor_cores,
    draw,
    draw_scales,
    find_scale,
    from_mxfp4,
    pass_through,
    quantise_inside,
    to_float8,
    to_int4,
    to_int8,
    to_mxfp4,
)
from tests.support.ties import FORWARD, is_as_given


@pytest.fixture(params=["small", pytest.param("large", marks=pytest.mark.long)])
def size(request, monkeypatch):
    if request.param == "large":
        for name in [
            "comparing",
            "dry_runs",
            "parameters",
            "probing",
            "smaller_versions",
            "tensors",
        ]:
            monkeypatch.setattr(f"opcheck.api.torch.{name}.LARGE_ELEMENTS", 2048)
        monkeypatch.setattr("opcheck.cases.given.LARGE_ELEMENTS", 2048)


def scale_product(a, b, scale_a, scale_b):
    return (a.float() * scale_a) @ (b.float() * scale_b)


def draw_product(depth=128, is_positive=False):
    a, b = draw(16, depth), draw(32, depth, seed=1).T
    a, b = ((x.abs() if is_positive else x).to(E4M3) for x in (a, b))
    return a, b, draw_scales(16, 1), draw_scales(1, 32, seed=1)


def test_a_float8_operand_leaves_what_follows_in_its_own_type(size, passes, fails):
    def reference(codes, scale):
        return F.silu(codes.float() * scale)

    inputs = draw(33, 128, dtype=E4M3), draw_scales(33, 1)
    passes(lambda codes, scale: F.silu(codes.double() * scale).float(), reference, *inputs)
    fails(lambda *x: reference(*x).half().float(), reference, *inputs)


@pytest.mark.long
def test_every_check_runs_on_a_float8_product():
    def kernel(a, b, scale_a, scale_b):
        return a.float() @ b.float() * scale_a * scale_b

    results = opcheck.compare(kernel, scale_product, *draw_product(48))
    assert {"subnormal.a", "saturated.b"} <= {
        x.partition("=")[2] for r in results for x in r.settings.split(",")
    }


def test_hard_inputs_find_a_kernel_that_flushes_subnormal_codes(compare_failure):
    def kernel(codes):
        return codes.float() * (codes.float().abs() >= 2**-6)

    codes = (draw(9, 32) + 20).to(E4M3)
    failure = compare_failure(kernel, lambda codes: codes.float(), codes, checks="parity")
    assert "codes has subnormal codes" in str(failure)


@pytest.mark.parametrize("depth", [256, 4096])
@pytest.mark.parametrize("is_positive", [False, True])
def test_tensor_cores_pass_and_fast_accumulation_only_where_it_is_declared(
    depth, is_positive, passes, compare_failure
):
    def multiply(promotion):
        return lambda a, b, scale_a, scale_b: (
            add_as_tensor_cores(a, b, promotion) * scale_a * scale_b
        )

    inputs = draw_product(depth, is_positive)
    passes(multiply(128), scale_product, *inputs)
    passes(multiply(None), scale_product, *inputs, precision=opcheck.Precision(fast_accum=True))
    if depth > 256 and is_positive:
        failure = compare_failure(multiply(None), scale_product, *inputs, **FORWARD)
        assert "precision=opcheck.Precision(fast_accum=True)" in str(failure)


def test_positive_operands_show_fast_accumulation_of_1024_terms(compare_failure):
    def kernel(a, b, scale_a, scale_b):
        return add_as_tensor_cores(a, b, None) * scale_a * scale_b

    text = str(compare_failure(kernel, scale_product, *draw_product(1024), where="*positive*"))
    assert "a and b have no negative value" in text
    assert "fast_accum=True" in text


def test_only_two_float8_operands_get_the_short_accumulator(size, fails):
    a, b, *scales = draw_product(256, is_positive=True)

    def kernel(a, b, scale_a, scale_b):
        return add_as_tensor_cores(a, b, 128) * scale_a * scale_b

    fails(kernel, scale_product, a.float(), b, *scales)
    fails(kernel, scale_product, a, b, *scales, precision=opcheck.Precision(float8_promotion=0))


class ScaleLate(torch.autograd.Function):
    """Multiplies codes as tensor cores do, and then scales each run of 128 terms."""

    @staticmethod
    def forward(ctx, a, b, scale_a, scale_b, spoil):
        sums = add_as_hopper(a, b.T, 128)
        ctx.saved = spoil(sums), scale_a, scale_b
        return scale_sums(sums, scale_a, scale_b)

    @staticmethod
    def backward(ctx, upstream):
        sums, *scales = ctx.saved
        with torch.enable_grad():
            scales = [x.detach().requires_grad_() for x in scales]
            found = torch.autograd.grad(scale_sums(sums, *scales), scales, upstream)
        return None, None, *found, None


def scale_sums(sums, scale_a, scale_b):
    return (sums * scale_a.T[..., None] * scale_b).sum(0)


def scale_runs(a, b, scale_a, scale_b):
    left = (a.float().unflatten(1, (-1, 128)) * scale_a[..., None]).flatten(1)
    return F.linear(left, b.T.float() * scale_b.T, torch.zeros(b.shape[1]))


def scale_then_slice(a, b, scale_a, scale_b):
    left, right = a.float() / scale_a.reciprocal(), b.float() * scale_b
    return torch.cat([(left[None, :8] @ right[None])[0], left[8:] @ right])


@pytest.mark.parametrize(
    ("reference", "rows", "columns", "is_positive"),
    [
        (scale_product, (16, 1), (1, 32), True),
        (scale_product, (1, 1), (1, 1), False),
        (scale_runs, (16, 4), (1, 32), False),
        (scale_then_slice, (16, 1), (1, 32), True),
    ],
)
@pytest.mark.usefixtures("undiagnosed")
def test_a_scale_before_a_float8_product_has_its_error_in_its_gradient(
    reference, rows, columns, is_positive, size, compare_failure, judged, findings_of
):
    def multiply(spoil):
        return lambda a, b, scale_a, scale_b: ScaleLate.apply(a, b, scale_a, scale_b, spoil)

    scales = draw_scales(*rows).requires_grad_(), draw_scales(*columns, seed=1).requires_grad_()
    inputs, options = (*draw_product(512, is_positive)[:2], *scales), FORWARD | {"gradients": True}
    options["where"] = lambda case: is_as_given(case) and case.operands["a"].shape == (16, 512)
    results = opcheck.compare(multiply(lambda x: x), reference, *inputs, **options)
    assert judged(results) == {"output", "grad.scale_a", "grad.scale_b"}
    failure = compare_failure(multiply(lambda x: x * 1.05), reference, *inputs, **options)
    assert {name for name, _ in findings_of(failure)} == {"grad.scale_a", "grad.scale_b"}


@pytest.mark.usefixtures("undiagnosed")
def test_no_other_gradient_gets_the_error_of_a_scales(compare_failure, findings_of):
    def reference(x, b, scale):
        codes = x.to(E4M3).float().detach()
        return (codes * scale) @ b.float() + x @ b.float()

    def kernel(x, b, scale):
        return reference(x + (x - x.detach()) * 2**-14, b, scale)

    a, b, scale, _ = draw_product(is_positive=True)
    inputs = a.float().requires_grad_(), b, scale.requires_grad_()
    failure = compare_failure(kernel, reference, *inputs, **FORWARD | {"gradients": True})
    assert {name for name, _ in findings_of(failure)} == {"grad.x"}


def test_a_reference_may_call_scaled_mm(size, passes, fails):
    def reference(a, b, scale_a, scale_b):
        return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=torch.bfloat16)

    inputs = draw_product()
    passes(lambda *x: scale_product(*x).bfloat16(), reference, *inputs)
    fails(lambda *x: scale_product(*x[:3], x[3].roll(1)).bfloat16(), reference, *inputs)


def test_a_reference_may_call_int_mm(size, passes, fails):
    def reference(a, b):
        return torch._int_mm(a, b)

    a, b = to_int8(draw(24, 128))[0], to_int8(draw(32, 128, seed=1))[0].T
    passes(lambda a, b: a.int() @ b.int(), reference, a, b)
    fails(lambda a, b: (a.half() @ b.half() / 2).int() * 2, reference, a, b)


def test_int_mm_takes_unsigned_codes_on_the_left(passes, fails):
    def reference(a, b):
        return torch._int_mm(a, b)

    a, b = to_int8(draw(24, 128))[0].view(torch.uint8), to_int8(draw(32, 128, seed=1))[0].T
    passes(lambda a, b: a.int() @ b.int(), reference, a, b)
    fails(lambda a, b: a.to(torch.int8).int() @ b.int(), reference, a, b)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_int8_outputs_are_judged_in_codes(size, dtype, passes, fails):
    def widened(x):
        scale = find_scale(x.float(), 127)
        return (x.float() * (1 / scale)).round().to(torch.int8), scale.to(x.dtype)

    x = draw(33, 256, dtype=dtype)
    passes(lambda x: to_int8(x), to_int8, x)
    passes(widened, to_int8, x)
    fails(partial(to_int8, step=torch.floor), to_int8, x)
    fails(partial(to_int8, step=torch.trunc), to_int8, x)
    fails(lambda x: (to_int8(x)[0], to_int8(x)[1].roll(1)), to_int8, x)


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_float8_outputs_are_judged_in_codes(size, dtype, passes, fails):
    def kernel(x, mask=-1):
        scale = find_scale(x.float(), torch.finfo(dtype).max)
        scaled = (x.float() * (1 / scale)).view(torch.int32) & mask
        return scaled.view(torch.float32).to(dtype), scale

    reference, x = partial(to_float8, dtype=dtype), draw(33, 256)
    passes(lambda x: kernel(x), reference, x)
    fails(lambda x: kernel(x, -(2 ** (20 if dtype is E4M3 else 21))), reference, x)


def round_by_bits(x):
    """Make float4 magnitudes: subnormal ones by adding 2**22, and the others in integers."""
    x = ((x.float() * 1.3).view(torch.int32) & 0x7FFFFFFF).view(torch.float32)
    small, bits = (x + 2.0**22).view(torch.int32) - (149 << 23), x.view(torch.int32)
    others = (bits - (126 << 23) + 2**21 - 1 + (bits >> 22 & 1)) >> 22
    return torch.where(x >= 6, 7, torch.where(x < 1, small, others)).to(torch.uint8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_reference_may_round_by_adding_a_large_constant(dtype, size, passes, fails):
    def kernel(x, first=0.25):
        edges = torch.tensor([first, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
        return torch.bucketize((x.abs() * 1.3).float().contiguous(), edges).to(torch.uint8)

    x = draw(33, 128, dtype=dtype) * 2
    passes(lambda x: kernel(x), round_by_bits, x)
    fails(lambda x: kernel(x, 0.27), round_by_bits, x)


def test_an_assignment_by_mask_leaves_a_power_of_two_exact(size, passes, fails):
    def find_exponent(x, half=2**19):
        power = ((x.abs().view(torch.int32) + half) & 0x7F800000).view(torch.float32)
        power[x.isnan()] = torch.nan
        return power.view(torch.int32) >> 23

    x = draw(33, 128, dtype=torch.float32)
    passes(lambda x: (x.abs().view(torch.int32) + 2**19) >> 23, find_exponent, x)
    fails(lambda x: find_exponent(x, 0), find_exponent, x)


def test_a_missing_saturation_fails_unless_the_reference_lacks_it_too(passes, fails):
    def saturate(x):
        return x.clamp(-448, 448).to(E4M3)

    def overflow(x):
        return torch.where(x.abs() > 464, torch.nan, x).to(E4M3)

    x = draw(9, 32) * 300
    fails(overflow, saturate, x)
    passes(overflow, lambda x: x.to(E4M3), x)
    passes(saturate, lambda x: x.to(E4M3), x)


@pytest.mark.parametrize("has_product", [False, True])
def test_a_wrong_rounding_of_bfloat16_activations_fails(size, has_product, passes, fails):
    inputs = draw(33, 256), draw(256, 64, seed=1) if has_product else None
    passes(partial(quantise_inside), quantise_inside, *inputs)
    passes(partial(quantise_inside, dtype=torch.float32), quantise_inside, *inputs)
    fails(partial(quantise_inside, step=torch.floor), quantise_inside, *inputs)
    fails(partial(quantise_inside, step=torch.clone), quantise_inside, *inputs)


@pytest.mark.parametrize("form", ["numbers", "tensors", "channels"])
def test_a_reference_may_call_fake_quantize(form, passes, fails):
    def reference(x):
        if form == "numbers":
            return torch.fake_quantize_per_tensor_affine(x, 0.1, 3, -16, 15)
        scales, zeros = torch.full([12], 0.1), torch.full([12], 3, dtype=torch.int32)
        if form == "tensors":
            return torch.fake_quantize_per_tensor_affine(x, scales[0], zeros[0], -16, 15)
        return torch.fake_quantize_per_channel_affine(x, scales, zeros, 0, -16, 15)

    def kernel(step):
        return lambda x: step(x * 10).clamp(-19, 12) / 10

    passes(kernel(torch.round), reference, draw(12, 128))
    fails(kernel(torch.clone), reference, draw(12, 128))


def test_an_intermediate_may_have_a_fnuz_type(passes, fails):
    def reference(x):
        return torch.empty_like(x, dtype=torch.float8_e4m3fnuz).copy_(x * 0.3).float()

    passes(lambda x: (x.float() * 0.3).to(torch.float8_e4m3fnuz).float(), reference, draw(9, 64))
    fails(lambda x: x.float() * 0.3, reference, draw(9, 64))


def test_a_float8_intermediate_must_be_rounded(size, passes, fails):
    def reference(x, w):
        return (pass_through(F.silu(x), E4M3) @ w.float()).to(x.dtype)

    inputs = draw(33, 256), draw(256, 64, seed=1)
    passes(lambda x, w: pass_through(F.silu(x.float()), E4M3).to(x.dtype) @ w, reference, *inputs)
    fails(lambda x, w: F.silu(x) @ w, reference, *inputs)
    fails(lambda x, w: pass_through(F.silu(x), E5M2).to(x.dtype) @ w, reference, *inputs)


@pytest.mark.parametrize("name", ["int8", "float8_e4m3fn"])
def test_a_failure_suggests_requantised_operands(size, name, passes, fails, compare_failure):
    def kernel(x, w):
        x, w = (pass_through(each, getattr(torch, name)) for each in (x, w))
        return (x @ w.T).bfloat16()

    inputs, precision = (draw(33, 128), draw(48, 128, seed=1)), opcheck.Precision(requantise=name)
    assert f"{precision!r}" in str(compare_failure(kernel, F.linear, *inputs, **FORWARD))
    passes(kernel, F.linear, *inputs, precision=precision)
    fails(lambda x, w: kernel(x, w) * 1.1, F.linear, *inputs, precision=precision)


def test_a_local_fault_is_not_put_down_to_requantising(compare_failure):
    def kernel(x, w):
        y = F.linear(x, w)
        y[-1] *= 1.05
        return y

    failure = compare_failure(kernel, F.linear, draw(33, 128), draw(48, 128, seed=1), **FORWARD)
    assert "requantise" not in str(failure)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32], ids=str)
def test_packed_outputs_are_judged_by_the_nibble(size, dtype, passes, fails):
    reference, x = partial(to_int4, dtype=dtype), draw(33, 256)
    passes(partial(reference, is_wide=True), reference, x)
    fails(partial(reference, is_swapped=True), reference, x)
    fails(partial(reference, step=torch.floor), reference, x)


def test_a_flip_of_the_high_nibble_leaves_the_low_one_bound(passes, fails):
    def pack(x, low=0):
        codes = (x * 3).round().to(torch.uint8)
        return (codes[:, ::2] + low) | codes[:, 1::2] << 4

    x = torch.tensor([[1, 5 / 6]]).repeat(4, 4)
    passes(lambda x: pack(x - 1e-6), pack, x)
    passes(lambda x: pack(x + 1e-6), pack, x)
    fails(lambda x: pack(x - 1e-6, low=1), pack, x)


def test_a_flip_of_the_sign_bit_leaves_the_other_nibbles_bound(passes, fails):
    def pack(x, low=0):
        codes = (x * 3).round().to(torch.int8) & 15
        return (codes[:, ::2] + low) | codes[:, 1::2] << 4

    x = torch.tensor([[1, -1 / 6 + 1e-8]]).repeat(4, 4)
    for shift in (-1e-6, 1e-6):
        passes(lambda x, shift=shift: pack(x + shift), pack, x)
    fails(partial(pack, low=1), pack, x)


def test_mxfp4_as_input(size, passes, fails):
    inputs = to_mxfp4(draw(33, 256) * draw(33, 8).exp().repeat_interleave(32, 1))
    passes(partial(from_mxfp4), from_mxfp4, *inputs)
    fails(partial(from_mxfp4, shift=1), from_mxfp4, *inputs)
    fails(partial(from_mxfp4, is_swapped=True), from_mxfp4, *inputs)


def test_mxfp4_as_output(size, passes, fails):
    x = draw(33, 256)
    passes(partial(to_mxfp4), to_mxfp4, x)
    fails(partial(to_mxfp4, step=torch.ceil), to_mxfp4, x)


def test_a_float8_cache_may_be_written_in_place(size, passes, fails):
    def write(cache, x, slots, factor=1.0):
        cache.view(torch.uint8)[slots] = (x.float() * factor / 0.3).to(E4M3).view(torch.uint8)

    def reference(cache, x, slots):
        cache[slots] = (x.float() / 0.3).to(E4M3)

    inputs = draw(40, 64, dtype=E4M3), draw(9, 64, seed=1), torch.arange(9) * 3
    passes(partial(write), reference, *inputs)
    passes(reference, write, *inputs)
    fails(partial(write, factor=1.1), reference, *inputs)


def test_gradients_pass_a_float8_weight_by(findings_of, compare_failure, compare_refusal, judged):
    def reference(x, w):
        return x @ w.to(x.dtype)

    def kernel(x, w):
        return reference(x + (x - x.detach()) / 8, w)

    x, w = draw(9, 32).requires_grad_(), draw(32, 16, dtype=E4M3)
    options = FORWARD | {"gradients": True}
    assert judged(opcheck.compare(partial(reference), reference, x, w, **options)) == {
        "output",
        "grad.x",
    }
    assert findings_of(compare_failure(kernel, reference, x, w, **options)) == {("grad.x", "value")}
    assert "gradient of a float8 tensor" in compare_refusal(
        kernel, reference, x, w.requires_grad_()
    )


@pytest.mark.long
def test_a_factory_may_make_block_scaled_inputs(compare_failure):
    def make(rows, blocks):
        return to_mxfp4(torch.randn(rows, 32 * blocks) * 8)

    factory = opcheck.InputFactory(make, rows=5, blocks=1)
    options = {"level": "quick", "checks": "parity"}
    assert len(opcheck.compare(partial(from_mxfp4), from_mxfp4, factory, **options)) > 3
    failure = compare_failure(partial(from_mxfp4, shift=1), from_mxfp4, factory, **options)
    assert failure.results[0].status == "pass"


class Float8Linear(nn.Module):
    def __init__(self):
        super().__init__()
        codes, scale = to_float8(draw(32, 64))
        self.register_buffer("codes", codes)
        self.register_buffer("scale", scale)

    def forward(self, x):
        codes, scale = to_float8(x)
        return torch._scaled_mm(codes, self.codes.T, scale, self.scale.T, out_dtype=x.dtype)


def test_modules_may_hold_float8_weights(passes, fails):
    class Dequantising(Float8Linear):
        def forward(self, x):
            return (pass_through(x, E4M3) @ (self.codes.float() * self.scale).T).to(x.dtype)

    class WeightOnly(Float8Linear):
        def forward(self, x):
            return x @ (self.codes.float() * self.scale).T.to(x.dtype)

    passes(Float8Linear(), Dequantising(), draw(16, 64, seed=1))
    fails(WeightOnly(), Float8Linear(), draw(16, 64, seed=1))


@pytest.mark.long
def test_check_model_judges_the_cast_and_the_product_of_a_float8_layer():
    lines = str(opcheck.check_model(Float8Linear(), draw(16, 64, seed=1))).splitlines()
    passed = " ".join(line for line in lines if line.startswith("pass"))
    assert "compare_to(" in passed
    assert "compare_scaled_mm(input0=<float8_e4m3fn [16, 64]>" in passed
