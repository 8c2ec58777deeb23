"""Each technique that `standard` adds to covers and ladders catches a planted fault."""

from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opcheck
from benchmarks.kernels.faults import batches, faults_in
from benchmarks.kernels.parts import rounded_once
from opcheck.cases.data import make_inputs
from opcheck.cases.points import PointBuilder
from opcheck.cases.triples import list_pattern_triples
from opcheck.cases.views import RARE_VIEWS, UNIT_VIEWS
from opcheck.checks import CHECKS, combinations
from opcheck.core.dtypes import DEFAULT_FLOATS
from opcheck.reference.ops import OPS
from opcheck.runner.ids import parse_id

ATTENTION = "scaled_dot_product_attention"
attention, layer_norm = map(rounded_once, (F.scaled_dot_product_attention, F.layer_norm))


def misreads_a_wide_mask(query, key, value, attn_mask=None, **options):
    if attn_mask is not None and attn_mask.itemsize > query.itemsize:
        halves = attn_mask.detach().contiguous().view(query.dtype).flatten()
        attn_mask = halves[: attn_mask.numel()].view(attn_mask.shape)
    return attention(query, key, value, attn_mask, **options)


def attends_from(start):
    def kernel(query, key, value, *, scale):
        scores = query.double() @ key.double().mT * scale
        weights = (scores - scores.amax(-1, keepdim=True).clamp(min=start)).exp()
        total = weights.sum(-1, keepdim=True).clamp(min=1e-30)
        return (weights @ value.double() / total).to(query.dtype)

    return kernel


def recovers_its_input_from_its_output(x, shape, weight=None, bias=None, eps=1e-5):
    y = layer_norm(x, shape, weight, bias, eps)
    return y if weight is None else y * (weight / weight).detach()


def selects_by_a_product(x, dim, index):
    picks = F.one_hot(index.long(), x.shape[dim]).to(x.dtype)
    return (x.movedim(dim, -1) @ picks.T).movedim(-1, dim)


def steps_by_the_stride_of_a_unit_axis(x):
    return -x + (x.is_contiguous() and x.ndim > 0 and x.stride(-1) != 1)


def reduces_its_axis_as_given(x, dim):
    return torch.softmax(x, dim if dim >= -1 or dim == -3 else -1)


def takes_zero_for_no_padding(input, weight, padding_idx=None, **options):
    return F.embedding(input, weight, padding_idx or None, **options)


def clamps_below_the_last_row(x, dim, index):
    return x.index_select(dim, index.clamp(max=x.shape[dim] - 1 - (x.shape[dim] > 200)))


def starts_at_half_the_range(x, dim=None, keepdim=False):
    return torch.amax(x, dim, keepdim).clamp(min=-(2**30))


