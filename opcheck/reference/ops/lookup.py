"""Embedding tables."""

from typing import Any

import numpy as np

from opcheck.cases.ragged import make_ragged_lengths
from opcheck.cases.space import Option, Params, Size, space
from opcheck.core.arrays import Array, Shape
from opcheck.core.case import ACCUMULATE, Arguments, Case
from opcheck.core.operand import ROWS, Operand
from opcheck.core.result import GRADIENT
from opcheck.core.tiling import batched
from opcheck.reference.definition import op, update_state
from opcheck.reference.engine import Var, detach, map_gradient
from opcheck.reference.ops.common import make_indices, omit_unset
from opcheck.reference.primitives.allowances import or_nan
from opcheck.reference.primitives.choices import max_last_axis, minimum, where
from opcheck.reference.primitives.shapes import scatter_add, take
from opcheck.reference.primitives.statistics import norm
from opcheck.reference.primitives.ties import share_among

# In a `one_row` case, so many lookups hit that row.
HITS = 20_000
_MAX_LOOKED_UP = 2**21
TABLE: dict[str, Any] = {
    "rows": Size(5, least=2, most=1025),
    "width": Size(6, least=1, most=1025),
    "index": Option("int64", "int32"),
    "one_row": Option(False, apart=(True,)),
    "padding_idx": Option(None, 1, -1, rare=(0, -2)),
    "norm_type": Option(None, 2.0, 1.0, rare=(3.0,)),
    "scale_grad_by_freq": Option(False, True),
    "sparse": Option(False, True),
    "values": ("positive", "large", "nan"),
    "bulk": 2**15,
}
INVALID = {
    "padding_idx": lambda p: {"padding_idx": p.rows},
    "float_indices": lambda p: {"input": Operand((4, 3), "constant", domain=(0, 1))},
}


