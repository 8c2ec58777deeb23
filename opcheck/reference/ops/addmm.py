"""Matrix products that are scaled and added to a tensor, as BLAS's GEMM does it."""

import numpy as np
from numpy.random import Generator

from opcheck.cases.space import InvalidCalls, Option, Params, Size, Space, select_unusual
from opcheck.core.arrays import Array, Shape
from opcheck.core.case import Arguments
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.definition import op
from opcheck.reference.engine import Var, detach
from opcheck.reference.ops.common import get_init_scale
from opcheck.reference.ops.products import VALUES, list_typical_products
from opcheck.reference.primitives.allowances import either, or_nan
from opcheck.reference.primitives.choices import where

FACTORS = {
    "beta": Option(1, 0, -1.5, rare=(-1,), sweep=(0.5, 2)),
    "alpha": Option(1, -0.75, apart=(0,), sweep=(-1, 2)),
}


def _spoil(values: Array, rng: Generator) -> Array:
    """Fill a tensor as memory that was never written might be."""
    poison = np.resize([np.nan, 0, np.inf], values.shape)
    return np.where(poison == 0, values, poison)


def _make_space(left: str, right: str, is_batched: bool) -> Space:
    def get_batch(p: Params) -> Shape:
        return (p.batch,) if is_batched else ()

    def build(p: Params) -> Arguments:
        batch = get_batch(p)
        added = {
            "full": (*batch, p.m, p.n),
            "row": (p.n,),
            "column": (*batch, p.m, 1),
            "number": (),
            "unit_row": (*batch, 1, p.n),
            "one": (1,),
            "matrix": (p.m, p.n),
        }[p.added]
        # The factors come first, since hard values and layouts favour the first operands.
        return {
            left: Operand((*batch, p.m, p.k)),
            right: Operand((*batch, p.k, p.n), scale=get_init_scale(p.k)),
            "input": Operand(added, prepare=None if p.beta else _spoil),
            **select_unusual(p, FACTORS),
        }

    sizes = {"m": Size(5), "k": Size(19, most=2**14 + 1), "n": Size(7)}
    forms = Option(
        "full", "row", "column", "number", *["matrix"] * is_batched, rare=("unit_row", "one")
    )
    invalid: InvalidCalls = {
        "inner_size": lambda p: {right: Operand((*get_batch(p), p.k + 1, p.n))},
        "input_size": lambda p: {"input": Operand((p.m, p.n + 1))},
        "rank": lambda p: {left: Operand((2, *get_batch(p), p.m, p.k))},
    }
    if is_batched:
        sizes = {"batch": Size(3, most=1025), **sizes}
        invalid = {**invalid, "batch_size": lambda p: {right: Operand((1, p.k, p.n))}}
    large = batched(left, "input", *[right] * is_batched)
    few = {"batch": (2,)} if is_batched else {}
    typical = tuple({**calls, **few} for calls in list_typical_products("m", "k", "n"))
    options = {"added": forms, **FACTORS}
    return Space(build, sizes, options, VALUES, invalid, 2**15, large, typical=typical)


def _add_product(input: Var, left: Var, right: Var, beta: float, alpha: float) -> Var:
    product = left @ right
    if alpha == 0:
        is_spoilt = ~np.isfinite(product.exact)
        product = or_nan(where(is_spoilt, 0.0, product) * 0, is_spoilt)
    elif alpha != 1:
        product = either(product * alpha, lambda: (detach(left) * alpha) @ detach(right))
    # A kernel may scale the gradient before it sums over the broadcast axes.
    return product + input.broadcast_to(product.shape) * beta if beta else product


@op("products", _make_space("mat1", "mat2", is_batched=False), not_covered=("out_dtype",))
def addmm(input: Var, mat1: Var, mat2: Var, *, beta: float = 1, alpha: float = 1) -> Var:
    """beta·input + alpha·mat1·mat2. As PyTorch documents, `beta=0` ignores `input`, NaN and all.

    With `alpha=0` a kernel may skip the product, as BLAS does, or pass its NaN on.
    """
    return _add_product(input, mat1, mat2, beta, alpha)


@op("products", _make_space("batch1", "batch2", is_batched=True), not_covered=("out_dtype",))
def baddbmm(input: Var, batch1: Var, batch2: Var, *, beta: float = 1, alpha: float = 1) -> Var:
    """`addmm` for each matrix of a batch. Only `input` is broadcast."""
    return _add_product(input, batch1, batch2, beta, alpha)
