"""Tensor cores cut their sums towards zero, so a deep product shrinks. That is no fault."""

import pytest
import torch

import opcheck

WIDE = opcheck.Precision(storage="float32")


def reference(a, b):
    return a.float() @ b.float()


def cut(x, step):
    return torch.where(step > 0, (x / step).trunc() * step, 0)


def multiply_as_tensor_cores(a, b, block, fraction_bits):
    """Align each block of terms with the running sum, cut them, and cut their sum to float32."""
    terms = (a.double()[:, None] * b.double().T).permute(2, 0, 1)
    total = torch.zeros_like(terms[0])
    for part in terms.split(block):
        addends = torch.cat([total[None], part])
        total = cut(addends, 2 ** (addends.abs().amax(0).log2().floor() - fraction_bits)).sum(0)
        total = cut(total, 2 ** (total.abs().log2().floor() - 23))
    return total.float()


def draw(depth, dtype, mean, device="cpu", width=6):
    generator = torch.Generator().manual_seed(depth)
    a, b = torch.randn(2, width, depth, generator=generator) / (4 if mean else 1) + mean
    return a.to(device, dtype), b.T.contiguous().to(device, dtype)


@pytest.mark.parametrize(("block", "fraction_bits"), [(8, 24), (16, 25)], ids=["Ampere", "Hopper"])
@pytest.mark.parametrize("mean", [0, 1])
@pytest.mark.parametrize("depth", [64, 1024, 32768])
def test_a_truncated_product_passes(passes, depth, mean, block, fraction_bits):
    a, b = draw(depth, torch.float16, mean)
    product = multiply_as_tensor_cores(a, b, block, fraction_bits)
    for precision in (None, WIDE):
        passes(lambda a, b: product, reference, a, b, precision=precision)


def test_the_allowance_hides_no_larger_shrinkage_and_is_for_narrow_operands_alone(compare_failure):
    a, b = draw(32768, torch.float16, 1)
    product, options = multiply_as_tensor_cores(a, b, 16, 25), {"where": "*:", "gradients": False}
    shrunk = product * (1 - 2e-3)
    compare_failure(lambda a, b: shrunk, reference, a, b, precision=WIDE, strict=True, **options)
    compare_failure(lambda a, b: product, reference, a.float(), b.float(), strict=True, **options)


def test_a_reference_may_ask_a_product_for_a_float32_result(passes, fails):
    def widening(a, b):
        return torch.mm(a, b, out_dtype=torch.float32)

    a, b = draw(64, torch.bfloat16, 0)
    passes(reference, widening, a, b, precision=WIDE)
    fails(lambda a, b: (a @ b).float(), widening, a, b, precision=WIDE)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mean", [0, 1])
@pytest.mark.parametrize("depth", [256, 4096, 65536, 2**20])
def test_real_tensor_cores_pass_at_any_depth(passes, depth, mean, dtype):
    """cuBLAS splits a deep product of few rows, so Triton's one long loop is tried as well."""
    pytest.importorskip("triton")
    from tests.support.triton_product import multiply

    a, b = draw(depth, dtype, mean, "cuda", width=64)
    for kernel in (multiply, lambda a, b: torch.mm(a, b, out_dtype=torch.float32)):
        for precision in (None, WIDE):
            passes(kernel, reference, a, b, precision=precision)
