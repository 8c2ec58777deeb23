"""Green means checked: each way to pass unjudged, beside a sound twin that stays green."""

import os
import re
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import opcheck
from benchmarks.kernels.parts import rounded_once
from opcheck.backends.torch.kernels import KERNELS
from opcheck.core.coverage import Request, measure_coverage
from opcheck.core.result import Result
from tests.support.results import result

QUICK = {"level": "quick", "dtypes": "float32"}


def refusal_of(*arguments, **options):
    with pytest.raises(opcheck.CheckFailed) as raised:
        opcheck.compare(*arguments, **options)
    return str(raised.value)


class ForwardOnlyTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.tanh()


def declining(condition, kernel):
    def call(x, *rest, **options):
        if condition(x):
            raise NotImplementedError("not this one")
        return kernel(x, *rest, **options)

    return call


def attention(q, k, v, mask):
    return torch.softmax(q @ k.mT + mask, -1).nan_to_num(0) @ v


def stable_attention(q, k, v, mask):
    is_live = mask.isfinite().any(-1, keepdim=True)
    return (torch.softmax(q @ k.mT + mask.where(is_live, 0), -1) * is_live) @ v


@pytest.fixture
def masked_row():
    generator, mask = torch.Generator().manual_seed(0), torch.zeros(5, 7)
    mask[2] = -torch.inf
    return *(torch.randn(n, 8, generator=generator, requires_grad=True) for n in (5, 7, 7)), mask


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None if ctx.factor is None else grad * ctx.factor, None


@pytest.mark.parametrize("factor", [0, None, -1000])
def test_a_gradient_that_the_reference_gives_as_nan_is_not_green(masked_row, factor):
    def kernel(q, k, v, mask):
        return stable_attention(q, ScaleGradient.apply(k, factor), v, mask)

    text = refusal_of(kernel, attention, *masked_row, checks="parity")
    assert (
        "not checked: grad.q, grad.k of compare_kernel in float32: the reference gives NaN" in text
    )
    assert "masks a row before its softmax" in text
    assert "FAIL" in refusal_of(kernel, stable_attention, *masked_row, checks="parity")


def test_a_reference_with_a_finite_gradient_judges_the_masked_row(masked_row):
    results = opcheck.compare(stable_attention, stable_attention, *masked_row, checks="parity")
    assert set(results[0].judged) == {"output", "grad.q", "grad.k", "grad.v"}


def test_a_function_with_no_backward_pass_needs_gradients_false(failure_of):
    text = str(failure_of("tanh", ForwardOnlyTanh.apply, **QUICK))
    assert "not checked: grad.input of tanh in float32: the backward pass never ran" in text
    assert "pass gradients=False" in text
    assert opcheck.check("tanh", ForwardOnlyTanh.apply, gradients=False, **QUICK)


def test_compare_needs_a_backward_pass_for_inputs_that_require_a_gradient():
    x = torch.linspace(-2, 2, 24).view(4, 6).requires_grad_()
    assert "pass gradients=False" in refusal_of(ForwardOnlyTanh.apply, torch.tanh, x)
    assert opcheck.compare(ForwardOnlyTanh.apply, torch.tanh, x, gradients=False)
    assert opcheck.compare(ForwardOnlyTanh.apply, torch.tanh, x.detach())


def test_a_numpy_function_needs_a_backward_pass_unless_its_op_has_no_gradient(failure_of):
    assert "gradients=False" in str(failure_of("neg", np.negative, arrays="numpy", **QUICK))
    assert opcheck.check("neg", np.negative, arrays="numpy", gradients=False, **QUICK)
    assert opcheck.check("logical_not", np.logical_not, arrays="numpy", **QUICK)


def test_declining_every_input_that_requires_a_gradient_is_not_green(failure_of):
    kernel = declining(lambda x: x.requires_grad, torch.tanh)
    assert "grad.input of tanh" in str(failure_of("tanh", kernel, **QUICK))


def test_a_dtype_that_is_declined_fails_if_it_is_named_and_is_listed_if_not(failure_of):
    kernel = declining(lambda x: x.dtype == torch.float16, torch.tanh)
    text = str(failure_of("tanh", kernel, level="quick", dtypes=["float16", "float32"]))
    assert "not checked: tanh in float16: NotImplementedError: not this one" in text
    assert "leave it out of dtypes=" in text
    assert "tanh in float16" in repr(opcheck.check("tanh", kernel, level="quick"))