def _count_hits(p: Params) -> int:
    """A wide row gets fewer hits, since the noise samples of all its copies must fit in memory."""
    return int(min(HITS, _MAX_LOOKED_UP // max(p.width, 1)))


def _build_arguments(p: Params, shape: Shape) -> Arguments | None:
    if p.sparse and p.scale_grad_by_freq:  # PyTorch refuses the pair
        return None
    given = {name: getattr(p, name) for name in ("scale_grad_by_freq", "sparse")}
    padding = {} if p.padding_idx is None else {"padding_idx": p.padding_idx}
    given |= {"max_norm": p.norm_type and 1.5, "norm_type": p.norm_type != 2 and p.norm_type}
    return (
        {
            "input": make_indices(shape, 1 if p.one_row else p.rows, p.index),
            "weight": Operand((p.rows, p.width), updated=bool(p.norm_type)),
        }
        | padding
        | omit_unset(given)
    )


def _find_sparse_results(case: Case) -> dict[str, str]:
    # A sparse gradient that is added into a dense one comes back dense.
    is_sparse = case.arguments.get("sparse") and case.mode != ACCUMULATE
    return {GRADIENT + "weight": ROWS} if is_sparse else {}


_DETAILS: dict[str, Any] = {
    "sparse_results": _find_sparse_results,
    "gradient_options": ("padding_idx", "max_norm", "scale_grad_by_freq", "sparse"),
}


def _prepare_table(
    index: Array,
    weight: Var,
    padding_idx: int | None,
    max_norm: float | None,
    norm_type: float,
    scale_grad_by_freq: bool,
) -> Var:
    """Renormalise the rows in use to `max_norm`, and apply the options of the gradient."""
    hits = np.bincount(index.ravel(), minlength=weight.shape[0])[:, None]
    if max_norm is not None:
        scale = minimum(max_norm / (norm(weight, norm_type)[:, None] + 1e-7), 1.0)
        # A row whose norm is NaN may be left alone.
        has_nan = (hits > 0) & np.isnan(scale.exact)
        scaled = where((hits > 0) & ~has_nan, detach(weight) * scale, weight)
        update_state(weight, or_nan(scaled, has_nan))
    if scale_grad_by_freq:
        weight = map_gradient(weight, lambda g: g / np.maximum(hits, 1))
    if padding_idx is None:
        return weight
    return where(np.arange(len(hits))[:, None] == padding_idx % len(hits), detach(weight), weight)


@space(
    lookups=Size(7),
    rank=Option(1, 2, 3, apart=(0,)),
    **TABLE,
    invalid=INVALID,
    large=batched("input", width=200),
)
def embedding_cases(p: Params) -> Arguments | None:
    return _build_arguments(p, (_count_hits(p),) if p.one_row else (2, 3, p.lookups)[3 - p.rank :])


@op("lookup", embedding_cases, **_DETAILS)
def embedding(
    input: Var,
    weight: Var,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Var:
    """With `sparse`, the weight's gradient must be row-sparse."""
    index = input.integers
    table = _prepare_table(index, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq)
    return take(table, index)


@space(
    bags=Size(4, least=1, most=1025),
    length=Size(3, least=1, most=1025),
    form=Option("offsets", "last_offset", "matrix"),
    empty=Option("some", sweep=("first", "last", "most")),
    mode=Option("mean", "sum", "max", "weighted"),
    **TABLE,
    invalid=INVALID | {"mode": lambda p: {"mode": "median"}},
    large=batched("input", form="matrix", length=2, width=200),
)
def embedding_bag_cases(p: Params) -> Arguments | None:
    longest = _count_hits(p) // p.bags if p.one_row else p.length
    lengths = (longest,) * p.bags if p.one_row else make_ragged_lengths(p.bags, longest, 0)
    if p.empty != "some":
        if p.form == "matrix" or p.one_row:
            return None
        kept = {"first": slice(2, None), "last": slice(-2), "most": slice(1, 2)}[p.empty]
        lengths = tuple(longest * (bag in range(p.bags)[kept]) for bag in range(p.bags))
    shape = (p.bags, longest) if p.form == "matrix" else (sum(lengths),)
    arguments = _build_arguments(p, shape)
    if arguments is None or (p.mode == "max" and (p.sparse or p.scale_grad_by_freq)):
        return None
    if p.form != "matrix":
        starts = np.cumsum((0, *lengths))[: p.bags + (p.form == "last_offset")]
        arguments["offsets"] = Operand(starts.shape, "constant", p.index, prepare=lambda *_: starts)
    if p.mode == "weighted":
        arguments["per_sample_weights"] = Operand(shape, "parameter")
    arguments |= {"include_last_offset": True} if p.form == "last_offset" else {}
    return arguments | ({} if p.mode == "mean" else {"mode": p.mode.replace("weighted", "sum")})


@op("lookup", embedding_bag_cases, **_DETAILS)
def embedding_bag(
    input: Var,
    weight: Var,
    offsets: Var | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Var | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Var:
    """With `sparse`, the weight's gradient must be row-sparse."""
    index, rows = input.integers.ravel(), weight.shape[0]
    starts = np.arange(input.shape[0]) * input.shape[-1] if offsets is None else offsets.integers
    bags = len(starts) - include_last_offset
    table = _prepare_table(index, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq)
    used = np.flatnonzero(index != (-1 if padding_idx is None else padding_idx % rows))
    index, bag = index[used], np.searchsorted(starts[:bags], used, "right") - 1
    counts = np.bincount(bag, minlength=bags)[:, None]
    if mode == "max":
        # Each row once, since its repeats are no tie.
        members = np.zeros((bags, rows), bool)
        members[bag, index] = True
        order = np.argsort(~members, axis=1, kind="stable")[:, : members.sum(1).max(initial=0)]
        taps, valid = take(table, order).mT, np.take_along_axis(members, order, 1)[:, None]
        flat = order[:, None] * table.shape[1] + np.arange(table.shape[1])[:, None]
        peak, _ = share_among(max_last_axis(taps, valid)[0], taps, valid, table, lambda: flat)
        return where(counts > 0, peak, 0.0)
    repeats = int(np.bincount(bag * rows + index).max(initial=1))
    terms = take(table, index, repeats=repeats)
    if per_sample_weights is not None:
        terms = terms * take(per_sample_weights.reshape(input.size, 1), used)
    total = scatter_add(terms, bag, bags, repeats=repeats)
    return total / np.maximum(counts, 1) if mode == "mean" else total
