"""Routing, mixtures of experts, the sampling filter and the state-space layers."""

from dataclasses import replace
from functools import partial
from itertools import combinations, product

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax

import opcheck
from benchmarks.harness import Harness
from benchmarks.kernels.faults import faults_in
from benchmarks.kernels.sound import experts, state_spaces
from benchmarks.witnesses import errors_of, proof
from opcheck.backends.torch.function import FunctionBackend
from opcheck.checks.parity import collect_answer
from opcheck.checks.trial import Trial
from opcheck.core.case import OFF
from opcheck.core.operand import Operand
from opcheck.core.precision import Precision
from opcheck.reference.ops import OPS
from tests.support.sampling import mark_long_except

SOUND = experts.SOUND | state_spaces.SOUND
MODULE_OF = {n: m for m in ("batch3.experts", "batch3.state_spaces") for n in faults_in(m)}


def multiply_natively(mat_a, mat_b, offs=None):
    if any(x.stride(-1) != 1 or x.stride(-2) % 4 or not x.numel() for x in (mat_a, mat_b)):
        raise NotImplementedError
    return torch._grouped_mm(mat_a, mat_b, offs=offs)


# These follow the reference functions of vLLM, causal-conv1d, mamba_ssm and flash-linear-attention.
OUTSIDE = {
    "moe_topk": experts.route_by_logits,
    "grouped_mm": multiply_natively,
    "fused_moe": experts.run_expert_by_expert,
    "top_k_top_p_filter": experts.filter_from_the_least,
    "causal_conv1d": state_spaces.convolve_depthwise,
    "selective_scan": state_spaces.selective_scan,
    "gated_delta_rule": state_spaces.gated_delta_rule,
}


@pytest.mark.parametrize("op", OUTSIDE)
def test_the_exact_values_are_those_of_the_defining_library(op, op_cases):
    dtype, tolerance = ("float32", 1e-4) if op == "grouped_mm" else ("float64", 1e-9)
    backend, compared = FunctionBackend(op, OUTSIDE[op], "cpu", None), 0
    for case in op_cases(op, dtype):
        if case.values != "normal" or case.params.get("logits") in ("masked", "close"):  # ties
            continue
        gradients = OFF if op == "grouped_mm" else case.gradients
        trial = Trial(OPS[op], replace(case, layouts={}, gradients=gradients), 1)
        outcome = backend.execute(trial.evaluation.call)
        if outcome.error and outcome.error.kind == "unsupported":
            continue
        tensors, findings = collect_answer(trial, outcome)
        assert (outcome.error, findings) == (None, []), case.id
        for name, got in tensors.items():
            exact = trial.evaluation.exact(name)
            np.testing.assert_allclose(got, exact, tolerance, tolerance, err_msg=case.id + name)
        compared += 1
    assert compared >= 10


def hold(values, dtype=None):
    held = np.array(values, float)
    return Operand(held.shape, "constant", dtype, prepare=lambda *_: held)


@pytest.fixture
def make_judge(op_cases):
    """From an op's arguments, make a function that tells whether an answer passes."""

    def make(op, **arguments):
        case = replace(op_cases(op, "bfloat16")[0], arguments=arguments, gradients=OFF)
        judge = Trial(OPS[op], case, 0).judge
        return lambda **answer: judge.verdict(answer, Precision()).status == "pass"

    return make


@pytest.mark.parametrize(
    ("logits", "scoring", "valid"),
    [
        ([1, 3, 2, 0], "softmax", {(1, 2)}),
        ([1, 3, 1, 0], "softmax", {(1, 0), (1, 2)}),
        ([3, 0, 3, 1], "sigmoid", {(0, 2), (2, 0)}),
        ([-np.inf, 0, -np.inf, -np.inf], "softmax", {(1, 0), (1, 2), (1, 3)}),
        # These scores are equal in bfloat16, and not in float32.
        ([0, 2**-12, 2**-11, -1], "softmax", {(2, 1)}),
        # These are equal in float32 too.
        ([20, 0, 21, 1], "sigmoid", {(0, 2), (2, 0)}),
    ],
)
def test_routing_accepts_every_valid_answer_and_no_other(make_judge, logits, scoring, valid):
    passes = make_judge("moe_topk", gating_output=hold([logits]), topk=2, scoring=scoring)
    scores = softmax(logits) if scoring == "softmax" else expit(logits)
    accepted = {
        ids
        for ids in product(range(-1, 5), repeat=2)
        if passes(weights=scores.take([ids], mode="wrap"), ids=np.array([ids], float))
    }
    assert accepted == valid


