"""`opcheck.check` as a kernel author meets it."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import opcheck
from benchmarks.kernels.parts import rounded_once
from opcheck.backends.torch import flags
from opcheck.backends.torch.kernels import KERNELS

QUICK = {"dtypes": "float32", "level": "quick"}


def test_it_returns_the_results_and_what_was_not_run():
    results = opcheck.check(
        "maximum", torch.maximum, dtypes=[torch.float32, "int32"], level="quick"
    )
    assert {(r.op, r.status) for r in results} == {("maximum", "pass")}
    assert {result.check for result in results} == {
        "parity",
        "modes",
        "second",
        "jvp",
        "determinism",
        "memory",
        "toggles",
    }
    assert {result.dtype for result in results} == {"float32", "int32"}
    left_out = "invalid, large, fresh processes, extensions, streams, out, inplace"
    assert re.fullmatch(rf"<\d+ pass; float.*; not run: {left_out}>", repr(results))


def test_extensions_run_on_request(failure_of):
    failure = failure_of("maximum", torch.maximum, extensions=True, **QUICK)
    assert all("operand=" in result.id for result in failure.results if result.fails())


def named_otherwise(x, shape, gain=None, shift=None, epsilon=1e-5):
    return F.layer_norm(x, shape, gain, shift, epsilon)


def without_defaults(x, shape, weight, bias, eps):
    return F.layer_norm(x, shape, weight, bias, eps)


def keywords_only(input, *, normalized_shape, eps=1e-5, bias=None, weight=None):
    return F.layer_norm(input, normalized_shape, weight, bias, eps)


class Module(torch.nn.Module):
    def forward(self, x, shape, w=None, b=None, e=1e-5):
        return F.layer_norm(x, shape, w, b, e)


@pytest.mark.parametrize(
    "kernel",
    [
        named_otherwise,
        without_defaults,
        keywords_only,
        Module(),
        partial(named_otherwise),
        lambda *args, **kwargs: F.layer_norm(*args, **kwargs),
        lambda *args: F.layer_norm(*args),
        lambda x, shape, w=None, *rest: F.layer_norm(x, shape, w, *rest),
        lambda x, shape, w=None, **rest: F.layer_norm(x, shape, w, **rest),
    ],
)
def test_any_ordinary_signature_needs_no_adapter(kernel):
    results = opcheck.check("layer_norm", kernel, **QUICK)
    assert any("eps=0.25" in result.id and result.status == "pass" for result in results)


def test_a_wrong_default_fails(findings_of, failure_of):
    def kernel(x, negative_slope=0.1):
        return F.leaky_relu(x, negative_slope)

    assert ("output", "value") in findings_of(failure_of("leaky_relu", kernel, **QUICK))


class RaisesBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, shift, error):
        ctx.error = error
        return x + shift

    @staticmethod
    def backward(ctx, g):
        raise ctx.error


@pytest.mark.parametrize(
    ("kernel", "findings"),
    [
        (lambda x: x[None].clone(), {("output", "shape")}),
        (lambda x: x.double(), {("output", "dtype")}),
        (lambda x: None, {("forward", "missing")}),
        (lambda x: x.detach().numpy(), {("forward", "missing")}),
        (lambda x: x.to("meta"), {("forward", "missing")}),
        (lambda x: (x, x), {("forward", "missing")}),
        (lambda x: x.detach().clone(), {("grad.input", "missing")}),
        (lambda x: 1 / 0, {("forward", "exception")}),
        (lambda x: RaisesBackward.apply(x, 0, KeyError()), {("backward", "exception")}),
        (
            lambda x: RaisesBackward.apply(x, 1, KeyError()),
            {("backward", "exception"), ("output", "value")},
        ),
        (lambda x: RaisesBackward.apply(x, 1, NotImplementedError()), {("output", "value")}),
        (lambda x: 2 * x, {("output", "value"), ("grad.input", "value")}),
    ],
)
def test_each_symptom_fails(kernel, findings, failure_of, findings_of):
    failure = failure_of("clone", kernel, where="*:rows=5,cols=19", **QUICK)
    assert findings_of(failure) == findings


def test_a_write_between_the_elements_of_state_fails(failure_of, findings_of):
    def kernel(x, mean, *args, **kwargs):
        y = F.batch_norm(x, mean, *args, **kwargs)
        mean.data.as_strided((2,), (1,))[1] = 0
        return y

    failure = failure_of(
        "batch_norm", kernel, dtypes="float32", where="*width=7,running_mean@stepped"
    )
    assert findings_of(failure) == {("running_mean", "side-effect")}


def test_a_kernel_cannot_bend_the_reference_by_changing_its_input(failure_of, findings_of):
    failure = failure_of("clone", lambda x: x.detach().zero_(), gradients=False, **QUICK)
    assert ("output", "value") in findings_of(failure)


def test_forward_only_kernels_say_so(failure_of):
    def kernel(x):
        return x.detach().relu()

    assert "gradients=False" in str(failure_of("relu", kernel, **QUICK))
    assert opcheck.check("relu", kernel, gradients=False, **QUICK)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_are_checked_whatever_the_callers_mode(mode, failure_of, findings_of):
    with mode():
        failure = failure_of("clone", lambda x: x + (x - x.detach()).nan_to_num(0), **QUICK)
    assert ("grad.input", "value") in findings_of(failure)


def refusing(x):
    raise NotImplementedError("not today")


@pytest.mark.parametrize(
    ("kernel", "where", "words"),
    [
        (refusing, None, "not today"),
        (lambda x: refusing(x) if x.numel() else x, None, "not today"),
        (torch.relu, lambda case: False, "where="),
        (torch.relu, "*cols=0*", "where="),
    ],
)
def test_checking_nothing_is_a_failure(kernel, where, words, failure_of):
    failure = failure_of("relu", kernel, where=where, **QUICK)
    assert isinstance(failure, AssertionError)
    assert "nothing was checked" in str(failure)
    assert words in str(failure)


def test_refused_cases_are_unsupported():
    results = opcheck.check(
        "relu", lambda x: x.relu() if x.is_contiguous() else refusing(x), **QUICK
    )
    assert {result.status for result in results} == {"pass", "unsupported"}


def test_mixed_dtypes_take_a_right_answer_or_an_error(failure_of):
    def misreading(a, b):
        return a @ (b if a.dtype == b.dtype else b.view(torch.int16).to(a.dtype))

    assert "unsupported" in {r.status for r in opcheck.check("matmul", torch.matmul, **QUICK)}
    assert {r.status for r in opcheck.check("matmul", rounded_once(torch.matmul), **QUICK)} == {
        "pass"
    }
    failed = [r.id for r in failure_of("matmul", misreading, **QUICK).results if r.fails()]
    assert "function:parity:matmul:float32:m=5,k=19,n=7,mixed=true" in failed
    assert all("mixed=true" in result_id for result_id in failed)


def test_invalid_calls_must_raise(failure_of, findings_of):
    def lenient(x, dim):
        return x.softmax(dim % x.ndim if x.ndim else 0)

    assert opcheck.check("softmax", lenient, **QUICK)
    assert opcheck.check("softmax", F.softmax, checks=["parity", "invalid"], **QUICK)
    failure = failure_of("softmax", lenient, checks="invalid", **QUICK)
    assert findings_of(failure) == {("forward", "accepted")}


def test_imprecise_fails_only_when_strict(failure_of):
    def kernel(x):
        return x.tanh() * (1 + 2**-19)

    assert "imprecise" in {result.status for result in opcheck.check("tanh", kernel, **QUICK)}
    assert "IMPRECISE" in str(failure_of("tanh", kernel, strict=True, **QUICK))


def test_a_hopeless_kernel_is_not_run_to_the_end(failure_of):
    failure = failure_of("exp", torch.sin, dtypes="float32")
    failed = [result for result in failure.results if result.fails()]
    assert sum(result.check == "parity" for result in failed) <= 30
    assert len(failed) <= 45
    assert {"modes", "memory"} <= {result.check for result in failed}
    assert any("float32 cases" in key for key in failure.results.not_run)


def test_precision_is_read_from_the_flags_and_they_are_left_alone(matmul_flag):
    matmul_flag("fp32_precision", "tf32")
    assert flags.read_precision("cuda", "products", "float32") == opcheck.Precision(
        matmul_input="tf32"
    )
    assert flags.read_precision("cuda", "pointwise", "float32") == opcheck.Precision()
    assert flags.read_precision("cuda", "products", "float16").partial_sums == "float16"
    assert flags.read_precision("cpu", "products", "float32") == opcheck.Precision()
    opcheck.check("relu", torch.relu, **QUICK)
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.parametrize(
    ("op", "options", "words"),
    [
        ("layernorm", {}, "Nearest: layer_norm"),
        ("conv*", {}, "unknown op"),
        (torch.relu, {}, "the op's name and then the function"),
        ("relu", {"dtypes": ["fp16"]}, "unknown dtype 'fp16'"),
        ("relu", {"dtypes": []}, "dtypes= is empty"),
        ("exp", {"dtypes": ["float32", "int32"]}, "no selected op has cases in int32"),
        ("relu", {"level": "standrd"}, "Nearest: standard"),
        ("relu", {"checks": ["party"]}, "Nearest: parity"),
        ("relu", {"device": "cuda:99"}, "cannot check on cuda:99"),
        ("relu", {"device": "gpu"}, "not a PyTorch device"),
        ("relu", {"precision": "tf32"}, "opcheck.Precision(matmul_input='tf32')"),
        ("relu", {"where": 3}, "where= takes"),
        ("relu", {"seed": -1}, "seed"),
        ("relu", {"known": "absent.toml"}, "cannot read known issues"),
    ],
)
def test_bad_arguments_are_refused(op, options, words):
    with pytest.raises(opcheck.UsageError, match=re.escape(words)):
        opcheck.check(op, torch.relu, **options)


def test_a_mistyped_precision_is_refused():
    with pytest.raises(opcheck.UsageError, match="Nearest: float16"):
        opcheck.Precision(accumulator="flot16")


@pytest.mark.filterwarnings("error:grad and param do not obey")
@pytest.mark.parametrize("layout", ["transposed", "channels_last", "stepped"])
def test_gradients_are_added_into_the_layout_that_autograd_would_give_them(layout, request):
    torch.set_warn_always(True)  # or it warns once in a process
    request.addfinalizer(partial(torch.set_warn_always, False))
    x = torch.linspace(-2, 2, 120).view(2, 3, 4, 5)
    views = {"transposed": x.mT, "stepped": x.mT[..., ::2]}
    x = views.get(layout, x.to(memory_format=torch.channels_last)).requires_grad_()
    results = opcheck.compare(torch.tanh, torch.tanh, x, checks="modes", where="*=accumulate")
    assert {result.status for result in results} == {"pass"}


def test_none_stands_only_for_an_output_that_was_not_asked_for(failure_of):
    def kernel(*args, **kwargs):
        return KERNELS["gated_delta_rule"](*args, **kwargs | {"output_final_state": False}), None

    options = {"dtypes": "float32", "checks": "parity"}
    usual = "gated_delta_rule:float32:batch=3,length=7,key_dim=8,value_dim=5"
    assert opcheck.check("gated_delta_rule", kernel, where=f"{usual},state=none", **options)
    failure = failure_of("gated_delta_rule", kernel, where=usual, **options)
    assert "returned 1 tensors, wanted 2: output, final_state" in str(failure)
