"""Passes state and random keys through a jitted program, which must be a pure function.

State is what an op updates in place. Kernels see a `jax.Ref`, which lives only inside their jit.
"""

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count
from typing import Any

from opcheck.backends import Kernel
from opcheck.backends.jax.library import jax

_key_source: ContextVar[tuple[Any, Iterator[int]]] = ContextVar("key_source")


@dataclass(eq=False)
class Cell:
    """Holds the state between programs. A hand-written backward pass reads it as it would a ref."""

    value: Any

    @property
    def shape(self) -> Any:
        return self.value.shape

    def __getitem__(self, index: Any) -> Any:
        return self.value[index]


def unwrap(tensor: Any) -> Any:
    return tensor.value if isinstance(tensor, Cell) else tensor


def next_key() -> Any:
    """Return a key that is new on each call of the kernel, and repeats after the backend is seeded.

    Call it outside any `jax.jit` or loop body of your own, and pass the key in.
    """
    source = _key_source.get(None)
    if source is None:
        raise RuntimeError("next_key() works only inside a kernel that a JaxBackend is running")
    bits, numbers = source
    return jax.random.fold_in(jax.random.wrap_key_data(bits, impl="threefry2x32"), next(numbers))


def run_pure(
    program: Kernel, states: Sequence[int], bits: Any, *arrays: Any
) -> tuple[list[Any], list[Any]]:
    """Run a program without side effects. Return its outputs, and the new value of each state.

    bits: two uint32, from which `next_key()` derives its keys.
    """
    tensors = [jax.new_ref(x) if place in states else x for place, x in enumerate(arrays)]
    token = _key_source.set((bits, count()))
    try:
        outputs = program(*tensors)
    finally:
        _key_source.reset(token)
    outputs = [y[...] if isinstance(y, jax.Ref) else y for y in outputs]
    return outputs, [jax.lax.stop_gradient(jax.freeze(tensors[place])) for place in states]
