"""A kernel that the user compiled runs compiled in every case, or the call fails."""

import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch._dynamo import config
from torch.utils.flop_counter import FlopCounterMode

import opcheck
from opcheck.backends.torch import TorchBackend
from tests.support.faulty_compiler import Compiler, compiled, tanh
from tests.support.tensors import normal

QUICK = {"level": "quick", "checks": "parity", "gradients": False}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def through_compare(kernel):
    options = QUICK | {"level": "standard", "where": lambda case: case.params["n"] < 34}
    return opcheck.compare(kernel, tanh, normal(5), sizes={"n": 5}, **options)


def through_a_plain_function(kernel):
    return through_compare(lambda x: kernel(x).clone())


def through_check(kernel):
    return opcheck.check("tanh", kernel, dtypes="float32", **QUICK)


class Prefixes(nn.Module):
    def forward(self, x):
        return [x[:n].tanh() for n in range(2, 14)]


def through_a_models_kernels(kernel):
    return opcheck.check_model(Prefixes(), normal(14), kernels={"tanh": kernel}, gradients=False)


def through_a_backend(kernel):
    class Acme(TorchBackend):
        name, ops = "acme", {"tanh": kernel}

    return opcheck.check_model(Prefixes(), normal(14), backend=Acme, gradients=False)


def settings():
    names = "recompile_limit accumulated_recompile_limit suppress_errors disable"
    own = [getattr(config, name) for name in [*names.split(), "fail_on_recompile_limit_hit"]]
    return own, torch._functorch.config.donated_buffer, torch._dynamo.eval_frame._stance.stance


@pytest.mark.parametrize(
    "way",
    [
        through_compare,
        through_a_plain_function,
        through_check,
        through_a_models_kernels,
        through_a_backend,
    ],
)
def test_a_fault_past_the_eighth_recompile_is_found(way):
    before = settings()
    assert way(compiled())
    with pytest.raises(opcheck.CheckFailed, match="output"):
        way(compiled(wrong_from=9))
    assert settings() == before


@pytest.mark.parametrize(
    "setting",
    [
        lambda: config.patch(accumulated_recompile_limit=0),
        lambda: config.patch(recompile_limit=0),
        lambda: config.patch(disable=True),
        lambda: torch.compiler.set_stance("force_eager"),
        lambda: torch.compiler.set_stance("eager_on_recompile"),
        lambda: torch.compiler.set_stance("default", force_backend="eager"),
    ],
)
def test_the_callers_settings_hide_no_fault_and_come_back(setting, compare_failure):
    with setting():
        before = settings()
        assert opcheck.compare(compiled(), tanh, normal(5), **QUICK)
        compare_failure(compiled(wrong_from=0), tanh, normal(5), **QUICK)
        assert settings() == before


def test_a_compiler_that_raises_fails_though_errors_are_suppressed(compare_failure):
    def broken(graph, inputs):
        raise ValueError("no code for this")

    with config.patch(suppress_errors=True):
        failure = compare_failure(torch.compile(tanh, backend=broken), tanh, normal(5), **QUICK)
    assert "no code for this" in str(failure)


@pytest.mark.parametrize("cause", ["limit", "mode"])
def test_a_frame_that_dynamo_had_given_up_on_is_compiled_again(cause, compare_failure):
    compiler = Compiler(wrong_from=0)
    kernel = torch.compile(tanh, backend=compiler, dynamic=False)
    with config.patch(recompile_limit=0) if cause == "limit" else FlopCounterMode(display=False):
        kernel(torch.ones(3))
    assert compiler.runs == 0
    compare_failure(kernel, tanh, normal(5), **QUICK)


def test_a_declined_case_leaves_the_later_ones_compiled(compare_failure):
    def picky(x):
        if x.dtype is torch.float64:
            raise NotImplementedError
        return x.tanh()

    options = QUICK | {"dtypes": ["float64", "float32"]}
    failure = compare_failure(compiled(0, picky), tanh, normal(5), **options)
    assert {r.status for r in failure.results if r.dtype == "float32"} == {"fail"}


def test_a_kernel_that_dynamo_cannot_trace_fails_and_a_graph_break_does_not(compare_failure):
    def in_a_loop(x):
        for _ in range(1):
            torch._dynamo.graph_break()
        return x.tanh()

    def resumed(x):
        torch._dynamo.graph_break()
        return x.tanh()

    assert opcheck.compare(compiled(function=resumed), tanh, normal(5), **QUICK)
    assert opcheck.compare(compiled(function=lambda x: x), torch.clone, normal(5), **QUICK)
    failure = compare_failure(compiled(function=in_a_loop), tanh, normal(5), **QUICK)
    assert "ran eagerly: Dynamo gave up on in_a_loop" in str(failure)


def test_a_dispatch_mode_that_makes_dynamo_skip_fails_the_call(compare_failure):
    kernel = compiled()

    def counted(x):
        with FlopCounterMode(display=False):
            return kernel(x)

    assert "TorchDispatchMode is active" in str(compare_failure(counted, tanh, normal(5), **QUICK))


def test_every_check_runs_the_compiled_code_beside_a_compiled_reference():
    compiler, calls = Compiler(), []
    inner = torch.compile(tanh, backend=compiler)

    def kernel(x):
        calls.append(torch._dynamo.eval_frame._stance.stance)
        return inner(x)

    results = opcheck.compare(kernel, compiled(wrong_from=0), normal(4, 6), level="quick")
    assert compiler.runs == calls.count("default") >= len(results)


@pytest.mark.parametrize("way", [through_compare, through_check, through_a_backend])
def test_the_callers_own_recompiles_are_not_used_up(way):
    compiler = Compiler()
    kernel = torch.compile(tanh, backend=compiler, dynamic=False)
    way(kernel)
    before = compiler.runs
    kernel(torch.ones(2, 3, 5, 7))
    assert compiler.runs == before + 1


def test_a_compiled_module_is_matched_by_its_own_names():
    for wrong_from, outcome in [
        (sys.maxsize, nullcontext()),
        (0, pytest.raises(opcheck.CheckFailed, match=r"grad\.weight")),
    ]:
        kernel = compiled(wrong_from, nn.Sequential(nn.LayerNorm(6))[0])
        with outcome:
            opcheck.compare(kernel, nn.LayerNorm(6), normal(4, 6), level="quick", checks="parity")


def test_inductor_passes_the_gradient_modes_after_the_caller_has_trained_with_it():
    def function(x):
        return (x @ x).tanh() @ x

    # Scalar, as in test_compiled.py: a process keeps the vector unit that Inductor first finds.
    options = {"compile_threads": 1, "cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
    kernel, x = torch.compile(function, options=options), normal(4, 4)
    kernel(x).sum().backward()
    results = opcheck.compare(kernel, function, x, checks="modes", where="*:gradients=write")
    assert [result.status for result in results] == ["pass"]


def test_dynamo_is_loaded_only_by_a_kernel_and_is_watched_from_then_on():
    program = """if True:
        import functools, sys, pytest, torch, opcheck
        options = dict(dtypes="float32", level="quick", checks="parity", where="*rows=33,*")
        opcheck.check("tanh", torch.tanh, **options)
        assert "torch._dynamo" not in sys.modules

        @functools.cache
        def build():
            import torch._dynamo
            torch._dynamo.config.suppress_errors = True
            return torch.compile(lambda x: x.tanh(), backend=lambda *_: 1 / 0)

        with pytest.raises(opcheck.CheckFailed, match="ZeroDivisionError") as raised:
            opcheck.check("tanh", lambda x: build()(x), **options)
        assert raised.value.results[0].status == "fail"
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
