"""Saves the user's modules and tensors, and puts them back as they were."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from opcheck.cases.space import MAX_ELEMENTS


class SavedAttributes:
    """A snapshot of some modules' attributes, and of what their lists, dicts and sets hold."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        held = (x for module in modules for x in (vars(module), *vars(module).values()))
        self._saved: list[tuple[Any, Any]] = [
            (x, x.copy()) for x in held if isinstance(x, dict | list | set) and _is_builtin(x)
        ]

    def restore(self) -> None:
        for container, items in self._saved:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(items)


class SavedTensor:
    """A snapshot of a tensor's memory and values. A very large parameter's values are not kept."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._alias = tensor, tensor.detach()
        is_copied = tensor.numel() <= MAX_ELEMENTS or not isinstance(tensor, nn.Parameter)
        self._values = self._alias.clone() if is_copied else None

    def has_moved(self) -> bool:
        """True after `resize_`, or an assignment to `.data`."""
        return not shares_memory(self._tensor, self._alias)

    def has_other_values(self) -> bool:
        return self._values is not None and not torch.equal(
            _view_as_bytes(self._alias), _view_as_bytes(self._values)
        )

    def restore(self) -> None:
        with torch.inference_mode(self._tensor.is_inference()):
            if self.has_moved():
                self._tensor.data = self._alias
            if self._values is not None and self.has_other_values():
                self._alias.data.copy_(self._values)


@contextmanager
def preserve(modules: Iterable[nn.Module], tensors: Iterable[Tensor]) -> Iterator[None]:
    """Restore the modules and tensors on exit, and hide their `.grad` until then."""
    every = list(tensors)
    attributes, saved = SavedAttributes(modules), [SavedTensor(x) for x in every if is_plain(x)]
    gradients = {x: x.grad for x in every if x.is_leaf}
    for x in gradients:
        x.grad = None
    try:
        yield
    finally:
        attributes.restore()
        for own in saved:
            own.restore()
        for x, gradient in gradients.items():
            x.grad = gradient


def imitate(copy: Tensor, original: Tensor) -> Tensor:
    """Give a copy the attributes that libraries keep on a weight, and make it a Parameter."""
    vars(copy).update(vars(original))
    if isinstance(original, nn.Parameter):
        vars(copy)["_is_param"] = True
    return copy


def is_plain(x: Tensor) -> bool:
    """True for a dense tensor with data, of no subclass but `Parameter`."""
    is_dense = x.layout is torch.strided and not (x.is_nested or x.is_meta or x.is_quantized)
    return type(x) in (Tensor, nn.Parameter) and is_dense


def shares_memory(a: Tensor, b: Tensor) -> bool:
    """True if both are the very same elements."""

    def locate(x: Tensor) -> object:
        return x.storage_offset(), x.shape, x.stride()

    return a.untyped_storage() is b.untyped_storage() and locate(a) == locate(b)


def is_uniform(x: Tensor) -> bool:
    """True for weights such as a norm's ones and zeros, on which a wrong index does no harm."""
    if not (is_plain(x) and x.is_floating_point() and x.itemsize > 1 and x.numel()):
        return False
    least, most = x.detach().min().item(), x.detach().max().item()
    return least == most and abs(most) < torch.inf and (x.numel() > 1 or most in (0, 1))


def vary_uniform(x: Tensor, seed: int) -> Tensor:
    """Return values near those of a uniform tensor. Every fourth element keeps its own."""
    generator = torch.Generator().manual_seed(seed)
    steps = torch.empty(x.shape, dtype=torch.float32, device="cpu")
    steps.uniform_(0.125, 0.5, generator=generator)
    value = x.detach().max().item()
    if value or isinstance(x, nn.Parameter):  # a buffer of zeros may be a variance
        steps *= torch.randint(2, x.shape, generator=generator, device="cpu") * 2 - 1
    steps.view(-1)[3::4] = 0
    return torch.empty_like(x).copy_(value + steps * (value or 1))


def _is_builtin(container: object) -> bool:
    """True for Python's own containers. A subclass may refuse to be cleared."""
    return type(container).__module__ in ("builtins", "collections")


def _view_as_bytes(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
