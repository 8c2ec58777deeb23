"""The Python blocks and the examples of release 0.1.0's manual work on today's code."""

import pytest
import torch

import opcheck
from tests.support.released_manual import FILES, PYTHON

GPU, CUPY, LONG = pytest.mark.gpu, pytest.mark.gpu("cupy"), pytest.mark.long
README = """
import torch
def my_layer_norm(x, shape, weight=None, bias=None, eps=1e-5):
    # PyTorch's own second derivative raises with a bias and no weight.
    weight = torch.ones_like(bias) if weight is None and bias is not None else weight
    return torch.nn.functional.layer_norm(x, shape, weight, bias, eps)
def my_reference(x, weight): return x.tanh() * weight
def my_fused_op(x, weight): return weight * x.tanh()
x, weight = (torch.randn(s, device="cuda", requires_grad=True) for s in [(5, 19), (19,)])
"""
STEM = f"import numpy, opcheck\n{PYTHON['blocks.0']}x = numpy.ones((2, 3, 8, 8), 'float32')\n"
LOADED = "assert results['conv2d_1'].shape == (2, 4, 8, 8) and 'weight' in stem.parameters"
INDEX_ADD = f"""import opcheck
{PYTHON["backends.0"]}
def my_index_add(x, dim, index, source, alpha=1):
    return x.double().index_add(dim, index, source.double(), alpha=alpha).to(x.dtype)
"""
# Release 0.1.0 failed its own example there too, and rightly: see JAX's `tanh-second-near-zero`.
NO_SECOND = ('"quick"', '"quick", where=lambda case: "second" not in case.id')
MYLIB = "import numpy, sys\nnumpy.asnumpy = numpy.asarray\nsys.modules['mylib'] = numpy\n"
COMPILER = f"{PYTHON['backends.0']}def my_compiler(program): return lambda *xs: program(*xs)\n"
TOGGLED = f"import opcheck\n{PYTHON['backends.0']}TorchBackend = Acme\n"


def around(name, before="", after="", marks=(), edit=("", "")):
    """Put a block between lines that define what it takes for granted, and lines that use it."""
    assert edit[0] in PYTHON[name]
    return pytest.param(before + PYTHON[name].replace(*edit) + after, id=name, marks=marks)


PROGRAMS = [
    around("README.0", README, "test_my_layer_norm()", GPU),
    around("blocks.0", "import opcheck\n", "opcheck.check(stem, dtypes='float32', level='quick')"),
    around("blocks.1", STEM, LOADED, CUPY),
    around("blocks.1", STEM, LOADED, edit=('"cupy"', '"torch-cpu"')),
    around("check.0", marks=LONG),
    around("check.1"),
    around("compare.0"),
    around("consistency.0", INDEX_ADD, edit=("False)", "False, level='quick')")),
    around("jax.0", edit=NO_SECOND, marks=LONG),
    around("models.0"),
    around("new-ops.0", marks=LONG),
]
BACKENDS = [
    around("backends.0", after="Shown = Acme"),
    around("backends.1", after="Shown = Host"),
    around("backends.2", after="Shown = Card", marks=CUPY),
    around("backends.3", MYLIB, "Shown = Mine"),
    around("backends.4", COMPILER, "Shown = Compiled", LONG),
    around("toggles.0", TOGGLED, "Shown = Acme", LONG),
]
EXAMPLES = {
    "test_cupy_kernel.py": CUPY,
    "test_custom_op.py": (),
    "test_my_block.py": (),
    "test_my_kernel.py": (),
    "test_quadratic.py": (),
    "test_triton_kernel.py": pytest.mark.gpu("triton"),
}


def test_no_block_or_example_is_left_out():
    signatures = {"ops.0"}  # test_released_names.py has them
    assert {program.id for program in PROGRAMS + BACKENDS} | signatures == PYTHON.keys()
    assert {f"examples/{name}" for name in EXAMPLES} == {n for n in FILES if "/test_" in n}


@pytest.mark.parametrize("source", PROGRAMS)
def test_a_program_runs(command, tmp_path, source):
    (tmp_path / "program.py").write_text(source, "utf-8")
    run = command("program")
    assert run.status == 0, run.output


@pytest.mark.parametrize("source", BACKENDS)
def test_a_backend_passes(command, tmp_path, source):
    (tmp_path / "shown.py").write_text(source, "utf-8")
    selection = ("--dtype=float32", "--check=parity", "--check=modes", "--sample=3", "-n0")
    op = "square" if "Host" in source else "neg"
    run = command("opcheck", "run", "-b", "shown.py:Shown", "--op", op, *selection)
    assert run.status == 0, run.output
    assert any(r["status"] == "pass" and len(r["judged"]) == 2 for r in run.results)


@pytest.mark.long
@pytest.mark.parametrize("name", [pytest.param(n, marks=marks) for n, marks in EXAMPLES.items()])
def test_an_example_passes(command, tmp_path, name):
    (tmp_path / name).write_text(FILES[f"examples/{name}"], "utf-8")
    run = command("pytest", name)
    assert (run.status, "skipped" in run.output) == (0, False), run.output


@pytest.mark.long
def test_the_example_backend_passes(command, tmp_path):
    (tmp_path / "acme.py").write_text(FILES["examples/acme/src/acme/__init__.py"], "utf-8")
    run = command("opcheck", "run", "-b", "acme.py:Acme", "--dtype=float16", "--sample=2", "-n0")
    assert run.status == 0, run.output
    passed = {(r["op"], r.get("kernel")) for r in run.results if r["status"] == "pass"}
    assert passed >= {("silu", None), ("softmax", "short"), ("softmax", "general")}


def test_a_numpy_kernel_with_no_backward_pass_needs_the_changelogs_step(failure_of):
    """The released manual says that its forward pass alone is checked."""
    options = {"arrays": "numpy", "dtypes": "float32", "level": "quick"}
    assert "gradients=False" in str(failure_of("neg", lambda x: -x, **options))
    assert opcheck.check("neg", lambda x: -x, gradients=False, **options)


def test_a_model_with_dropout_needs_the_changelogs_step(model_failure):
    """The released manual says that dropout is not checked."""
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Dropout())
    x = torch.linspace(-1, 1, 8).view(2, 4)
    assert "skip=" in str(model_failure(model, x))
    assert opcheck.check_model(model, x, skip=["dropout"])
