"""NumPy's arrays."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from opcheck.backends.heap import poison_heap

DATA: Any


def tensor(name: str, dtype: Any, shape: Any, strides: Any, offset: int = 0) -> Any:
    memory = DATA[name].astype(dtype)
    if 0 in shape:
        return np.empty(shape, dtype)
    size = memory.itemsize
    return np.ndarray(shape, dtype, memory, offset * size, [stride * size for stride in strides])


def values(x: Any) -> Any:
    return np.array(x, np.float64)


def memory(x: Any) -> Any:
    return values(x.base)


@contextmanager
def poisoned(byte: int) -> Iterator[None]:
    """Memory that is allocated meanwhile starts out full of this byte."""
    for size in range(1, 1024):  # NumPy keeps a few freed blocks of each small size
        [np.full(size, byte, np.uint8) for _ in range(7)].clear()
    with poison_heap(byte):
        yield
