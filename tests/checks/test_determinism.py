"""The check `determinism`. test_planted_faults.py has its faults of order and of seeds."""

import os

import pytest
import torch

import opcheck
from benchmarks.kernels.parts import with_gradient
from opcheck.backends.torch.kernels import KERNELS

OPTIONS = {"checks": "determinism", "dtypes": "float32", "level": "quick"}
RUN = ("opcheck", "run", "--op", "neg", "--dtype", "float32", "--check", "determinism")
# Within any budget, and seldom the same twice.
JITTER = "x * (1 + (torch.rand(x.shape) < 0.5) * 2**-23)"


def jitter(x):
    return x * (1 + (torch.rand(x.shape) < 0.5) * 2**-23)


@pytest.fixture
def deterministic_mode():
    torch._C._set_deterministic_algorithms(True)
    yield
    torch._C._set_deterministic_algorithms(False)


def varying_state(input, mean, variance, **options):
    y = KERNELS["batch_norm"](input, mean, variance, **options)
    if options.get("training") and mean is not None:
        mean.data.copy_(jitter(mean))
    return y


@pytest.mark.parametrize(
    ("op", "kernel", "tensor"),
    [
        ("neg", lambda x: jitter(-x.detach()) + (x.detach() - x), "output"),
        ("neg", with_gradient(torch.neg, jitter), "grad.input"),
        ("batch_norm", varying_state, "running_mean"),
    ],
)
def test_varying_bits_fail_unless_declared(op, kernel, tensor, failure_of, findings_of):
    failure = failure_of(op, kernel, **OPTIONS)
    assert findings_of(failure) == {(tensor, "varies")}
    assert "deterministic=False" in str(failure)
    results = opcheck.check(op, kernel, deterministic=False, **OPTIONS)
    assert {"default": f"varies: {tensor}"} in [result.observed for result in results]
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_declaration_is_void_in_the_callers_deterministic_mode(deterministic_mode, failure_of):
    failure = failure_of("neg", lambda x: jitter(-x), deterministic=False, **OPTIONS)
    assert "in deterministic mode" in str(failure)
    assert torch.are_deterministic_algorithms_enabled()


def test_a_kernel_that_goes_wrong_only_in_deterministic_mode_fails(failure_of):
    def neg(x):
        return -x if not torch.are_deterministic_algorithms_enabled() else x[None].neg().item()

    failure = failure_of("neg", neg, **OPTIONS)
    assert [r.id.rpartition("=")[2] for r in failure.results if r.fails()] == ["deterministic"]


@pytest.mark.long
def test_in_deterministic_mode_a_declared_op_must_repeat_or_refuse(command, backend_file):
    kernel = f"lambda x: -x if torch.are_deterministic_algorithms_enabled() else -{JITTER}"
    refusing = f"lambda x: torch.ones(1).put_(torch.tensor([0]), torch.ones(1)) * -{JITTER}"
    kernels = f"{{'obeys': {kernel}, 'refuses': {refusing}, 'ignores': lambda x: -{JITTER}}}"
    run = command(*RUN, "-b", backend_file(f"{{'neg': {kernels}}}", "nondeterministic = ['n*']"))
    seen = {(r["kernel"], r["status"], r["observed"]["deterministic"][:7]) for r in run.results}
    assert seen == {
        ("obeys", "pass", "repeats"),
        ("refuses", "pass", "refuses"),
        ("ignores", "fail", "varies:"),
    }


def test_bits_that_depend_on_the_process_fail(command, backend_file):
    body = (
        "noise = torch.rand(2**17, generator=torch.Generator().manual_seed(os.getpid())) < 0.5\n"
        "nondeterministic = ['neg/declared']\n"
        "def common_toggles(self): return []"
    )
    kernel = "lambda x: -x * (1 + Acme.noise[: x.numel()].view(x.shape) * 2**-23)"
    kernels = f"{{'own': {kernel}, 'declared': {kernel}, 'twin': torch.neg}}"
    run = command(*RUN, "-b", backend_file(f"{{'neg': {kernels}}}", body))
    failed = [result for result in run.results if result["status"] == "fail"]
    assert {(r["kernel"], r["id"].rpartition("=")[2]) for r in failed} == {("own", "fresh")}
    assert "from process to process" in run.output
    assert "vary: neg (grad.input, output)" in run.output


@pytest.mark.parametrize(("by_size", "seen"), [(False, "invariant"), (True, "not invariant")])
def test_batch_invariance_is_reported_and_never_fails(by_size, seen):
    def softmax(x, dim):
        y = x.double().softmax(dim).float()
        return x.softmax(dim) if by_size and len(x) > 1 else y

    options = OPTIONS | {"level": "standard", "where": "*ordeal=batch"}
    [result] = opcheck.check("softmax", softmax, **options)
    assert (result.status, result.observed) == ("pass", {"batch": seen})
    assert "rows=1," in result.id


def test_what_needs_a_fresh_process_is_listed_as_not_run():
    pids = set()
    results = opcheck.check("neg", lambda x: pids.add(os.getpid()) or -x, **OPTIONS)
    assert (pids, "opcheck run" in results.not_run["fresh processes"]) == ({os.getpid()}, True)
    assert not any("fresh" in result.id for result in results)


@pytest.mark.long
def test_masks_that_repeat_under_a_seed_in_one_process_only_fail(command, backend_file):
    body = (
        "def own(x, p=0.5):\n"
        "    torch.manual_seed(int(torch.randint(2**30, ())) + os.getpid())\n"
        "    return torch.nn.functional.dropout(x, p)\n"
        "ops = {'dropout': {'own': own, 'twin': torch.nn.functional.dropout}}"
    )
    selection = ("--op", "dropout", *RUN[4:], "--level", "standard")
    run = command("opcheck", "run", *selection, "-b", backend_file("{}", body))
    seen = {(r["kernel"], r["id"].rpartition("=")[2], r["status"]) for r in run.results}
    assert {result for result in seen if "seeded" in result[1]} == {
        ("own", "seeded", "pass"),
        ("own", "seeded_fresh", "fail"),
        ("twin", "seeded", "pass"),
        ("twin", "seeded_fresh", "pass"),
    }


def test_a_scan_that_varies_only_on_one_long_vector_fails_at_standard(failure_of):
    def cumsum(x, dim):
        y = x.cumsum(dim)
        is_one_vector = x.numel() >= 2**18 and x.numel() == x.shape[dim]
        return y * (1 + 2**-23 * torch.randint(2, y.shape)) if is_one_vector else y

    failure = failure_of("cumsum", cumsum, dtypes="float32", checks="determinism")
    assert {f.symptom for result in failure.results for f in result.findings} == {"varies"}
