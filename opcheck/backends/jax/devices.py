"""Finds the device that a backend names."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opcheck import UsageError
from opcheck.backends.jax.library import jax

_NAME = re.compile(r"([a-z]\w*)(?::(\d{1,4}))?")


def find_device(name: object) -> Any:
    """Return the named device, or JAX's default. A process's first call starts JAX's devices."""
    if name is None:
        name = jax.default_device.value
        if isinstance(name, jax.Device):
            return name
    match = _NAME.fullmatch(name) if isinstance(name, str) else None
    if name is not None and not match:
        raise UsageError(
            f"{name!r} is not a JAX device. Use None, or one such as 'cpu' or 'cuda:0'"
        )
    platform, index = match.groups() if match else (None, None)
    try:
        with _limit_xla_resources():
            devices = jax.local_devices(backend=platform)
    except (RuntimeError, AssertionError) as error:  # the latter if JAX_PLATFORMS leaves it none
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UsageError(
            f"JAX has no device {name or 'at all'} ({cause}). Check JAX_PLATFORMS. A GPU needs "
            'JAX\'s plug-in, as from pip install "jax[cuda13]"'
        ) from None
    if int(index or 0) >= len(devices):
        raise UsageError(f"JAX has no device {name}, only {', '.join(map(str, devices))}")
    return devices[int(index or 0)]


@contextmanager
def _limit_xla_resources() -> Iterator[None]:
    """Keep XLA, as it starts, from taking 3/4 of a card and a thread for each core."""
    wanted = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "PJRT_NPROC": os.environ.get("OMP_NUM_THREADS"),
    }
    added = {name: value for name, value in wanted.items() if value and name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
