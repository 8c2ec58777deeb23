"""CuPy's arrays."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np

DATA: Any


def tensor(name: str, dtype: Any, shape: Any, strides: Any, offset: int = 0) -> Any:
    memory = cupy.array(DATA[name].astype(dtype))
    size = memory.itemsize
    start = memory.data + offset * size if memory.size else memory.data
    return cupy.ndarray(shape, dtype, start, tuple(stride * size for stride in strides))


def values(x: Any) -> Any:
    return np.array(x.get(), np.float64)


def memory(x: Any) -> Any:
    """To the end of its allocation, which is rounded up."""
    whole = x.data.mem
    return values(
        cupy.ndarray(whole.size // x.itemsize, x.dtype, cupy.cuda.MemoryPointer(whole, 0))
    )


@contextmanager
def poisoned(byte: int) -> Iterator[None]:
    """CuPy hands out freed blocks again, so new arrays start out full of this byte."""
    cupy.get_default_memory_pool().free_all_blocks()
    cupy.full(2**28, byte, np.uint8)
    yield
