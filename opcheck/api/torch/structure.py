"""Holds a kernel to the dict keys of its reference's result, and to the places of its Nones."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from opcheck.api.torch.arguments import CallTemplate, flatten_outputs
from opcheck.backends.base import MalformedResult
from opcheck.core.wording import abbreviate

_NOTHING = ["None"]


class ResultStructure:
    """Makes both functions take tensors by name and return flat lists."""

    def __init__(self, template: CallTemplate) -> None:
        self._template = template
        # By the inputs' shapes, since a reference may return less at some sizes.
        self._wanted: dict[object, list[str]] = {}

    def wrap_reference(self, reference: Callable[..., Any]) -> Callable[..., list[Any]]:
        def call(**tensors: Tensor) -> list[Any]:
            returned = self._template.call(reference, tensors)
            self._wanted[self._list_shapes(tensors)] = list(_describe_leaves(returned))
            return flatten_outputs(returned)

        return call

    def wrap_kernel(self, kernel: Callable[..., Any]) -> Callable[..., list[Any]]:
        def call(**tensors: Tensor) -> list[Any]:
            shapes = self._list_shapes(tensors)
            returned = self._template.call(kernel, tensors)
            outputs, got = flatten_outputs(returned), list(_describe_leaves(returned))
            wanted = self._wanted.get(shapes) or next(iter(self._wanted.values()), got)
            # One that works in place may return its input, or what its launch returned.
            made = {id(y) for y in outputs if isinstance(y, Tensor)} - {*map(id, tensors.values())}
            if wanted == _NOTHING and not made:
                return []
            if got != wanted:
                raise MalformedResult(
                    f"returned ({abbreviate(got, 12)}), wanted ({abbreviate(wanted, 12)})"
                )
            return outputs

        return call

    def _list_shapes(self, tensors: Mapping[str, Tensor]) -> object:
        return tuple(tensors[name].shape for name in self._template.tensors)


def _describe_leaves(returned: Any, keys: str = "") -> Iterator[str]:
    """Yield a word for each leaf, after the keys that lead to it. Lists and tuples add none."""
    if isinstance(returned, Mapping):
        for key in sorted(returned, key=str):
            inner = f"{keys}{format(key)!r}: " if isinstance(key, str) else f"{keys}{key!r}: "
            yield from list(_describe_leaves(returned[key], inner)) or [f"{inner}empty"]
    elif isinstance(returned, tuple | list):
        for item in returned:
            yield from _describe_leaves(item, keys)
    else:
        yield keys + ("None" if returned is None else "tensor")
