"""Loads the shared fixtures, and skips the tests that need a GPU where there is none."""

import gc
from importlib.util import find_spec

import pytest
import torch

from opcheck.core.collector import GC_THRESHOLD

pytest_plugins = [
    "tests.fixtures.backends",
    "tests.fixtures.blocks",
    "tests.fixtures.cases",
    "tests.fixtures.commands",
    "tests.fixtures.machines",
    "tests.fixtures.processes",
    "tests.fixtures.results",
    "tests.fixtures.verdicts",
]

torch.set_num_threads(1)  # xdist workers share few cores
gc.set_threshold(GC_THRESHOLD)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of PyTorch


@pytest.fixture(scope="module", autouse=True)
def freeze_what_lasts():
    """Keep what earlier modules imported and cached out of this one's collections."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    for marker in item.iter_markers("gpu"):
        if not (torch.cuda.is_available() and all(map(find_spec, marker.args))):
            pytest.skip(" and ".join(["needs a CUDA GPU", *marker.args]))
