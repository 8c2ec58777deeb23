"""Run opcheck, or a script, on the emulator."""

import shutil
import textwrap
from pathlib import Path

import pytest

from tests.emulator.scripts import PRELUDE

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="session")
def kernel_cache(tmp_path_factory):
    """The folder of the emulator's binaries, which all xdist workers share."""
    return tmp_path_factory.getbasetemp().parent / "emulated-kernels"


@pytest.fixture
def emulate(command, kernel_cache):
    if not shutil.which("g++"):
        pytest.skip("needs g++ 12 or newer")

    def run(*arguments, module="opcheck"):
        return command(
            module, *arguments, OPCHECK_CACHE_DIR=str(kernel_cache), PYTHONPATH=str(ROOT)
        )

    return run


@pytest.fixture
def script(emulate, tmp_path):
    def run(text):
        (tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(text))
        return emulate("script", module="runpy")

    return run
