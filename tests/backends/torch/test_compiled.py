"""The backend torch-compile. Few of these tests wait for a C++ compiler."""

import gc
import weakref

import pytest
import torch
from torch._dynamo import config as dynamo
from torch._functorch import config as functorch
from torch._inductor import config as inductor

import opcheck
from opcheck.backends.torch.compiled import TorchCompile
from opcheck.backends.torch.inductor import NOT_COMPILED, Compiled
from opcheck.backends.torch.kernels import TRACEABLE
from opcheck.core.options import Options
from opcheck.runner.child import describe
from opcheck.runner.execution import run_cases
from opcheck.runner.handles import BackendHandle
from opcheck.runner.plan import make_plan


@pytest.fixture
def backend(monkeypatch):
    """On the CPU, and in scalar code, for which Inductor need not probe the compiler."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    scalar = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
    with inductor.patch(scalar), functorch.patch(donated_buffer=False):
        yield TorchCompile()


@pytest.fixture
def graphs(monkeypatch):
    """Stands in for Inductor, and holds each graph that it is given."""
    given = []
    monkeypatch.setattr(torch._inductor, "compile", lambda g, *_: given.append(g) or g.forward)
    return given


def results_of(backend, op, *checks):
    plan = make_plan(Options(ops=[op], dtypes=["float32"], checks=checks or ["parity"], sample=1))
    handle = BackendHandle(describe(backend), backend, [], lambda *_: "")
    return list(run_cases(plan.list_cases(plan.items[0], plan.checks), [handle], plan))


def doubled(x):
    return [2 * x]


@pytest.mark.long
def test_an_op_passes_and_a_fault_planted_in_inductor_fails(backend):
    results = results_of(backend, "relu", "parity", "modes", "second", "memory")
    statuses = {result.check: result.status for result in results}
    assert statuses == dict.fromkeys(("parity", "modes", "memory"), "pass") | {
        "second": "unsupported"
    }
    with inductor.patch({"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"}):
        [result] = results_of(TorchCompile(), "relu")
    assert (result.status, result.findings[0].symptom) == ("fail", "value")


def test_a_block_passes(backend):
    [result] = results_of(backend, "block_graphs_swish")
    assert result.status == "pass"


def test_a_pass_with_no_generated_kernel_says_so(backend, capsys):
    [result] = results_of(backend, "matmul")
    assert result.status == "pass"
    assert "generated no kernel" in capsys.readouterr().out


def test_a_crash_of_the_compiler_fails_even_if_errors_are_suppressed(backend, monkeypatch):
    monkeypatch.setattr(torch._inductor, "compile", lambda *_: 1 / 0)
    with dynamo.patch(suppress_errors=True):
        [result] = results_of(backend, "relu")
    assert result.status == "fail"
    assert "ZeroDivisionError" in result.findings[0].text


@pytest.mark.parametrize("stance", ["force_eager", "eager_on_recompile"])
def test_a_fallback_to_eager_fails(backend, graphs, stance):
    def compile_under_stance(program):
        return torch.compiler.set_stance(stance)(Compiled(program, "cpu").__call__)

    with torch.compiler.set_stance(stance):  # the caller's is set aside
        [result] = results_of(backend, "relu")
    assert (result.status, len(graphs)) == ("pass", 1)
    backend = TorchCompile()
    backend.compile = compile_under_stance
    [result] = results_of(backend, "relu")
    assert result.status == "fail"
    assert NOT_COMPILED in result.findings[0].text


def test_a_fallback_after_a_compiled_call_is_seen(graphs):
    compiled = Compiled(doubled, "cpu")
    assert compiled(torch.ones(1)) == [2]
    with torch.compiler.set_stance("eager_on_recompile"):
        assert compiled(torch.ones(1)) == [2]
        with pytest.raises(RuntimeError, match="did not run through Inductor"):
            compiled(torch.ones(2))


def test_another_compiler_is_seen(graphs):
    stance = torch.compiler.set_stance("default", force_backend="eager")
    with stance, pytest.raises(RuntimeError, match="did not run through Inductor"):
        Compiled(doubled, "cpu")(torch.ones(1))


def test_each_shape_is_compiled_once_past_the_recompile_limit(graphs):
    compiled, sizes = Compiled(doubled, "cpu"), range(1, dynamo.recompile_limit + 3)
    assert [compiled(torch.ones(n))[0].sum() for n in [*sizes] * 2] == [2 * n for n in sizes] * 2
    assert len(graphs) == len(sizes)


def test_later_cases_meet_what_earlier_ones_compiled(backend, graphs):
    for _ in range(2):
        assert results_of(backend, "softmax")[0].status == "pass"
    assert len(graphs) == 1


def test_a_program_that_returns_its_input_counts_as_compiled(graphs):
    assert Compiled(lambda x: [x], "cpu")(torch.ones(1)) == [1]


def test_a_dropped_program_frees_its_graphs(graphs):
    Compiled(doubled, "cpu")(torch.ones(1))
    graph = weakref.ref(graphs.pop())
    for _ in range(3):
        gc.collect()
    assert graph() is None


def declining(x):
    raise NotImplementedError("no such case")


def refusing(x):
    raise ValueError("a bad shape")


@pytest.mark.parametrize(
    ("kernel", "status", "text"),
    [
        (lambda x: x if x.sum() > 0 else -x, "unsupported", "Dynamo cannot trace it: Data-dep"),
        (declining, "unsupported", "no such case"),
        (refusing, "fail", "ValueError: a bad shape"),
    ],
)
def test_what_cannot_be_traced_is_told_from_what_raises(backend, graphs, kernel, status, text):
    backend.ops = {"neg": kernel}
    [result] = results_of(backend, "neg")
    assert result.status == status
    assert text in (result.findings[0].text if result.findings else result.note)


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("CXX", "no-such-compiler", "C++ compiler no-such-compiler"),
        ("TORCHDYNAMO_DISABLE", "1", "TORCHDYNAMO_DISABLE=1"),
        ("TORCH_COMPILE_DISABLE", "1", "TORCH_COMPILE_DISABLE=1"),
    ],
)
def test_it_says_what_keeps_it_from_compiling(backend, monkeypatch, name, value, reason):
    assert backend.missing() is None
    monkeypatch.setenv(name, value)
    assert reason in backend.missing()


@pytest.mark.parametrize("op", ["rnn_tanh", "rnn_relu", "gru", "lstm"])
def test_unrolled_layers_are_right(op):
    checks = ["parity", "invalid", "random"]
    results = opcheck.check(op, TRACEABLE[op], dtypes="float64", level="quick", checks=checks)
    assert sum(result.status == "pass" for result in results) > 0.8 * len(results)
