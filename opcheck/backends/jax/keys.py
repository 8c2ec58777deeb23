"""Random keys for kernels, whose signatures have no place for one."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any

from opcheck.backends.jax.library import jax

_source: ContextVar[tuple[Any, Iterator[int]]] = ContextVar("source")


def next_key() -> Any:
    """Return a key that is new on each call of the kernel, and repeats after the backend is seeded.

    Call it outside any `jax.jit` or loop body of your own, and pass the key in.
    """
    source = _source.get(None)
    if source is None:
        raise RuntimeError("next_key() works only inside a kernel that a JaxBackend is running")
    bits, numbers = source
    return jax.random.fold_in(jax.random.wrap_key_data(bits, impl="threefry2x32"), next(numbers))


@contextmanager
def supply_keys(bits: Any) -> Iterator[None]:
    """Derive `next_key()` from two uint32, which the compiled program takes as an argument."""
    token = _source.set((bits, count()))
    try:
        yield
    finally:
        _source.reset(token)
