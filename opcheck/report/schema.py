"""What the lines of results and timings files must look like. They come from anywhere."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from opcheck.case import LEVELS
from opcheck.errors import UsageError, require, unknown
from opcheck.result import Status

_WORDS = {str: "a text", bool: "true or false", int: "a whole number", float: "a finite number"}
_LARGEST_INT = 2**63


@dataclass(frozen=True)
class Fields:
    """An object with these keys. An optional one may be null.

    Other shapes: a type, a set of texts, [shape] for a list, {str: shape} for any keys, and
    `object` for a text or a number.
    """

    required: Mapping[str, Any]
    optional: Mapping[str, Any] = field(default_factory=dict)


_STATUS = {status.value for status in Status}
_FACTS, _COUNTS = {str: str}, {str: int}
_PICTURE = Fields({"shape": [int], "map": [str], "histogram": [int]})
_FINDING = Fields(
    {"tensor": str, "symptom": str, "text": str}, {"error": float, "picture": _PICTURE}
)
RESULT = Fields(
    dict.fromkeys(("id", "op", "backend", "dtype", "check"), str) | {"status": _STATUS},
    dict.fromkeys(("kernel", "note", "known", "rerun"), str)
    | {"budget_used": float, "findings": [_FINDING], "observed": {str: object}}
    | {"counts": _COUNTS, "find_seed": int, "run": int},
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
    if isinstance(shape, Fields):
        _require_type(value, dict, name, "an object")
        for key, item in list(value.items()):
            wanted = shape.required.get(key) or shape.optional.get(key)
            if wanted is str and type(item) is str:
                continue
            if wanted is None:
                raise unknown("key", key[:80], [*shape.required, *shape.optional])
            if item is None and key in shape.optional:
                del value[key]
            else:
                conform(item, wanted, key)
        if not value.keys() >= shape.required.keys():
            raise UsageError(f"{name} lacks {', '.join(sorted(shape.required.keys() - value))}")
    elif isinstance(shape, set):
        if not (type(value) is str and value in shape):
            require(name, str(value)[:80], sorted(shape))
    elif isinstance(shape, list):
        _require_type(value, list, name, "a list")
        for item in value:
            conform(item, shape[0], f"an item of {name}")
    elif isinstance(shape, dict):
        _require_type(value, dict, name, "an object")
        for item in value.values():
            conform(item, shape[str], f"a value in {name}")
    elif not _is_a(value, shape):
        raise UsageError(f"{name} must be {_WORDS.get(shape, 'a text or a number')}: {value!r:.80}")


def _is_a(value: object, kind: type) -> bool:
    if type(value) is int:
        return kind in (int, float, object) and value >= 0 and (kind is int or value < _LARGEST_INT)
    if type(value) is float:
        return kind in (float, object) and math.isfinite(value)
    return type(value) is (str if kind is object else kind)


def _require_type(value: object, kind: type, name: str, words: str) -> None:
    if type(value) is not kind:
        raise UsageError(f"{name} must be {words}: {value!r:.80}")
