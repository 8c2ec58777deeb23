"""Dropout. Its cases are the calls that are not random, and its probes the random ones."""

import numpy as np

from opcheck.cases.space import Option, Params, space
from opcheck.core.arrays import Shape
from opcheck.core.case import Arguments
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.definition import op
from opcheck.reference.engine import Var
from opcheck.reference.ops.common import RANK, SIZES, make_shape, omit_unset
from opcheck.reference.primitives.dropout import apply_dropout


@space(
    **SIZES,
    rank=RANK,
    mode=Option("inference", "inference_at_1", "keep_all", "drop_all"),
    values=("large", "tiny"),
    invalid={"rate": lambda p: {"p": 1.5}, "negative_rate": lambda p: {"p": -0.25}},
    large=batched("input"),
)
def dropout_cases(p: Params) -> Arguments:
    modes: dict[str, Arguments] = {
        "inference": {"training": False},
        "inference_at_1": {"p": 1.0, "training": False},
        "keep_all": {"p": 0.0},
        "drop_all": {"p": 1.0},
    }
    return {"input": Operand(make_shape(p)), **modes[p.mode]}


@space(
    **SIZES,
    # A threshold of few bits is furthest off at a small rate.
    rate=Option(0.5, 0.125, 0.75, 0.019),
    rank=Option(2, 1, 4),
    axes=Option((), extensions=((0,), (-1,), (0, 2))),
    bulk=2**17,
)
def dropout_probes(p: Params) -> Arguments:
    shape = (3, p.rows, 2, p.cols, 2) if p.axes else make_shape(p)
    input = Operand(shape, prepare=lambda x, _: x + np.copysign(0.5, x))
    given = {"p": p.rate != 0.5 and p.rate, "axes": p.axes}
    return {"input": input} | omit_unset(given)


@op("random", dropout_cases, probes=dropout_probes)
def dropout(input: Var, p: float = 0.5, training: bool = True, *, axes: Shape = ()) -> Var:
    """The extension `axes` names the axes along which the mask is shared."""
    return apply_dropout(input, p) if training and p else input[...]
