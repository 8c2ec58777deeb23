"""Ops that reshape, cut and join tensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import starmap, zip_longest
from typing import Any

import numpy as np

from opcheck.cases.space import Option, Params, Space
from opcheck.core.arrays import Shape
from opcheck.core.case import TWO_DEVICES, Arguments
from opcheck.core.dtypes import DEFAULT_DTYPES
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.definition import Maths, op
from opcheck.reference.engine import Var
from opcheck.reference.ops.common import SIZES
from opcheck.reference.primitives import shapes

VALUES = ("wide", "nan")
VIEW = {"fuses": "view"}
VIEW_LIKE = {"fuses": "view", "shape_only": ("like",)}
Bounds = Sequence[int | None]
# From the input's shape, the other arguments, or something false where the form does not fit it.
Form = Callable[[Shape], Any]


def shape_op(
    invalid: dict[str, Arguments],
    large: str | None = None,
    argument: str = "input",
    name: str | None = None,
    rules: Mapping[str, Any] = {},
    rare: Mapping[str, Form] = {},
    sweep: Mapping[str, Form] = {},
    **forms: Form,
) -> Callable[[Maths], Maths]:
    """Register an op on a tensor of 0 to 6 axes. `large` is a form that keeps the batch axis."""

    def build(p: Params) -> Arguments | None:
        shape = (2, 3, 1, 2, p.rows, p.cols)[6 - p.rank :]
        arguments = {**forms, **rare, **sweep}[p.form](shape)
        return {argument: Operand(shape)} | arguments if isinstance(arguments, dict) else None

    has_0d = any(isinstance(form(()), dict) for form in forms.values())
    options = {
        "rank": Option(2, 1, 4, apart=(*[0] * has_0d, 3, 5, 6)),
        "form": Option(*forms, rare=(*rare,), sweep=(*sweep,)),
    }
    changes: Any = {key: lambda p, change=change: change for key, change in invalid.items()}
    tiled = batched(argument, form=large) if large else ()
    cases = Space(build, SIZES, options, VALUES, changes, large=tiled)
    return op("shape", cases, name=name, dtypes=DEFAULT_DTYPES, rules=rules)


def _make_like(shape: Sequence[int]) -> Operand:
    return Operand(tuple(shape), "constant")


@shape_op(
    {"size": {"shape": (7, 2)}, "two_unknowns": {"shape": (-1, -1)}},
    reversed=lambda s: {"shape": s[::-1]},
    flat=lambda s: {"shape": (-1,)},
    inferred=lambda s: s and s[-1] and {"shape": (s[-1], 1, -1)},
    rules=VIEW,
)
def reshape(input: Var, shape: Shape) -> Var:
    return input.reshape(*input.exact.reshape(shape).shape)


@shape_op(
    {"axis": {"start_dim": 2}, "crossed": {"start_dim": 1, "end_dim": 0}},
    all=lambda s: {},
    inner=lambda s: len(s) > 1 and {"start_dim": 1},
    outer=lambda s: len(s) > 1 and {"end_dim": -2},
    middle=lambda s: len(s) > 2 and {"start_dim": -3, "end_dim": len(s) - 2},
    rules=VIEW,
)
def flatten(input: Var, start_dim: int = 0, end_dim: int = -1) -> Var:
    shape = input.shape or (1,)
    start, stop = start_dim % len(shape), end_dim % len(shape) + 1
    return input.reshape(*shape[:start], math.prod(shape[start:stop]), *shape[stop:])


@shape_op(
    {"axis": {"dim": 4}},
    all=lambda s: {"input": Operand((1, *s, 1)[: 6 if s else 0])},
    first=lambda s: {"input": Operand((1, *s, 1)[:6]), "dim": 0},
    several=lambda s: len(s) > 1 and {"input": Operand((1, *s, 1)[-6:]), "dim": (-1, 1)},
    kept=lambda s: {"dim": -1},
    rules=VIEW,
)
def squeeze(input: Var, dim: int | Shape | None = None) -> Var:
    axes = input.axes(dim)
    return input.reshape(*(n for axis, n in enumerate(input.shape) if n != 1 or axis not in axes))


@shape_op(
    {"axis": {"dim": 3}, "negative_axis": {"dim": -4}},
    first=lambda s: {"dim": 0},
    last=lambda s: {"dim": -1},
    inner=lambda s: s and {"dim": len(s) - 1},
    rare={"end": lambda s: {"dim": len(s)}, "front": lambda s: {"dim": -len(s) - 1}},
    rules=VIEW,
)
def unsqueeze(input: Var, dim: int) -> Var:
    return input.reshape(*np.expand_dims(input.exact, dim).shape)


@shape_op(
    {"repeated_axis": {"dims": (0, 0)}, "too_few": {"dims": (0,)}},
    reversed=lambda s: {"dims": tuple(range(len(s)))[::-1]},
    rotated=lambda s: {"dims": tuple(range(-1, len(s) - 1))},
    same=lambda s: {"dims": tuple(range(len(s)))},
    rare={
        "inner": lambda s: len(s) > 2 and {"dims": (*range(len(s) - 2), -1, -2)},
        "outer": lambda s: len(s) > 2 and {"dims": (1, 0, *range(2, len(s)))},
        "heads": lambda s: len(s) > 3 and {"dims": (0, 2, 1, *range(3, len(s)))},
        "channels_last": lambda s: len(s) > 3 and {"dims": (0, *range(2, len(s)), 1)},
    },
    sweep={
        "channels_first": lambda s: len(s) > 3 and {"dims": (0, -1, *range(1, len(s) - 1))},
        "first_last": lambda s: len(s) > 2 and {"dims": (*range(1, len(s)), 0)},
        "ends": lambda s: len(s) > 3 and {"dims": (-1, *range(1, len(s) - 1), 0)},
        "interleaved": lambda s: (
            len(s) > 3 and {"dims": (*range(1, len(s), 2), *range(0, len(s), 2))}
        ),
    },
    rules={"layout": "permutes"},
)
def permute(input: Var, dims: Shape) -> Var:
    return input.permute(*dims)


def _slice_last_two(
    s: Shape, begin: int | None, end: int | None, step: int | None = None
) -> Arguments:
    bounds = {"begin": begin, "end": end} | ({"step": step} if step else {})
    return {name: (None, None, None, None, x, x)[6 - len(s) :] for name, x in bounds.items()}


@shape_op(
    {"zero_step": {"step": (1, 0)}, "too_many": {"begin": (0, 0, 0), "end": (1, 1, 1)}},
    large="columns",
    name="slice",
    inside=lambda s: _slice_last_two(s, 1, -1),
    beyond=lambda s: _slice_last_two(s, -3, 10_000),
    stepped=lambda s: _slice_last_two(s, 1, None, 2),
    backwards=lambda s: _slice_last_two(s, -2, None, -3),
    leading=lambda s: s and {"begin": (None,), "end": (2,)},
    columns=lambda s: len(s) > 1 and {"begin": (None, 1), "end": (None, None), "step": (1, 2)},
    rare={
        "crossed": lambda s: _slice_last_two(s, 3, 1),
        "before": lambda s: _slice_last_two(s, -10_000, 2),
        "to_zero": lambda s: _slice_last_two(s, 10_000, 0, -1),
        "reversed": lambda s: _slice_last_two(s, None, -10_000, -2),
    },
    rules=VIEW,
)
def slice_axes(input: Var, begin: Bounds, end: Bounds, step: Bounds = ()) -> Var:
    """Python's `begin:end:step` on each leading axis. Each is a tuple of numbers or None."""
    return input[(*starmap(slice, zip_longest(begin, end, step)), ...)]


