"""Flattens a call: its nested arguments into tensors by name, and its result into a list."""

import inspect
import keyword
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from opcheck.api.torch.boundary import Boundary, is_complex
from opcheck.backends.base import MalformedResult
from opcheck.core.case import GRAPH, UPSTREAM
from opcheck.core.errors import UsageError
from opcheck.core.wording import abbreviate

# Takes its tensors by name, and returns a flat list.
FlatFunction = Callable[..., list[Any]]

MAX_TENSORS = 64
# The argument of a case that holds its `CallForm`.
FORM = "_form"
_RESERVED_NAMES = (UPSTREAM, GRAPH, FORM, "output", "self")


@dataclass(frozen=True)
class _Leaf:
    value: Any
    slot: str | None
    constant: str | None


@dataclass(frozen=True, eq=False)
class CallForm:
    """A call's nested arguments without its tensors. A case that has another holds it as `FORM`.

    slots, constants: by position among the leaves, the name of each tensor and of each other value.
    changed: by name, other values for constants, and keywords that the user did not pass.
    rounded: the tensors that a kernel may take as if they were off by one rounding.
    """

    structure: pytree.TreeSpec
    leaves: tuple[Any, ...]
    slots: Mapping[int, str]
    constants: Mapping[int, str]
    changed: Mapping[str, Any] = field(default_factory=dict)
    rounded: tuple[str, ...] = ()

    def call(self, function: Callable[..., Any], tensors: Mapping[str, Tensor]) -> Any:
        values = {i: tensors[name] for i, name in self.slots.items()}
        values |= {i: self.changed[n] for i, n in self.constants.items() if n in self.changed}
        leaves = [values.get(i, leaf) for i, leaf in enumerate(self.leaves)]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        added = {n: value for n, value in self.changed.items() if n not in self.constants.values()}
        return function(*args, **kwargs, **added)

    def get_constants(self) -> dict[str, Any]:
        return {name: self.leaves[i] for i, name in self.constants.items()} | dict(self.changed)

    def list_tensor_lists(self) -> list[list[str]]:
        """Name the tensors of each argument that is a list of two or more, and of nothing else."""
        found: list[list[str]] = []

        def note(names: list[str]) -> list[str]:
            found.append(names)
            return names

        self.with_lists(note)
        return found

    def with_lists(self, change: Callable[[list[str]], list[str]]) -> "CallForm":
        """Return the call in which `change` has named the tensors of each such list anew."""

        def rebuild(x: Any) -> Any:
            if type(x) is list and x[1:] and all(getattr(item, "slot", None) for item in x):
                return [_Leaf(None, name, None) for name in change([item.slot for item in x])]
            return x

        args, kwargs = pytree.tree_unflatten(
            [_Leaf(x, self.slots.get(i), self.constants.get(i)) for i, x in enumerate(self.leaves)],
            self.structure,
        )
        rebuilt = tuple(map(rebuild, args)), {key: rebuild(x) for key, x in kwargs.items()}
        leaves, structure = pytree.tree_flatten(rebuilt)
        return replace(
            self,
            structure=structure,
            leaves=tuple(leaf.value for leaf in leaves),
            slots={i: leaf.slot for i, leaf in enumerate(leaves) if leaf.slot},
            constants={i: leaf.constant for i, leaf in enumerate(leaves) if leaf.constant},
        )

    def without(self, name: str) -> "CallForm":
        """Return the call that passes None in place of a tensor."""
        return replace(self, slots={i: own for i, own in self.slots.items() if own != name})

    def with_alias(self, name: str, other: str) -> "CallForm":
        """Return the call that passes the tensor `other` in place of `name` too."""
        return replace(self, slots={i: other if n == name else n for i, n in self.slots.items()})


