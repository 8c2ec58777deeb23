"""The check `jvp`, against faults that the backward pass does not have."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import opcheck

QUICK = {"dtypes": "float32", "level": "quick"}


def product(jvp):
    """`mul` with a sound backward pass, and this forward-mode derivative if any."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            ctx.save_for_forward(a, b)
            ctx.set_materialize_grads(False)
            return a * b

        @staticmethod
        def backward(ctx, g):
            a, b = ctx.saved_tensors
            return (None, None) if g is None else (g * b, g * a)

    if jvp:
        Product.jvp = staticmethod(lambda ctx, da, db: jvp(*ctx.saved_tensors, da, db))

    def kernel(a, b):
        if not (torch.is_tensor(a) and torch.is_tensor(b) and a.dtype == b.dtype):
            raise NotImplementedError
        return Product.apply(*torch.broadcast_tensors(a, b))

    return kernel


def sound(a, b, da, db):
    return sum(d * x for d, x in ((da, b), (db, a)) if d is not None)


def swaps_the_operands(a, b, da, db):
    return sound(b, a, da, db)


def needs_both_tangents(a, b, da, db):
    return torch.zeros_like(a) if da is None or db is None else sound(a, b, da, db)


def rounds_to_bfloat16(a, b, da, db):
    return sound(a, b, da, db).bfloat16().float()


def statuses(results):
    return {result.status for result in results if result.check == "jvp"}


@pytest.mark.parametrize("jvp", [swaps_the_operands, needs_both_tangents, rounds_to_bfloat16])
def test_a_wrong_tangent_fails(jvp, failure_of, findings_of):
    failure = failure_of("mul", product(jvp), **QUICK)
    assert {result.check for result in failure.results if result.fails()} == {"jvp"}
    assert findings_of(failure) == {("grad.jvp.output", "value")}


def test_a_sound_tangent_passes_and_counts_as_judged(judged):
    results = opcheck.check("mul", product(sound), checks="jvp", **QUICK)
    assert "pass" in statuses(results)
    assert "grad.jvp.output" in judged(results)


def test_a_kernel_without_forward_mode_is_unsupported_and_fails_if_that_was_asked(failure_of):
    results = opcheck.check("mul", product(None), **QUICK)
    assert statuses(results) == {"unsupported"}
    assert "jvp" in results.not_run
    failure = failure_of("mul", product(None), checks=["parity", "jvp"], **QUICK)
    assert "not checked: the check jvp" in str(failure)


def test_a_custom_op_without_forward_mode_is_unsupported_beside_other_terms():
    @torch.library.custom_op("opcheck_tests::half", mutates_args=())
    def half(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    half.register_autograd(lambda ctx, g: g / 2)
    results = opcheck.check(
        "clone", lambda x: half(x) + x / 2, where=lambda case: case.values == "normal", **QUICK
    )
    assert statuses(results) == {"unsupported"}


@pytest.mark.parametrize("arrays", ["torch", "numpy"])
def test_a_hand_written_backward_pass_has_no_forward_mode(arrays):
    results = opcheck.check("neg", lambda x: -x, backward=lambda g, x: -g, arrays=arrays, **QUICK)
    assert statuses(results) == {"unsupported"}


def test_a_forward_only_kernel_gets_no_such_case():
    assert not statuses(opcheck.check("neg", np.negative, arrays="numpy", gradients=False, **QUICK))


def test_compare_takes_tangents_on_request(compare_failure):
    inputs = [torch.linspace(-1, n, 12).reshape(3, 4).requires_grad_() for n in (2, 3)]
    options = {"checks": "jvp", "level": "quick"}
    assert statuses(opcheck.compare(product(sound), torch.mul, *inputs, **options)) == {"pass"}
    assert compare_failure(product(swaps_the_operands), torch.mul, *inputs, **options)
    assert "jvp" in opcheck.compare(torch.mul, torch.mul, *inputs, level="quick").not_run


def test_jax_takes_tangents_from_custom_jvp_and_has_none_from_custom_vjp(failure_of):
    jax = pytest.importorskip("jax")
    options = {"arrays": "jax", "checks": ["jvp"], **QUICK}
    assert statuses(opcheck.check("sin", jax.numpy.sin, **options)) == {"pass"}

    wrong = jax.custom_jvp(lambda x: jax.numpy.sin(x))
    wrong.defjvps(lambda t, y, x: t * y)
    assert statuses(failure_of("sin", lambda x: wrong(x), **options).results) == {"fail"}

    reverse = jax.custom_vjp(lambda x: jax.numpy.sin(x))
    reverse.defvjp(lambda x: (jax.numpy.sin(x), x), lambda x, g: (g * jax.numpy.cos(x),))
    assert statuses(failure_of("sin", lambda x: reverse(x), **options).results) == {"unsupported"}


@pytest.mark.long
def test_a_caller_may_make_warnings_errors():
    """PyTorch warns only once in a process."""
    source = (
        "import opcheck, torch; opcheck.check('neg', torch.neg, checks='jvp', dtypes='float32')"
    )
    done = subprocess.run([sys.executable, "-Werror", "-c", source], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
