"""Padding, and moves between channels and space."""

import math
from typing import Any

import numpy as np

from opcheck.cases.space import Option, Params, Size, Space, space
from opcheck.core.arrays import Shape
from opcheck.core.case import Arguments
from opcheck.core.dtypes import DEFAULT_DTYPES, FLOAT_DTYPES
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.definition import op
from opcheck.reference.engine import Var, arithmetic, using
from opcheck.reference.ops.selection import make_number
from opcheck.reference.ops.shape import VALUES
from opcheck.reference.primitives import shapes


@space(
    batch=Size(2, most=257),
    height=Size(5, least=1, most=257),
    width=Size(7, least=1),
    mode=Option("constant", "reflect", "replicate", "circular"),
    axes=Option(2, 1, 3),
    widths=Option(
        "uneven",
        "one_sided",
        "longest",
        "negative",
        rare=("zero", "leading", "outer"),
        sweep=("one", "wide", "cropped"),
    ),
    batched=Option(True, False),
    value=Option(False, True, sweep=("extreme",)),
    channels=Option(2, sweep=(1, 3, 8, 33)),
    # A constant may pad the channels too, and then the batch.
    outer=Option(0, sweep=(1, 2)),
    values=VALUES,
    invalid={
        "odd_count": lambda p: {"pad": (1, 2, 3)},
        "reflects_too_far": lambda p: {"pad": (p.width, 0, 0, 0), "mode": "reflect"},
    },
    large=batched("input", mode="reflect"),
)
def pad_cases(p: Params) -> Arguments | None:
    extents, constant = (3, p.height, p.width)[-p.axes :], p.mode == "constant"
    if not constant and (p.value or p.dtype == "bool" or p.widths in ("negative", "cropped")):
        return None
    if p.outer > (1 + p.batched) * constant:
        return None
    wanted = {
        "uneven": (2, 1, 0, 3, 1, 2),
        "one_sided": (0, 1) * 3,
        "zero": (0, 0) * 3,
        "leading": (2, 0) * 3,
        "outer": (0, 0, 2, 1, 0, 0),
        "negative": (-1, 2, 1, -1, 0, 1),
        "one": (1, 1) * 3,
        "wide": (40, 33, 0, 17, 0, 0),
        "cropped": (0, -1, -1, 0, -1, -1),
    }
    widest = 40 if p.widths == "wide" else 9
    most = [min(n - (p.mode == "reflect"), widest) for n in extents[::-1] for _ in range(2)]
    limits = [widest] * len(most) if constant else most
    widths = (*map(min, wanted.get(p.widths, most), limits), *(1, 2, 1, 0)[: 2 * p.outer])
    shape = (p.batch, p.channels, *extents)[not p.batched :]
    numbers = (-math.inf, make_number(p.dtype)) if p.value == "extreme" else (-1.5, 1)
    value = {"value": numbers[p.dtype not in FLOAT_DTYPES]} if p.value else {}
    options = value if constant else {"mode": p.mode}
    return {"input": Operand(shape), "pad": widths} | options


@op(
    "shape",
    pad_cases,
    dtypes=DEFAULT_DTYPES,
    not_covered=("negative widths beside other modes than constant",),
)
def pad(input: Var, pad: Shape, mode: str = "constant", value: float | None = None) -> Var:
    widths = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    if mode == "constant":
        y = shapes.pad(input, [(max(lo, 0), max(hi, 0)) for lo, hi in widths], value or 0)
        return y[(..., *(slice(max(-lo, 0), min(hi, 0) or None) for lo, hi in widths))]
    outer, extents = input.shape[: -len(widths)], input.shape[-len(widths) :]
    style: Any = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    places = np.pad(np.arange(math.prod(extents)).reshape(extents), widths, style)
    # Kernels add the gradient of each copy into place.
    with using(arithmetic().summing_in_storage):
        return shapes.take(input.reshape(*outer, math.prod(extents)), places, -1)


def make_block_space(to_space: bool) -> Space:
    @space(
        batch=Size(2, most=257),
        channels=Size(3, least=1, most=257),
        width=Size(5, least=1, most=1025),
        block=Option(2, 3, 1, sweep=(4, 5, 8)),
        order=Option("dcr", "crd"),
        height=Option(2, sweep=(1, 5, 33)),
        values=VALUES,
        invalid={"block": lambda p: {"block": 7}},
        large=batched("input"),
    )
    def cases(p: Params) -> Arguments:
        depth, side = (p.block**2, 1) if to_space else (1, p.block)
        shape = (p.batch, p.channels * depth, p.height * side, p.width * side)
        order = {} if p.order == "dcr" else {"order": p.order}
        return {"input": Operand(shape), "block": p.block, **order}

    return cases


@op("shape", make_block_space(to_space=True), dtypes=DEFAULT_DTYPES)
def depth_to_space(input: Var, block: int, order: str = "dcr") -> Var:
    """Moves channels of an (N, C, H, W) tensor into blocks of rows and columns.

    The channel index is (row, column, channel) in the order `"dcr"`, and (channel, row, column) in
    `"crd"`, which is `pixel_shuffle`.
    """
    n, depth, h, w = input.shape
    c = depth // block**2
    if order == "dcr":
        y = input.reshape(n, block, block, c, h, w).permute(0, 3, 4, 1, 5, 2)
    else:
        y = input.reshape(n, c, block, block, h, w).permute(0, 1, 4, 2, 5, 3)
    return y.reshape(n, c, h * block, w * block)


@op("shape", make_block_space(to_space=False), dtypes=DEFAULT_DTYPES)
def space_to_depth(input: Var, block: int, order: str = "dcr") -> Var:
    """The inverse of `depth_to_space`."""
    n, c, h, w = input.shape
    y = input.reshape(n, c, h // block, block, w // block, block)
    y = y.permute(0, 3, 5, 1, 2, 4) if order == "dcr" else y.permute(0, 1, 3, 5, 2, 4)
    return y.reshape(n, c * block**2, h // block, w // block)
