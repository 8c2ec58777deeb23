"""The sizes, option values and views of real models are tried, and catch planted faults."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opcheck
from benchmarks.harness import Harness
from benchmarks.kernels.fault import FunctionBackend
from benchmarks.kernels.faults import faults_in
from benchmarks.kernels.parts import rounded_once
from opcheck.backends.torch.kernels import KERNELS
from opcheck.cases import sweeps
from opcheck.cases.points import PointBuilder
from opcheck.cases.views import HALF_ALIGNED, PERMUTED_VIEWS, SLICED_VIEWS, lay_out
from opcheck.checks import combinations
from opcheck.reference.evaluation import Evaluation
from opcheck.reference.ops import OPS
from opcheck.runner.ids import parse_id

# By the start of a planted fault's name: its batch, and the cases that catch it.
CAUGHT = {
    "sqrt_of_infinity": ("batch6", "float32", "*values=edges"),
    "matmul_swizzles": ("batch6", "bfloat16", "*m=1168,k=8,n=136"),
    "cross_entropy_is_nan_after": ("batch6", "float32", "*classes=50257,target=masked"),
    "conv2d_groups_of_128": ("batch6", "float32", "*kernel=12,*groups=*"),
    "causal_conv1d_loads": ("batch5", "float32", "*width=5"),
    "fused_moe_counts": ("batch5", "float32", "*load=repeated"),
    "matmul_computes_only": ("batch5", "float32", "*form=bmm,batch=65597"),
    "quantize_scaled_writes": ("batch5", "float32", "*format=int4,scales=1x4096"),
    "dequantize_scaled_gives": ("batch5", "float32", "*format=nvfp4,scale_range=wide"),
    "conv2d_depthwise_weight": ("batch5", "float32", "*inputs=24,*stride=2,*groups=depthwise"),
    "sum_of_column_major": ("batch5", "bfloat16", "*@transposed_all"),
    "pow_exponent_gradient": ("batch5", "float32", "*cols=23,values=ties"),
    "selective_scan_decoding": ("batch5", "bfloat16", "*length=1,*carried,values=all_zeros.u"),
    "selective_scan_decays": ("batch4", "float32", "*=300,*=slow,state=carried,packed=ragged"),
    "scaled_dot_product_attention_long": ("batch5", "float32", "*keys=8200*8x1,gradients=off"),
}
layer_norm = rounded_once(F.layer_norm)


def require_told_apart(op, faulty, sound, **options):
    """Stop at the first case that fails with a wrong value, and look for no cause."""
    harness = Harness(op, [options.pop("dtypes")], level="standard", checks="parity", **options)
    wrong, right = (FunctionBackend(op, kernel, "cpu", None) for kernel in (faulty, sound))
    case, result = next((c, r) for c, r in harness.results(wrong) if r.fails())
    assert result.findings[0].symptom != "exception"
    assert harness.result(right, "parity", case).status == "pass"


@pytest.mark.parametrize("start", CAUGHT)
def test_a_fault_beyond_the_covers_is_caught(start):
    batch, dtype, where = CAUGHT[start]
    [fault] = [fault for name, fault in faults_in(batch).items() if name.startswith(start)]
    require_told_apart(fault.op, *map(fault.kernel, (True, False)), dtypes=dtype, where=where)


@pytest.mark.parametrize(
    ("technique", "is_hit"),
    [
        (sweeps.list_model_widths, lambda x, eps: 4200 < x.shape[-1] < 16_000),
        (sweeps.list_size_pairs, lambda x, eps: x.ndim == 2 and min(x.shape) >= 16),
        (sweeps.list_mixed_options, lambda x, eps: x.ndim == 4 and eps in (1e-6, 1e-3)),
        (sweeps.list_model_views, lambda x, eps: x.storage_offset() and not x.is_contiguous()),
    ],
)
def test_each_technique_catches_a_fault_of_its_kind(technique, is_hit):
    def kernel(x, shape, weight=None, bias=None, eps=1e-5):
        return layer_norm(x, shape, weight, bias, eps) + bool(is_hit(x, eps))

    generator = PointBuilder(OPS["layer_norm"].space, "float32")
    cases = filter(None, map(generator.make_case, technique(generator, 16)))
    own = {case.for_op("layer_norm").id for case in cases}
    options = {"dtypes": "float32", "where": lambda case: case.id in own}
    require_told_apart("layer_norm", kernel, layer_norm, **options)


def test_a_norm_of_zero_must_have_a_gradient_of_zeros():
    def kernel(x, dim):
        return x.square().sum(dim).sqrt()

    options = {"dtypes": "float32", "where": "*rows=5,values=zero_rows.x"}
    require_told_apart("vector_norm", kernel, torch.linalg.vector_norm, **options)


def test_a_row_that_is_masked_whole_is_tried():
    def kernel(x, dim, keepdim=False):
        peak = x.detach().amax(dim, keepdim=True)
        return (x - peak).exp().sum(dim).log() + peak.squeeze(dim)

    options = {"dtypes": "float32", "where": "*rows=5,values=few_unmasked"}
    require_told_apart("logsumexp", kernel, torch.logsumexp, **options)


def test_a_long_masked_start_is_tried():
    def kernel(x, dim):
        return x.softmax(dim) + x[..., : 2**15].amax(-1, True) * 0

    options = {"dtypes": "float32", "where": "*length=50257,rows=2,values=masked"}
    require_told_apart("softmax", kernel, torch.softmax, **options)


def test_rows_of_millions_are_tried_side_by_side():
    fault = faults_in("batch6")["cumsum_gives_the_third_level_of_carries_to_the_first_row"]
    harness = Harness("cumsum", ["float32"], level="standard", where="*length=4195365,*")
    for is_faulty in (True, False):
        assert [r.fails() for _, r in harness.results(fault.backend(is_faulty))] == [is_faulty]


def test_a_kernel_may_refuse_only_what_its_library_refuses():
    def takes_up_to(width):
        def kernel(x, weight, *args, **options):
            if weight.shape[1] > width:
                raise RuntimeError("too wide")
            return KERNELS["causal_conv1d"](x, weight, *args, **options)

        return kernel

    options = {"dtypes": "float32", "checks": "parity", "where": "*length=7,width=[235]"}
    results = opcheck.check("causal_conv1d", takes_up_to(4), **options)
    assert {r.status for r in results if r.id.endswith("width=5")} == {"unsupported"}
    with pytest.raises(opcheck.CheckFailed):
        opcheck.check("causal_conv1d", takes_up_to(2), **options)


@pytest.mark.parametrize("op", ["conv2d", "paged_attention", "pad", "selective_scan"])
def test_every_swept_value_has_a_case_whose_id_can_be_run_again(op):
    cases = combinations.list_cases(OPS[op], "float32", "standard")
    for name, option in OPS[op].space.options.items():
        assert {*option.sweep} <= {case.params[name] for case in cases}
    for case in cases[-80:]:
        assert OPS[op].space.parse(op, "float32", case.id.split(":")[-1]).id == case.id
    assert parse_id(f"torch-cpu:parity:{cases[-1].id}")


def test_no_two_values_of_an_option_share_a_name():
    for op in OPS.values():
        for option in op.space.options.values():
            assert len({str(value) for value in option.values}) == len(option.values)


@pytest.mark.parametrize("view", [*PERMUTED_VIEWS, *SLICED_VIEWS, HALF_ALIGNED])
def test_a_view_holds_the_same_values_in_other_places(view):
    values = np.arange(120.0).reshape(2, 3, 4, 5)
    buffer = lay_out(values, view)
    assert np.array_equal(buffer.view(), values)
    assert buffer.view().flags.c_contiguous == (view == HALF_ALIGNED)
    assert np.isnan(buffer.base).any() == bool(buffer.offset) == (view not in PERMUTED_VIEWS)


def test_a_long_recurrence_of_relus_stays_within_float16():
    words = "steps=24,batch=3,features=2,hidden=3,layers=3,bidirectional=true,bias=false"
    case = OPS["rnn_relu"].space.parse(
        "rnn_relu", "float16", f"{words},batch_first=true,lengths=ragged"
    )
    for seed in range(3):
        assert Evaluation(OPS["rnn_relu"], case, seed).exact("output").max() < 1000
