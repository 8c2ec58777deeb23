"""Parts of cases that several families share."""

import math
from typing import Any

from numpy.random import Generator

from opcheck.cases.space import Option, Params, Size
from opcheck.core.arrays import Array, Shape
from opcheck.core.case import Arguments
from opcheck.core.operand import Operand

RANK = Option(2, 1, 4, apart=(0,), rare=(3, 5), sweep=(6, 7))
SIZES: dict[str, Any] = {"rows": Size(5, most=257), "cols": Size(19)}


def make_shape(p: Params) -> Shape:
    """Return a shape of `p.rank` axes that ends in the rows and columns of `SIZES`."""
    shape: Shape = (2, 2, 2, 3, 2, p.rows, p.cols)
    return shape[len(shape) - p.rank :]


def omit_unset(arguments: Arguments) -> Arguments:
    """Drop the arguments that are false or None, so that a kernel's defaults are checked."""
    return {name: value for name, value in arguments.items() if value}


def make_indices(shape: Shape, rows: int, dtype: str = "int64") -> Operand:
    def draw(values: Array, rng: Generator) -> Array:
        return rng.integers(0, rows, values.shape)

    return Operand(shape, "constant", dtype, prepare=draw, choices=rows)


def get_narrower_float(p: Params) -> str | None:
    """For a case of mixed dtypes, return a type that promotes to the tested one."""
    return {"float64": "float32", "float32": "float16"}.get(p.dtype) if p.mixed else None


def get_init_scale(fan_in: int) -> float:
    return 1 / math.sqrt(max(fan_in, 1))


def make_spatial_sizes(rank: int) -> dict[str, Size]:
    longest = {1: 4097, 2: 1025, 3: 257}[rank]
    usual = list({"depth": 3, "height": 5, "width": 7}.items())[-rank:]
    return {name: Size(n, least=1, most=longest) for name, n in usual}