def test_compare_fails_a_named_dtype_that_is_declined():
    kernel, x = declining(lambda x: x.dtype == torch.float16, torch.tanh), torch.linspace(-2, 2, 9)
    assert "in float16" in refusal_of(kernel, torch.tanh, x, dtypes=["float32", "float16"])


def test_a_filter_that_leaves_a_named_dtype_no_case_fails(failure_of):
    options = {"level": "quick", "dtypes": ["float16", "float32"]}
    text = str(failure_of("tanh", torch.tanh, where="*float32*", **options))
    assert "tanh in float16: where= leaves no case" in text
    assert opcheck.check("tanh", torch.tanh, where="*rows=*", **options)


def test_zeros_do_not_pass_in_a_dtype_whose_cases_are_all_inconclusive():
    def cancelling(x):
        return (x + 300) - 300

    def zeros_in_bfloat16(x):
        return x * (x.dtype != torch.bfloat16)

    # At `standard`, large values show the zeros to be wrong.
    x = torch.linspace(0.1, 0.9, 12)
    options = {"gradients": False, "checks": "parity", "level": "quick"}
    text = refusal_of(zeros_in_bfloat16, cancelling, x, dtypes=["float32", "bfloat16"], **options)
    assert "output of compare_zeros_in_bfloat16 in bfloat16: the error budget is so wide" in text
    assert opcheck.compare(zeros_in_bfloat16, cancelling, x, dtypes="float32", **options)


@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize("count", [lambda x, dim: x.numel(), lambda x, dim: x.size(dim)])
def test_a_softmax_of_single_elements_is_not_green(gradients, count, failure_of):
    def kernel(x, dim):
        if x.ndim and count(x, dim) != 1:
            raise NotImplementedError
        return x.softmax(dim)

    text = str(failure_of("softmax", kernel, gradients=gradients, **QUICK))
    assert "not checked: output" in text
    assert "declines the cases that could have shown a fault" in text


def test_a_failure_on_an_answer_of_nan_judges_nothing(failure_of):
    def ones(x, dim):
        if x.numel() != 1:
            raise NotImplementedError
        return torch.ones_like(x)

    results = failure_of("softmax", ones, gradients=False, checks="parity", **QUICK).results
    assert any(result.findings for result in results)
    assert not any(result.judged for result in results)


def test_a_kernel_may_decline_long_rows_and_optional_operands():
    def plain_norm(x, shape, weight=None, bias=None, eps=1e-5):
        if weight is not None or bias is not None or x.numel() > 4096:
            raise NotImplementedError
        return torch.nn.functional.layer_norm(x, shape, eps=eps)

    assert opcheck.check("layer_norm", plain_norm, checks="parity", **QUICK)


@pytest.mark.parametrize(
    ("op", "where_not"),
    [
        ("pow", lambda x, exponent: torch.is_tensor(exponent) or not torch.is_tensor(x)),
        ("max_pool1d", lambda *_, return_indices=False, **__: return_indices),
        ("embedding", lambda *_, max_norm=None, sparse=False, **__: max_norm or sparse),
        ("cross_entropy", lambda x, target, *_, **__: target.is_floating_point()),
    ],
)
def test_a_kernel_owes_no_tensor_of_a_form_that_it_declines(op, where_not):
    def kernel(*arguments, **options):
        if where_not(*arguments, **options):
            raise NotImplementedError
        return rounded_once(KERNELS[op])(*arguments, **options)

    results = opcheck.check(op, kernel, checks="parity", **QUICK)
    assert {"pass", "unsupported"} <= {result.status for result in results}


@pytest.mark.parametrize("op", ["zeros_like", "ones_like", "floor"])
def test_an_answer_or_a_gradient_that_is_always_constant_is_no_gap(op):
    assert opcheck.check(op, getattr(torch, op), checks="parity", **QUICK)


def test_inputs_on_which_the_reference_gives_only_zeros_check_nothing():
    x = -torch.linspace(0.1, 0.9, 12)
    assert "gives only zeros or ones" in refusal_of(lambda x: x * 0, lambda x: (x - 99).relu(), x)
    assert "inputs=signed" in refusal_of(lambda x: x * 0, torch.relu, x)
    assert opcheck.compare(torch.relu, torch.relu, x + 0.5)


