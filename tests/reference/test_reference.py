"""The reference against outside sources: PyTorch, finite differences and mpmath."""

from dataclasses import replace
from fnmatch import fnmatchcase

import mpmath
import numpy as np
import pytest
import torch
from scipy import special

import opcheck
from benchmarks.kernels.natives import FLOAT64_FAULTS
from opcheck.backends.torch.shipped import TorchCpu
from opcheck.cases.views import refill
from opcheck.checks import CHECKS
from opcheck.checks.parity import collect_answer
from opcheck.checks.trial import Trial
from opcheck.core.dtypes import to_float64
from opcheck.reference.definition import USERS_OPS
from opcheck.reference.engine import as_var, detach, map_gradient
from opcheck.reference.evaluation import Evaluation
from opcheck.reference.ops import OPS
from opcheck.reference.primitives import functions
from opcheck.reference.primitives.choices import where

# Elsewhere PyTorch has conventions and faults of its own, which the judge's tests cover.
TAME = ("normal", "positive", "broad", "masked")


def tame_cases(op, level="quick", check="parity"):
    every = CHECKS[check].list_cases(OPS[op], "float64", level)
    # On a pixel, a grid's gradient is that of whichever side rounding chooses.
    every = [c for c in every if c.params.get("grid") != "lattice"]
    # Masked, close or NaN logits tie, so that routing has several answers.
    every = [c for c in every if c.params.get("logits") not in ("masked", "close", "nan_rows")]
    # Scores near -1e8 are hard values too: float64 keeps 8 digits of their differences.
    every = [c for c in every if "scores.sunken" not in c.id]
    return [replace(c, layouts={}) for c in every if c.values in TAME and not c.may_refuse]


# quantize_scaled computes in float32 whatever its input, and test_low_bit.py has its sources.
@pytest.mark.parametrize("op", [op for op in OPS if op in TorchCpu.ops and op != "quantize_scaled"])
def test_agrees_with_torch_in_float64(op, on_kernel):
    compared, backend = 0, TorchCpu()
    # The last of several kernels takes every call.
    takes_all = -1 if op.startswith(("conv", "lstm", "scaled", "grouped", "int4", "linear_")) else 0
    kernel = list(backend.kernels(op))[takes_all]
    layered = OPS[op].spec.family not in ("pointwise", "activations", "binary", "shape")
    chosen = tame_cases(op, "standard" if layered else "quick")[:: 1 + 2 * layered]
    for case in chosen + tame_cases(op, "standard", "second") + tame_cases(op, "standard", "modes"):
        trial = Trial(OPS[op], case, seed=1)
        reference = trial.evaluation
        if op == "cast" and case.params["to"] != "float64" and case.gradients != "on":
            continue
        if op in ("topk", "sort") and (case.values == "masked" or "sorted" in case.arguments):
            continue  # several answers are right
        outcome = on_kernel(backend, kernel).execute(reference.call)
        if (outcome.error and outcome.error.kind == "unsupported") or is_known_fault(case):
            continue
        tensors, findings = collect_answer(trial, outcome)
        assert (outcome.error, findings) == (None, []), case.id
        for name, got in tensors.items():
            exact = reference.exact(name)
            defined = np.isfinite(exact) | (not name.startswith(("grad.", "indices")))
            # A rotation's angle carries a float64 rounding of the position.
            atol = 1e-10 + 2**-50 * case.params.get("last_position", 0)
            np.testing.assert_allclose(
                got[defined], exact[defined], rtol=1e-9, atol=atol, err_msg=f"{case.id} {name}"
            )
            compared += defined.sum()
    assert compared > 500


def is_known_fault(case):
    return any(
        issue.matches_op(case.op, case.dtype)
        and issue.kernels == ("*",)
        and issue.checks != ("jvp",)
        and case.gradients in (["second"] if issue.checks == ("second",) else [case.gradients])
        and any(fnmatchcase(case.id.rpartition(":")[2], pattern) for pattern in issue.cases)
        for issue in FLOAT64_FAULTS
    )


# With these, the documented gradient is not the derivative.
NO_DERIVATIVE = {"padding_idx", "max_norm", "scale_grad_by_freq"}


def list_derivative_cases(name, order):
    """Where no run checks second derivatives, the reference still has them."""
    if order == 1:
        return tame_cases(name)
    usual = [case for case in tame_cases(name) if case.gradients == "on"]
    return tame_cases(name, "standard", "second") or [replace(c, gradients="second") for c in usual]


