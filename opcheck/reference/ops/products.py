"""Matrix products."""

from typing import Any

from opcheck.cases.space import Calls, Option, Params, Size, space
from opcheck.cases.sweeps import MANY_TILES
from opcheck.core.case import Arguments
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.definition import op
from opcheck.reference.engine import Var
from opcheck.reference.ops.common import get_init_scale, get_narrower_float

VALUES = ("positive", "large", "tiny", "constant", "nan", "inf")
# More matrices than a grid's second or third dimension can number.
_MANY = 2**16 + 61


def list_typical_products(m: str, k: str, n: str) -> tuple[Calls, ...]:
    """Return the products of decoding, with a few rows, and those of several tiles each way.

    Kernels visit the result's tiles in groups of 8 rows or columns, and the last group is short.
    """
    return (
        {m: (1, 2, 4, 8, 16), k: (256, 520, 1024), n: (32, 40, 65)},
        {m: (64, 128, 136), k: (64, 72, 160), n: (64, 128, 136)},
        {m: (MANY_TILES,), k: (8,), n: (136,)},
        {m: (136,), k: (8,), n: (MANY_TILES,)},
    )


@space(
    m=Size(5),
    k=Size(19, most=2**14 + 1),
    n=Size(7),
    form=Option(
        "mm",
        "bmm",
        "heads",
        "batch_left",
        "batch_right",
        "broadcast",
        "mv",
        "vm",
        "bmv",
        "dot",
        rare=("vbm", "unit_left", "unit_right", "crossed", "five"),
    ),
    mixed=Option(False, apart=(True,)),
    batch=Option(3, sweep=(1, 2, 8, 17, 64, _MANY, 257)),
    values=(*VALUES, "holes"),
    invalid={
        "inner_size": lambda p: {"other": Operand((p.k + 1, p.n))},
        "batch_size": lambda p: {"input": Operand((2, 4, 5)), "other": Operand((3, 5, 4))},
        "0d": lambda p: {"other": Operand(())},
    },
    typical=(
        *list_typical_products("m", "k", "n"),
        {"batch": (_MANY,), "m": (1,), "k": (2,), "n": (1,), "form": ("bmm",)},
    ),
    large=batched("input"),
)
def matmul_cases(p: Params) -> Arguments | None:
    b, m, k, n = p.batch, p.m, p.k, p.n
    if b != 3 and p.form in ("mm", "heads", "mv", "vm", "dot", "five"):
        return None
    left, right = {
        "mm": ((m, k), (k, n)),
        "bmm": ((b, m, k), (b, k, n)),
        "heads": ((2, 2, m, k), (2, 2, k, n)),
        "batch_left": ((b, m, k), (k, n)),
        "batch_right": ((m, k), (b, k, n)),
        "broadcast": ((2, 1, m, k), (b, k, n)),
        "mv": ((m, k), (k,)),
        "vm": ((k,), (k, n)),
        "bmv": ((b, m, k), (k,)),
        "dot": ((k,), (k,)),
        "vbm": ((k,), (b, k, n)),
        "unit_left": ((1, m, k), (b, k, n)),
        "unit_right": ((b, m, k), (1, k, n)),
        "crossed": ((1, b, m, k), (2, 1, k, n)),
        "five": ((2, 1, 2, m, k), (2, 3, 2, k, n)),
    }[p.form]
    if p.mixed and not get_narrower_float(p):
        return None
    other = Operand(right, dtype=get_narrower_float(p), scale=get_init_scale(k))
    return {"input": Operand(left), "other": other}


@op("products", matmul_cases)
def matmul(input: Var, other: Var) -> Var:
    left = input[None] if input.ndim == 1 else input
    product = left @ (other[:, None] if other.ndim == 1 else other)
    product = product[..., 0, :] if input.ndim == 1 else product
    return product[..., 0] if other.ndim == 1 else product