def test_a_nan_gradient_in_one_sequence_of_a_batch_is_not_green(masked_row):
    q, k, v = (torch.stack([x, -x, 2 * x]).detach().requires_grad_() for x in masked_row[:3])
    mask = torch.stack([masked_row[3], *[torch.zeros(5, 7)] * 2])
    options = {"checks": "parity", "level": "quick", "sizes": {"batch": 3}}
    assert "grad.k" in refusal_of(stable_attention, attention, q, k, v, mask, **options)
    assert opcheck.compare(stable_attention, stable_attention, q, k, v, mask, **options)


def test_a_mask_of_minus_infinity_is_no_undefined_gradient():
    def masked(x, mask):
        return torch.softmax(x + mask, -1), x.masked_fill(mask < 0, -torch.inf).logsumexp(-1)

    x, mask = torch.linspace(-2, 2, 36).view(6, 6), torch.full((6, 6), -torch.inf).triu(1)
    assert opcheck.compare(masked, masked, x, mask, level="quick")


def test_a_path_with_no_backward_pass_is_not_made_up_for_by_another(failure_of):
    def kernel(x):
        return ForwardOnlyTanh.apply(x) if x.numel() > 64 else x.tanh()

    assert "an autograd Function has none" in str(failure_of("tanh", kernel, **QUICK))


def test_compare_fails_a_kernel_that_declines_the_users_own_call():
    x, options = torch.linspace(-2, 2, 66).view(33, 2), {"sizes": {"rows": 33}, "level": "quick"}
    assert "declines" in refusal_of(
        declining(lambda x: len(x) == 33, torch.tanh), torch.tanh, x, gradients=False, **options
    )
    assert opcheck.compare(declining(lambda x: len(x) > 33, torch.tanh), torch.tanh, x, **options)


def test_a_gradient_that_an_input_of_zeros_makes_zero_is_not_green():
    def lora(x, down, up):
        return x + x @ down @ up

    def kernel(x, down, up):
        return lora(x, ScaleGradient.apply(down, -100), up)

    def inputs(scale):
        x, down = torch.linspace(-2, 2, 30).view(5, 6), torch.linspace(-1, 2, 12).view(6, 2)
        return [each.requires_grad_() for each in (x, down, down.T.detach() * scale)]

    text = refusal_of(kernel, lora, *inputs(0), level="quick")
    assert "grad.down of compare_kernel in float32: an input is all zeros" in text
    assert opcheck.compare(lora, lora, *inputs(1), level="quick")


def test_a_check_that_is_named_must_reach_a_verdict():
    def kernel(**options):
        return opcheck.check("neg", torch.neg, backward=lambda g, x: -g, **QUICK, **options)

    assert "second" in kernel().not_run
    with pytest.raises(opcheck.CheckFailed, match="not checked: the check second of neg"):
        kernel(checks=["parity", "second"])


@pytest.mark.parametrize("stage", ["forward", "backward", "neither"])
def test_a_toggle_that_is_named_must_be_taken_with_gradients(stage, failure_of):
    def negate(x, at):
        if stage == at and os.environ.get("ACME_FAST"):
            raise NotImplementedError("no fast path")
        return -x

    toggles = [opcheck.Toggle("ACME_FAST", ["1"], fresh=False)]
    options = {"toggles": toggles, "checks": ["parity", "toggles"], **QUICK}
    options["backward"] = lambda grad, x: negate(grad, "backward")
    if stage == "neither":
        assert opcheck.check("neg", lambda x: negate(x, "forward"), **options)
    else:
        text = str(failure_of("neg", lambda x: negate(x, "forward"), **options))
        assert "not checked: the toggle ACME_FAST=1 of neg: NotImplementedError" in text


def test_a_known_exception_judges_nothing(tmp_path, failure_of):
    def raising(x):
        raise RuntimeError("no")

    known = tmp_path / "known.toml"
    known.write_text(
        'format = 1\n[[issue]]\nname = "a"\nops = "neg"\nsymptoms = "exception"\nreason = "r"\n'
    )
    failure = failure_of("neg", raising, known=known, checks="parity", **QUICK)
    assert "neg" in str(failure)
    assert not any(result.judged for result in failure.results)


