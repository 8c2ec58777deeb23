import os
import runpy
import sys
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch

from opcheck import Toggle, UsageError
from opcheck.backends.discovery import load
from opcheck.backends.torch import TorchBackend
from opcheck.checks import parity
from opcheck.checks.trial import Trial
from opcheck.core.options import Options
from opcheck.core.result import Finding, Status
from opcheck.runner.child import describe
from opcheck.runner.execution import run_cases
from opcheck.runner.handles import BackendHandle, launch_backends, make_handles
from opcheck.runner.ids import parse_id
from opcheck.runner.plan import make_plan
from opcheck.tools.repro.planning import staged
from opcheck.tools.repro.rendering import drafts
from opcheck.tools.repro.saving import require_free, write_script
from opcheck.tools.repro.spec import NoScript

PLAN = make_plan(Options())
SMALL = "neg:float32:rows=5,cols=19,gradients=off"
FROM_ROW_257 = """
import torch

def softmax(x, dim):
    y = torch.softmax(x, dim)
    return torch.cat([y[:256], y[256:] * 1.01])
"""


def written(source, result_id, tmp_path, **options):
    plan = replace(PLAN, backends=(source,), **options)
    _, _, check, case = parse_id(f"own:{result_id}")
    with ExitStack() as cleanup:
        [handle] = make_handles(launch_backends(plan, cleanup), plan)
        [failure] = run_cases([(check, case)], [handle.with_toggles_from(case.setting)], plan)
        assert failure.fails()
        return write_script(
            tmp_path / "bug.py", case, failure, handle.with_toggles_from(case.setting), plan
        )


def status_here(backend, result_id, tmp_path):
    """Of the script for all tensors of a case, wrong or not. It is run in this process."""
    _, kernel, check, case = parse_id(result_id)
    handle = BackendHandle(describe(backend), backend, [], lambda *_: "")
    handle = handle.with_kernel(case.op, kernel) if kernel else handle
    [result] = run_cases([(check, case)], [handle], PLAN)
    reference = Trial(PLAN.ops[case.op], case, 0).evaluation
    outcome = backend.execute(replace(reference.call, kernel=kernel, identity=None))
    every = tuple(
        Finding(name, "value", "") for name in parity.collect_answer(reference, outcome)[0]
    )
    failure = replace(result, status=Status.IMPRECISE, findings=result.findings or every)
    stage = next(staged(case, failure, handle, PLAN))
    draft = drafts(stage.scene, tmp_path, backend)[0]
    assert "import opcheck" not in draft.text
    assert "from opcheck" not in draft.text
    (tmp_path / "bug.py").write_text(draft.text)
    np.savez(tmp_path / "bug.npz", **stage.data(draft.has_strides))
    with pytest.raises(SystemExit) as end:
        runpy.run_path(str(tmp_path / "bug.py"))
    return end.value.code


