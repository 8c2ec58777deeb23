"""Flattens a call's nested arguments into tensors by name."""

import inspect
import keyword
import re
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from opcheck.core.case import GRAPH, UPSTREAM
from opcheck.core.errors import UsageError

MAX_TENSORS = 64
_RESERVED_NAMES = (UPSTREAM, GRAPH, "output", "self")


class CallTemplate:
    """A call's arguments, with a named slot for each tensor.

    Tensors are named after the function's parameters. A tensor that is passed twice has one name.
    """

    def __init__(self, function: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        try:
            paths, self._structure = pytree.tree_flatten_with_path((tuple(args), dict(kwargs)))
        except RecursionError:
            raise UsageError("the arguments are nested too deeply, or hold themselves") from None
        positional, self.tensors = _list_positional_names(function), dict[str, Tensor]()
        self._leaves: list[Any] = []
        self._names: dict[int, str] = {}
        for index, ((_, *path), leaf) in enumerate(paths):
            self._leaves.append(None if isinstance(leaf, Tensor) else leaf)
            if isinstance(leaf, Tensor):
                twin = next((name for name, x in self.tensors.items() if x is leaf), None)
                self._names[index] = twin or self._name_tensor(path, positional)
                self.tensors[self._names[index]] = leaf
            if len(self.tensors) > MAX_TENSORS:
                raise UsageError(f"a call may have {MAX_TENSORS} tensors. Pass fewer")

    @property
    def non_tensors(self) -> list[Any]:
        return [leaf for leaf in self._leaves if leaf is not None]

    def call(self, function: Callable[..., Any], tensors: Mapping[str, Tensor]) -> Any:
        leaves = [tensors.get(self._names.get(i, ""), x) for i, x in enumerate(self._leaves)]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        return function(*args, **kwargs)

    def wrap(self, function: Callable[..., Any]) -> Callable[..., list[Any]]:
        """Return a function that takes the tensors by name, and returns a flat list."""
        return lambda **tensors: flatten_outputs(self.call(function, tensors))

    def _name_tensor(self, path: list[Any], positional: list[str]) -> str:
        first, *rest = (
            getattr(key, "idx", None) if hasattr(key, "idx") else _format_key(key) for key in path
        )
        if isinstance(first, int):
            first = positional[first] if first < len(positional) else f"input{first}"
        return make_name("_".join(map(str, [first, *rest])), self.tensors, "input")


def make_name(words: str, taken: Container[str], prefix: str) -> str:
    """Return an unused identifier, with `prefix` before words that begin with a digit."""
    name = re.sub(r"\W", "_", words, flags=re.ASCII)
    name = name if name.isidentifier() else prefix + name
    while name in taken or name in _RESERVED_NAMES or keyword.iskeyword(name):
        name += "_"
    return name


def flatten_outputs(returned: Any) -> list[Any]:
    """Return the leaves of a result, without Nones. A mapping's values are sorted by key."""
    if isinstance(returned, Mapping):
        returned = [returned[key] for key in sorted(returned, key=str)]
    if isinstance(returned, tuple | list):
        return [leaf for item in returned for leaf in flatten_outputs(item)]
    return [] if returned is None else [returned]


def list_parameter_names(function: object) -> list[str]:
    return [parameter.name for parameter in _read_parameters(function)]


def _read_parameters(function: Any) -> list[inspect.Parameter]:
    with suppress(TypeError, ValueError):  # built-in functions have no signature
        return list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    return []


def _list_positional_names(function: object) -> list[str]:
    return [p.name for p in _read_parameters(function) if p.kind < p.VAR_POSITIONAL]


def _format_key(key: Any) -> str:
    return str(getattr(key, "key", getattr(key, "name", "")))
