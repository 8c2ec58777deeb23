"""Finds out which kernels some calls would launch, and runs none."""

import re
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from opcheck.backends.cupy import compiler, device, generator
from opcheck.backends.cupy.backend import Cupy
from opcheck.backends.cupy.staging import staging

KERNEL_NAMES = {
    name
    for path in compiler.FOLDER.glob("*.cu")
    for name in re.findall(r"(\w+)\(BY_VALUE ", path.read_text())
}


def launched(calls):
    sources = set()

    def loaded(source, _):
        sources.add(source)
        return lambda *_: None

    cuda = SimpleNamespace(
        alloc=lambda size: SimpleNamespace(ptr=256),
        alloc_pinned_memory=lambda size: np.zeros(size, np.uint8),
    )
    with (
        patch.multiple(device, cupy=SimpleNamespace(cuda=cuda), _load_function=loaded),
        patch.object(device, "get_max_shared_bytes", lambda: 2**16),
        patch.object(device, "get_architecture", lambda: "sm_90"),
        patch.object(staging, "read", lambda x: np.ones(x.shape, int)),
    ):
        for call in calls:
            Cupy().execute(call)
            staging.release()
    generator._get_state.cache_clear()
    return sources
