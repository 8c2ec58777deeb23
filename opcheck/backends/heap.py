"""Poisons the host's memory as it is allocated."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

_M_PERTURB = -6
# More than NumPy and glibc keep in caches of their own.
_PROBE_BYTES = 2**14


@contextmanager
def poison_heap(poison: int) -> Iterator[None]:
    """Fill what `malloc` hands out meanwhile with this byte. Only glibc offers it."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt is None:
        yield
        return
    mallopt(_M_PERTURB, 0x100 | poison ^ 0xFF)  # glibc fills with the last byte's complement
    try:
        yield
    finally:
        before = os.environ.get("MALLOC_PERTURB_", "")
        mallopt(_M_PERTURB, int(before) if before.isdecimal() else 0)


@cache
def can_poison_heap() -> bool:
    """True if poisoning works: not on Windows, macOS and musl, or under jemalloc."""
    for poison in (0x5A, 0xA5):
        with poison_heap(poison):
            if not (np.empty(_PROBE_BYTES, np.uint8) == poison).all():
                return False
    return True
