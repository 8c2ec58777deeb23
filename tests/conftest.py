import gc
import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from opcheck.runner.child import ALLOCATIONS_A_COLLECTION

torch.set_num_threads(1)  # xdist workers share few cores
gc.set_threshold(ALLOCATIONS_A_COLLECTION)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of PyTorch


@dataclass
class Finished:
    status: int
    output: str
    folder: Path

    @property
    def lines(self):
        text = (self.folder / "reports" / "results.jsonl").read_text()
        return [json.loads(line) for line in text.splitlines()]

    @property
    def results(self):
        return self.lines[1:]

    @property
    def statuses(self):
        return {result["status"] for result in self.results}

    @property
    def page(self):
        return (self.folder / "reports" / "index.html").read_text(encoding="utf-8")


@pytest.fixture
def command(tmp_path):
    """Runs `python -m MODULE ...` in an empty folder, as a user would."""

    def run(module, *arguments, **environment):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        done = subprocess.run(
            [sys.executable, "-m", module, *map(str, arguments)],
            cwd=tmp_path,
            env=inherited | {"CUDA_VISIBLE_DEVICES": ""} | environment,
            capture_output=True,
            text=True,
            timeout=600,
        )
        return Finished(done.returncode, done.stdout + done.stderr, tmp_path)

    return run


@pytest.fixture
def backend_file(tmp_path):
    """Writes a backend with the given `ops` and further class lines, and gives its -b value."""

    def write(ops, body=""):
        source = (
            "import ctypes, os, signal, time, torch\n"
            "from opcheck.backends.torch import TorchBackend\n"
            f"class Acme(TorchBackend):\n    name = 'acme'\n    ops = {ops}\n"
        )
        (tmp_path / "acme.py").write_text(source + textwrap.indent(body, "    "))
        return f"{tmp_path / 'acme.py'}:Acme"

    return write


@pytest.fixture
def bare_backend(tmp_path):
    """The same on NumPy arrays and forward only. With no PyTorch to import, it starts quickly."""

    def write(ops, body=""):
        source = (
            "import ctypes, os\n"
            "from opcheck import Toggle\n"
            "from opcheck.backends import Backend\n"
            "from opcheck.core.call import Outcome\n"
            f"class Bare(Backend):\n    name = 'bare'\n    ops = {ops}\n"
            "    def execute(self, call):\n"
            "        arrays = (buffer.view() for buffer in call.buffers.values())\n"
            "        return Outcome(outputs=[self.ops[call.op.name](*arrays)[...]])\n"
        )
        (tmp_path / "bare.py").write_text(source + textwrap.indent(body, "    "))
        return f"{tmp_path / 'bare.py'}:Bare"

    return write


@pytest.fixture
def matmul_flag():
    """Sets a cuBLAS flag for one test. monkeypatch cannot undo these, as they are no attributes."""
    before = {}

    def set_flag(name, value):
        before.setdefault(name, getattr(torch.backends.cuda.matmul, name))
        setattr(torch.backends.cuda.matmul, name, value)

    yield set_flag
    for name, value in before.items():
        setattr(torch.backends.cuda.matmul, name, value)


@pytest.fixture
def numpy_backend(tmp_path):
    """Writes a backend on NumPy arrays after the given lines, and gives its -b value."""

    def write(ops, body="", before=""):
        source = (
            "import os, time\nimport numpy as np\nimport opcheck\n"
            f"from opcheck.backends import NumpyBackend\n{textwrap.dedent(before)}\n"
            f"class Own(NumpyBackend):\n    name = 'own'\n    ops = {ops}\n"
        )
        (tmp_path / "own.py").write_text(source + textwrap.indent(body, "    "))
        return f"{tmp_path / 'own.py'}:Own"

    return write


@pytest.fixture
def signs_backend(numpy_backend):
    """One with backward passes for `neg` and `abs`, so that their right cases pass."""
    backward = "backward = {'neg': lambda g, x: -g, 'abs': lambda g, x: g * np.sign(x)}\n"
    return lambda ops, body="": numpy_backend(ops, backward + body)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty folder, as the current one."""
    monkeypatch.chdir(tmp_path)
    return tmp_path
