"""State that an op updates in place. Kernels see a `jax.Ref`, which lives only inside their jit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opcheck.backends import Kernel
from opcheck.backends.jax.keys import supply_keys
from opcheck.backends.jax.library import jax


@dataclass(eq=False)
class Cell:
    """Holds the state between programs. A hand-written backward pass reads it as it would a ref."""

    value: Any

    def __getitem__(self, index: Any) -> Any:
        return self.value[index]


def unwrap(tensor: Any) -> Any:
    return tensor.value if isinstance(tensor, Cell) else tensor


def run_pure(
    program: Kernel, states: Sequence[int], bits: Any, *arrays: Any
) -> tuple[list[Any], list[Any]]:
    """Run a program without side effects. Return its outputs, and the new value of each state."""
    tensors = [jax.new_ref(x) if place in states else x for place, x in enumerate(arrays)]
    with supply_keys(bits):
        outputs = program(*tensors)
    outputs = [y[...] if isinstance(y, jax.Ref) else y for y in outputs]
    return outputs, [jax.lax.stop_gradient(jax.freeze(tensors[place])) for place in states]
