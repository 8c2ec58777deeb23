"""The reference against outside sources: PyTorch, finite differences and mpmath."""

from dataclasses import replace

import mpmath
import numpy as np
import pytest
from scipy import special

from opcheck.backends.torch.shipped import TorchCpu
from opcheck.case import substituted
from opcheck.dtypes import widened
from opcheck.reference import functions
from opcheck.reference.engine import Var, gradients, lift
from opcheck.reference.evaluation import Evaluation
from opcheck.reference.ops import OPS
from tests.helpers import cases

# Elsewhere PyTorch has conventions and faults of its own, which the judge's tests cover.
TAME = ("normal", "positive", "broad", "masked")


def tame_cases(op, level="quick"):
    chosen = [c for c in cases(op, level=level) if c.values in TAME and not c.may_refuse]
    return [replace(case, layouts={}) for case in chosen]


@pytest.mark.parametrize("op", OPS)
def test_agrees_with_torch_in_float64(op):
    compared = 0
    layered = OPS[op].spec.family not in ("pointwise", "activations", "binary")
    for case in tame_cases(op, "standard" if layered else "quick")[:: 1 + 2 * layered]:
        reference = Evaluation(OPS[op], case, seed=1)
        outcome = TorchCpu().execute(reference.call)
        if outcome.trouble and outcome.trouble.kind == "unsupported":
            continue
        assert outcome.trouble is None, case.id
        tensors = dict(zip(OPS[op].spec.outputs, outcome.outputs, strict=True))
        tensors |= {name: reference.inputs[name].view(base) for name, base in outcome.state.items()}
        tensors |= {f"grad.{name}": gradient for name, gradient in outcome.gradients.items()}
        for name, got in tensors.items():
            exact = reference.exact(name)
            got = (
                np.zeros(exact.shape) if got is None else reference.through_lens(name, widened(got))
            )
            defined = np.isfinite(exact) | (not name.startswith("grad."))
            assert got.shape == exact.shape, (case.id, name)
            np.testing.assert_allclose(
                got[defined], exact[defined], rtol=1e-9, atol=1e-10, err_msg=f"{case.id} {name}"
            )
            compared += defined.sum()
    assert compared > 500


@pytest.mark.parametrize(
    "op", [n for n, op in OPS.items() if op.result_dtype(cases(n)[0]) != "bool"]
)
def test_gradients_agree_with_finite_differences(op):
    near_poles = OPS[op].spec.family in ("pointwise", "binary")
    rng, step, compared = np.random.default_rng(0), 1e-7, 0
    for case in tame_cases(op):
        # Among many elements, one is bound to lie within a step of a pole or a jump.
        small = max(operand.size for operand in case.operands.values()) < (
            200 if near_poles else 1500
        )
        if not small or case.values != "normal" or OPS[op].result_dtype(case) != "float64":
            continue
        buffers = Evaluation(OPS[op], case, seed=2).inputs
        values = {name: widened(buffer.view()) for name, buffer in buffers.items()}

        def forward(values, case=case):
            inputs = {name: Var(value[None], tracked=True) for name, value in values.items()}
            with np.errstate(all="ignore"):
                outputs = OPS[op].maths(**substituted(case.arguments, inputs))
            return inputs, outputs if isinstance(outputs, tuple) else (outputs,)

        inputs, outputs = forward(values)
        if not all(np.isfinite(output.exact).all() for output in outputs):
            continue
        upstream = [rng.standard_normal(output.shape) for output in outputs]
        for name in (name for name, buffer in buffers.items() if buffer.needs_gradient):
            with np.errstate(all="ignore"):
                seeds = list(zip(outputs, map(lift, upstream), strict=True))
                [gradient] = gradients(seeds, [inputs[name]])
            direction = rng.standard_normal(values[name].shape)
            ends = [
                forward(values | {name: np.asarray(values[name] + sign * step * direction)})[1]
                for sign in (1, -1)
            ]
            changes = [g * (a.exact - b.exact) for g, a, b in zip(upstream, *ends, strict=True)]
            slope = sum(change.sum() for change in changes) / (2 * step)
            terms = gradient.exact * direction
            assert abs(terms.sum() - slope) <= 1e-5 * (1 + np.abs(terms).sum()), (case.id, name)
            compared += 1
    assert compared >= 3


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
        got = getattr(functions, name)(lift(points)).exact
    np.testing.assert_allclose(got, wanted, rtol=3e-14, atol=0)


def test_gamma_keeps_subnormal_results():
    with np.errstate(all="ignore"):
        got = functions.gamma(lift(np.array(-175.5))).exact
    assert got == pytest.approx(float(mpmath.gamma(-175.5)), rel=1e-3, abs=0)


def test_ctc_is_the_sum_over_all_alignments():
    log_probs = special.log_softmax(np.random.default_rng(0).standard_normal((5, 1, 3)), axis=-1)

    def collapsed(path):
        return [c for i, c in enumerate(path) if c and (i == 0 or c != path[i - 1])]

    paths = [path for path in np.ndindex(*[3] * 5) if collapsed(path) == [1, 1, 2]]
    probability = sum(np.exp(log_probs[range(5), 0, path].sum()) for path in paths)
    with np.errstate(all="ignore"):
        loss = OPS["ctc_loss"].maths(
            lift(log_probs), lift(np.array([[1, 1, 2]])), [5], [3], 0, "sum"
        )
    assert loss.exact == pytest.approx(-np.log(probability), rel=1e-12)
