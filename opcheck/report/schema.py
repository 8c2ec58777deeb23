"""What the lines of results and timings files must look like. They come from anywhere."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from opcheck.core.case import LEVELS
from opcheck.core.errors import UsageError, require, unknown_name
from opcheck.core.result import Status, Unjudged

_WORDS = {str: "a text", bool: "true or false", int: "a whole number", float: "a finite number"}
_WORDS |= {list: "a list", dict: "an object"}
_LARGEST_INT = 2**63


@dataclass(frozen=True)
class Fields:
    """An object with these keys. An optional one may be null.

    Other shapes: a type, a set of texts, [shape] for a list, {str: shape} for any keys, and
    `object` for a text or a number.
    """

    required: Mapping[str, Any]
    optional: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def every(self) -> dict[str, Any]:
        return {**self.required, **self.optional}


_STATUS = {status.value for status in Status}
_FACTS, _COUNTS = {str: str}, {str: int}
_PICTURE = Fields({"shape": [int], "map": [str], "histogram": [int]})
_FINDING = Fields(
    {"tensor": str, "symptom": str, "text": str},
    {"error": float, "picture": _PICTURE, "lost": float, "budget_under": {str: float}},
)
RESULT = Fields(
    dict.fromkeys(("id", "op", "backend", "dtype", "check"), str) | {"status": _STATUS},
    dict.fromkeys(("kernel", "note", "known", "rerun"), str)
    | {"budget_used": float, "findings": [_FINDING], "observed": {str: object}}
    | {"counts": _COUNTS, "find_seed": int, "run": int, "confirmed": bool, "seconds": float}
    | {"judged": [str], "unjudged": {str: {cause.value for cause in Unjudged}}},
)
_PLAN = Fields(
    {"backends": [str], "checks": [str], "level": set(LEVELS), "seed": int, "strict": bool}
    | {"cases": _COUNTS},
    {
        "sample": int,
        "sanitizer": str,
        "shards": Fields(
            {"of": int, "held": [int], "items": [str], "toggles": [str], "finds": str}
        ),
        "finds": Fields({"cases": int}, {"file": str, "unknown": [str]}),
        "toggled": {str: _COUNTS},
        "toggles": {
            str: [Fields({"name": str, "values": [str], "may_change": str, "fresh": bool})]
        },
        "nondeterministic": {str: [str]},
        "named": Fields({}, {key: [str] for key in ("ops", "dtypes", "checks", "toggles")}),
        "missing_dtypes": {str: {str: [str]}},
        "kernels": {str: {str: [str]}},
    },
)
_ENVIRONMENT = Fields(
    {"backends": {str: _FACTS}},
    dict.fromkeys(("opcheck", "numpy", "scipy", "python", "platform"), str) | {"inherited": _FACTS},
)
RUN = Fields(
    {"started": str, "plan": _PLAN, "environment": _ENVIRONMENT},
    {"known": _FACTS, "known_in": _FACTS, "graphs": {str: _FACTS}, "errors": [str]}
    | {"dropped": _FACTS}
    | {"unmatched": Fields({"own": [str], "shipped": [str]})},
)
RUNS = Fields(
    {"runs": [RUN]},
    {"started": str, "plan": Fields({"backends": [str]}), "environment": _ENVIRONMENT},
)
BENCH = Fields({"started": str, "seed": int, "size": int, "backends": {str: _FACTS}})
TIMING = Fields(
    dict.fromkeys(("op", "workload", "dtype", "backend", "case"), str) | {"status": _STATUS},
    dict.fromkeys(("kernel", "note", "known"), str)
    | {"repeats": int, "seconds": {str: float}, "dense": [str]},
)


def conform(value: Any, shape: Any, name: str) -> None:
    """Refuses a value of another shape, and drops optional keys that are null."""
    kind = type(shape)
    if kind is Fields:
        _conform_fields(value, shape, name)
    elif kind is set:
        if not (type(value) is str and value in shape):
            require(name, str(value)[:80], sorted(shape))
    elif kind is list or kind is dict:
        _require_type(value, kind, name)
        items, wanted = (value, shape[0]) if kind is list else (value.values(), shape[str])
        if not _are_plainly(items, wanted):
            for item in items:
                conform(item, wanted, f"an item of {name}")
    elif not _is_a(value, shape):
        raise UsageError(f"{name} must be {_WORDS.get(shape, 'a text or a number')}: {value!r:.80}")


def _conform_fields(value: Any, shape: Fields, name: str) -> None:
    _require_type(value, dict, name)
    every = shape.every
    for key in [key for key, item in value.items() if not type(item) is every.get(key) is str]:
        if key not in every:
            raise unknown_name("key", key[:80], every)
        if value[key] is None and key in shape.optional:
            del value[key]
        else:
            conform(value[key], every[key], key)
    if not value.keys() >= shape.required.keys():
        raise UsageError(f"{name} lacks {', '.join(sorted(shape.required.keys() - value))}")


def _are_plainly(items: Collection[Any], shape: object) -> bool:
    """Spares a call for each item."""
    types = set(map(type, items))
    if types == {str}:
        return shape is str or shape is object
    return types == {int} and shape is int and min(items) >= 0


def _is_a(value: object, kind: type) -> bool:
    if type(value) is int:
        return kind in (int, float, object) and value >= 0 and (kind is int or value < _LARGEST_INT)
    if type(value) is float:
        return kind in (float, object) and math.isfinite(value)
    return type(value) is (str if kind is object else kind)


def _require_type(value: object, kind: type, name: str) -> None:
    if type(value) is not kind:
        raise UsageError(f"{name} must be {_WORDS[kind]}: {value!r:.80}")
