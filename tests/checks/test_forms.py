"""The checks `out` and `inplace`, each against faults that the usual call does not have."""

from functools import partial
from operator import neg

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opcheck
from opcheck.backends import NumpyBackend
from opcheck.backends.declarations import find_mistakes
from opcheck.backends.discovery import load
from opcheck.core.case import FORMS
from opcheck.reference.ops import OPS
from opcheck.runner.ids import parse_id

QUICK = {"dtypes": "float32", "level": "quick"}


def statuses(results, check):
    return {result.status for result in results if result.check == check}


def adds_to_out(x, *, out):
    out += x.exp()


def scales_out_by_zero(x, *, out):
    out.copy_(0 * out + x.exp())


def returns_a_new_tensor(x, *, out):
    return x.exp()


def moves_out_elsewhere(x, *, out):
    return out.set_(x.exp())


def takes_out_as_contiguous(x, *, out):
    out.as_strided([out.numel()], [1]).copy_(x.exp().flatten())


def clears_out_before_it_reads(x, *, out):
    out.zero_().add_(x.exp())


def spoils_its_input(x, *, out):
    out.copy_(x.exp_())


@pytest.mark.parametrize(
    ("form", "ordeal", "finding"),
    [
        (adds_to_out, "out", ("output", "nonfinite")),
        (scales_out_by_zero, "out", ("output", "nonfinite")),
        (returns_a_new_tensor, "out", ("output", "nonfinite")),
        (moves_out_elsewhere, "out", ("output", "nonfinite")),
        (takes_out_as_contiguous, "out.stepped", ("out", "out-of-bounds")),
        (clears_out_before_it_reads, "out.over_input", ("output", "value")),
        (spoils_its_input, "out", ("input", "side-effect")),
    ],
)
def test_a_wrong_out_form_fails(form, ordeal, finding, failure_of, findings_of):
    failure = failure_of("exp", torch.exp, out=form, checks=["parity", "out"], **QUICK)
    failed = [result for result in failure.results if result.fails()]
    assert {result.check for result in failed} == {"out"}
    assert failed[0].id.endswith(f"ordeal={ordeal}")
    assert finding in findings_of(failure)
    assert f"out={form.__name__}" in str(failure)


def test_an_empty_sum_must_write_its_zeros(failure_of):
    def returns_early(a, b, *, out):
        return out.copy_(a @ b) if a.numel() else out

    failure = failure_of("matmul", torch.matmul, out=returns_early, checks="out", dtypes="float32")
    assert all("=0," in result.id for result in failure.results if result.fails())


def writes_to_a_copy(x):
    return x.contiguous().sigmoid_()


class SavesItsOverwrittenInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        ctx.save_for_backward(x.sigmoid_())
        return x

    @staticmethod
    def backward(ctx, g):
        y = ctx.saved_tensors[0].sigmoid()
        return g * y * (1 - y)


@pytest.mark.parametrize(
    ("form", "tensor"),
    [
        (torch.sigmoid, "output"),
        (writes_to_a_copy, "output"),
        (SavesItsOverwrittenInput.apply, "grad.input"),
    ],
)
def test_a_wrong_inplace_form_fails(form, tensor, failure_of, findings_of):
    failure = failure_of("sigmoid", torch.sigmoid, inplace=form, **QUICK)
    assert {result.check for result in failure.results if result.fails()} == {"inplace"}
    assert findings_of(failure) == {(tensor, "value")}


@pytest.mark.parametrize("op", ["sigmoid", "mul", "lt", "cumsum"])
def test_sound_forms_pass(op):
    function, inplace = getattr(torch, op), getattr(torch.Tensor, f"{op}_")
    results = opcheck.check(op, function, out=function, inplace=inplace, **QUICK)
    assert statuses(results, "out") == statuses(results, "inplace") == {"pass"}


def test_a_kernels_own_parameters_offer_its_forms(failure_of):
    def relu(x, inplace=False, out=None):
        return x.relu()

    failure = failure_of("relu", relu, **QUICK)
    assert {result.check for result in failure.results if result.fails()} == {"out", "inplace"}
    assert statuses(opcheck.check("relu", F.relu, **QUICK), "inplace") == {"pass"}


def test_numpy_kernels_have_forms_too(failure_of):
    options = {"arrays": "numpy", "gradients": False, **QUICK}
    forms = {"out": np.negative, "inplace": lambda x: np.negative(x, x)}
    results = opcheck.check("neg", np.negative, **forms, **options)
    assert statuses(results, "out") == statuses(results, "inplace") == {"pass"}
    assert failure_of("neg", np.negative, inplace=np.negative, **options)


def test_jax_kernels_write_their_forms_into_refs(failure_of):
    pytest.importorskip("jax")

    def out(x, out):
        out[...] = -x

    options = {"arrays": "jax", "checks": FORMS, **QUICK}
    results = opcheck.check("neg", neg, out=out, inplace=lambda x: out(x[...], x), **options)
    assert statuses(results, "out") == statuses(results, "inplace") == {"pass", "unsupported"}
    failure = failure_of("neg", neg, out=lambda x, out: -x, inplace=lambda x: -x[...], **options)
    assert {result.check for result in failure.results if result.fails()} == set(FORMS)


def test_a_gradient_that_autograd_cannot_take_in_place_is_unsupported():
    results = opcheck.check("neg", torch.neg, inplace=lambda x: x.data.neg_(), **QUICK)
    found = {("gradients=off" in r.id, r.status) for r in results if r.check == "inplace"}
    assert found == {(True, "pass"), (False, "unsupported")}


