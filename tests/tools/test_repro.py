import ast
import os
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from ruff.__main__ import find_ruff_bin

from opcheck import Toggle, UsageError
from opcheck.backends import NumpyBackend
from opcheck.backends.cupy import CupyBackend
from opcheck.backends.discovery import load
from opcheck.backends.torch import TorchBackend
from opcheck.checks import CHECKS, parity
from opcheck.checks.trial import Trial
from opcheck.core.options import Options
from opcheck.core.result import Finding, Status
from opcheck.core.steps import run_once
from opcheck.runner.child import describe
from opcheck.runner.execution import run_cases
from opcheck.runner.handles import BackendHandle, start_backends
from opcheck.runner.ids import parse_id
from opcheck.runner.plan import make_plan
from opcheck.tools.repro.planning import plan_attempts
from opcheck.tools.repro.rendering import render_drafts
from opcheck.tools.repro.saving import require_writable, write_script
from opcheck.tools.repro.spec import NoScript

PLAN = make_plan(Options())
SMALL = "neg:float32:rows=5,cols=19,gradients=off"
FROM_ROW_257 = """
import torch

def softmax(x, dim):
    y = torch.softmax(x, dim)
    return torch.cat([y[:256], y[256:] * 1.01])
"""


def write(source, result_id, tmp_path, **options):
    """Write the script of a case that fails, and return what it printed when it was tried."""
    plan = PLAN.with_options(backends=(source,), **options)
    _, _, check, case = parse_id(f"own:{result_id}")
    with start_backends(plan) as [handle]:
        handle = handle.with_toggles_from(case.setting)
        [failure] = run_cases([(check, case)], [handle], plan)
        assert failure.fails()
        printed = write_script(tmp_path / "bug.py", case, failure, handle, plan)
    assert_clean(tmp_path / "bug.py")
    return printed


def plan_here(backend, result_id, symptom="value"):
    """Plan a script for a case's findings, or if it passes, for a symptom in all its tensors."""
    _, kernel, check, case = parse_id(result_id)
    handle = BackendHandle(describe(backend), backend, [], lambda *_: "")
    handle = handle.with_kernel(case.op, kernel) if kernel else handle
    [result] = run_cases([(check, case)], [handle], PLAN)
    assert result.status is not Status.UNSUPPORTED, result.note
    trial = Trial(PLAN.ops[case.op], case, 0)
    outcome = backend.execute(replace(trial.evaluation.call, kernel=kernel, identity=None))
    every = tuple(Finding(name, symptom, "") for name in parity.collect_answer(trial, outcome)[0])
    failure = replace(result, status=Status.IMPRECISE, findings=result.findings or every)
    return next(plan_attempts(case, failure, handle, PLAN))


def run_here(backend, result_id, tmp_path, symptom="value"):
    """Run a case's script in this process, and return its exit status."""
    attempt = plan_here(backend, result_id, symptom)
    draft = render_drafts(attempt.spec, tmp_path, backend)[0]
    assert "import opcheck" not in draft
    assert "from opcheck" not in draft
    (tmp_path / "bug.py").write_text(draft)
    assert_clean(tmp_path / "bug.py")
    np.savez(tmp_path / "bug.npz", **attempt.collect_data())
    try:
        runpy.run_path(str(tmp_path / "bug.py"))
    except SystemExit as end:
        return end.code
    return 0