@pytest.mark.parametrize(
    ("k", "p", "counts"),
    [
        (1, None, {1}),
        (2, None, {2, 4}),
        (5, None, {5}),
        (None, 0.25, {1}),
        (None, 0.5, {2, 4}),
        (None, 1, {5}),
        # Top-k leaves 2 or 4 logits, of which top-p needs 1 or 3.
        (2, 0.6875, {1, 3, 4}),
    ],
)
def test_the_filter_accepts_every_valid_answer_and_no_other(make_judge, k, p, counts):
    logits = np.array([1, 0, 2, 1, 1.0])
    cuts = {"k": k and hold([k], "int32"), "p": p and hold([p], "float32")}
    passes = make_judge("top_k_top_p_filter", logits=hold([logits]), **cuts)
    for count in range(6):
        for kept in map(list, combinations(range(5), count)):
            output = np.where(np.isin(range(5), kept), logits, -np.inf)
            is_valid = count in counts and sorted(logits[kept]) == sorted(logits)[-count:]
            assert passes(output=output[None]) == is_valid, kept


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (
            "gated_delta_rule in chunks of 64",
            "float32:batch=3,length=7,key_dim=8,value_dim=5,decay=fast,state=none,values=constant",
        ),
        (
            "gated_delta_rule in chunks of 64",
            "bfloat16:batch=8,length=8,key_dim=8,value_dim=8,state=none,values=positive",
        ),
        (
            "moe_topk by the logits",
            "float32:tokens=9,experts=31,topk=8,renormalize=true,values=broad",
        ),
    ],
)
def test_terms_of_a_gradient_need_cancel_only_up_to_rounding(name, settings):
    op, kernel = SOUND[name]
    results = opcheck.check(op, kernel, dtypes=settings.split(":")[0], where=f"{op}:{settings}")
    assert {result.status for result in results} == {"pass"}


@pytest.mark.parametrize("chunk", [64, 256])
def test_a_scan_may_cut_its_chunks_anywhere(chunk):
    kernel = partial(state_spaces.selective_scan, advance=state_spaces.scan_one_chunk, chunk=chunk)
    case = "selective_scan:float64:batch=1,channels=1,length=512,states=1,matrices=group,gate=true,"
    case += "delta=biased,decay=fast,state=last,values=constant"
    assert opcheck.check(
        "selective_scan", kernel, dtypes="float64", where=case, seed=5, strict=True
    )


@pytest.mark.parametrize(("ulps", "passes"), [(1, True), (16, False)])
def test_the_bias_of_an_exponential_may_build_up_over_a_slow_decay(ulps, passes):
    def advance(state, log_decay, drive):
        state = (log_decay[:, 0].double() - ulps * 2.0**-24).exp().float() * state + drive[:, 0]
        return state[:, None], state

    kernel = partial(state_spaces.selective_scan, advance=advance)
    case = (
        "selective_scan:float32:batch=2,channels=3,length=1025,states=3,delta=softplus,decay=slow"
    )
    results = opcheck.check("selective_scan", kernel, dtypes="float32", where=case)
    assert ({result.status for result in results} == {"pass"}) == passes


@pytest.mark.parametrize("name", mark_long_except(4, MODULE_OF))
def test_a_planted_fault_is_caught_in_bfloat16_and_its_twin_passes(name):
    assert proof(*(errors_of(MODULE_OF[name], name, faulty) for faulty in (False, True)))[0]
    fault = faults_in(MODULE_OF[name])[name]
    harness = Harness(fault.op, ["bfloat16"], level="standard", checks=["parity"])
    twins = harness.results(fault.backend(False))
    for (_, result), (_, twin) in zip(harness.results(fault.backend(True)), twins, strict=True):
        assert not twin.fails(), twin.message
        if result.fails():
            assert result.findings, result.message
            return
    pytest.fail("no case tells the fault from its twin")