@space(
    rows=Size(5),
    inputs=Size(19, most=2**14 + 1),
    outputs=Size(7),
    rank=Option(2, 1, 3, 4),
    bias=Option(True, False),
    mixed=Option(False, apart=(True,)),
    values=VALUES,
    invalid={
        "weight_size": lambda p: {"weight": Operand((p.outputs, p.inputs + 1))},
        "bias_size": lambda p: {"bias": Operand((p.outputs + 1,))},
    },
    typical=list_typical_products("rows", "inputs", "outputs"),
    large=batched("input"),
)
def linear_cases(p: Params) -> Arguments | None:
    dtype = get_narrower_float(p)
    if p.mixed and not dtype:
        return None
    return {
        "input": Operand((2, 3, p.rows, p.inputs)[-p.rank :]),
        "weight": Operand((p.outputs, p.inputs), "parameter", dtype, get_init_scale(p.inputs)),
        "bias": Operand((p.outputs,), "parameter") if p.bias else None,
    }


@op("products", linear_cases)
def linear(input: Var, weight: Var, bias: Var | None = None) -> Var:
    product = matmul(input, weight.mT)
    return product if bias is None else product + bias


Contraction = int | tuple[tuple[int, ...], tuple[int, ...]]
SIZES: dict[str, Any] = {"m": Size(5, most=1025), "k": Size(19), "n": Size(7, most=1025)}


@space(
    **SIZES,
    ranks=Option(
        (2, 2), (1, 1), (2, 1), (1, 2), (3, 1), (3, 2), (2, 3), (4, 3), (0, 2), (2, 0), (0, 0)
    ),
    values=VALUES,
    invalid={"inner_size": lambda p: {"other": Operand((p.k + 1, p.n))}},
    bulk=2**14,
    large=batched("input"),
)
def dot_cases(p: Params) -> Arguments:
    left, right = p.ranks
    other = (p.k,) if right == 1 else (2, p.k, p.n)[3 - right :]
    input = (2, 3, p.m, p.k)[4 - left :]
    return {"input": Operand(input), "other": Operand(other, scale=get_init_scale(p.k))}


@op("products", dot_cases)
def dot(input: Var, other: Var) -> Var:
    """NumPy's `dot`: the last axis meets the other's last but one. A 0-d operand multiplies."""
    if 0 in (input.ndim, other.ndim):
        return input * other
    return tensordot(input, other, ((-1,), (max(other.ndim - 2, 0),)))


@space(
    **SIZES,
    axes=Option("two", "one", "none", "all", "listed", "crossed", "negative", "empty"),
    values=VALUES,
    invalid={
        "inner_size": lambda p: {"b": Operand((3, p.k + 1, p.n))},
        "axis": lambda p: {"dims": ((3,), (0,))},
    },
    bulk=2**14,
    large=batched("a"),
)
def tensordot_cases(p: Params) -> Arguments:
    m, k, n = p.m, p.k, p.n
    a, b, dims = {
        "two": ((m, 3, k), (3, k, n), 2),
        "one": ((2, m, k), (k, n), 1),
        "none": ((m, 2), (n,), 0),
        "all": ((2, 3, k), (2, 3, k), 3),
        "listed": ((k, m, 3), (3, n, k), ((2, 0), (0, 2))),
        "crossed": ((m, 3, k), (k, 3, n), ((1, 2), (1, 0))),
        "negative": ((m, k, 2), (n, k), ((-2,), (-1,))),
        "empty": ((m,), (2, n), ((), ())),
    }[p.axes]
    arguments = {"a": Operand(a), "b": Operand(b, scale=get_init_scale(k))}
    return arguments | ({} if dims == 2 else {"dims": dims})


@op("products", tensordot_cases)
def tensordot(a: Var, b: Var, dims: Contraction = 2) -> Var:
    left, right = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    free_a, free_b = (
        [axis for axis in range(x.ndim) if axis not in x.axes(summed)]
        for x, summed in ((a, left), (b, right))
    )
    rows = a.permute(*free_a, *left).reshape(a.count(free_a), a.count(left))
    columns = b.permute(*right, *free_b).reshape(b.count(right), b.count(free_b))
    return (rows @ columns).reshape(*(a.shape[i] for i in free_a), *(b.shape[i] for i in free_b))
