"""Spares a run's processes from each compiling the same libraries."""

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
    """As in many container images, where compiling then takes most of each start."""
    return not os.path.exists(cache_from_source(np.__file__))


@contextmanager
def shared(cores: int) -> Iterator[None]:
    """The processes that are started meanwhile keep their bytecode in one temporary folder."""
    usual = {name: os.environ.pop(name) for name in (_FOLDER, _NO_WRITING) if name in os.environ}
    try:
        with TemporaryDirectory(prefix="opcheck-", ignore_cleanup_errors=True) as folder:
            os.environ[_FOLDER] = folder
            _compile_what_is_loaded(cores)
            yield
    finally:
        os.environ.pop(_FOLDER, None)
        os.environ.update(usual)


def _compile_what_is_loaded(cores: int) -> None:
    """Workers import these modules all at the same time, so none would profit from another."""
    sources = _loaded_sources()
    command = [sys.executable, "-P", "-S", "-m", "py_compile", "--quiet"]
    with ExitStack() as compilers:
        for core in range(cores):
            compilers.enter_context(subprocess.Popen([*command, *sources[core::cores]]))


def _loaded_sources() -> list[str]:
    files = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    return sorted({file for file in files if file and file.endswith(".py")})
