"""Matrix products."""

import math

from opcheck.case import Arguments, Operand
from opcheck.cases.space import Option, Params, Size, space
from opcheck.reference.definition import op
from opcheck.reference.engine import Var

VALUES = ("positive", "large", "tiny", "constant", "nan", "inf")


def other_float(p: Params) -> str | None:
    """For cases of mixed dtypes, a type that promotes to the tested one."""
    return {"float64": "float32", "float32": "float16"}.get(p.dtype)


def weight_scale(fan_in: int) -> float:
    return 1 / math.sqrt(max(fan_in, 1))


@space(
    m=Size(5),
    k=Size(19, most=2**14 + 1),
    n=Size(7),
    form=Option("mm", "bmm", "batch_left", "batch_right", "broadcast", "mv", "vm", "bmv", "dot"),
    mixed=Option(False, apart=(True,)),
    values=VALUES,
    invalid={
        "inner_size": lambda p: {"other": Operand((p.k + 1, p.n))},
        "batch_size": lambda p: {"input": Operand((2, 4, 5)), "other": Operand((3, 5, 4))},
        "0d": lambda p: {"other": Operand(())},
    },
)
def matmul_cases(p: Params) -> Arguments | None:
    m, k, n = p.m, p.k, p.n
    left, right = {
        "mm": ((m, k), (k, n)),
        "bmm": ((3, m, k), (3, k, n)),
        "batch_left": ((3, m, k), (k, n)),
        "batch_right": ((m, k), (3, k, n)),
        "broadcast": ((2, 1, m, k), (3, k, n)),
        "mv": ((m, k), (k,)),
        "vm": ((k,), (k, n)),
        "bmv": ((3, m, k), (k,)),
        "dot": ((k,), (k,)),
    }[p.form]
    if p.mixed and not other_float(p):
        return None
    other = Operand(right, dtype=other_float(p) if p.mixed else None, scale=weight_scale(k))
    return {"input": Operand(left), "other": other}


@op("products", matmul_cases)
def matmul(input: Var, other: Var) -> Var:
    product = (input[None] if input.ndim == 1 else input) @ (
        other[:, None] if other.ndim == 1 else other
    )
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
)
def linear_cases(p: Params) -> Arguments | None:
    if p.mixed and not other_float(p):
        return None
    dtype = other_float(p) if p.mixed else None
    return {
        "input": Operand((2, 3, p.rows, p.inputs)[-p.rank :]),
        "weight": Operand((p.outputs, p.inputs), "parameter", dtype, weight_scale(p.inputs)),
        "bias": Operand((p.outputs,), "parameter") if p.bias else None,
    }


@op("products", linear_cases)
def linear(input: Var, weight: Var, bias: Var | None = None) -> Var:
    product = matmul(input, weight.mT)
    return product if bias is None else product + bias
