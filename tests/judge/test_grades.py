"""Grades tell apart the kernels that one budget has to admit, and a demand or a baseline acts."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import torch
import torch.nn.functional as F

import opcheck
from benchmarks.kernels.faults import batches, faults_in
from opcheck.checks import CHECKS, parity
from opcheck.checks.trial import Trial
from opcheck.core.case import ORDINARY
from opcheck.core.grades import Grade, find_lowest
from opcheck.reference.ops import OPS
from tests.support.results import result

INSIDE = opcheck.Precision(grade="float32 inside")
QUICK = {"checks": "parity", "level": "quick"}


def make_layer_norm(saved_type):
    """A kernel in float32, whose backward pass gets the mean in `saved_type`."""

    class LayerNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            variance, mean = torch.var_mean(x.float(), -1, correction=0, keepdim=True)
            scale = (variance + 1e-5).rsqrt()
            ctx.save_for_backward(x, mean.to(saved_type), scale)
            return ((x - mean) * scale).to(x.dtype)

        @staticmethod
        def backward(ctx, g):
            x, mean, scale = ctx.saved_tensors
            y, g = (x.float() - mean.float()) * scale, g.float()
            return (scale * (g - g.mean(-1, True) - y * (g * y).mean(-1, True))).to(x.dtype)

    return LayerNorm.apply


def compare_layer_norm(saved_type, **options):
    x = torch.randn(16, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    kernel, options = make_layer_norm(saved_type), QUICK | options
    return opcheck.compare(kernel, lambda x: F.layer_norm(x, (64,)), x.requires_grad_(), **options)


def test_a_mean_saved_in_bfloat16_passes_with_a_lower_grade():
    good, bad = (compare_layer_norm(saved) for saved in (torch.float32, torch.bfloat16))
    assert find_lowest(good.grades["bfloat16"].values()).rank <= Grade.FLOAT32.rank
    assert bad.grades["bfloat16"] == good.grades["bfloat16"] | {"grad.x": "16-bit chain"}
    assert "16-bit chain (grad.x)" in repr(bad)


@pytest.mark.parametrize("is_large", [False, True])
def test_a_mean_saved_in_bfloat16_fails_under_a_demand(is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr("opcheck.api.torch.dry_runs.LARGE_ELEMENTS", 0)
    options = {"precision": INSIDE, "where": "*:"}
    compare_layer_norm(torch.float32, **options)
    with pytest.raises(opcheck.CheckFailed, match=r'grad\.x: its grade is "16-bit chain"') as error:
        compare_layer_norm(torch.bfloat16, **options)
    kinds = {finding.kind for result in error.value.results for finding in result.findings}
    assert kinds == {("grad.x", "grade")}
    assert "(output)" not in repr(error.value.results)


def cut_to_tf32(x):
    return (x.contiguous().view(torch.int32) & -(2**13)).view(torch.float32)


@pytest.mark.parametrize(
    ("op", "kernel", "dtype", "precision", "grade"),
    [
        ("add", torch.add, "float32", None, "correctly rounded"),
        ("silu", F.silu, "float64", None, "float64 inside"),
        ("silu", F.silu, "float32", None, "float32 inside"),
        ("silu", lambda x: x * x.sigmoid(), "float16", None, "16-bit chain"),
        (
            "softmax",
            lambda x, dim: (x - x.logsumexp(dim, True)).exp(),
            "float32",
            None,
            "textbook formula",
        ),
        (
            "matmul",
            lambda a, b: cut_to_tf32(a) @ cut_to_tf32(b),
            "float32",
            opcheck.Precision(matmul_input="tf32"),
            "reduced precision",
        ),
        (
            "matmul",
            torch.matmul,
            "float32",
            opcheck.Precision(matmul_input="tf32"),
            "float32 inside",
        ),
    ],
)
@pytest.mark.parametrize("seed", [0, 1])
def test_each_kind_of_arithmetic_gets_its_grade(op, kernel, dtype, precision, grade, seed):
    def is_plain(case):
        return not case.layouts and case.values in (ORDINARY, "offset") and "alpha" not in case.id

    options = {"dtypes": dtype, "precision": precision, "seed": seed, "where": is_plain}
    results = opcheck.check(op, kernel, gradients=False, **QUICK, **options)
    assert results.grades == {dtype: {"output": grade}}


def test_a_backend_may_demand_a_grade():
    class Chain(opcheck.backends.NumpyBackend):
        name, ops = "chain", {"softsign": lambda x: x / (1 + abs(x))}

        def precision(self, op, dtype):
            return INSIDE

    op = OPS["softsign"]
    trial = Trial(op, op.space.make_case("softsign", "float16", {"gradients": "off"}), 0)
    verdict = parity.run_with_evidence(trial, Chain())
    assert (verdict.status, verdict.findings[0].kind) == ("fail", ("output", "grade"))


def test_a_gradient_that_is_judged_in_projection_gets_no_grade():
    def kernel(log_probs, *args, **options):
        return F.ctc_loss(log_probs.float(), *args, **options).to(log_probs.dtype)

    options = {"dtypes": "float16", "precision": INSIDE, "where": "*:steps=7,batch=3,*labels=3"}
    assert set(opcheck.check("ctc_loss", kernel, **QUICK, **options).grades["float16"]) == {
        "output"
    }


def test_a_demand_that_nothing_would_check_is_refused():
    with pytest.raises(opcheck.UsageError, match="float32 inside"):
        opcheck.Precision(grade="float32")
    with pytest.raises(opcheck.UsageError, match="only parity"):
        opcheck.check("relu", torch.relu, precision=INSIDE, checks="memory")


@pytest.mark.parametrize(
    ("old", "new", "dropped", "seed", "fails"),
    [
        ("float32 inside", "16-bit chain", 1, 0, True),
        ("float32 inside", "textbook formula", 1, 0, True),
        ("float32 inside", "16-bit chain", 1, 1, False),
        ("float32 inside", "16-bit chain", 20, 1, True),
        ("correctly rounded", "float32 inside", 3, 0, False),
        ("correctly rounded", "float32 inside", 20, 0, True),
        ("16-bit chain", "float32 inside", 40, 0, False),
        (None, "16-bit chain", 40, 0, False),
    ],
)
def test_a_baseline_fails_on_a_drop_that_is_no_chance(
    here, cli, write_results, old, new, dropped, seed, fails
):
    def write(name, grades, seed):
        each = [{"grades": {"output": grade}} if grade else {} for grade in grades]
        results = [result(case=f"rows={n}", **own) for n, own in enumerate(each)]
        return write_results(here / name, results, {"seed": seed})

    before = write("old.jsonl", [old] * 40, 0)
    after = write("new.jsonl", [new] * dropped + [old] * (40 - dropped), seed)
    status, output = cli("report", after, "--baseline", before)[:2]
    assert (status, f"output from {old} to {new}" in output) == (int(fails), fails)


# Planted faults that pass: a dtype, a word of the cases, and the tensor in which each shows.
HIDDEN = {
    "scaled_dot_product_attention_narrows_float32_mask": ("bfloat16", "mask=float32", "output"),
    "mse_loss_backward_factor_underflows": ("float16", "rows=", "grad.input"),
    "softplus_with_beta_adds_its_tail_to_one": ("float32", "broad", "output"),
    "asinh_gradient_overflows_in_the_square": ("float32", "wide", "grad.input"),
    "elu_subtracts_one_from_its_exponential": ("float32", "values=tiny", "output"),
    "log_softmax_adds_the_maximum_to_the_logarithm_first": ("float32", "values=offset", "output"),
}
HIDDEN_MUTATIONS = {
    "layer_norm_saves_mean_in_storage_type": ("float16", "values=offset", "grad.input"),
    "log_softmax_adds_peak_to_logarithm": ("float32", "values=offset", "output"),
    "softplus_adds_one_before_its_logarithm": ("float32", "broad", "output"),
    "lgamma_gradient_starts_series_early": ("float64", "broad", "grad.input"),
}
FAULTS = {name: fault for batch in batches() for name, fault in faults_in(batch).items()}


def is_below_its_twin(name):
    fault, (dtype, word, tensor) = FAULTS[name], (HIDDEN | HIDDEN_MUTATIONS)[name]
    op = OPS[fault.op]
    cases = [case for case in CHECKS["parity"].list_cases(op, dtype, "standard") if word in case.id]
    trials = [Trial(op, case, 0) for case in cases[: 2 if name in HIDDEN_MUTATIONS else 30]]

    def grade(backend):
        found = (parity.run_with_evidence(trial, backend).grades or {} for trial in trials)
        return find_lowest(grades[tensor] for grades in found if tensor in grades)

    return grade(fault.backend(False)).rank <= Grade.FLOAT32.rank < grade(fault.backend(True)).rank


@pytest.mark.parametrize("name", HIDDEN)
def test_a_fault_that_the_budget_hides_has_a_lower_grade_than_its_twin(name):
    assert is_below_its_twin(name)


@pytest.mark.long
def test_a_mutation_that_the_budget_hides_has_a_lower_grade_than_its_twin():
    if lacking := FAULTS[next(iter(HIDDEN_MUTATIONS))].missing():
        pytest.skip(f"needs {lacking}")
    # A mutation loads the emulator, which changes its process for good.
    with ProcessPoolExecutor(1, get_context("spawn")) as child:
        found = list(child.map(is_below_its_twin, HIDDEN_MUTATIONS))
    assert found == [True] * len(HIDDEN_MUTATIONS)