@pytest.fixture
def _own_state(monkeypatch):
    """A script sets variables, paths and flags for good."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    torch.backends.mkldnn.enabled = True
    torch.backends.nnpack.set_flags(True)
    sys.modules.pop("planted", None)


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
SCENES = {
    "strides": ("lambda x: -x.ravel('K').reshape(x.shape)", f"parity:{SMALL},input@transposed"),
    "dtype": ("lambda x: -x.astype(float)", f"parity:{SMALL}"),
    "no tensor": ("lambda x: None", f"parity:{SMALL}"),
    "exception": ("lambda x: x[7]", f"parity:{SMALL}"),
    "crash": ("lambda x: os.abort()", f"parity:{SMALL}"),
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


@pytest.mark.parametrize("scene", SCENES)
def test_a_script_shows_the_fault_until_it_is_mended(
    scene, numpy_backend, tmp_path, run_standalone
):
    kernel, result_id = SCENES[scene]
    before = f"FAST, IDLE = map(os.environ.get, ['FAST', 'IDLE']){STALE}{SHARED}{PAST_THE_END}"
    body = "toggles = [opcheck.Toggle('IDLE', may_change='nothing')]"
    source = numpy_backend(f"{{'neg': {kernel}}}", body, before)
    assert written(source, result_id, tmp_path, timeout=1 if scene == "hang" else None)
    numpy_backend("{'neg': lambda x: -x}", body)
    mended = run_standalone(tmp_path / "bug.py", tmp_path)
    assert (mended.returncode, mended.stdout) == (0, "The fault does not show.\n"), mended.stderr


@pytest.mark.parametrize("mode", ["on", "accumulate", "accumulate_without_input"])
def test_a_hand_written_backward_pass_is_run(mode, numpy_backend, tmp_path, run_standalone):
    ops, check = "{'mul': lambda a, b: a * b}", "parity" if mode == "on" else "modes"
    source = numpy_backend(ops, "backward = {'mul': lambda g, a, b: (g * b, g * b)}")
    printed = written(source, f"{check}:mul:bfloat16:rows=5,cols=19,gradients={mode}", tmp_path)
    assert printed.startswith("grad.other: ")
    numpy_backend(ops, "backward = {'mul': lambda g, a, b: {'other': g * a}}")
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
    printed = written(source, f"toggles:{SMALL},+FAST=1", tmp_path, toggles=toggles)
    assert printed.startswith("output: 95 of 95 elements are wrong")


def test_a_script_that_does_not_show_the_fault_is_not_written(numpy_backend, tmp_path):
    only_here = "lambda x: x if 'opcheck.core.call' in __import__('sys').modules else -x"
    with pytest.raises(NoScript, match="did not show it"):
        written(numpy_backend(f"{{'neg': {only_here}}}"), f"parity:{SMALL}", tmp_path)
    broken_there = "lambda x: x * opcheck.Precision().flush_to_zero"
    with pytest.raises(NoScript, match="AttributeError"):
        written(numpy_backend(f"{{'neg': {broken_there}}}"), f"parity:{SMALL}", tmp_path)
    assert {path.name for path in tmp_path.iterdir()} <= {"own.py", "__pycache__"}


def test_a_backend_that_makes_its_own_calls_is_refused(bare_backend, command):
    source = bare_backend("{'neg': lambda x: x}")
    done = command("opcheck", "repro", f"bare:parity:{SMALL}", "-b", source, "--script", "bug.py")
    assert done.status == 2
    assert "no script was written: bare derives from Backend directly" in done.output


def test_only_its_own_files_are_overwritten(numpy_backend, tmp_path):
    written(numpy_backend("{'neg': lambda x: x}"), f"parity:{SMALL}", tmp_path)
    require_free(tmp_path / "bug.py")
    np.savez(tmp_path / "weights.npz", np.ones(2))
    refusals = {"own.py": "did not write", "weights.py": "did not write", "random.py": "hide"}
    for name, words in (refusals | {"bug.txt": "Python file", "no/bug.py": "folder"}).items():
        with pytest.raises(UsageError, match=words):
            require_free(tmp_path / name)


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
        "torch-cpu:modes:batch_norm:float32:gradients=accumulate",
        "torch-cpu:modes:linear:float32:gradients=repeat",
        "torch-cpu:modes:linear:float32:gradients=write",
        "torch-cpu:memory:matmul:float32:input@transposed,ordeal=after_strides",
        "torch-cpu:memory:softmax:float32:ordeal=held",
        "torch-cpu:toggles:block_layout_conv3d:float32:+OPCHECK_LAYOUT=1",
    ],
)
def test_a_sound_kernels_script_finds_no_fault(result_id, tmp_path):
    assert status_here(load("torch-cpu"), result_id, tmp_path) == 0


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

def batch_norm(x, mean, variance, **options):
    return torch.nn.functional.batch_norm(x, mean, variance.clone(), **options)

def exp(x):
    return (x.float().exp() * (1 + 2**-11)).to(x.dtype)

def relu(x):
    return x.relu() * 2 if torch.are_deterministic_algorithms_enabled() else x.relu()
"""


@pytest.mark.usefixtures("_own_state")
@pytest.mark.parametrize(
    ("result_id", "words"),
    [
        ("second:square:float32:gradients=second", "grad.grad.input: "),
        ("parity:batch_norm:float32:", "running_var: "),
        ("parity:exp:float16:rows=64,cols=64,gradients=off", "the RMS error is"),
        ("toggles:relu:float32:+OPCHECK_DETERMINISTIC=1", "output: "),
    ],
)
def test_a_faulty_kernels_script_says_what_is_wrong(result_id, words, tmp_path, capsys):
    (tmp_path / "planted.py").write_text(PLANTED)
    sys.path.insert(0, str(tmp_path))
    op = result_id.split(":")[1]
    members = {"name": "own", "ops": {op: getattr(__import__("planted"), op)}}
    try:
        assert status_here(type("Own", (TorchBackend,), members)(), f"own:{result_id}", tmp_path)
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
    printed = written(f"{tmp_path / 'own.py'}:Own", "parity:square:float64:", tmp_path)
    assert printed.startswith("grad.input: 95 of 95 elements are wrong")
