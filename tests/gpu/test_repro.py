"""Repro scripts on a GPU: each shows its planted fault, and passes once the kernel is mended."""

from dataclasses import replace

import pytest

from opcheck.core.options import Options
from opcheck.core.result import Finding, Status
from opcheck.runner.execution import run_cases
from opcheck.runner.handles import start_backends
from opcheck.runner.ids import parse_id
from opcheck.runner.plan import make_plan
from opcheck.tools.repro.saving import write_script
from opcheck.tools.repro.spec import NoScript

pytestmark = pytest.mark.gpu

LIBRARIES = {
    "torch": """
import torch as xp
copy, address = xp.clone, xp.Tensor.data_ptr
default_stream = lambda: xp.cuda.stream(xp.cuda.default_stream())
widen = lambda x: x.as_strided([x.numel() + 1], [1])
lose_device = lambda x: x[xp.full([1], 10**6, device=x.device)]
""",
    "cupy": """
import cupy as xp
copy, address = xp.copy, lambda x: x.data.ptr
default_stream = lambda: xp.cuda.Stream.null
widen = lambda x: xp.ndarray(x.size + 1, x.dtype, x.data)
WILD = 'extern "C" __global__ void f(int* p) { *p = 1; }'
lose_device = lambda x: xp.RawKernel(WILD, "f")((1,), (1,), (xp.int64(8),))
""",
}
KERNELS = """
import itertools
calls, seen = itertools.count(2), {}

def sound(x):
    return -x

def past_the_end(x):
    widen(x)[-1] = 0
    return -x

def unwritten(x):
    return xp.empty_like(x) * 0 - x

def stale(x):
    return copy(seen.setdefault(address(x), (-x, x))[0])

def shared_output(x):
    return xp.negative(x, out=seen.setdefault("output", xp.empty_like(x)))

def drifting(x):
    return -x * next(calls)

def wild(x):
    y = -x
    lose_device(x)
    return y

def astray(x):
    with default_stream():
        return -x
"""
SMALL = "neg:float32:rows=5,cols=19,gradients=off"
# A kernel, the case that it fails, and words of what its script prints.
FAULTS = [
    ("past_the_end", f"memory:{SMALL},ordeal=guards", "input: the kernel wrote 1 elements"),
    ("unwritten", f"memory:{SMALL},ordeal=guards", "got nan"),
    ("stale", f"memory:{SMALL},ordeal=after_data", "elements are wrong"),
    ("shared_output", f"memory:{SMALL},ordeal=held", "after later calls"),
    ("drifting", f"memory:{SMALL},ordeal=side_stream", "elements are wrong"),
    ("drifting", f"determinism:{SMALL},ordeal=busy", "from run to run"),
    ("wild", f"parity:{SMALL}", "Error"),
]


@pytest.fixture(params=["torch", pytest.param("cupy", marks=pytest.mark.gpu("cupy"))])
def library(request):
    return request.param


def write_backend(folder, library, kernel, body=""):
    base = f"{library.title()}Backend"
    (folder / "mine.py").write_text(f"{LIBRARIES[library]}{KERNELS}\nneg = {kernel}\n")
    (folder / "own.py").write_text(
        f"from mine import neg\nfrom opcheck.backends.{library} import {base}\n"
        f"class Own({base}):\n    name, device, ops = 'own', 'cuda', {{'neg': neg}}\n    {body}\n"
    )


def mend(folder, kernel):
    """The script imports the kernel by the name that it was defined with."""
    with (folder / "mine.py").open("a") as file:
        file.write(f"{kernel} = sound\n")


def repro(command, case):
    return command("opcheck", "repro", f"own:{case}", "-b", "own.py:Own", "--script", "bug.py")


@pytest.mark.parametrize(("kernel", "case", "words"), FAULTS)
def test_a_script_shows_the_fault_until_it_is_mended(
    library, kernel, case, words, command, tmp_path, run_standalone
):
    write_backend(tmp_path, library, kernel)
    done = repro(command, case)
    assert done.status == 1, done.output
    assert words in done.output.partition("Without opcheck, it fails:")[2], done.output
    mend(tmp_path, kernel)
    mended = run_standalone(tmp_path / "bug.py", tmp_path)
    assert (mended.returncode, mended.stdout) == (0, "The fault does not show.\n"), mended.stderr


def test_a_fault_that_needs_a_side_stream_gets_no_script(library, command, tmp_path):
    write_backend(tmp_path, library, "astray")
    done = repro(command, f"memory:{SMALL},ordeal=side_stream")
    assert done.status == 2, done.output
    assert "it may depend on ordeal=side_stream" in done.output
    assert "it exited with 0: The fault does not show." in done.output
    assert not (tmp_path / "bug.py").exists()


@pytest.mark.gpu("cupy")
@pytest.mark.parametrize("mode", ["write", "accumulate"])
def test_a_hand_written_backward_pass_on_cupy_is_run(mode, command, tmp_path, run_standalone):
    write_backend(tmp_path, "cupy", "sound", "backward = {'neg': lambda g, x: g + g}")
    done = repro(command, f"modes:neg:float16:rows=5,cols=19,gradients={mode}")
    assert done.status == 1, done.output
    assert run_standalone(tmp_path / "bug.py", tmp_path).stdout.startswith("grad.input: ")
    write_backend(tmp_path, "cupy", "sound", "backward = {'neg': lambda g, x: -g}")
    mended = run_standalone(tmp_path / "bug.py", tmp_path)
    assert mended.returncode == 0, mended.stdout + mended.stderr


@pytest.mark.parametrize(
    "case",
    [
        "parity:conv2d:float32:input@channels_last",
        "modes:linear:bfloat16:gradients=accumulate",
        "memory:softmax:float32:ordeal=guards",
        "memory:softmax:float32:ordeal=side_stream",
        "memory:matmul:float32:input@transposed,ordeal=after_strides",
        "toggles:conv2d:float32:+OPCHECK_CUDNN=0",
    ],
)
def test_the_script_of_a_sound_torch_cuda_kernel_finds_no_fault(case, tmp_path):
    """The failure is made up, so that the script is written with the backend's flags and tried."""
    plan = make_plan(Options(backends=("torch-cuda",)))
    _, _, check, case = parse_id(f"torch-cuda:{case}")
    findings = tuple(Finding(tensor, "value", "") for tensor in ("output", "grad.input"))
    with start_backends(plan) as [handle]:
        results = list(run_cases([(check, case)], [handle], plan))
        passed = next(result for result in results if result.status is Status.PASS)
        failure = replace(passed, status=Status.FAIL, findings=findings)
        with pytest.raises(NoScript, match="it exited with 0: The fault does not show"):
            write_script(tmp_path / "bug.py", case, failure, handle, plan)