def test_a_form_that_is_not_given_is_named_as_not_run():
    results = opcheck.check("neg", torch.neg, **QUICK)
    assert {"out", "inplace"} <= results.not_run.keys() - {result.check for result in results}


def test_a_given_form_that_declines_every_case_fails(failure_of):
    def declines(x, *, out):
        raise NotImplementedError("not yet")

    assert "not checked: the out= form" in str(failure_of("neg", torch.neg, out=declines, **QUICK))


@pytest.mark.parametrize(
    ("op", "options", "text"),
    [
        ("neg", {"out": True}, "out= takes that form"),
        ("neg", {"out": torch.neg, "checks": "parity"}, "would not be tried"),
        ("neg", {"checks": "inplace"}, "needs that form of the function"),
        ("cat", {"inplace": torch.cat}, "has no cases for inplace="),
    ],
)
def test_bad_arguments_are_refused(op, options, text):
    with pytest.raises(opcheck.UsageError, match=text):
        opcheck.check(op, getattr(torch, op), **options, **QUICK)


def test_a_contract_removes_the_views_and_the_aliases():
    contract = opcheck.Contract(contiguous=True, aliasing=False)

    def form(x, *, out):
        takes_out_as_contiguous(x, out=out.zero_())

    results = opcheck.check("exp", torch.exp, out=form, contract=contract, checks="out", **QUICK)
    assert [result.id.rpartition("=")[2] for result in results] == ["out"]


@pytest.mark.parametrize(
    "words",
    [
        "out:neg:float32:rows=5,cols=19,ordeal=out",
        "out:neg:float32:rows=5,cols=19,gradients=off,ordeal=out.over_other",
        "inplace:neg:float32:rows=5,cols=19,input@expanded,ordeal=inplace",
        "parity:neg:float32:rows=5,cols=19,ordeal=inplace",
    ],
)
def test_an_id_whose_form_does_not_apply_is_refused(words):
    with pytest.raises(opcheck.UsageError):
        parse_id(f"any:{words}")


def test_several_results_go_over_the_first_operands_in_order(failure_of, findings_of):
    kernel = load("torch-cpu").ops["add_rms_norm"]

    def in_place(input, residual, *args, written=2, **kwargs):
        results = kernel(input, residual, *args, **kwargs)
        for operand, result in zip((input, residual)[:written], results, strict=False):
            operand.copy_(result)

    options = {"checks": "inplace", "gradients": False, **QUICK}
    results = opcheck.check("add_rms_norm", kernel, inplace=in_place, **options)
    assert statuses(results, "inplace") == {"pass"}
    failure = failure_of("add_rms_norm", kernel, inplace=partial(in_place, written=1), **options)
    assert findings_of(failure) == {(OPS["add_rms_norm"].spec.outputs[1], "value")}


def test_a_backend_lists_its_forms_and_is_unsupported_in_the_others(command, numpy_backend):
    body = (
        "forward_only = ['*']\n"
        "out_ops = {'neg': np.negative, 'abs': lambda x, out: np.abs(x)}\n"
        "def compile(self, program):\n    return program\n"
    )
    source = numpy_backend("{'neg': np.negative, 'abs': np.abs}", body)
    checks = [f"--check={name}" for name in ("parity", "jvp", "out", "inplace")]
    selection = ["--op=neg", "--op=abs", "--dtype=float32", "--sample=2", "-n", 0]
    run = command("opcheck", "run", "-b", source, *checks, *selection)
    found = {(r["op"], r["check"], r["status"]) for r in run.results if r["check"] != "parity"}
    lacking = {(op, check, "unsupported") for op in ("neg", "abs") for check in ("jvp", "inplace")}
    assert found == {("neg", "out", "pass"), ("abs", "out", "fail"), *lacking}
    assert "not checked: the in-place form of neg" in run.output


def test_a_form_that_is_neither_listed_nor_asked_for_is_only_unsupported(command, numpy_backend):
    source = numpy_backend("{'neg': np.negative, 'flatten': np.ravel}", "forward_only = ['*']")
    selection = ["--op=neg", "--op=flatten", "--dtype=float32", "--sample=1", "-n", 0]
    run = command("opcheck", "run", "-b", source, *selection)
    found = {(r["op"], r["check"], r["status"]) for r in run.results if r["check"] in FORMS}
    # The result of `flatten` could not replace its input.
    offers = [("neg", "out"), ("neg", "inplace"), ("flatten", "out")]
    assert found == {(op, form, "unsupported") for op, form in offers}
    assert " form" not in run.output


@pytest.mark.parametrize(
    ("members", "text"),
    [({"out_ops": ["neg"]}, "must be a dict"), ({"inplace_ops": {"abs": abs}}, "does not list")],
)
def test_forms_that_are_declared_wrongly_are_named(members, text):
    backend = type("Own", (NumpyBackend,), {"name": "own", "ops": {"neg": abs}, **members})()
    [mistake] = find_mistakes(backend)
    assert text in mistake


def test_pytorchs_forms_are_found_by_name_but_not_its_generated_copies():
    backend = load("torch-cpu")
    assert {"add", "softmax", "addmm", "vector_norm"} <= backend.out_ops.keys()
    assert {"add", "relu", "cumprod", "dropout"} <= backend.inplace_ops.keys()
    assert not {"relu", "clone", "silu_and_mul"} & backend.out_ops.keys()
    assert "squeeze" not in backend.inplace_ops
