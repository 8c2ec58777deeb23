"""Poisons the host's memory as it is allocated."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

_M_PERTURB = -6


@contextmanager
def poisoned_heap(poison: int) -> Iterator[None]:
    """Only glibc offers it."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is None:
        yield
        return
    mallopt(_M_PERTURB, 0x100 | poison ^ 0xFF)  # glibc fills with the last byte's complement
    try:
        yield
    finally:
        before = os.environ.get("MALLOC_PERTURB_", "")
        mallopt(_M_PERTURB, int(before) if before.isdecimal() else 0)