def compare_with_finite_differences(op, order):
    """Assert that the op's derivatives of this order are right, and return how many were tried."""
    near_poles = op.spec.family in ("pointwise", "binary")
    rng, step, compared = np.random.default_rng(0), 1e-7, 0
    if order == 2:  # second derivatives are those of the true gradient
        op = replace(op, gradient_projections={})
    for case in list_derivative_cases(op.spec.name, order):
        # Among many elements, one is bound to lie within a step of a pole or a jump.
        largest = max(operand.size for operand in case.operands.values())
        if largest >= (200 if near_poles else 1500) or case.values != "normal":
            continue
        reference = Evaluation(op, case, seed=2)
        if not reference.call.upstream or NO_DERIVATIVE & {*case.arguments}:
            continue
        if reference.dtype(reference.outputs[0]) != "float64":
            continue
        # The weights of the sum whose slope is taken.
        weights = upstream = read_buffers(reference.outputs, reference.call.upstream)
        if order == 2:
            initial = reference.call.initial_gradients
            weights = read_buffers([f"grad.{name}" for name in initial], initial.values())
        slopes = ["grad." * order + name for name in case.grad_operands]
        if not all(np.isfinite(reference.exact(name)).all() for name in (*weights, *slopes)):
            continue
        for name in case.grad_operands:
            direction = rng.standard_normal(reference.shape(name))
            # Steps shrink near a pole at zero, and sparse operands keep their zeros.
            direction *= np.fmin(np.abs(to_float64(reference.inputs[name].view())), 1)
            ahead, behind = (moved(reference, name, s * direction) for s in (step, -step))
            change = sum((w * (ahead.exact(n) - behind.exact(n))).sum() for n, w in weights.items())
            terms = reference.exact("grad." * order + name) * direction
            error = abs(terms.sum() - change / (2 * step))
            assert error <= 1e-5 * (1 + np.abs(terms).sum()), (case.id, name)
            compared += 1
        if order == 2:
            # The sum is linear in the upstream gradients. A linear op has no other second slope.
            total = sum((w * reference.exact(n)).sum() for n, w in weights.items())
            terms = [g * reference.exact(f"grad.grad.upstream.{n}") for n, g in upstream.items()]
            error = abs(sum(x.sum() for x in terms) - total)
            assert error <= 1e-9 * (1 + sum(np.abs(x).sum() for x in terms)), case.id
    return compared


def read_buffers(names, buffers):
    pairs = zip(names, buffers, strict=True)
    return {name: to_float64(buffer.view()) for name, buffer in pairs if buffer}


def moved(reference, name, change):
    values = np.asarray(to_float64(reference.inputs[name].view()) + change)
    if name in reference.op.gradient_projections:  # CTC's gradient is that of the logits
        values = special.log_softmax(values, -1)
    buffer = refill(reference.inputs[name], values)
    return Evaluation(reference.op, reference.case, reference.seed, given={name: buffer})


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("op", [n for n in OPS if tame_cases(n, "standard", "modes")])
def test_derivatives_agree_with_finite_differences(op, order):
    assert compare_with_finite_differences(OPS[op], order) >= (3 if order == 1 else 1)


def scale_second_pass(y, first_input):
    """Only the derivative of the gradients by the upstream gradient is off."""
    return map_gradient(y, lambda g: map_gradient(g, lambda h: h * 1.001))


def add_curvature(y, first_input):
    """Only the derivative of the gradients by the input is off."""
    zero = where(np.isfinite(first_input.exact), first_input - detach(first_input), 0.0)
    return y + (zero * zero).sum()


@pytest.mark.parametrize("plant", [scale_second_pass, add_curvature])
@pytest.mark.parametrize(
    "name", ["ctc_loss", "sparse_add", "sparse_dot", "sparse_linear", "sparse_retain"]
)
def test_finite_differences_notice_a_wrong_second_derivative(name, plant):
    def maths(**arguments):
        return plant(OPS[name].maths(**arguments), next(iter(arguments.values())))

    faulty = replace(OPS[name], maths=maths)
    assert compare_with_finite_differences(faulty, 1)
    with pytest.raises(AssertionError, match=f"{name}:float64"):
        compare_with_finite_differences(faulty, 2)


def signed(low, high):
    magnitudes = np.geomspace(low, high, 60)
    return np.concatenate([magnitudes, -magnitudes])


