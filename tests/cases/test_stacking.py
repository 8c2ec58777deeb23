"""Stacked cases, and the value patterns that reach past the first operand."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opcheck
from benchmarks.kernels.parts import rounded_once
from opcheck.cases.data import make_inputs
from opcheck.cases.generate import CaseGenerator
from opcheck.cases.stacking import stack_triggers
from opcheck.checks import CHECKS
from opcheck.reference.ops import OPS

QUICK = {"level": "quick", "dtypes": "float32", "checks": "parity"}


def points(op, dtype, rounds=1):
    return list(stack_triggers(CaseGenerator(OPS[op].space, dtype), "quick", rounds, {}))


def test_the_deal_depends_on_the_dtype_alone_and_more_rounds_keep_the_first():
    first = points("layer_norm", "float32")
    assert first == points("layer_norm", "float32", 2)[: len(first)]
    assert first != points("layer_norm", "float16")


def test_a_round_deals_every_pattern():
    patterns = CaseGenerator(OPS["softmax"].space, "float32").patterns
    assert {point["values"] for point in points("softmax", "float32")} >= set(patterns)


def test_a_fault_that_needs_a_long_row_a_view_and_an_option_is_caught(failure_of):
    def layer_norm(x, shape, weight=None, bias=None, eps=1e-5):
        is_hit = x.shape[-1] > 1024 and not x.is_contiguous() and eps > 1e-5
        exact = rounded_once(F.layer_norm)
        return exact(x, shape, weight, bias, eps) + float(is_hit)

    failure = failure_of("layer_norm", layer_norm, **QUICK | {"level": "standard"})
    failed = [result.id for result in failure.results if result.fails()]
    assert failed
    assert all("eps=" in case_id and "input@" in case_id for case_id in failed)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_quick_has_a_gradient_mode_for_each_op_with_gradients(dtype):
    def has_modes(op, level):
        return bool(CHECKS["modes"].list_cases(op, dtype, level))

    lacking = [op for op in OPS.values() if dtype in op.spec.dtypes and not has_modes(op, "quick")]
    assert [op.spec.name for op in lacking if has_modes(op, "standard")] == []


def test_a_gradient_that_multiplies_by_its_mask_fails_on_an_infinite_upstream(
    findings_of, failure_of
):
    def multiplying(condition, a, b):
        chosen = torch.where(condition, a, b).detach()
        return chosen + ((a - a.detach()) * condition + (b - b.detach()) * ~condition)

    options = QUICK | {"where": "*values=spoilt_upstream*"}
    assert ("grad.input", "nonfinite") in findings_of(failure_of("where", multiplying, **options))
    assert opcheck.check("where", torch.where, **options)


def test_a_nan_in_a_later_operand_alone_is_not_hidden():
    [op, *_] = [op for op in OPS.values() if "late_nan" in op.space.values]
    case = op.space.make_case(op.spec.name, "float32", {"values": "late_nan"})
    first, *later = make_inputs(case, 0).values()
    assert not np.isnan(first.view()).any()
    assert any(np.isnan(buffer.view()).any() for buffer in later)