@pytest.mark.parametrize("check", ["modes", "second"])
def test_without_parity_a_gradient_that_the_reference_gives_as_nan_is_not_green(masked_row, check):
    options = {"checks": check, "level": "quick"}
    text = refusal_of(stable_attention, attention, *masked_row, **options)
    assert re.search(r"not checked: .*grad\.k.* in float32: the reference gives NaN", text)
    assert opcheck.compare(stable_attention, stable_attention, *masked_row, **options)


@pytest.mark.parametrize("check", ["modes", "second"])
def test_without_parity_a_backward_pass_is_asked_of_every_path(check, failure_of):
    def kernel(x):
        return ForwardOnlyTanh.apply(x) if x.numel() > 64 else x.tanh()

    options = {"checks": check, "dtypes": "float32"}
    text = str(failure_of("tanh", kernel, **options))
    assert re.search("not checked: grad.input.* the backward pass never ran", text)
    assert opcheck.check("tanh", torch.tanh, checks=check, **QUICK)


@pytest.mark.parametrize("whole", [None, "float64"])
def test_a_filter_that_leaves_parity_no_case_still_asks_for_the_gradients(whole, failure_of):
    def kernel(x):
        is_forward_only = x.numel() > 64 and x.dtype == torch.float32
        return ForwardOnlyTanh.apply(x) if is_forward_only else x.tanh()

    def where(case):
        return case.dtype == whole or case.gradients == "accumulate"

    dtypes = ["float32", whole] if whole else "float32"
    options = {"checks": ["parity", "modes"], "dtypes": dtypes, "where": where}
    text = str(failure_of("tanh", kernel, **options))
    assert "not checked: grad.input of tanh in float32: the backward pass never ran" in text
    assert "parity in float32" in opcheck.check("tanh", torch.tanh, **options).not_run


def test_a_filter_that_leaves_parity_no_case_does_not_hide_a_nan_gradient(masked_row):
    options = {"where": "*gradients=accumulate*", "level": "quick"}
    assert "the reference gives NaN" in refusal_of(
        stable_attention, attention, *masked_row, **options
    )
    assert opcheck.compare(stable_attention, stable_attention, *masked_row, **options)


@pytest.mark.parametrize("backward", ["{'neg': lambda g, x: -g}", "{}"])
def test_declining_second_derivatives_is_told_from_having_no_backward_pass(
    command, numpy_backend, backward
):
    source = numpy_backend("{'neg': np.negative}", f"backward = {backward}")
    options = ("--op", "neg", "--dtype", "float32", "--check", "second")
    done = command("opcheck", "run", "-n", "0", "-b", source, *options)
    assert done.statuses == {"unsupported"}
    assert ("the backward pass never ran" in done.output) == (backward == "{}")


_NO_GRADIENT = {
    "no method": ForwardOnlyTanh.apply,
    "detached": lambda x: x.detach().tanh(),
    "declining": declining(lambda x: x.requires_grad, torch.tanh),
}


@pytest.mark.parametrize("kernel", _NO_GRADIENT)
@pytest.mark.parametrize("check", ["memory", "determinism", "toggles"])
def test_any_check_alone_asks_for_a_backward_pass(check, kernel, failure_of):
    options = {"checks": check, **QUICK}
    failure = failure_of("tanh", _NO_GRADIENT[kernel], **options)
    assert re.search("gradients=False|nothing was checked", str(failure))
    assert opcheck.check("tanh", _NO_GRADIENT[kernel], gradients=False, **options)
    assert opcheck.check("tanh", torch.tanh, **options)[0].judged == ("grad.input",)


@pytest.mark.parametrize("large", [0, 2**18])
def test_a_check_alone_asks_for_each_gradient_that_is_not_always_zero(large, monkeypatch):
    monkeypatch.setattr("opcheck.api.torch.dry_runs.LARGE_ELEMENTS", large)
    x, options = torch.linspace(-2, 2, 12).requires_grad_(), {"checks": "determinism"}
    y = x.detach().flip(0).requires_grad_()
    text = refusal_of(lambda x, y: x * y.detach(), lambda x, y: x * y, x, y, **options)
    assert re.search(r"not checked: grad.y .* never ran \(the kernel gives no gradient\)", text)
    assert opcheck.compare(lambda x: x.detach().floor(), torch.floor, x, **options)


