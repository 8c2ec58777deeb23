"""Puts shards together, and says which are missing or belong to another run."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opcheck.core.wording import abbreviate
from opcheck.report.summary import Summary

_SEPARATOR = " | "
_SAME_IN_THE_PLAN = ("backends", "checks", "level", "sample", "seed", "strict", "sanitizer")
_MOST_NAMED = 8


def merged(parts: Iterable[Summary]) -> tuple[list[Summary], list[str]]:
    """The runs that they make, and in words the shards that do not fit."""
    groups: dict[object, list[Summary]] = defaultdict(list)
    for part in _without_copies(parts):
        groups[json.dumps(_identity(part), sort_keys=True) if part.shards else part].append(part)
    sets = [own for group in groups.values() for own in _by_machine(group)]
    runs = [_one_run(own) if own[0].shards else own[0] for own in sets]
    largest = max(sets, key=lambda own: sum(len(_held(part)) for part in own))
    main = runs[sets.index(largest)]
    return runs, [_misfit(run, main, largest[0]) for run in runs if run.shards]


def joined(tables: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Facts about several machines as one table. A fact in which they differ lists its values."""
    found: dict[str, Any] = {}
    for key in dict.fromkeys(key for table in tables for key in table):
        values = [table[key] for table in tables if key in table]
        if all(isinstance(value, Mapping) for value in values):
            found[key] = joined(values)
        elif all(value == values[0] for value in values):
            found[key] = values[0]
        else:
            texts = {text for value in values for text in str(value).split(_SEPARATOR)}
            found[key] = _SEPARATOR.join(sorted(texts))
    return found


def _without_copies(parts: Iterable[Summary]) -> list[Summary]:
    kept: list[Summary] = []
    for part in parts:
        if not any((part.header, part.results) == (k.header, k.results) for k in kept):
            kept.append(part)
    return kept


def _held(part: Summary) -> list[int]:
    return part.shards["held"] if part.shards else []


def _identity(part: Summary) -> dict[str, Any]:
    """What the shards of one run have in common. Their machines may have different devices."""
    assert part.shards is not None
    return {
        **{key: part.plan.get(key) for key in _SAME_IN_THE_PLAN},
        "number of shards": part.shards["of"],
        "ops or dtypes": part.shards["items"],
        "toggles": part.shards["toggles"],
        "saved finds": part.shards["finds"],
        "version of opcheck": part.header["environment"].get("opcheck"),
        **{
            f"{key} of {backend}": value
            for backend in part.by_backend
            for key, value in part.environment_of(backend).items()
            if key != "device"
        },
    }


def _by_machine(group: Sequence[Summary]) -> list[list[Summary]]:
    """Where a shard comes twice, the group holds a run for each kind of device, or a repeat."""
    numbers = [number for part in group for number in _held(part)]
    if len(set(numbers)) == len(numbers):
        return [list(group)]
    sets: list[list[Summary]] = []
    for part in group:
        fitting = (
            own
            for own in sets
            if own[0].header["environment"]["backends"] == part.header["environment"]["backends"]
            and not any(set(_held(part)) & set(_held(other)) for other in own)
        )
        if (own := next(fitting, None)) is None:
            sets.append(own := [])
        own.append(part)
    return sets


def _one_run(parts: Sequence[Summary]) -> Summary:
    parts = sorted(parts, key=_held)
    headers, plans = [part.header for part in parts], [part.plan for part in parts]
    shards = {**plans[0]["shards"], "held": sorted(n for part in parts for n in _held(part))}
    counts = _united(plans, "cases")
    is_whole = len(shards["held"]) == shards["of"] and counts.keys() >= set(shards["items"])
    plan = {
        **plans[0],
        "shards": None if is_whole else shards,
        "cases": {item: counts[item] for item in shards["items"] if item in counts},
        "finds": {**plans[0]["finds"], "cases": sum(plan["finds"]["cases"] for plan in plans)},
    }
    for key in ("toggled", "kernels"):
        plan[key] = {name: _united([p[key] for p in plans], name) for name in plan["backends"]}
    header = {
        "started": min(header["started"] for header in headers),
        "plan": plan,
        "environment": joined([header["environment"] for header in headers]),
        **{key: _united(headers, key) for key in ("known", "known_in", "graphs", "dropped")},
        "errors": [error for part in parts for error in part.errors],
        "unmatched": {whose: _unmatched_in_all(headers, whose) for whose in ("own", "shipped")},
    }
    source = parts[0].source + (f" and {len(parts) - 1} more" if parts[1:] else "")
    return Summary(header, [result for part in parts for result in part.results], source)


def _united(tables: Iterable[Mapping[str, Any]], name: str) -> dict[str, Any]:
    return {key: value for table in tables for key, value in table.get(name, {}).items()}


def _unmatched_in_all(headers: Iterable[Mapping[str, Any]], whose: str) -> list[str]:
    return sorted(set.intersection(*(set(h.get("unmatched", {}).get(whose, ())) for h in headers)))


def _misfit(run: Summary, main: Summary, main_shard: Summary) -> str:
    """main: the run with the most shards, of which `main_shard` is one."""
    assert run.shards is not None
    count, held = run.shards["of"], run.shards["held"]
    if run is not main:
        ours, theirs = _identity(run), _identity(main_shard)
        differing = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
        if not differing:
            return f"{_named(held, count)} in {run.source} came before, in another file"
        return (
            f"{_named(held, count)} in {run.source} is foreign: it differs from "
            f"{main_shard.source} in its {' and '.join(differing)}"
        )
    if absent := [number for number in range(1, count + 1) if number not in held]:
        return f"no results of {_named(absent, count)}"
    left_out = len(run.shards["items"]) - len(run.plan["cases"])
    return f"the shards left out {left_out:,} ops and dtypes of their plan, as pytest's -k does"


def _named(numbers: Sequence[int], count: int) -> str:
    return f"shard {abbreviate([f'{number}/{count}' for number in numbers], _MOST_NAMED)}"
