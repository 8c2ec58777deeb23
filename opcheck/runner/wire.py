"""Messages between a backend's process and its parent. Most are small, and there are many."""

import io
import pickle
import select
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from opcheck.core.dtypes import ALL_DTYPES, Array, numpy_dtype

_NAMES = {numpy_dtype(name): name for name in ALL_DTYPES}
_MOST_MILLISECONDS = 2**31 - 1


def packed(message: object) -> bytes:
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {np.ndarray: _taken_apart}
    pickler.dump(message)
    return stream.getvalue()


def send(connection: Connection, message: object) -> None:
    connection.send_bytes(packed(message))


def has_news(connection: Connection, timeout: float) -> bool:
    """`connection.poll`, without the selector that it builds each time."""
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(min(timeout * 1000, _MOST_MILLISECONDS)))


def _taken_apart(array: Array) -> Any:
    """NumPy's own way builds an array's dtype anew in every message."""
    if array.dtype not in _NAMES:
        return array.__reduce__()
    return _array, (array.shape, _NAMES[array.dtype], bytearray(array.ravel().view(np.uint8).data))


def _array(shape: tuple[int, ...], dtype: str, data: bytearray) -> Array:
    return np.ndarray(shape, numpy_dtype(dtype), data)
