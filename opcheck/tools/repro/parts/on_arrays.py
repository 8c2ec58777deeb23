"""The backward pass in each mode, for libraries whose gradients are plain values."""

from collections.abc import Callable
from typing import Any

from opcheck.tools.repro.parts.common import Kernel, Tensors, flat, named

LEARNING: list[str]
OUTPUTS: list[str]
backward: Callable[[Tensors, Any, Any], Any]
# Gives the outputs, and a function from the upstream gradients in `t` to the gradients.
differentiated: Callable[[Kernel, Tensors], Any]


def by_hand(kernel: Kernel, t: Tensors) -> Any:
    outputs = named(kernel(t))

    def pull(t: Tensors) -> Tensors:
        upstream, returned = [t.get(f"upstream.{name}") for name in OUTPUTS], [*outputs.values()]
        several = tuple(upstream), returned
        return backward(t, *(several if OUTPUTS[1:] else (upstream[0], returned[0])))

    return outputs, pull


def gradients_of(found: Any, names: list[str]) -> Tensors:
    """A hand-written backward pass gives them in order, or by name."""
    if isinstance(found, dict):
        lists = {name: given for name, given in found.items() if isinstance(given, list | tuple)}
        items = {f"{name}.{i}": g for name, given in lists.items() for i, g in enumerate(given)}
        return {f"grad.{name}": g for name, g in (found | items).items() if name not in lists}
    found = flat(found)
    found = [g for g in found if g is not None] if len(found) > len(names) else found
    return {f"grad.{name}": g for name, g in zip(names, found, strict=False)}


def total(*rounds: Tensors) -> Tensors:
    present = {name: [r[name] for r in rounds if r.get(name) is not None] for name in rounds[0]}
    return {name: sum(parts[1:], parts[0]) for name, parts in present.items() if parts}


def refilled(old: Any, new: Any) -> Any:
    """The new array's data in the old one, if it fits."""
    if old is None or (old.dtype, old.shape, old.strides) != (new.dtype, new.shape, new.strides):
        return new
    old[...] = new
    return old


def forward_and_backward(kernel: Kernel, t: Tensors) -> Tensors:
    outputs, pull = differentiated(kernel, t)
    return t | outputs | pull(t)


def second_of_two_backward_passes(kernel: Kernel, t: Tensors) -> Tensors:
    outputs, pull = differentiated(kernel, t)
    pull(t | {name: g + g for name, g in t.items() if name.startswith("upstream.")})
    return t | outputs | pull(t)


def twice_into_filled_gradients(kernel: Kernel, t: Tensors) -> Tensors:
    outputs, pull = differentiated(kernel, t)
    filled = {f"grad.{name}": t[f"companion.{name}"] for name in LEARNING}
    return t | outputs | total(filled, pull(t), pull(t))


def three_calls_that_add_up(kernel: Kernel, t: Tensors) -> Tensors:
    outputs, pull = differentiated(kernel, t)
    return t | outputs | total(pull(t), *(differentiated(kernel, t)[1](t) for _ in range(2)))