class CallTemplate:
    """A call's arguments, with a named slot for each tensor.

    Tensors are named after the function's parameters. A tensor that is passed twice has one name.
    """

    def __init__(self, function: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        try:
            paths, structure = pytree.tree_flatten_with_path((tuple(args), dict(kwargs)))
        except RecursionError:
            raise UsageError("the arguments are nested too deeply, or hold themselves") from None
        self._parameters = read_parameters(function)
        self._positional, self._keywords = len(args), set(kwargs)
        self.tensors: dict[str, Tensor] = {}
        # By the inputs' shapes and flags, since a reference may return less with some of them.
        self._wanted_results: dict[object, list[str]] = {}
        # Likewise, the slots that the reference has written and returned, if it returns no more.
        self._written_results: dict[object, list[int]] = {}
        slots, constants = dict[int, str](), dict[int, str]()
        for index, ((_, *path), leaf) in enumerate(paths):
            if isinstance(leaf, Tensor):
                twin = next((name for name, x in self.tensors.items() if x is leaf), None)
                slots[index] = twin or self._name_leaf(path, self.tensors)
                self.tensors[slots[index]] = leaf
            elif isinstance(leaf, bool | int | float | str) and len(constants) < MAX_TENSORS:
                constants[index] = self._name_leaf(path, constants.values())
            if len(self.tensors) > MAX_TENSORS:
                raise UsageError(f"a call may have {MAX_TENSORS} tensors. Pass fewer")
        leaves = tuple(None if isinstance(leaf, Tensor) else leaf for _, leaf in paths)
        self.form = CallForm(structure, leaves, slots, constants)
        self._boundary = Boundary()
        self.tensors = self._boundary.convert_inputs(self.tensors)

    @property
    def non_tensors(self) -> list[Any]:
        return [leaf for leaf in self.form.leaves if leaf is not None]

    def list_defaults(self, function: object) -> dict[str, Any]:
        """Return the function's defaults for the keywords that this call leaves out."""
        return {
            p.name: p.default
            for index, p in enumerate(read_parameters(function))
            if p.default is not p.empty and p.name not in self._keywords
            if p.kind is p.KEYWORD_ONLY
            or (p.kind is p.POSITIONAL_OR_KEYWORD and index >= self._positional)
        }

    def wrap(self, function: Callable[..., Any]) -> FlatFunction:
        convert = self._boundary.convert_outputs
        return lambda **tensors: convert(flatten_outputs(self._call(function, tensors)))

    def wrap_reference(self, reference: Callable[..., Any]) -> FlatFunction:
        """Wrap a function, and note the dict keys of its result and the places of its Nones."""

        def call(**tensors: Tensor) -> list[Any]:
            inputs = {i: tensors[name] for i, name in self._get_form(tensors).slots.items()}
            key, versions = self._describe(tensors), {i: x._version for i, x in inputs.items()}
            returned = self._call(reference, tensors)
            self._wanted_results[key] = list(_describe_leaves(returned))
            written = {id(x): i for i, x in inputs.items() if x._version != versions[i]}
            outputs = flatten_outputs(returned)
            slots = [written[id(y)] for y in outputs if id(y) in written]
            self._written_results[key] = slots if len(slots) == len(outputs) else []
            return self._boundary.convert_outputs(outputs)

        return call

    def wrap_kernel(self, kernel: Callable[..., Any]) -> FlatFunction:
        """Wrap a function, and hold its result to the structure of the reference's."""

        def call(**tensors: Tensor) -> list[Any]:
            key, noted = self._describe(tensors), self._wanted_results
            returned = self._call(kernel, tensors)
            outputs, got = flatten_outputs(returned), list(_describe_leaves(returned))
            wanted = noted.get(key) or next(iter(noted.values()), got)
            # One that works in place may return its input, or what its launch returned.
            made = {id(y) for y in outputs if isinstance(y, Tensor)} - {*map(id, tensors.values())}
            if wanted == ["None"] and not made:
                return []
            if returned is None and (slots := self._written_results.get(key)):
                return [tensors[self._get_form(tensors).slots[place]] for place in slots]
            if got != wanted:
                raise MalformedResult(
                    f"returned ({abbreviate(got, 12)}), wanted ({abbreviate(wanted, 12)})"
                )
            return self._boundary.convert_outputs(outputs)

        return call

    def _call(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        form = self._get_form(arguments)
        return self._boundary.call(lambda restored: form.call(function, restored), arguments)

    def _get_form(self, arguments: Mapping[str, Any]) -> CallForm:
        return arguments.get(FORM, self.form)

    def _describe(self, arguments: Mapping[str, Any]) -> object:
        form = self._get_form(arguments)
        return *(arguments[name].shape for name in form.slots.values()), *form.changed.items()

    def _name_leaf(self, path: list[Any], taken: Container[str]) -> str:
        first, *rest = map(_read_key, path)
        if hasattr(path[0], "idx"):
            positional = [p.name for p in self._parameters if p.kind < p.VAR_POSITIONAL]
            first = positional[first] if first < len(positional) else f"input{first}"
        return make_name("_".join(map(str, [first, *rest])), taken, "input")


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


def read_parameters(function: Any) -> list[inspect.Parameter]:
    with suppress(TypeError, ValueError):  # built-in functions have no signature
        return list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    return []


def _read_key(key: Any) -> Any:
    """Return the index, dict key or attribute name in one step of a pytree path."""
    return next((getattr(key, name) for name in ("idx", "key", "name") if hasattr(key, name)), "")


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
        yield keys + ("None" if returned is None else "complex " * is_complex(returned) + "tensor")