def assert_clean(script):
    """Templates escape the linter, so lint what they give. Ids and data may make long lines."""
    options = [f"--config={Path(__file__).parents[2] / 'pyproject.toml'}", "--ignore=E501,I001"]
    ruff = [find_ruff_bin(), "check", "--no-cache", *options, script]
    done = subprocess.run(ruff, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def _own_state(monkeypatch):
    """Undo the variables, paths and flags that a script sets for good."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(sys, "path", list(sys.path))
    with np.errstate():
        yield
    torch.backends.mkldnn.enabled = True
    torch.backends.nnpack.set_flags(True)
    sys.modules.pop("planted", None)


@pytest.fixture
def jax_backend(_own_state):
    jax, backend = pytest.importorskip("jax"), load("jax")
    assert backend.missing() is None
    names = ("jax_enable_x64", "jax_default_matmul_precision", "jax_default_device")
    before = {name: getattr(jax.config, name) for name in names}
    yield backend
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.mark.long
def test_a_fault_from_row_257_on_shrinks_and_its_script_fails_by_itself(
    command, tmp_path, run_standalone
):
    (tmp_path / "mine.py").write_text(FROM_ROW_257)
    (tmp_path / "acme.py").write_text(
        "from mine import softmax\nfrom opcheck.backends.torch import TorchBackend\n"
        "class Acme(TorchBackend):\n    name = 'acme'\n    ops = {'softmax': softmax}\n"
    )
    case = "acme:parity:softmax:float32:rows=1025,length=19,values=broad,input@stepped"
    done = command("opcheck", "repro", case, "-b", "acme.py:Acme", "--shrink", "--script", "bug.py")
    assert done.status == 1, done.output
    assert "FAIL acme:parity:softmax:float32:length=1,rows=257,gradients=off" in done.output
    assert "passes with 256 rows, fails with 257" in done.output
    assert "from mine import softmax" in (tmp_path / "bug.py").read_text()

    faulty = run_standalone(tmp_path / "bug.py", tmp_path)
    assert (faulty.returncode, faulty.stderr) == (1, "")
    assert faulty.stdout.startswith("output: 1 of 257 elements are wrong. At [256, 0]")
    (tmp_path / "mine.py").write_text(FROM_ROW_257.replace(" * 1.01", ""))
    assert run_standalone(tmp_path / "bug.py", tmp_path).returncode == 0


STALE = """
def stale(x, seen={}):
    return seen.setdefault(x.ctypes.data, (-x, x))[0].copy()
"""
SHARED = """
def shared(x, output=np.empty((5, 19), np.float32)):
    return np.negative(x, out=output)
"""
PAST_THE_END = """
def past(x):
    np.lib.stride_tricks.as_strided(x, [x.size + 1], [4])[-1] = 0
    return -x
"""
ONE_BIT = "np.nextafter(-x, np.float32(9))"
FAULTS = {
    "strides": ("lambda x: -x.ravel('K').reshape(x.shape)", f"parity:{SMALL},input@transposed"),
    "dtype": ("lambda x: -x.astype(float)", f"parity:{SMALL}"),
    "no tensor": ("lambda x: None", f"parity:{SMALL}"),
    "exception": ("lambda x: x[7]", f"parity:{SMALL}"),
    "crash": ("lambda x: os.abort()", f"parity:{SMALL}"),
    "crash with no backward pass": ("lambda x: os.abort()", "parity:neg:float32:"),
    "hang": ("lambda x: time.sleep(60)", f"parity:{SMALL}"),
    "toggle": ("lambda x: x if FAST == 'a\\'\"\\\\' else -x", f"toggles:{SMALL},+FAST=a%27%22%5C"),
    "idle toggle": (f"lambda x: {ONE_BIT} if IDLE else -x", f"toggles:{SMALL},+IDLE=1"),
    "repeats": (
        "lambda x: -x + np.float32(time.time() % 1)",
        f"determinism:{SMALL},ordeal=repeats",
    ),
    "processes": ("lambda x: -x + os.getpid()", f"determinism:{SMALL},ordeal=fresh"),
    "stale": ("stale", f"memory:{SMALL},ordeal=after_data"),
    "overwritten": ("shared", f"memory:{SMALL},ordeal=held"),
    "out of bounds": ("past", f"memory:{SMALL},ordeal=guards"),
    "side effect": ("lambda x: np.negative(x, out=x).copy()", f"memory:{SMALL},ordeal=guards"),
    "unwritten": ("lambda x: -x + 0 * np.empty_like(x)", f"memory:{SMALL},ordeal=guards"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_script_shows_the_fault_until_it_is_mended(
    fault, numpy_backend, tmp_path, run_standalone
):
    kernel, result_id = FAULTS[fault]
    before = f"FAST, IDLE = map(os.environ.get, ['FAST', 'IDLE']){STALE}{SHARED}{PAST_THE_END}"
    body = "toggles = [opcheck.Toggle('IDLE', may_change='nothing')]"
    source = numpy_backend(f"{{'neg': {kernel}}}", body, before)
    assert write(source, result_id, tmp_path, timeout=1 if fault == "hang" else None)
    numpy_backend("{'neg': lambda x: -x}", body)
    mended = run_standalone(tmp_path / "bug.py", tmp_path)
    assert (mended.returncode, mended.stdout) == (0, "The fault does not show.\n"), mended.stderr


@pytest.mark.parametrize(
    "mode", ["on", "write", "repeat", "accumulate", "accumulate_without_input"]
)
def test_a_hand_written_backward_pass_is_run(mode, numpy_backend, tmp_path, run_standalone):
    ops, check = "{'mul': lambda a, b: a * b}", "parity" if mode == "on" else "modes"
    source = numpy_backend(ops, "backward = {'mul': lambda g, a, b: (g * b, g * b)}")
    printed = write(source, f"{check}:mul:bfloat16:rows=5,cols=19,gradients={mode}", tmp_path)
    assert printed.startswith("grad.other: ")
    numpy_backend(ops, "backward = {'mul': lambda g, a, b: {'other': g * a}}")
    assert run_standalone(tmp_path / "bug.py", tmp_path).returncode == 0


def test_a_kernel_that_ignores_its_seed_fails_until_it_is_mended(
    numpy_backend, tmp_path, run_standalone
):
    ops = "{'dropout': lambda x, p=0.5, training=True: x * (draw(x.shape) > p) * 2}"
    source = numpy_backend(ops, before="draw = np.random.default_rng().random")
    printed = write(source, "determinism:dropout:float32:gradients=off,ordeal=seeded", tmp_path)
    assert "from run to run" in printed
    numpy_backend(ops, before="draw = np.random.random")
    assert run_standalone(tmp_path / "bug.py", tmp_path).returncode == 0


def test_the_backends_own_hooks_are_kept(numpy_backend, tmp_path):
    hooks = (
        "def setup(self): STATE.append('ready')\n"
        "def switched(self, name, value): return flag(name)\n"
        "def compile(self, program): return lambda *x: [y * len(STATE) for y in program(*x)]\n"
    )
    flag = "import contextlib\nSTATE = []\n@contextlib.contextmanager\ndef flag(name):\n"
    flag += "    STATE.append(name)\n    yield\n    STATE.pop()"
    source = numpy_backend("{'neg': np.negative}", hooks, flag)
    toggles = (Toggle("FAST", fresh=False),)
    printed = write(source, f"toggles:{SMALL},+FAST=1", tmp_path, toggles=toggles)
    assert printed.startswith("output: 95 of 95 elements are wrong")


def test_a_script_keeps_two_operands_in_one_memory(numpy_backend, tmp_path, run_standalone):
    squaring = "{'mul': lambda a, b: a * (a if __import__('numpy').shares_memory(a, b) else b)}"
    case = (
        "parity:mul:float32:rows=4,cols=4,variation=other.in_input,other@transposed,gradients=off"
    )
    assert write(numpy_backend(squaring), case, tmp_path).startswith("output: ")
    numpy_backend("{'mul': lambda a, b: a * b}")
    assert run_standalone(tmp_path / "bug.py", tmp_path).returncode == 0


def test_a_script_that_does_not_show_the_fault_is_not_written(numpy_backend, tmp_path):
    only_here = "lambda x: x if 'opcheck.core.call' in __import__('sys').modules else -x"
    with pytest.raises(NoScript, match="did not show it"):
        write(numpy_backend(f"{{'neg': {only_here}}}"), f"parity:{SMALL}", tmp_path)
    broken_there = "lambda x: x * opcheck.Precision().flush_to_zero"
    with pytest.raises(NoScript, match="AttributeError"):
        write(numpy_backend(f"{{'neg': {broken_there}}}"), f"parity:{SMALL}", tmp_path)
    assert {path.name for path in tmp_path.iterdir()} <= {"own.py", "__pycache__"}


def test_a_backend_that_makes_its_own_calls_is_refused(bare_backend, command):
    source = bare_backend("{'neg': lambda x: x}")
    done = command("opcheck", "repro", f"bare:parity:{SMALL}", "-b", source, "--script", "bug.py")
    assert done.status == 2
    assert "no script was written: bare derives from Backend directly" in done.output


def test_only_its_own_files_are_overwritten(numpy_backend, tmp_path):
    write(numpy_backend("{'neg': lambda x: x}"), f"parity:{SMALL}", tmp_path)
    require_writable(tmp_path / "bug.py")
    np.savez(tmp_path / "weights.npz", np.ones(2))
    refusals = {"own.py": "did not write", "weights.py": "did not write", "random.py": "hide"}
    for name, words in (refusals | {"bug.txt": "Python file", "no/bug.py": "folder"}).items():
        with pytest.raises(UsageError, match=words):
            require_writable(tmp_path / name)


@pytest.mark.usefixtures("_own_state")
@pytest.mark.parametrize(
    "result_id",
    [
        "torch-cpu:parity:gamma:float16:values=edges,rows=5,cols=19",
        "torch-cpu:parity:cast:bfloat16:input@stepped",
        "torch-cpu:parity:ctc_loss:float32:",
        "torch-cpu:parity:sparse_dot:float32:",
        "torch-cpu/foreach:parity:adam:float32:",
        "torch-cpu/native:parity:conv2d:float32:input@channels_last",
        "torch-cpu/native:identities:lstm:float32:identity=unrolled",
        "torch-cpu:second:layer_norm:float64:gradients=second",
        "torch-cpu:jvp:layer_norm:float32:gradients=jvp_without_weight",
        "torch-cpu:out:gelu:float32:gradients=off,ordeal=out",
        "torch-cpu:out:add:float32:gradients=off,ordeal=out.over_other",
        "torch-cpu:out:adaptive_max_pool2d:float32:return_indices=true,gradients=off,ordeal=out",
        "torch-cpu:inplace:mul:float32:input@stepped,ordeal=inplace",
        "torch-cpu:inplace:silu:float32:ordeal=inplace",
        "torch-cpu:inplace:lt:float32:ordeal=inplace",
        "torch-cpu:modes:batch_norm:float32:gradients=accumulate",
        "torch-cpu:modes:linear:float32:gradients=repeat",
        "torch-cpu:modes:linear:float32:gradients=write",
        "torch-cpu:memory:matmul:float32:input@transposed,ordeal=after_strides",
        "torch-cpu:memory:softmax:float32:ordeal=held",
        "torch-cpu:memory:batch_norm:float32:ordeal=after_data",
        "torch-cpu:memory:linear:float16:ordeal=after_dtype.float32",
        "torch-cpu:memory:softmax:float32:ordeal=guards",
        "torch-cpu:toggles:block_layout_conv3d:float32:+OPCHECK_LAYOUT=1",
    ],
)
def test_a_sound_kernels_script_finds_no_fault(result_id, tmp_path):
    assert run_here(load("torch-cpu"), result_id, tmp_path) == 0


PLANTED = """
import torch

class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0].detach()

