"""What a sound kernel loses near zero raises no alarm on any seed, and hides no real fault."""

import math

import numpy as np
import pytest
import torch

import opcheck
from opcheck import Precision
from opcheck.checks.trial import Trial
from opcheck.reference.ops import OPS
from opcheck.runner.ids import parse_id
from tests.support.tensors import normal, plain

TINY = torch.finfo(torch.float32).tiny


def trial_of(case, seed=7):
    case = parse_id(f":parity:{case}").case
    return Trial(OPS[case.op], case, seed)


def attend_flushing(below):
    def attention(query, key, value):
        weights = (query @ key.mT / math.sqrt(query.shape[-1])).softmax(-1)
        return weights.masked_fill(weights < below, 0) @ value

    return attention


SATURATED = "scaled_dot_product_attention:float32:batch=2,queries=5,keys=7,dim=8,values=saturated"


@pytest.mark.parametrize(("below", "passes"), [(TINY, True), (2**-100, False)])
def test_attention_may_flush_weights_only_if_they_are_subnormal(below, passes):
    statuses = set()
    for seed in range(5, 25):
        trial = trial_of(SATURATED, seed)
        q, k, v = (
            torch.tensor(x.view()).requires_grad_() for x in trial.evaluation.inputs.values()
        )
        attend_flushing(below)(q, k, v).backward(
            torch.tensor(trial.evaluation.call.upstream[0].view())
        )
        statuses.add(trial.judge.verdict({"grad.value": v.grad.numpy()}, Precision()).status)
    assert (statuses == {"pass"}) == passes


@pytest.mark.parametrize(("below", "passes"), [(TINY, True), (2**-100, False)])
def test_so_may_attention_that_is_compared_with_a_users_reference(below, passes):
    q, k, v = ((normal(64, 1, n, 8, seed=n) * 7).detach().requires_grad_() for n in (1, 7, 7))
    try:
        opcheck.compare(
            attend_flushing(below),
            attend_flushing(0),
            q,
            k,
            v,
            checks="parity",
            where=lambda case: plain(case) and not case.changed,
        )
    except opcheck.CheckFailed:
        assert not passes
    else:
        assert passes


@pytest.mark.parametrize(("step", "status"), [(2**-24, "pass"), (2**-18, "fail")])
def test_a_norms_mean_may_be_subnormal_in_float16(step, status):
    case = "group_norm:float16:batch=5,groups=5,members=7,width=15,rank=5,affine=none,values=tiny"
    for seed in range(5, 10):
        trial = trial_of(case, seed)
        x = trial.evaluation.inputs["input"].view().astype(np.float64)
        rows = x.reshape(25, -1)
        mean = np.round(rows.mean(1, keepdims=True) / step) * step
        y = (rows - mean) / np.sqrt(rows.var(1, keepdims=True) + 1e-5)
        answer = {"output": y.reshape(x.shape).astype(np.float16)}
        assert trial.judge.verdict(answer, Precision()).status == status


@pytest.mark.parametrize(
    ("empty", "status"), [(np.inf, "pass"), (-np.inf, "pass"), (np.nan, "pass"), (0, "fail")]
)
def test_a_nan_query_that_sees_no_key_has_any_of_three_logsumexps(empty, status):
    trial = trial_of(
        "varlen_attention:float16:batch=1,queries=3,keys=1,dim=240,heads=1x1,softmax_scale=0.75,"
        "causal=true,return_lse=true,values=nan,cu_seqlens_q@stepped"
    )
    lse = trial.evaluation.exact("lse")
    assert np.isneginf(lse).any()
    answer = {"lse": np.where(np.isneginf(lse), empty, lse).astype(np.float32)}
    assert trial.judge.verdict(answer, Precision()).status == status


@pytest.mark.parametrize(("leak", "status"), [(2e-17, "imprecise"), (1e-9, "fail")])
@pytest.mark.parametrize("tensor", ["output", "grad.input", "grad.weight"])
def test_an_fft_may_leak_into_a_convolution_whose_taps_all_meet_padding(tensor, leak, status):
    trial = trial_of(
        "conv1d:float64:batch=1,inputs=1,outputs=4,width=1,kernel=2,padding=1,dilation=3,"
        "groups=multiplier,bias=false"
    )
    zeros = trial.evaluation.exact(tensor)
    assert not zeros.any()
    assert trial.judge.verdict({tensor: zeros + leak}, Precision()).status == status
