"""Bytecode that a run's processes share."""

import os
import subprocess
import sys
from importlib.util import cache_from_source
from pathlib import Path

import numpy as np

from opcheck.runner import bytecode


def test_processes_share_bytecode_and_leave_none_behind(monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    before = dict(os.environ)
    monkeypatch.setattr(bytecode, "list_loaded_sources", lambda: [np.__file__])
    with bytecode.share(cores=1):
        folder = Path(os.environ["PYTHONPYCACHEPREFIX"])
        subprocess.run([sys.executable, "-c", "import colorsys"], check=True)
        assert list(folder.rglob(f"numpy/{Path(cache_from_source(np.__file__)).name}"))
        assert list(folder.rglob("colorsys.*.pyc"))
    assert not folder.exists()
    assert dict(os.environ) == before
