"""The budget's rules at non-finite values and integers. No garbage may hide in them."""

import numpy as np
import pytest
import torch

from opcheck.cases.generate import generate_parity_cases
from opcheck.checks.trial import Trial
from opcheck.core.precision import Precision
from opcheck.judge.budget import Budget
from opcheck.judge.samples import start_summary
from opcheck.reference.ops import OPS
from tests.support.ties import normal

INF, NAN = np.inf, np.nan


def budget_of(exact, *noisy, dtype="float16", is_gradient=False):
    summary = start_summary(np.array([exact, *noisy])[:, None], dtype != "int32", 0)
    return Budget(summary, dtype, is_gradient, 2**-24)


@pytest.mark.parametrize(
    ("budget", "got", "passes"),
    [
        (budget_of(NAN), NAN, True),
        (budget_of(NAN), 0.0, False),
        (budget_of(NAN), INF, False),
        (budget_of(1.0, 1.0), NAN, False),
        (budget_of(INF), -INF, False),
        (budget_of(INF), NAN, False),
        (budget_of(INF, NAN), NAN, True),
        (budget_of(7e4, 7e4), INF, True),
        (budget_of(7e4, 7e4), -INF, False),
        (budget_of(6e4, 6e4), INF, False),
        (budget_of(NAN, is_gradient=True), 3.0, True),
        (budget_of(1.0, NAN, is_gradient=True), 3.0, True),
        (budget_of(1.0, 1.0, is_gradient=True), NAN, False),
        (budget_of(1.0), 1 + 2**-10, False),
        (budget_of(1.0, 1.0006), 1 + 2**-10, True),
        (budget_of(2.0**25 + 1, dtype="int32"), 2.0**25, False),
        (budget_of(2.0**40, dtype="int32"), 0.0, True),
    ],
)
def test_single_elements(budget, got, passes):
    assert (budget.measure(np.array([got])).used <= 1) == passes


def test_the_least_number_of_a_signed_type_is_judged(passes, fails):
    def quantise(x):
        return (x * 64).clamp(-128, 127).to(torch.int8)

    def wraps(x):
        return torch.where((y := quantise(x)) == -128, 127, y)

    x = normal(200).mul(4).round() / 4
    passes(quantise, quantise, x)
    fails(wraps, quantise, x)


def test_the_greatest_int64_as_a_sentinel_is_judged(passes, fails):
    def marked(x, sentinel=2**63 - 1):
        return torch.where(x > 1, sentinel, torch.arange(len(x)))

    passes(marked, marked, normal(50))
    fails(lambda x: marked(x, 2**31 - 1), marked, normal(50))


def test_a_doubtful_rounding_beside_a_maximum_is_judged(passes, fails):
    def steps(x):
        return x * (100 / x.abs().amax(-1, keepdim=True))

    def quantise(x):
        return steps(x).round().to(torch.int8)

    def garbage_halfway(x):
        return torch.where((steps(x.double()) % 1 - 0.5).abs() < 0.01, -120, quantise(x))

    x = normal(8, 64, dtype=torch.bfloat16)
    passes(quantise, quantise, x)
    passes(lambda x: quantise(x.float()), quantise, x)
    fails(garbage_halfway, quantise, x)


def test_a_gradient_near_overflow_is_right_or_not_finite(passes, fails):
    def with_gradient_times(factor):
        def kernel(x, scale):
            x = x.clone()
            x.register_hook(lambda g: torch.where(g.abs() > 9000, g * factor, g))
            return x * scale

        return kernel

    scale = torch.ones(64, dtype=torch.float16).index_fill(0, torch.arange(16), 16000)
    inputs = torch.mul, (normal(64, dtype=torch.float16) / 8).requires_grad_(), scale
    passes(with_gradient_times(1), *inputs, gradients=True)
    passes(with_gradient_times(torch.inf), *inputs, gradients=True)
    fails(with_gradient_times(-0.5), *inputs, gradients=True)


def first_trial(op, wanted):
    cases = generate_parity_cases(OPS[op].space, op, "float32", "standard")
    trials = (Trial(OPS[op], case, 0) for case in cases if case.grad_operands and wanted(case))
    return next(trials)


@pytest.mark.parametrize(
    ("op", "wanted", "tensor"),
    [
        (
            "scaled_dot_product_attention",
            lambda case: case.params["mask"] == "empty_row",
            "grad.value",
        ),
        ("conv1d", lambda case: case.values == "nan", "grad.weight"),
    ],
)
def test_a_gradient_that_nan_may_reach_is_otherwise_judged(op, wanted, tensor):
    trial = first_trial(op, wanted)
    exact = trial.evaluation.exact(tensor)
    assert np.isfinite(exact).any()
    answers = (exact * (1 + 2**-23), exact * np.nan, exact * -3)
    statuses = [trial.judge.verdict({tensor: got}, Precision()).status for got in answers]
    assert statuses == ["pass", "pass", "fail"]
