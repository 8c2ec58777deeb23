"""Changes to a call's arguments that fit many ops. An id names one as `variation=SUBJECT.CHANGE`.

| variation | the call |
|---|---|
| `X.float32`, `all_but_X.float32` | has the argument X, or all others, in that dtype |
| `X.in_Y` | has X as a view of Y's memory |
| `X.last` | has the largest valid index in every other element of X |
| `X.sorted` | has the indices of X in order, so that repeats are neighbours |
| `dim.other_end` | counts its axes from the other end, and lists them backwards |
| `scores.sunken` | has queries and keys whose every score lies far below zero |
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from opcheck.core.arrays import Array
from opcheck.core.case import Arguments, find_leaves, substitute
from opcheck.core.dtypes import FLOAT_DTYPES, INDEX_DTYPES, round_to, to_float64
from opcheck.core.operand import UNBOUNDED, Operand

OTHER_END, SUNKEN_SCORES = "dim.other_end", "scores.sunken"
_ALL_BUT, _IN = "all_but_", "in_"
# The tested dtype stays the coarsest of its call, so its budget covers any choice of arithmetic.
_FINER = {"bfloat16": ("float32", "float16"), "float16": ("float32",), "float32": ("float64",)}
_AXIS_ARGUMENTS = ("dim", "dims", "start_dim", "end_dim")
# Below the numbers that kernels take for minus infinity, such as -1e4 and -5e4. An unfused
# float16 kernel must still be able to store a score.
_DEPTHS = {"float16": 56_000.0, "float64": 2.0**32}
_DEPTH = 2.0**17

Change = Callable[[], Arguments]


class Scores(NamedTuple):
    """The names of an attention's arguments."""

    query: str
    key: str
    value: str
    scale: str


def list_variations(arguments: Arguments, dtype: str, scores: Scores | None) -> dict[str, Change]:
    """Return the variations that a call can take, each with the function that makes it."""
    operands = dict(find_leaves(arguments, Operand))
    if any(operand.sparse for operand in operands.values()):
        return {}
    found = dict(_list_dtypes(operands, dtype)) | dict(_list_aliases(arguments))
    for name, operand in operands.items():
        if operand.choices > 1 and name in arguments:
            found[f"{name}.last"] = partial(_change_indices, name, operand, _plant_last)
            found[f"{name}.sorted"] = partial(_change_indices, name, operand, _sort)
    if mirrored := _mirror_axes(arguments, operands):
        found[OTHER_END] = lambda: mirrored
    if scores and dtype in FLOAT_DTYPES and arguments[scores.key].dtype is None:
        found[SUNKEN_SCORES] = partial(_sink_scores, arguments, scores, dtype)
    return {name: partial(_apply, arguments, change) for name, change in found.items()}


def changes_dtype(variation: str | None) -> bool:
    return bool(variation) and str(variation).partition(".")[2] in (*FLOAT_DTYPES, *INDEX_DTYPES)


def list_sharing(variation: str | None) -> list[str]:
    """List the arguments that lie in the same memory."""
    name, _, change = (variation or "").partition(".")
    return [name, change.removeprefix(_IN)] if change.startswith(_IN) else []


def _apply(arguments: Arguments, change: Change) -> Arguments:
    changed = change()
    return substitute(arguments, changed) | {k: v for k, v in changed.items() if "." not in k}


def _list_dtypes(operands: dict[str, Operand], dtype: str) -> Iterator[tuple[str, Change]]:
    def convert(names: list[str], other: str) -> Arguments:
        return {
            name: _convert(operand, dtype, other)
            for name, operand in operands.items()
            if name.partition(".")[0] in names
        }

    def list_arguments(test: Callable[[Operand], bool]) -> list[str]:
        return list(dict.fromkeys(n.partition(".")[0] for n, x in operands.items() if test(x)))

    tested = list_arguments(lambda operand: operand.dtype is None)
    for other in _FINER.get(dtype, ()) if tested[1:] else ():
        for name in tested:
            yield f"{name}.{other}", partial(convert, [name], other)
            if tested[2:] and other != "float16":
                rest = [each for each in tested if each != name]
                yield f"{_ALL_BUT}{name}.{other}", partial(convert, rest, other)
    for own, other in (INDEX_DTYPES, INDEX_DTYPES[::-1]):
        for name in list_arguments(lambda x: x.role == "constant" and x.dtype == own):  # noqa: B023
            yield f"{name}.{other}", partial(convert, [name], other)


