"""PyTorch's float8 product, and torchao's float8 and int8 linear layers. None needs a contract."""

from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao import quantization as ao
from torchao.float8 import convert_to_float8_training

import opcheck
from benchmarks.libraries.support import expect_bug, randn

E4M3 = torch.float8_e4m3fn
DEPTHS = (256, 4096, 65536)
FAST = opcheck.Precision(fast_accum=True)


def draw_product(depth, is_rowwise=False):
    a, b = (randn(rows, depth, grad=False).to(E4M3) for rows in (128, 192))
    shapes = [(128, 1), (1, 192)] if is_rowwise else [(), ()]
    return a, b.T, *(randn(*s, dtype=torch.float32, grad=False).sigmoid() + 0.1 for s in shapes)


def dequantise_and_multiply(a, b, scale_a, scale_b, out_dtype):
    return ((a.float() * scale_a) @ (b.float() * scale_b)).to(out_dtype)


def multiply(a, b, scale_a, scale_b, out_dtype):
    return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=out_dtype)


def multiply_fast(a, b, scale_a, scale_b, out_dtype):
    return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=out_dtype, use_fast_accum=True)


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_scaled_mm(depth, dtype):
    inputs = draw_product(depth, is_rowwise=dtype is torch.bfloat16)
    print(opcheck.compare(multiply, dequantise_and_multiply, *inputs, dtype))


@pytest.mark.parametrize(
    ("depth", "dtype"),
    [*((depth, torch.float32) for depth in (144, *DEPTHS)), (256, torch.bfloat16)],
    ids=str,
)
def test_fast_accumulation_passes_only_where_it_is_declared(depth, dtype):
    inputs = *draw_product(depth, is_rowwise=dtype is torch.bfloat16), dtype
    print(opcheck.compare(multiply_fast, dequantise_and_multiply, *inputs, precision=FAST))
    with pytest.raises(opcheck.CheckFailed, match="fast_accum=True"):
        opcheck.compare(multiply_fast, dequantise_and_multiply, *inputs)


def make_linear():
    return nn.Linear(4096, 1024, device=randn(1).device, dtype=torch.bfloat16)


LEAST = 2.0**-40
PER_ROW = partial(ao.Float8DynamicActivationFloat8WeightConfig, granularity=ao.PerRow())
CONFIGS = {
    "float8_per_tensor": ao.Float8DynamicActivationFloat8WeightConfig,
    "float8_per_row": partial(PER_ROW, activation_value_lb=LEAST),
    "int8": ao.Int8DynamicActivationInt8WeightConfig,
    "float8_weight": ao.Float8WeightOnlyConfig,
    "int8_weight": ao.Int8WeightOnlyConfig,
}


def quantise_linear(config):
    plain = make_linear().requires_grad_(False)
    ao.quantize_(quantised := deepcopy(plain), config())
    return quantised, plain


@pytest.mark.parametrize("name", CONFIGS)
def test_a_quantised_linear_layer_against_the_plain_one(name):
    is_int8, is_dynamic = name.startswith("int8"), not name.endswith("weight")
    precision = opcheck.Precision(
        requantise="int8" if is_int8 else "float8_e4m3fn", fast_accum=is_dynamic and not is_int8
    )
    (layer, plain), x = quantise_linear(CONFIGS[name]), randn(256, 4096, grad=False)
    print(opcheck.compare(torch.no_grad()(layer.__call__), plain, x, precision=precision))


@pytest.mark.parametrize("name", ["float8_per_row", "int8"])
def test_a_quantised_linear_layer_against_its_own_steps(name):
    layer, _ = quantise_linear(CONFIGS[name])
    codes, scales, bias = layer.weight.qdata.clone(), layer.weight.scale.clone(), layer.bias.clone()

    def reference(x):
        peak = x.abs().amax(-1, keepdim=True)
        if name == "int8":
            scale = (peak / 127.5).float().clamp(min=torch.finfo(torch.float32).eps)
            own = (x / scale).round().clamp(-128, 127)
        else:
            scale = (peak.clamp(min=LEAST) / 448).float()
            own = (x / scale).clamp(-448, 448).to(E4M3).float()
        return F.linear(own * scale, codes.float() * scales, bias.float()).to(x.dtype)

    x, precision = randn(256, 4096, grad=False), None if name == "int8" else FAST
    print(opcheck.compare(torch.no_grad()(layer.__call__), reference, x, precision=precision))


def test_float8_by_rows_with_no_lower_bound():
    (layer, plain), x = quantise_linear(PER_ROW), randn(256, 4096, grad=False)
    precision = opcheck.Precision(requantise="float8_e4m3fn", fast_accum=True)
    bug = {"tensor": "output", "symptom": "nonfinite", "case": "*zero_rows*"}
    with expect_bug("torchao_float8_zero_row", **bug):
        opcheck.compare(layer, plain, x, gradients=False, precision=precision)


def test_float8_training():
    plain = make_linear()
    quantised = convert_to_float8_training(deepcopy(plain))
    # It rounds gradients to e5m2.
    precision = opcheck.Precision(requantise="float8_e5m2", fast_accum=True)
    print(opcheck.compare(quantised, plain, randn(256, 4096), precision=precision))
