"""JAX's arrays, and its own backward pass."""

from typing import Any

import jax
import numpy as np

from opcheck.tools.repro.parts.common import Kernel, Tensors, named

DATA: Any
LEARNING: list[str]
OUTPUTS: list[str]


def tensor(name: str, dtype: Any, shape: Any) -> Any:
    return jax.numpy.array(DATA[name].astype(dtype).reshape(shape))


def values(x: Any) -> Any:
    return np.array(x[...], np.float64)


def refilled(old: Any, new: Any) -> Any:
    """JAX's arrays cannot be written."""
    return new


def differentiated(kernel: Kernel, t: Tensors) -> Any:
    learning = {name: t[name] for name in LEARNING}
    outputs, pull = jax.vjp(lambda inputs: named(kernel(t | inputs)), learning)

    def gradients(t: Tensors) -> Tensors:
        nothing = {name: np.zeros(y.shape, jax.float0) for name, y in outputs.items()}
        [found] = pull({name: t.get(f"upstream.{name}", nothing[name]) for name in OUTPUTS})
        return {f"grad.{name}": g for name, g in found.items()}

    return outputs, gradients


def second_derivatives(kernel: Kernel, t: Tensors) -> Tensors:
    def first(given: Tensors) -> Any:
        outputs, pull = differentiated(kernel, t | given)
        return pull(t | given), outputs

    sources = {n: x for n, x in t.items() if n in LEARNING or n.startswith("upstream.")}
    gradients, pull, outputs = jax.vjp(first, sources, has_aux=True)
    [second] = pull({f"grad.{name}": t[f"companion.{name}"] for name in LEARNING})
    return t | outputs | gradients | {f"grad.grad.{name}": g for name, g in second.items()}