def _convert(operand: Operand, tested: str, other: str) -> Operand:
    """Keep to values that the tested dtype holds, since a kernel may convert to it first."""

    def prepare(values: Array, rng: Generator) -> Array:
        values = operand.prepare(values, rng) if operand.prepare else values
        return to_float64(round_to(to_float64(values), tested))

    is_index = other in INDEX_DTYPES
    return replace(operand, dtype=other, prepare=operand.prepare if is_index else prepare)


def _list_aliases(arguments: Arguments) -> Iterator[tuple[str, Change]]:
    """Put each tensor that takes any values into the memory of each earlier one that has room."""
    free = [
        (name, x)
        for name, x in arguments.items()
        if isinstance(x, Operand) and x.size and x.domain == UNBOUNDED
        if not (x.dtype or x.prepare or x.is_state or x.on_host or x.shard or x.geometry)
    ]
    for index, (name, x) in enumerate(free):
        for owner in (owner for owner, y in free[:index] if y.size >= x.size):
            yield f"{name}.{_IN}{owner}", partial(dict, {name: replace(x, memory_of=owner)})


def _change_indices(
    name: str, operand: Operand, change: Callable[[Array, int], Array]
) -> Arguments:
    def prepare(values: Array, rng: Generator) -> Array:
        values = np.array(operand.prepare(values, rng) if operand.prepare else values)
        return change(values, operand.choices)

    return {name: replace(operand, prepare=prepare)}


def _plant_last(indices: Array, choices: int) -> Array:
    """Among thousands of valid indices, a few random ones hardly ever include the last."""
    indices.flat[::2] = choices - 1
    return indices


def _sort(indices: Array, choices: int) -> Array:
    return np.sort(indices) if indices.ndim else indices


def _mirror_axes(arguments: Arguments, operands: dict[str, Operand]) -> Arguments:
    """Return the arguments that name axes of the first tensor, as counted from the other end."""
    first = next(iter(operands), "")
    if first.partition(".")[0] not in ("input", "x", "tensor", "tensors"):
        return {}
    rank = max(operands[first].ndim, 1)

    def mirror(axis: int) -> int:
        return axis - rank if 0 <= axis < rank else axis + rank if -rank <= axis < 0 else axis

    has_one_rank = len({operand.ndim for operand in operands.values()}) == 1
    return {
        name: mirror(axes)
        if isinstance(axes, int)
        else tuple(map(mirror, axes))
        if name == "dims"
        else tuple(map(mirror, axes[::-1]))
        for name in _AXIS_ARGUMENTS
        if (axes := arguments.get(name)) not in (None, ()) and (name == "dim" or has_one_rank)
    }


def _sink_scores(arguments: Arguments, names: Scores, dtype: str) -> Arguments:
    """Rounding decides the weights there, so the values are close: any mean of them is near 1."""
    size = math.sqrt(_DEPTHS.get(dtype, _DEPTH) / arguments[names.query].shape[-1])

    def move(name: str, centre: float, spread: float) -> Operand:
        operand = arguments[name]

        def prepare(values: Array, rng: Generator) -> Array:
            values = operand.prepare(values, rng) if operand.prepare else values
            return centre + spread * values.clip(-4, 4)

        return replace(operand, prepare=prepare)

    return {
        names.query: move(names.query, size, 0),
        names.key: move(names.key, -size, 1 / size),
        names.value: move(names.value, 1, 2**-5),
        names.scale: 1.0,
    }
