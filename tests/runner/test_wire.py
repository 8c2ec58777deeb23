"""What a run's processes hand to each other: arrays, and compiled modules."""

import os
import pickle
import subprocess
import sys
from importlib.util import cache_from_source
from pathlib import Path

import numpy as np
import pytest

from opcheck.core.dtypes import DEFAULT_DTYPES, numpy_dtype
from opcheck.runner import bytecode, wire

VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "stepped": lambda x: x[0, ::2],
    "reversed": lambda x: x[0, ::-1],
    "expanded": lambda x: np.broadcast_to(x[1, 1], (3,)),
    "empty": lambda x: x[:0],
    "0-d": lambda x: x[1, 2, ...],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", [*DEFAULT_DTYPES, "int8", ">f4"])
def test_an_array_arrives_with_its_bits_and_can_be_written(dtype, view):
    sent = VIEWS[view](np.arange(12).reshape(3, 4).astype(numpy_dtype(dtype)))
    arrived = pickle.loads(wire.packed(sent))
    assert (arrived.shape, arrived.dtype.name) == (sent.shape, sent.dtype.name)
    assert np.array_equal(arrived, sent)
    assert arrived.flags.writeable
    assert arrived.flags.aligned


def test_processes_share_bytecode_and_leave_none_behind(monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    before = dict(os.environ)
    monkeypatch.setattr(bytecode, "_loaded_sources", lambda: [np.__file__])
    with bytecode.shared(cores=1):
        folder = Path(os.environ["PYTHONPYCACHEPREFIX"])
        subprocess.run([sys.executable, "-c", "import colorsys"], check=True)
        assert list(folder.rglob(f"numpy/{Path(cache_from_source(np.__file__)).name}"))
        assert list(folder.rglob("colorsys.*.pyc"))
    assert not folder.exists()
    assert dict(os.environ) == before