def test_a_filter_that_leaves_only_memory_cases_asks_for_a_backward_pass(failure_of):
    text = str(failure_of("tanh", ForwardOnlyTanh.apply, where="*=held", **QUICK))
    assert "not checked: grad.input of tanh in float32: the backward pass never ran" in text


def test_other_checks_do_not_make_up_for_what_modes_leave_unjudged(masked_row):
    options = {"checks": ["modes", "determinism"], "level": "quick"}
    assert "gives NaN" in refusal_of(stable_attention, attention, *masked_row, **options)


def test_without_parity_a_kernel_of_constants_is_not_green():
    x = -torch.linspace(0.1, 0.9, 12).requires_grad_()
    options = {"checks": "second", "level": "quick"}
    assert "only zeros or ones" in refusal_of(lambda x: x * 0, torch.relu, x, **options)


def test_the_users_own_call_is_known_by_its_id_and_not_by_its_place():
    declined = result("unsupported", case="n=3", unjudged={"output": "declined"})
    results = list(map(Result.from_json, [result("pass", judged=["output"]), declined]))
    assert not measure_coverage(results, Request(own_cases=["neg:float32:n=4"])).unjudged
    [shortfall] = measure_coverage(results, Request(own_cases=["neg:float32:n=3"])).unjudged
    assert shortfall.subject == "output of neg in float32"


@pytest.mark.parametrize("check", ["modes", "memory"])
@pytest.mark.parametrize(("declared", "status"), [("[]", 1), ("['abs']", 0)])
def test_a_check_asks_for_the_gradient_of_each_op_on_offer(
    command, numpy_backend, check, declared, status
):
    body = f"backward = {{'neg': lambda g, x: -g}}\nforward_only = {declared}"
    source = numpy_backend("{'neg': np.negative, 'abs': np.abs}", body)
    options = ("--op", "[na][eb][gs]", "--dtype", "float32", "--check", check)
    done = command("opcheck", "run", "-n", "0", "-b", source, *options)
    assert done.status == status
    assert ("not checked: grad.input of abs in float32" in done.output) == bool(status)


def run(command, *arguments):
    return command("opcheck", "run", "-n", "0", "--check", "parity", *arguments)


def test_a_forward_only_backend_must_say_so(command, numpy_backend):
    done = run(command, "-b", numpy_backend("{'neg': np.negative}"), "--op", "neg")
    assert done.status == 1
    assert "not checked: grad.input of neg in float64, float32, float16, bfloat16" in done.output
    assert "`forward_only`" in done.output
    assert done.page.count('<td class="inconclusive') == 4
    source = numpy_backend("{'neg': np.negative}", "forward_only = ['neg']")
    done = run(command, "-b", source, "--op", "neg")
    assert done.status == 0
    assert "Left out on own: grad.input of neg" in done.output
    assert '<td class="inconclusive' not in done.page


@pytest.mark.long
@pytest.mark.parametrize(("kernel", "status"), [("-x.detach()", 0), ("x.detach().clone()", 1)])
def test_the_outputs_of_a_forward_only_op_are_still_judged(command, backend_file, kernel, status):
    source = backend_file(f"{{'neg': lambda x: {kernel}}}", "forward_only = ['n*']")
    done = command("opcheck", "run", "-n", "0", "-b", source, "--op", "neg", "--dtype", "float32")
    assert done.status == status
    assert {f["tensor"] for r in done.results for f in r.get("findings", ())} <= {"output"}


def test_a_named_op_that_the_backend_lacks_fails_in_every_output(command, signs_backend, cli):
    source = signs_backend("{'neg': np.negative}")
    done = run(command, "-b", source, "--op", "softmax", "--op", "neg")
    assert done.status == 1
    folder = done.folder / "reports"
    for text in (done.output, done.page, (folder / "summary.md").read_text()):
        assert "not checked: softmax: the backend does not list this op" in text
    verdict = ElementTree.parse(folder / "junit.xml").find(".//testcase[@name='verdict']/failure")
    assert "not checked on own: softmax" in verdict.get("message")
    assert cli("report", folder, "--out", done.folder / "again")[0] == 1