@shape_op(
    {"larger": {"like": _make_like((5, 20))}, "axis": {"dims": (2,)}},
    all=lambda s: {"like": _make_like([n - n // 3 for n in s])},
    last=lambda s: s and {"like": _make_like([n // 2 for n in s]), "dims": (-1,)},
    first=lambda s: s and {"like": _make_like([(s[0] + 1) // 2]), "dims": (0,)},
    rules=VIEW_LIKE,
)
def slice_like(input: Var, like: Var, dims: Shape | None = None) -> Var:
    """The leading part of each axis in `dims`, or of all, as long as that axis of `like`."""
    for dim in range(input.ndim) if dims is None else dims:
        input = input[shapes.slice_along(dim, input.ndim, slice(like.shape[dim]))]
    return input[...]


@shape_op(
    {"shapes": {"input": Operand((2, 19))}},
    rows=lambda s: {"input": Operand(s[-1:]), "like": _make_like(s)},
    columns=lambda s: s and {"input": Operand((*s[:-1], 1)), "like": _make_like(s)},
    number=lambda s: {"input": Operand(()), "like": _make_like(s)},
    same=lambda s: {"like": _make_like(s)},
    rules=VIEW_LIKE,
)
def broadcast_like(input: Var, like: Var) -> Var:
    """`input` broadcast to the shape of `like`."""
    return input.broadcast_to(like.shape)


def _make_parts(s: Shape, dim: int, *sizes: int) -> Arguments:
    axis = dim % len(s)
    parts = [Operand((*s[:axis], n, *s[axis + 1 :])) for n in (s[dim], *sizes)]
    return {"tensors": parts} | ({"dim": dim} if dim else {})


def _transpose_second(arguments: Arguments) -> Arguments:
    """A case's layout goes to all tensors of a list, and kernels may read it off the first."""
    first, second, *rest = arguments["tensors"]
    strides = tuple(math.prod(second.shape[:axis]) for axis in range(second.ndim))
    second = replace(second, geometry=(strides, 0) if second.size else None)
    return arguments | {"tensors": [first, second, *rest]}


@shape_op(
    {
        "shapes": {"tensors": [Operand((2, 3)), Operand((2, 4))]},
        "axis": {"dim": 2},
        TWO_DEVICES: {"tensors": [Operand((2, 3)), Operand((2, 3), on_host=True)]},
    },
    large="last",
    argument="tensors",
    leading=lambda s: s and _make_parts(s, 0, 2),
    last=lambda s: s and _make_parts(s, -1, 1, 0, 8),
    inner=lambda s: len(s) > 2 and _make_parts(s, 1, 3, 1),
    one=lambda s: s and _make_parts(s, 0),
    many=lambda s: s and 0 < math.prod(s) < 200 and _make_parts(s, -1, *[1, 2] * 70),
    rare={
        "empty_first": lambda s: (
            s and {"tensors": _make_parts(s, -1, 3, 0)["tensors"][::-1], "dim": -1}
        ),
        "equal": lambda s: s and _make_parts(s, -1, s[-1], s[-1]),
    },
    sweep={
        "one_transposed": lambda s: len(s) > 1 and _transpose_second(_make_parts(s, 1, 3, 2)),
        "aligned": lambda s: s and _make_parts((*s[:-1], 16), -1, 8, 4, 16),
        "before_last": lambda s: len(s) > 2 and _make_parts(s, -2, 1),
        "many_equal": lambda s: s and 0 < math.prod(s) < 200 and _make_parts(s, 0, *[s[0]] * 64),
    },
    rules={"promotes": True},
)
def cat(tensors: list[Var], dim: int = 0) -> Var:
    return shapes.concat(tensors, dim)


@shape_op(
    {"sections": {"split_size_or_sections": (1, 2)}, "axis": {"dim": 2}},
    argument="tensor",
    rare={
        "whole": lambda s: s and {"split_size_or_sections": s[-1] + 2, "dim": -1},
        "even": lambda s: len(s) > 3 and {"split_size_or_sections": 1, "dim": 1},
    },
    sweep={
        "many": lambda s: s and s[-1] < 300 and {"split_size_or_sections": 2, "dim": -1},
        "before_last": lambda s: (
            len(s) > 2 and {"split_size_or_sections": s[-2] // 2 + 1, "dim": -2}
        ),
    },
    uneven=lambda s: s and {"split_size_or_sections": s[0] // 3 + 1},
    last=lambda s: s and {"split_size_or_sections": s[-1] // 2 + 1, "dim": -1},
    sections=lambda s: (
        s and {"split_size_or_sections": (s[-1] // 3, 0, s[-1] - s[-1] // 3), "dim": len(s) - 1}
    ),
)
def split(tensor: Var, split_size_or_sections: int | Shape, dim: int = 0) -> list[Var]:
    size, n = split_size_or_sections, tensor.shape[dim]
    if isinstance(size, int):
        return shapes.split_sizes(tensor, [min(size, n - at) for at in range(0, n or 1, size)], dim)
    return shapes.split_sizes(tensor, size, dim)


@shape_op(
    {"axis": {"dims": (2,)}, "repeated_axis": {"dims": (0, 0)}},
    large="last",
    last=lambda s: {"dims": (-1,)},
    leading=lambda s: {"dims": (0,)},
    all=lambda s: {"dims": tuple(range(len(s)))},
    none=lambda s: {"dims": ()},
    rare={
        "inner": lambda s: len(s) > 2 and {"dims": (-2,)},
        "alternate": lambda s: len(s) > 2 and {"dims": (-1, -3)},
    },
)
def flip(input: Var, dims: Shape) -> Var:
    steps = (-1 if axis in input.axes(dims) else 1 for axis in range(input.ndim))
    return input[(*(slice(None, None, step) for step in steps), ...)]
