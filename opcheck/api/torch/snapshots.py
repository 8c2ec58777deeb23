"""Saves the user's modules and tensors, and puts them back as they were."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from opcheck.api.torch.tensors import shares_memory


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
    """A snapshot of where a tensor's memory lies, and with `keeps_values` of what it holds."""

    def __init__(self, tensor: Tensor, keeps_values: bool = True) -> None:
        self._tensor, self._alias = tensor, tensor.detach()
        self._values = self._alias.clone() if keeps_values else None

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


def _is_builtin(container: object) -> bool:
    """True for Python's own containers. A subclass may refuse to be cleared."""
    return type(container).__module__ in ("builtins", "collections")


def _view_as_bytes(x: Tensor) -> Tensor:
    return (
        x.resolve_conj().resolve_neg().contiguous().as_strided([x.numel()], [1]).view(torch.uint8)
    )