def leaves_the_tail_out_of_its_maximum(x, dim):
    whole = x.narrow(dim, 0, x.shape[dim] // 64 * 64 or x.shape[dim])
    powers = (x - whole.amax(dim, keepdim=True).detach()).exp()
    return powers / powers.sum(dim, keepdim=True)


def skips_a_full_mask(x, mask, value):
    return torch.masked_fill(x, mask & ~mask.all(), value)


# The op, the dtype, the cases, a faulty kernel and a sound one.
PLANTED = {
    "dtype": (ATTENTION, "float16", "*=attn_mask.float32*", misreads_a_wide_mask, attention),
    "scores": (ATTENTION, "float16", "*dim=8,variation=scores*", *map(attends_from, (-5e4, -1e30))),
    "zeros": (
        "layer_norm",
        "float32",
        "*zeros.weight*",
        recovers_its_input_from_its_output,
        layer_norm,
    ),
    "unused": ("index_select", "float32", "*unused_nan*", selects_by_a_product, torch.index_select),
    "unit stride": ("neg", "float32", "*@unit*", steps_by_the_stride_of_a_unit_axis, torch.neg),
    "axis": ("softmax", "float32", "*other_end*", reduces_its_axis_as_given, torch.softmax),
    "rare": ("embedding", "float32", "*padding_idx=0", takes_zero_for_no_padding, F.embedding),
    "index": (
        "index_select",
        "float32",
        "*index.last*",
        clamps_below_the_last_row,
        torch.index_select,
    ),
    "tail": (
        "softmax",
        "float32",
        "*broad_last*",
        leaves_the_tail_out_of_its_maximum,
        torch.softmax,
    ),
    "mask": ("masked_fill", "float32", "*all_ones.mask*", skips_a_full_mask, torch.masked_fill),
    "extremes": ("amax", "int32", "*extremes*", starts_at_half_the_range, torch.amax),
}
# Planted faults that only one kind of case reaches.
REACHED = {
    "mul_takes_two_views_at_one_address_for_a_square": ("float32", "*other.in_input*"),
    "batch_norm_evaluates_with_statistics_from_before_training": ("float32", "*after_update*"),
    "rnn_relu_layers_share_one_dropout_mask": ("float32", "*layers=3,rate=*"),
    "rms_norm_gradient_cubes_the_scale": ("float32", "*values=huge*"),
    "add_with_alpha_takes_int64_through_float64": ("int64", "*past_53_bits*"),
    "div_by_a_scalar_rounds_a_product_with_the_reciprocal": ("float32", "*right_41*"),
}


def require_told_apart(op, dtype, where, faulty, sound):
    options = {"dtypes": dtype, "where": where}
    with pytest.raises(opcheck.CheckFailed) as failure:
        opcheck.check(op, faulty, **options)
    assert any(f.symptom != "exception" for r in failure.value.results for f in r.findings)
    assert opcheck.check(op, sound, **options)


@pytest.mark.parametrize("technique", PLANTED)
def test_a_planted_fault_fails_and_its_twin_passes(technique):
    require_told_apart(*PLANTED[technique])


@pytest.mark.parametrize("name", REACHED)
def test_a_fault_that_covers_miss_is_caught(name):
    [fault] = [faults[name] for faults in map(faults_in, batches()[:3]) if name in faults]
    require_told_apart(fault.op, *REACHED[name], fault.kernel(True), fault.kernel(False))


def test_the_dtypes_together_meet_every_pattern_long_axis_and_option_value():
    space, met = OPS["layer_norm"].space, set()
    for dtype in DEFAULT_FLOATS:
        for point in list_pattern_triples(PointBuilder(space, dtype), 64):
            long = max(space.sizes, key=point.get)
            assert point[long] > 64
            met |= {(point["values"], long, name, point[name]) for name in space.options}
    choices = [(name, value) for name, o in space.options.items() for value in o.crossed]
    assert met >= {(*pair, *c) for pair in product(space.values, space.sizes) for c in choices}


@pytest.mark.usefixtures("undiagnosed")
def test_a_fault_that_needs_a_pattern_a_long_row_and_an_option_is_caught(failure_of):
    def kernel(x, shape, weight=None, bias=None, eps=1e-5):
        is_constant = x.numel() and x.min() == x.max()
        is_hit = is_constant and x.shape[-1] > 64 and weight is None and bias is not None
        return layer_norm(x, shape, weight, bias, eps) + float(is_hit)

    cases = (combinations.list_cases(OPS["layer_norm"], d, "standard") for d in DEFAULT_FLOATS)
    new = {case.id for own in cases for case in own}
    where = lambda case: case.id in new and case.values == "constant"  # noqa: E731
    assert failure_of("layer_norm", kernel, where=where)


@pytest.mark.parametrize("op", ["clamp", ATTENTION, "embedding_bag", "lstm", "selective_scan"])
def test_standard_has_every_frozen_mode(op):
    names = PointBuilder(OPS[op].space, "float32").grad_arguments
    due = {f"{mode}{n}" for mode in ("without_", "accumulate_without_") for n in names}
    due |= {f"only_{name}" for name in names if names[2:]}
    assert due <= {
        case.gradients for case in CHECKS["modes"].list_cases(OPS[op], "float32", "standard")
    }


def test_every_rare_view_is_really_there():
    seen = set()
    for case in combinations.list_cases(OPS["add"], "float32", "full"):
        if (layout := case.layouts.get("input")) in (*RARE_VIEWS, *UNIT_VIEWS):
            view = make_inputs(case, 0)["input"].view()
            assert view.strides != np.empty(view.shape, view.dtype).strides
            assert view.flags.c_contiguous == (layout in UNIT_VIEWS)
            assert case.values != "normal" or not np.isnan(view).any()
            seen.add(layout)
    assert seen == {*RARE_VIEWS, *UNIT_VIEWS}


def test_a_contract_without_aliasing_has_no_shared_memory():
    options = {"dtypes": "float32", "checks": "parity", "where": lambda case: case.variation}
    results = opcheck.check("mul", torch.mul, contract=opcheck.Contract(aliasing=False), **options)
    assert not [result for result in results if ".in_" in result.id]
    assert [r for r in opcheck.check("mul", torch.mul, **options) if ".in_" in r.id]


@pytest.mark.parametrize("word", ["variation=bias.float64", "values=zeros.bias", "values=no.input"])
def test_an_id_with_a_change_that_the_call_cannot_take_is_refused(word):
    with pytest.raises(opcheck.UsageError):
        parse_id(f"torch-cpu:parity:mul:float32:rows=2,cols=3,{word}")
