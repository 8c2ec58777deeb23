"""The statuses, and the words of a failure."""

from dataclasses import replace
from fractions import Fraction

import mpmath
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opcheck
from benchmarks.kernels.faults.batch0.values import matmul_float16_accumulator, matmul_silent_tf32
from benchmarks.kernels.parts import forward_by, rounded_once
from opcheck.backends.torch.shipped import TorchCpu
from opcheck.checks import parity
from opcheck.checks.trial import Trial
from opcheck.core.precision import Precision
from opcheck.judge.wording import locate_errors
from opcheck.reference.ops import OPS


def trial_of(op, dtype, words):
    return Trial(OPS[op], OPS[op].space.parse(op, dtype, words), seed=0)


@pytest.mark.parametrize(
    ("ulps", "status"), [(0, "pass"), (1, "pass"), (30, "imprecise"), (3000, "fail")]
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_statuses_follow_the_size_of_the_error(dtype, ulps, status):
    trial = trial_of("tanh", dtype, "rows=16,cols=64")
    exact = trial.evaluation.exact("output")
    signs = np.random.default_rng(0).choice([-1, 1], exact.shape)
    got = exact + ulps * signs * np.spacing(exact.astype(dtype))
    assert trial.judge.verdict({"output": got}, Precision()).status == status


def test_sixteen_bit_rounding_is_never_widened():
    trial = trial_of("tanh", "float16", "rows=16,cols=64")
    exact = trial.evaluation.exact("output")
    got = exact + 4 * np.spacing(exact.astype("float16")) * (-1) ** np.arange(64)
    assert trial.judge.verdict({"output": got}, Precision()).status == "fail"


def test_a_bias_below_one_ulp_fails():
    trial = trial_of("tanh", "bfloat16", "rows=64,cols=64")
    got = trial.evaluation.exact("output") * (1 + 0.6 * 2**-8)
    verdict = trial.judge.verdict({"output": got}, Precision())
    assert verdict.status == "fail"
    assert "scaled by 1+0.00234" in verdict.findings[0].text


def test_a_budget_that_zeros_would_pass_is_inconclusive():
    trial = trial_of("layer_norm", "bfloat16", "rows=1,cols=2,affine=none")
    exact = trial.evaluation.exact("grad.input")
    assert exact.any()
    verdict = trial.judge.verdict({"grad.input": np.zeros_like(exact)}, Precision())
    assert (verdict.status, verdict.note) == (
        "inconclusive",
        "zeros would pass too, for grad.input",
    )


def test_a_verdict_does_not_depend_on_what_was_judged_before():
    fresh, used = (trial_of("softmax", "float32", "length=33,rows=5") for _ in range(2))
    exact = fresh.evaluation.exact("output")
    used.judge.verdict({"output": exact * 1.5}, Precision())
    answer = {"output": exact * (1 + 2e-7)}
    assert fresh.judge.verdict(answer, Precision()) == used.judge.verdict(answer, Precision())


def flushing_exp(x):
    y = rounded_once(torch.exp)(x)
    return torch.where(y < torch.finfo(x.dtype).tiny, 0, y)


@pytest.mark.parametrize(
    ("op", "kernel", "dtype", "words", "precision"),
    [
        (
            "matmul",
            matmul_silent_tf32.kernel(True),
            "float32",
            "TF32",
            Precision(matmul_input="tf32"),
        ),
        (
            "matmul",
            matmul_float16_accumulator.kernel(True),
            "float16",
            "a float16 accumulator",
            Precision(accumulator="float16"),
        ),
        ("exp", flushing_exp, "float32", "flush-to-zero", Precision(flush_to_zero=True)),
        (
            "tanh",
            lambda x: x.float().tanh().double(),
            "float64",
            "float32 arithmetic",
            Precision(storage="float32"),
        ),
    ],
)
def test_a_failure_names_the_precision_that_then_passes(
    op, kernel, dtype, words, precision, failure_of
):
    options = {"dtypes": dtype, "level": "quick"}
    message = str(failure_of(op, kernel, **options))
    assert f"it behaves like {words} (" in message
    assert f"precision=opcheck.{precision!r}" in message
    assert opcheck.check(op, kernel, precision=precision, **options)


def test_declaring_tf32_excuses_no_other_fault(failure_of):
    kernel = forward_by(lambda a, b: a @ b * 1.01, torch.matmul)
    options = {"dtypes": "float32", "level": "quick", "precision": Precision(matmul_input="tf32")}
    assert failure_of("matmul", kernel, **options).results[0].status == "fail"


def test_a_message_says_got_wanted_allowed_where_and_how_to_rerun(failure_of):
    def kernel(x):
        return F.relu(x) + (torch.arange(x.shape[-1]) >= 16)

    message = str(failure_of("relu", kernel, dtypes="float32", where="*:rows=5,cols=19"))
    for words in ("output: got ", ", wanted ", ", allowed ±", "15 of 95 elements are wrong"):
        assert words in message
    assert "all in the last 3 columns (from 16 on)" in message
    assert "behaves like" not in message
    assert (
        "check('relu', kernel, dtypes=['float32'], where='relu:float32:rows=5,cols=19')" in message
    )


@pytest.mark.parametrize(
    ("index", "words"),
    [
        (np.s_[256:], "all in the last 44 rows (from 256 on)"),
        (np.s_[:, -1], "all in the last column"),
        (np.s_[8:16, :4], "all in rows 8 to 15 and columns 0 to 3"),
        (np.s_[::7, ::3], "elements are wrong"),
    ],
)
def test_errors_are_located(index, words):
    wrong = np.zeros((300, 10), bool)
    wrong[index] = True
    assert locate_errors(wrong).replace(", all in rows 0 to 294", "").endswith(words)


@pytest.mark.parametrize(
    ("left_out", "finding"),
    [("gradients", ("grad.input", "missing")), ("state", ("running_var", "value"))],
)
def test_a_backend_cannot_pass_by_leaving_tensors_out(left_out, finding):
    class Forgetful(TorchCpu):
        def execute(self, call):
            return replace(super().execute(call), **{left_out: {}})

    trial = trial_of("batch_norm", "float32", "")
    assert parity.run(trial, TorchCpu()).status == "pass"
    assert finding in {(f.tensor, f.symptom) for f in parity.run(trial, Forgetful()).findings}


def test_a_budget_that_no_update_would_pass_is_inconclusive():
    trial = trial_of("sgd", "bfloat16", "tensors=1,steps=1,momentum=0")
    trial = Trial(
        OPS["sgd"], replace(trial.case, arguments=trial.case.arguments | {"lr": 2**-12}), 0
    )
    verdict = trial.judge.verdict(
        {"params.0": trial.evaluation.initial_value("params.0")}, Precision()
    )
    assert (verdict.status, verdict.note[:9]) == ("inconclusive", "no update")


def test_a_float64_kernel_that_rounds_less_than_the_reference_passes():
    trial = trial_of("sgd", "float64", "length=1024")
    first, second = (trial.evaluation.inputs[f"grads.{n}"].view() for n in (0, 2))
    fused = np.vectorize(lambda a, b: float(Fraction(a) * Fraction(0.875) + Fraction(b)))
    answer = {"momentum_buffers.0": fused(first, second)}
    assert trial.judge.verdict(answer, Precision()).status == "pass"


def test_a_subnormal_float64_result_keeps_its_budget():
    case = OPS["gamma"].space.make_case("gamma", "float64", {"rank": 0})
    at = replace(case.arguments["input"], prepare=lambda *_: np.array(-170.74))
    trial = Trial(OPS["gamma"], replace(case, arguments={"input": at}), seed=0)
    right = np.array(float(mpmath.gamma(-170.74)))
    statuses = [
        trial.judge.verdict({"output": right * s}, Precision()).status for s in (1, 1 + 1e-8)
    ]
    assert statuses == ["pass", "fail"]


@pytest.mark.usefixtures("undiagnosed")
def test_errors_build_up_in_ctc_where_its_frames_repeat(failure_of):
    def is_constant(case):
        return case.values == "constant"

    options = {"dtypes": "float32", "checks": "parity", "level": "standard", "gradients": False}
    opcheck.check("ctc_loss", F.ctc_loss, where=is_constant, strict=True, **options)

    def drifts(*arguments, **keywords):
        return F.ctc_loss(*arguments, **keywords) * (1 + 2**-16)

    failure_of("ctc_loss", drifts, where=is_constant, strict=True, **options)


def test_a_term_that_recurs_thousands_of_times_may_be_added_one_by_one():
    def add_in_order(input, weight, offsets):
        class Bags(torch.autograd.Function):
            @staticmethod
            def forward(ctx, weight):
                return F.embedding_bag(input, weight.double(), offsets).float()

            @staticmethod
            def backward(ctx, g):
                lengths = offsets.diff(append=torch.tensor([len(input)]))
                terms = (g / lengths[:, None]).repeat_interleave(lengths, 0)
                total = np.zeros(weight.shape, np.float32)
                np.add.at(total, input.numpy(), terms.numpy())
                return torch.from_numpy(total)

        return Bags.apply(weight)

    case = "embedding_bag:float32:bags=4,length=3,rows=5,width=6,one_row=true"
    options = {"dtypes": "float32", "checks": "parity", "where": case, "strict": True}
    [result] = opcheck.check("embedding_bag", add_in_order, **options)
    assert "grad.weight" in result.judged
