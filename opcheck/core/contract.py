"""What a kernel demands of its inputs, and what it may destroy."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from opcheck.core.errors import UsageError
from opcheck.core.wording import abbreviate

# What CUDA's allocators give. No case could promise more.
_MAX_ALIGNMENT = 256
_MAX_MULTIPLE = 2**20
_FLAGS = ("empty", "finite", "backward_once", "default_stream", "aliasing")
_LOSSES = {
    "overwrites": "what is left in {} after the call",
    "contiguous": "strided views of {}",
    "aligned": "misaligned slices of {}",
    "multiple_of": "other lengths of {}",
    "empty": "empty tensors",
    "finite": "NaN and infinity, as from masks and overflow",
    "backward_once": "a second backward pass through one graph",
    "default_stream": "side streams, which CUDA graphs need",
    "aliasing": "arguments that share memory",
}


@dataclass(frozen=True, kw_only=True, repr=False)
class Contract:
    """What a kernel demands and may destroy. It removes cases, and never widens a budget.

    Tensors are named as in failures. "upstream" is the upstream gradient, and True means all.

    overwrites: these may hold anything afterwards. Guard bands still apply around them.
    contiguous: these are only given contiguous, though they may start at any element.
    aligned: the bytes that every tensor's address is a multiple of, or those by tensor. It is a
        power of two up to 256, and on a CPU PyTorch gives no more than 64.
    multiple_of: by size name, what its lengths are multiples of, as in {"head": 16}.
    empty: False if no tensor may be empty.
    finite: True if no input or exact output may hold NaN or infinity.
    backward_once: the graph is never kept for a second backward pass. Second derivatives then go
        unchecked.
    default_stream: the kernel never runs on a side stream.
    aliasing: False if no two arguments may share memory.
    """

    overwrites: Collection[str] | bool = False
    contiguous: Collection[str] | bool = False
    aligned: Mapping[str, int] | int = 1
    multiple_of: Mapping[str, int] = field(default_factory=dict)
    empty: bool = True
    finite: bool = False
    backward_once: bool = False
    default_stream: bool = False
    aliasing: bool = True

    def __post_init__(self) -> None:
        for name in _FLAGS:
            if not isinstance(value := getattr(self, name), bool):
                raise UsageError(f"Contract({name}=) takes True or False, not {value!r}")
        vars(self).update(
            overwrites=_parse_names("overwrites", self.overwrites),
            contiguous=_parse_names("contiguous", self.contiguous),
            aligned=_parse_alignment(self.aligned),
            multiple_of=_parse_multiples(self.multiple_of),
        )

    def __repr__(self) -> str:
        return f"Contract({', '.join(f'{k}={v!r}' for k, v in self.to_json().items())})"

    def __hash__(self) -> int:
        return hash(tuple(self.to_json()))

    def __bool__(self) -> bool:
        """False for a contract that says nothing."""
        return vars(self) != _USUAL

    def __or__(self, other: "Contract") -> "Contract":
        """Return the contract that says all that either does."""
        aligned: Mapping[str, int] | int
        if isinstance(self.aligned, int) or isinstance(other.aligned, int):
            each = [c.aligned for c in (self, other) if c.aligned != 1] or [1]
            most = max(n if isinstance(n, int) else max(n.values()) for n in each)
            aligned = most if each[1:] else each[0]
        else:
            aligned = _merge_multiples(self.aligned, other.aligned)
        return Contract(
            overwrites=_merge_names(self.overwrites, other.overwrites),
            contiguous=_merge_names(self.contiguous, other.contiguous),
            aligned=aligned,
            multiple_of=_merge_multiples(self.multiple_of, other.multiple_of),
            empty=self.empty and other.empty,
            finite=self.finite or other.finite,
            backward_once=self.backward_once or other.backward_once,
            default_stream=self.default_stream or other.default_stream,
            aliasing=self.aliasing and other.aliasing,
        )

    def to_json(self) -> dict[str, Any]:
        """Return the fields that are not as usual."""
        given = {name: value for name, value in vars(self).items() if value != _USUAL[name]}
        return {name: list(v) if isinstance(v, tuple) else v for name, v in given.items()}

    def describe_losses(self) -> str:
        """Say what goes unchecked under this contract."""
        named = {key: abbreviate([*names]) for key, names in self.list_tensors().items()}
        named["multiple_of"] = abbreviate([*self.multiple_of])
        return "; ".join(
            _LOSSES[key].format(named.get(key, "any tensor")) for key in self.to_json()
        )

    def list_tensors(self) -> dict[str, Collection[str]]:
        """List the tensors that each field names one by one."""
        named = {key: getattr(self, key) for key in ("overwrites", "contiguous", "aligned")}
        return {key: names for key, names in named.items() if not isinstance(names, int)}

    def may_overwrite(self, tensor: str) -> bool:
        return _covers(self.overwrites, tensor)

    def needs_contiguous(self, tensor: str) -> bool:
        return _covers(self.contiguous, tensor)

    def get_alignment(self, tensor: str) -> int:
        """Return the bytes that the tensor's address must be a multiple of."""
        if isinstance(self.aligned, int):
            return self.aligned
        return max((n for name, n in self.aligned.items() if _covers([name], tensor)), default=1)


def _covers(names: Collection[str] | bool, tensor: str) -> bool:
    """True if the tensor is named, or its list, or an item of it: `weights` holds `weights.0`."""
    if isinstance(names, bool):
        return names
    argument = tensor.partition(".")[0]
    return any(name in (tensor, argument) or name.partition(".")[0] == tensor for name in names)


def _parse_names(key: str, given: object) -> tuple[str, ...] | bool:
    if isinstance(given, bool):
        return given
    names = [given] if isinstance(given, str) else given
    is_list = isinstance(names, list | tuple | set | frozenset)
    if not (is_list and all(isinstance(name, str) for name in names)):  # type: ignore[attr-defined]
        raise UsageError(
            f"Contract({key}=) takes the tensors' names, such as ['input', 'upstream'], or True "
            "for all"
        )
    return tuple(sorted(set(names))) or False  # type: ignore[call-overload]


def _parse_alignment(given: Any) -> dict[str, int] | int:
    for name, n in given.items() if isinstance(given, Mapping) else [("", given)]:
        is_in_range = isinstance(name, str) and type(n) is int and 1 <= n <= _MAX_ALIGNMENT
        if not is_in_range or n.bit_count() != 1:
            raise UsageError(
                f"Contract(aligned=) takes bytes, as a power of two up to {_MAX_ALIGNMENT}: 16 for "
                f"all tensors, or such as {{'input': 16}}. Got {n!r}"
            )
    return (dict(given) or 1) if isinstance(given, Mapping) else given


def _parse_multiples(given: object) -> dict[str, int]:
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str) and type(n) is int and 1 <= n <= _MAX_MULTIPLE
        for name, n in given.items()
    ):
        raise UsageError(
            f"Contract(multiple_of=) takes whole numbers from 1 to {_MAX_MULTIPLE:,} by the name "
            "of a size, such as {'head': 16}"
        )
    return dict(given)


def _merge_names(a: Collection[str] | bool, b: Collection[str] | bool) -> Collection[str] | bool:
    if isinstance(a, bool) or isinstance(b, bool):
        return True if True in (a, b) else a or b
    return (*a, *b)


def _merge_multiples(a: Mapping[str, int], b: Mapping[str, int]) -> dict[str, int]:
    return {name: math.lcm(a.get(name, 1), b.get(name, 1)) for name in {**a, **b}}


NO_CONTRACT = Contract()
_USUAL = vars(NO_CONTRACT)