def test_a_glob_asks_for_the_ops_on_offer_and_for_at_least_one(command, signs_backend):
    source = signs_backend("{'neg': np.negative}")
    done = run(command, "-b", source, "--op", "ne*")
    assert done.status == 0
    assert "Left out on own: ne" in done.output
    done = run(command, "-b", source, "--op", "ne*", "--op", "softs*")
    assert done.status == 1
    assert "not checked: softs*" in done.output


@pytest.mark.parametrize(
    ("declared", "ops", "status"),
    [
        ("{}", "[na][eb][gs]", 1),
        ("{'a*': ['float16']}", "[na][eb][gs]", 0),
        ("{'a*': ['float16']}", "abs", 1),
    ],
)
def test_a_named_dtype_is_asked_of_each_op_on_offer(command, signs_backend, declared, ops, status):
    no_half = "lambda x: np.abs(x) if x.dtype != 'float16' else exec('raise NotImplementedError')"
    kernels = f"{{'neg': np.negative, 'abs': {no_half}}}"
    source = signs_backend(kernels, f"missing_dtypes = {declared}")
    done = run(command, "-b", source, "--op", ops, "--dtype", "float16", "--dtype", "float32")
    assert done.status == status
    assert "abs in float16" in done.output.splitlines()[-1]


def test_a_shard_fails_on_a_gradient_that_it_never_judged(command, numpy_backend):
    source = numpy_backend("{'neg': np.negative}")
    assert run(command, "-b", source, "--op", "neg", "--shard", "1/1").status == 1


@pytest.mark.parametrize(
    ("cause", "sample", "status"),
    [("zeros-pass", None, 1), ("zeros-pass", 1, 0), ("no-backward", 1, 1)],
)
def test_a_sample_may_miss_the_telling_cases_of_a_tensor(
    tmp_path, cause, sample, status, write_results, cli
):
    unjudged = result("inconclusive", judged=["output"], unjudged={"grad.input": cause})
    path = write_results(tmp_path / "in.jsonl", [unjudged], {"sample": sample})
    found, output = cli("report", path, "--out", tmp_path / "out")
    assert found == status
    assert "grad.input of neg in float32" in output.splitlines()[-1]


def test_a_baseline_that_excuses_a_failure_excuses_nothing_that_went_unjudged(
    tmp_path, write_results, cli
):
    lacking = {"judged": ["output"], "unjudged": {"grad.input": "no-backward"}}
    raising = {"symptom": "exception", "tensor": "forward", "unjudged": {"output": "raised"}}
    for fields, status in ((lacking, 1), (raising, 1), ({"judged": ["output", "grad.input"]}, 0)):
        path = write_results(tmp_path / "in.jsonl", [result("fail", **fields)])
        assert cli("diff", path, path)[0] == status


def test_a_bad_declaration_is_refused(command, numpy_backend):
    for body, words in (
        ("forward_only = 'neg'", "`forward_only` must be a list"),
        ("missing_dtypes = {'neg': ['half']}", "`missing_dtypes` must be a dict of dtypes"),
        ("missing_dtypes = {'nge': ['float16']}", "unknown op in own's `missing_dtypes`"),
    ):
        done = run(command, "-b", numpy_backend("{'neg': np.negative}", body), "--op", "neg")
        assert (done.status, words in done.output) == (2, True)


def test_modes_alone_judge_a_gradient_in_a_dtype_whose_only_drawn_case_is_nan(failure_of):
    options = {"dtypes": "float64", "level": "quick", "checks": "modes"}
    results = opcheck.check("clamp", torch.clamp, **options)
    assert {result.judged for result in results} == {("output", "grad.input"), ()}
    assert failure_of("clamp", lambda *a, **k: torch.clamp(*a, **k).detach(), **options)


@pytest.mark.long
def test_modes_alone_name_a_declined_dtype_and_fail_only_if_it_was_asked_for(command):
    """On a CPU, PyTorch takes CSR operands in bfloat16 only if they store nothing."""
    options = ("opcheck", "run", "-n0", "--op=sparse_dot", "--check=modes")
    run = command(*options)
    assert (run.status, "grad.input of sparse_dot in bfloat16" in run.output) == (0, True)
    run = command(*options, "--dtype=bfloat16")
    assert (run.status != 0, "not checked" in run.output) == (True, True)
