"""Converts parsed TOML and JSON to typed structs, with errors that name the cause and the fix.

msgspec does the checking. Only after it has refused a value is the wrong part looked for.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass
from enum import EnumType
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta

from opcheck.core.errors import UsageError, unknown_name

T = TypeVar("T")

# An error says that a value "must be" its type's description.
Count = Annotated[int, Meta(ge=0, description="a whole number from 0 up")]
Finite = Annotated[
    float, Meta(ge=-sys.float_info.max, le=sys.float_info.max, description="a finite number")
]
_DESCRIPTIONS = {str: "a text", bool: "true or false", int: "a whole number", float: "a number"}
_DESCRIPTIONS |= dict.fromkeys((list, tuple, Sequence), "a list")
_LONGEST_QUOTE = 80
# The second comes from a key or a name with a lone surrogate.
_REFUSALS = (msgspec.ValidationError, UnicodeError)


def convert(data: object, kind: type[T], name: str = "") -> T:
    """Convert parsed data to a struct or a dataclass, or raise a UsageError that says why not.

    name: what an error calls the whole, such as "the header".
    """
    if isinstance(data, dict) and is_dataclass(kind):
        refuse_unknown_keys(data, kind)
    try:
        return msgspec.convert(data, kind)
    except _REFUSALS as error:
        if isinstance(error.__cause__, UsageError):  # from a struct's __post_init__
            raise error.__cause__ from None
        raise _explain(data, kind, name) from None


def refuse_unknown_keys(table: dict[str, Any], kind: Any) -> None:
    """Refuse a mistyped key. msgspec does so only for a struct, and not for a dataclass."""
    if not table.keys() <= (valid := _get_hints(kind)).keys():
        raise unknown_name("key", next(k for k in table if k not in valid)[:_LONGEST_QUOTE], valid)


@contextmanager
def errors_at(place: object) -> Iterator[None]:
    """Put a place, such as a file's name, before the message of a UsageError."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None


def require_readable(version: object, newest: int) -> None:
    """Refuse a file whose format is newer than this release."""
    if type(version) is int and version > newest:
        raise UsageError(f"it has format {version}, newer than {newest}. Upgrade opcheck")


def _explain(value: Any, hint: Any, name: str) -> UsageError:
    """Return the error for the innermost part of a refused value that does not fit its type."""
    kind, description = _unwrap(hint)
    if isinstance(kind, EnumType) or get_origin(kind) is Literal:
        return unknown_name(name, str(value)[:_LONGEST_QUOTE], get_args(kind) or map(str, kind))
    for part, part_hint, part_name in _list_parts(value, kind, name):
        try:
            msgspec.convert(part, part_hint)
        except _REFUSALS:
            return _explain(part, part_hint, part_name)
    message = f"{name or 'it'} must be {description}"
    if isinstance(value, str) and kind in (bool, int, float):
        message += ", without quotes"
    with suppress(ValueError):  # Python refuses to print an integer of thousands of digits
        message += f": {value!r:.{_LONGEST_QUOTE}}"
    return UsageError(message)


def _unwrap(hint: Any) -> tuple[Any, str]:
    """Return a type without its constraints and its `| None`, and its description."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        kind, description = _unwrap(arguments[0])
        return kind, arguments[-1].description or description
    if origin in (Union, UnionType):
        members = [_unwrap(member) for member in arguments if member is not NoneType]
        return members[0][0], " or ".join(description for _, description in members)
    return hint, _DESCRIPTIONS.get(origin or hint, "a table of keys and values")


def _list_parts(value: Any, kind: Any, name: str) -> list[tuple[Any, Any, str]]:
    """List each item or field of a value, with its type and its name. Refuse wrong keys."""
    origin, arguments = get_origin(kind), get_args(kind)
    if isinstance(value, list) and origin in (list, tuple, Sequence):
        return [(item, arguments[0], f"an item of {name}") for item in value]
    if not isinstance(value, dict):
        return []
    if origin in (dict, Mapping):
        return [(v, arguments[1], f"{k[:_LONGEST_QUOTE]} in {name}") for k, v in value.items()]
    if not (is_dataclass(kind) or hasattr(kind, "__struct_fields__")):
        return []
    refuse_unknown_keys(value, kind)
    fields = msgspec.inspect.type_info(kind).fields  # type: ignore[attr-defined]
    if absent := " and ".join(f.name for f in fields if f.required and f.name not in value):
        raise UsageError(f"{name} lacks {absent}" if name else f"add {absent}")
    return [(item, _get_hints(kind)[key], key) for key, item in value.items()]


@cache
def _get_hints(kind: Any) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)