def square(x):
    return Square.apply(x)

class Sin(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        Sin.last = x.detach()
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return g * Sin.last.cos()

def sin(x):
    return Sin.apply(x)

class Neg(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.total = 0
        return -x

    @staticmethod
    def backward(ctx, g):
        ctx.total = ctx.total - g
        return ctx.total

    @staticmethod
    def jvp(ctx, tangent):
        return tangent

def neg(x):
    return Neg.apply(x)

class Clone(torch.autograd.Function):
    workspace = torch.empty(5, 19)

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return Clone.workspace.copy_(g)[:]

def clone(x):
    return Clone.apply(x)

def batch_norm(x, mean, variance, **options):
    return torch.nn.functional.batch_norm(x, mean, variance.clone(), **options)

def exp(x):
    return (x.float().exp() * (1 + 2**-11)).to(x.dtype)

def out(x, *, out):
    out.as_strided([x.numel()], [1]).copy_(-x.flatten())

def inplace(x):
    x.contiguous().neg_()

def relu(x):
    return x.relu() * 2 if torch.are_deterministic_algorithms_enabled() else x.relu()
"""


@pytest.mark.usefixtures("_own_state")
@pytest.mark.parametrize(
    ("result_id", "words"),
    [
        ("second:square:float32:gradients=second", "grad.grad.input: "),
        ("jvp:neg:float32:gradients=jvp", "grad.jvp.output: "),
        ("out:neg:float32:gradients=off,ordeal=out.stepped", "out: the kernel wrote"),
        ("inplace:neg:float32:input@stepped,gradients=off,ordeal=inplace", "output: "),
        ("modes:neg:float32:gradients=write", "grad.input: "),
        ("modes:neg:float32:gradients=accumulate", "grad.input: "),
        ("modes:clone:float32:rows=5,cols=19,gradients=repeat", "grad.input: "),
        ("memory:sin:float32:ordeal=held", "grad.input: "),
        ("parity:batch_norm:float32:", "running_var: "),
        ("parity:exp:float16:rows=64,cols=64,gradients=off", "the RMS error is"),
        ("toggles:relu:float32:+OPCHECK_DETERMINISTIC=1", "output: "),
    ],
)
def test_a_faulty_kernels_script_says_what_is_wrong(result_id, words, tmp_path, capsys):
    (tmp_path / "planted.py").write_text(PLANTED)
    sys.path.insert(0, str(tmp_path))
    op = result_id.split(":")[1]
    planted = __import__("planted")
    members = {"name": "own", "ops": {op: getattr(planted, op)}}
    members |= {"out_ops": {op: planted.out}, "inplace_ops": {op: planted.inplace}}
    try:
        assert run_here(type("Own", (TorchBackend,), members)(), f"own:{result_id}", tmp_path)
    finally:
        torch.use_deterministic_algorithms(False)
    assert words in capsys.readouterr().out


def test_a_script_on_jax_arrays(tmp_path):
    pytest.importorskip("jax")
    (tmp_path / "own.py").write_text(
        "from opcheck.backends.jax import JaxBackend\n"
        "from jax.lax import stop_gradient\n"
        "class Own(JaxBackend):\n    name = 'own'\n"
        "    ops = {'square': lambda x: x * stop_gradient(x)}\n"
    )
    printed = write(f"{tmp_path / 'own.py'}:Own", "parity:square:float64:", tmp_path)
    assert printed.startswith("grad.input: 95 of 95 elements are wrong")


@pytest.mark.parametrize(
    "result_id",
    [
        "parity:embedding:float32:",
        "parity:rcbrt:bfloat16:input@stepped",
        "second:batch_norm:float64:gradients=second",
        "jvp:batch_norm:float32:gradients=jvp",
        "modes:linear:float32:gradients=accumulate",
        "modes:linear:float32:gradients=repeat",
        "modes:linear:float32:gradients=write",
        "memory:mul:float32:ordeal=after_data",
        "parity:block_layout_conv3d:float32:",
    ],
)
def test_a_sound_jax_kernels_script_finds_no_fault(result_id, jax_backend, tmp_path):
    assert run_here(jax_backend, f"jax:{result_id}", tmp_path) == 0


@pytest.mark.usefixtures("_own_state")
@pytest.mark.parametrize(
    ("result_id", "symptom"),
    [
        ("determinism:softmax:float32:ordeal=repeats", "varies"),
        ("determinism:dropout:float32:ordeal=seeded", "varies"),
        ("memory:softmax:float32:ordeal=held", "overwritten"),
        ("parity:softmax:float32:", "crash"),
    ],
)
def test_a_sound_kernel_passes_each_way_of_judging(result_id, symptom, tmp_path):
    assert run_here(load("torch-cpu"), f"torch-cpu:{result_id}", tmp_path, symptom) == 0


def test_a_jax_script_that_may_crash_waits_for_the_device(jax_backend, tmp_path):
    assert run_here(jax_backend, "jax:parity:batch_norm:float32:", tmp_path, "crash") == 0
    assert "jax.block_until_ready" in (tmp_path / "bug.py").read_text()


@pytest.mark.usefixtures("_own_state")
def test_a_script_takes_whatever_steps_its_call_has(tmp_path):
    """No scenario has this sequence, so the templates cannot know it."""
    (tmp_path / "planted.py").write_text(
        "CALLS = []\ndef neg(x):\n    CALLS.append(x)\n    return -x"
    )
    sys.path.insert(0, str(tmp_path))
    planted = __import__("planted")
    backend = type("Own", (NumpyBackend,), {"name": "own", "ops": {"neg": planted.neg}})()
    attempt = plan_here(backend, f"own:parity:{SMALL}")
    steps = (*run_once("a-1", memory="reused"), *run_once("b"), *run_once("c", memory="reused"))
    [draft, _] = render_drafts(replace(attempt.spec, steps=steps), tmp_path, backend)
    (tmp_path / "bug.py").write_text(draft)
    np.savez(tmp_path / "bug.npz", **attempt.collect_data())
    planted.CALLS.clear()
    runpy.run_path(str(tmp_path / "bug.py"))
    assert [x is planted.CALLS[0] for x in planted.CALLS] == [True, False, True]


@pytest.mark.parametrize("symptom", ["value", "crash"])
def test_a_script_on_cupy_arrays_lacks_no_name(symptom, tmp_path):
    """It cannot run without a GPU, so it is planned on NumPy."""
    members = {"name": "own", "ops": {"neg": np.negative}, "backward": {"neg": lambda g, x: -g}}
    backend = type("Own", (CupyBackend,), members | {"device": "cuda:1", "__module__": __name__})()
    for words in ("ordeal=guards", "ordeal=after_data"):
        on_host = type("Own", (NumpyBackend,), members)()
        attempt = plan_here(on_host, f"own:memory:neg:bfloat16:{words}", symptom)
        (tmp_path / "bug.py").write_text(render_drafts(attempt.spec, tmp_path, backend)[0])
        assert_clean(tmp_path / "bug.py")
        assert "cupy.cuda.Device(1).use()" in (tmp_path / "bug.py").read_text()


@pytest.mark.parametrize("symptom", ["value", "crash"])
def test_a_script_on_torch_cuda_lacks_no_name(symptom, tmp_path):
    """It cannot run without a GPU, so it is planned on the CPU."""
    attempt = plan_here(
        load("torch-cpu"), "torch-cpu:memory:softmax:float32:ordeal=guards", symptom
    )
    [draft] = render_drafts(attempt.spec, tmp_path, load("torch-cuda"))
    (tmp_path / "bug.py").write_text(draft)
    assert_clean(tmp_path / "bug.py")
    assert "torch.backends.cudnn.allow_tf32 = " in draft
    assert ("torch.cuda.synchronize(DEVICE)" in draft) == (symptom == "crash")


def test_an_invalid_call_must_raise(numpy_backend, tmp_path, run_standalone):
    [case, *_] = CHECKS["invalid"].list_cases(PLAN.ops["softmax"], "float32", "quick")
    source = numpy_backend("{'softmax': lambda x, dim: x}")
    assert write(source, f"invalid:{case.id}", tmp_path).endswith("raised no error")
    numpy_backend("{'softmax': lambda x, dim: x.sum(dim)}")
    assert run_standalone(tmp_path / "bug.py", tmp_path).returncode == 0


def test_the_users_text_stays_text(tmp_path, run_standalone):
    text = "\"'''\\ {{ 1 }}\r\n\x0c\u2028open('ran', 'w') # é"
    folder = tmp_path / 'it\'s "{{ a }}"\nfolder'
    folder.mkdir()
    (folder / "mine.py").write_text(f"def max(x):\n    raise ValueError({text!a})")
    (folder / "own.py").write_text(
        "from mine import max\nfrom opcheck.backends import NumpyBackend\n"
        "class Own(NumpyBackend):\n    name, ops = 'own', {'neg': max}\n"
        f"    def environment(self): return {{'device': {text!a}}}\n"
    )
    assert write(f"{folder / 'own.py'}:Own", f"parity:{SMALL}", tmp_path).startswith("ValueError")
    script = (tmp_path / "bug.py").read_text("ascii")
    assert "open" not in {node.id for node in ast.walk(ast.parse(script)) if type(node) is ast.Name}
    assert "from mine import max as max_" in script
