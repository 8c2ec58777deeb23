"""Spares a run's processes from each compiling the same libraries.

Many container images have no bytecode and forbid writing any. Each worker and each backend process
then spends several seconds of CPU time on compiling NumPy, SciPy and PyTorch.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import cache_from_source
from tempfile import TemporaryDirectory

import numpy as np

_FOLDER, _NO_WRITING = "PYTHONPYCACHEPREFIX", "PYTHONDONTWRITEBYTECODE"


def is_missing() -> bool:
    """True if the installed libraries have no bytecode, to judge by NumPy's."""
    return not os.path.exists(cache_from_source(np.__file__))


@contextmanager
def share(cores: int) -> Iterator[None]:
    """Have the processes that are started meanwhile keep their bytecode in a temporary folder."""
    before = {name: os.environ.pop(name) for name in (_FOLDER, _NO_WRITING) if name in os.environ}
    try:
        with TemporaryDirectory(prefix="opcheck-", ignore_cleanup_errors=True) as folder:
            os.environ[_FOLDER] = folder
            _compile_what_is_loaded(cores)
            yield
    finally:
        os.environ.pop(_FOLDER, None)
        os.environ.update(before)


def _compile_what_is_loaded(cores: int) -> None:
    """Compile this process's modules now. Workers import them all at once, too late to share."""
    sources = list_loaded_sources()
    command = [sys.executable, "-P", "-S", "-m", "py_compile", "--quiet"]
    with ExitStack() as compilers:
        for core in range(cores):
            compilers.enter_context(subprocess.Popen([*command, *sources[core::cores]]))


def list_loaded_sources() -> list[str]:
    files = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    return sorted({file for file in files if isinstance(file, str) and file.endswith(".py")})
