"""Sorting, and selecting by rank or by a mask."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from opcheck.cases.space import Option, Params, Size, select_unusual, space
from opcheck.core.arrays import Array, Shape
from opcheck.core.case import Arguments, Case
from opcheck.core.dtypes import DEFAULT_DTYPES, DEFAULT_NUMBERS, FLOAT_DTYPES
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.definition import op
from opcheck.reference.engine import Var
from opcheck.reference.ops.common import RANK, SIZES, make_shape
from opcheck.reference.ops.reductions import OUT_OF_RANGE
from opcheck.reference.primitives.choices import where
from opcheck.reference.primitives.ranking import rank, take_ranked

# One past a vocabulary of 2**17.
LONGEST = 131_073
AXES = ("last", "first", "middle", "only")
SWEPT_AXES = ("first_of_three", "last_of_four", "second_of_five")
AXIS = Option(*AXES, apart=("0d",), rare=("third",), sweep=SWEPT_AXES)
_LONG = 4097
# The tokens that a sampler chooses among, and how many of them it keeps.
_VOCABULARY, _KEPT = 32_003, 50
_RANKED: dict[str, Any] = {
    "rows": Size(5, most=1025),
    "presorted": Option(False, True),
    "values": (
        *("ties", "near", "constant", "sunken", "wide", "edges"),
        *("masked", "few_unmasked", "nan", "signed_nan", "inf"),
    ),
    "bulk": 2**14,
    # Ordinary 16-bit values tie, and the repeats of one row need not break its ties alike.
    "large": batched("input", dtype="float32"),
}


def lay_out_axis(axis: str, length: int, rows: int) -> tuple[Shape, int]:
    """Return a shape in which the named axis has this length, and that axis."""
    return {
        "last": ((rows, length), -1),
        "first": ((length, rows), 0),
        "middle": ((rows, length, 2), 1),
        "only": ((length,), 0),
        "third": ((2, rows, length, 2), 2),
        "first_of_three": ((length, 2, rows), 0),
        "last_of_four": ((2, 3, rows, length), 3),
        "second_of_five": ((2, length, 2, rows, 2), 1),
        "0d": ((), 0),
    }[axis]


def make_number(dtype: str) -> float:
    """Return a number to fill with. An integer is one that float32 does not hold."""
    return -2.5 if dtype in FLOAT_DTYPES else dtype == "bool" or 2**24 + 1


def _presort(dim: int, x: Array, rng: Generator) -> Array:
    """Sort one row in three upwards and one downwards, so that winners lie at the very end."""
    moved = np.moveaxis(x, dim, -1)
    rows = moved.reshape(math.prod(moved.shape[:-1]), moved.shape[-1]).copy()
    rows[::3], rows[1::3] = np.sort(rows[::3]), np.sort(rows[1::3])[:, ::-1]
    return np.moveaxis(rows.reshape(moved.shape), -1, dim)


def _build_input(p: Params, axis: str, length: int) -> tuple[Operand, int]:
    shape, dim = lay_out_axis(axis, length, p.rows)
    # By chance, the tail of a long row would hardly ever hold a winner.
    is_presorted = shape and (p.presorted or (length > _LONG and axis != "only"))
    return Operand(shape, prepare=partial(_presort, dim) if is_presorted else None), dim


def _take_first(input: Var, k: int | None, dim: int, **order: Any) -> tuple[Var, Var]:
    """Return the first k values in some order along an axis, and their indices."""
    if not -max(input.ndim, 1) <= dim < max(input.ndim, 1):
        raise ValueError(f"dim {dim} is out of range")
    if not input.ndim:
        values, indices = _take_first(input.reshape(1), k, 0, **order)
        return values.reshape(), indices.reshape()
    rows = input.moveaxis(dim, -1)
    indices = rank(rows, k, **order)
    return take_ranked(rows, indices).moveaxis(-1, dim), indices.moveaxis(-1, dim)


def _get_result_dtypes(case: Case) -> tuple[str, str]:
    return case.dtype, "int64"


_SORTING: dict[str, Any] = {
    "dtypes": DEFAULT_NUMBERS,
    "outputs": ("values", "indices"),
    "result_dtype": _get_result_dtypes,
}
_TOPK: dict[str, Any] = {"largest": Option(True, False), "sorted": Option(True, False)}
_SORT: dict[str, Any] = {"descending": Option(False, True), "stable": Option(False, True)}


@space(
    length=Size(19, most=LONGEST),
    **_RANKED,
    k=Size(4, most=2049),
    share=Option("few", "half", "all", apart=("sampling",)),
    axis=AXIS,
    **_TOPK,
    invalid=OUT_OF_RANGE
    | {"k_too_large": lambda p: {"k": p.length + 1}, "negative_k": lambda p: {"k": -1}},
)
def topk_cases(p: Params) -> Arguments:
    if p.share == "sampling":
        sizes = {"length": max(p.length, _VOCABULARY), "k": max(p.k, _KEPT), "rows": min(p.rows, 2)}
        p = Params(**vars(p) | sizes | {"share": "few"})
    # A row is at least twice as long as a large k, so that there is something to leave out.
    length = max(p.length, 2 * p.k + 1) if p.share == "few" and p.k > 4 else p.length
    input, dim = _build_input(p, p.axis, length)
    k = {"few": min(p.k, length), "half": (length + 1) // 2, "all": length}[p.share]
    along = {} if p.axis == "last" else {"dim": dim}
    return {"input": input, "k": k if input.shape else 1} | along | select_unusual(p, _TOPK)


@op("selection", topk_cases, **_SORTING)
def topk(
    input: Var, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Var, Var]:
    """As in PyTorch, NaN is the greatest value. Equal values may be taken and listed in any order,
    and without `sorted` all k may. Each value and its gradient must go with its own index.
    """
    return _take_first(input, k, dim, descending=largest, any_order=not sorted)


@space(
    length=Size(19, most=LONGEST),
    **_RANKED,
    axis=AXIS,
    **_SORT,
    invalid=OUT_OF_RANGE,
)
def sort_cases(p: Params) -> Arguments:
    input, dim = _build_input(p, p.axis, p.length)
    return {"input": input} | ({} if p.axis == "last" else {"dim": dim}) | select_unusual(p, _SORT)


@op("selection", sort_cases, **_SORTING)
def sort(
    input: Var, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> tuple[Var, Var]:
    """As in PyTorch, NaN is the greatest value and -0 equals 0. Equal values may come in any order,
    but with `stable` only in their given one, also when descending. Gradients follow the indices.
    """
    return _take_first(input, None, dim, descending=descending, stable=stable)


@space(
    length=Size(19, least=1, most=LONGEST),
    **_RANKED,
    axis=Option(*AXES, "all", apart=("0d",), rare=("third",), sweep=SWEPT_AXES),
    keepdim=Option(False, True),
    invalid=OUT_OF_RANGE | {"empty_axis": lambda p: {"input": Operand((p.rows, 0))}},
)
def argmax_cases(p: Params) -> Arguments | None:
    if p.axis == "all" and not p.rows:
        return None
    input, dim = _build_input(p, p.axis.replace("all", "last"), p.length)
    along = {} if p.axis == "all" else {"dim": dim}
    return {"input": input} | along | ({"keepdim": True} if p.keepdim else {})


@op("selection", argmax_cases, dtypes=DEFAULT_NUMBERS, result_dtype=lambda case: "int64")
def argmax(input: Var, dim: int | None = None, keepdim: bool = False) -> Var:
    """NaN is the greatest value. Of equal maxima the first is wanted, as PyTorch documents."""
    _, index = _take_first(input.flatten() if dim is None else input, 1, dim or 0, stable=True)
    return (index.reshape(*[1] * input.ndim) if dim is None else index).as_reduced(dim, keepdim)


@space(
    rows=SIZES["rows"],
    cols=Size(19, most=LONGEST),
    rank=RANK,
    mask=Option("full", "row", "column", "wider", apart=("0d",), sweep=("first", "matrix")),
    value=Option("number", "-inf", "tensor"),
    # The masks of attention: one for each sample, or one for all samples and heads.
    typical=({"rank": (4,), "mask": ("first", "matrix"), "cols": (19, 32)},),
    values=("wide", "nan", "inf", "spoilt_upstream"),
    invalid={
        "mask_shape": lambda p: {"mask": Operand((p.rows, p.cols + 1), "constant", "bool")},
        "float_mask": lambda p: {"mask": Operand((p.rows, p.cols), "constant", "float32")},
        "value_rank": lambda p: {"value": Operand((2,))},
    },
    bulk=2**15,
    large=batched("input", "mask"),
)
def masked_fill_cases(p: Params) -> Arguments | None:
    if p.value == "-inf" and p.dtype not in FLOAT_DTYPES:
        return None
    shape = make_shape(p)
    masks = {
        "row": shape[-1:],
        "column": (*shape[:-1], 1)[: p.rank],
        "0d": (),
        "matrix": shape[-2:],
    }
    masks["first"] = tuple(n if axis in (0, p.rank - 1) else 1 for axis, n in enumerate(shape))
    mask = masks.get(p.mask, shape)
    value = {"number": make_number(p.dtype), "-inf": -math.inf, "tensor": Operand(())}[p.value]
    input = Operand(shape[1:] if p.mask == "wider" else shape)
    return {"input": input, "mask": Operand(mask, "constant", "bool"), "value": value}


@op("selection", masked_fill_cases, dtypes=DEFAULT_DTYPES)
def masked_fill(input: Var, mask: Var, value: Var | float) -> Var:
    """The input and the mask broadcast, as in PyTorch. `value` is a number or a 0-d tensor."""
    return where(mask, value, input)