NEAR_ONE = 1 - np.geomspace(1e-15, 0.5, 30)
SPECIAL_FUNCTIONS = {
    "erf": (mpmath.erf, signed(1e-300, 6)),
    "erfinv": (mpmath.erfinv, np.concatenate([signed(1e-30, 0.9), NEAR_ONE, -NEAR_ONE])),
    "gamma": (mpmath.gamma, np.concatenate([signed(1e-300, 170.3), signed(0.11, 30.3)])),
    "lgamma": (
        lambda x: mpmath.log(abs(mpmath.gamma(x))),
        np.append(signed(1e-310, 1e9 + 0.5), signed(0.11, 30.3)),
    ),
    "digamma": (mpmath.digamma, signed(1e-9, 300.3)),
    "sigmoid": (lambda x: 1 / (1 + mpmath.exp(-x)), signed(1e-9, 700)),
    "cbrt": (lambda x: mpmath.sign(x) * mpmath.cbrt(abs(x)), signed(1e-310, 1e300)),
    "expm1": (mpmath.expm1, signed(1e-300, 700)),
    "log1p": (mpmath.log1p, np.concatenate([signed(1e-300, 0.9), -NEAR_ONE])),
    "tan": (mpmath.tan, signed(1e-9, 1e22)),
    "sinh": (mpmath.sinh, signed(1e-300, 710)),
    "asinh": (mpmath.asinh, signed(1e-300, 1e300)),
    "acosh": (mpmath.acosh, 1 + np.geomspace(1e-15, 1e300, 60)),
    "atanh": (mpmath.atanh, np.concatenate([signed(1e-300, 0.9), NEAR_ONE])),
}


@pytest.mark.parametrize("name", SPECIAL_FUNCTIONS)
def test_special_functions_agree_with_mpmath(name):
    exact, points = SPECIAL_FUNCTIONS[name]
    with mpmath.workprec(1200), np.errstate(all="ignore"):
        wanted = [float(exact(mpmath.mpf(float(point)))) for point in points]
        got = getattr(functions, name)(as_var(points)).exact
    np.testing.assert_allclose(got, wanted, rtol=3e-14, atol=0)


def test_gamma_keeps_subnormal_results():
    with np.errstate(all="ignore"):
        got = functions.gamma(as_var(np.array(-175.5))).exact
    assert got == pytest.approx(float(mpmath.gamma(-175.5)), rel=1e-3, abs=0)


@pytest.mark.parametrize(
    ("shape", "axes"), [((4099, 3), (0,)), ((67, 3, 65, 2), (0, 2)), ((3, 4099), (1,))]
)
@pytest.mark.parametrize("order", "CF")
def test_a_long_sum_of_equal_terms_does_not_drift(shape, axes, order):
    terms = as_var(np.full(shape, 0.1, order=order))
    np.testing.assert_allclose(terms.sum(axes).exact, 0.1 * terms.count(axes), rtol=2**-48)


def test_ctc_is_the_sum_over_all_alignments():
    log_probs = special.log_softmax(np.random.default_rng(0).standard_normal((5, 1, 3)), axis=-1)

    def collapsed(path):
        return [c for i, c in enumerate(path) if c and (i == 0 or c != path[i - 1])]

    paths = [path for path in np.ndindex(*[3] * 5) if collapsed(path) == [1, 1, 2]]
    probability = sum(np.exp(log_probs[range(5), 0, path].sum()) for path in paths)
    with np.errstate(all="ignore"):
        loss = OPS["ctc_loss"].maths(
            as_var(log_probs), as_var(np.array([[1, 1, 2]])), [5], [3], 0, "sum"
        )
    assert loss.exact == pytest.approx(-np.log(probability), rel=1e-12)


def test_logaddexp_in_a_users_op_has_second_derivatives():
    @opcheck.op({"a": ("n",), "b": ("n",)}, sizes={"n": 5}, dtypes=["float32"])
    def log_sum(a, b):
        return np.logaddexp(a, b)

    def detaches_its_weights(a, b):
        y, weight = torch.logaddexp(a, b).detach(), (a - b).sigmoid().detach()
        return y + weight * (a - a.detach()) + (1 - weight) * (b - b.detach())

    options = {"checks": "second", "level": "standard"}
    try:
        assert opcheck.check("log_sum", lambda a, b: torch.logaddexp(a, b), **options)
        with pytest.raises(opcheck.CheckFailed, match=r"grad\.grad\.a"):
            opcheck.check("log_sum", detaches_its_weights, **options)
    finally:
        del USERS_OPS["log_sum"]
