"""The Kullback-Leibler divergence."""

from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from opcheck.cases.space import Option, Params, select_unusual, space
from opcheck.core.arrays import Array
from opcheck.core.case import Arguments
from opcheck.core.operand import Operand
from opcheck.reference.definition import op
from opcheck.reference.engine import Var
from opcheck.reference.ops.common import RANK, SIZES, make_shape
from opcheck.reference.ops.losses import DEPRECATED, PAIRED, reduce_losses
from opcheck.reference.primitives.allowances import either, no_gradient_at, or_nan
from opcheck.reference.primitives.choices import where
from opcheck.reference.primitives.functions import exp, log

OPTIONS: dict[str, Any] = {
    "reduction": Option("mean", "batchmean", "sum", "none"),
    "log_target": Option(False, True),
}


def _prepare_target(p: Params, values: Array, rng: Generator) -> Array:
    if p.target == "peaked":  # as a softmax over a vocabulary is
        values = values * np.exp(-rng.exponential(8, values.shape))
    if p.target == "zeros":
        values = values * np.resize([1, 0, 1], values.shape)
    with np.errstate(divide="ignore"):
        return np.log(values) if p.log_target else values


@space(
    **SIZES,
    **OPTIONS,
    rank=RANK,
    target=Option("even", "peaked", "zeros"),
    values=("positive", "broad", "tiny", "nan", "holes"),
    invalid=PAIRED["invalid"],
    large=PAIRED["large"],
)
def divergence_cases(p: Params) -> Arguments | None:
    if p.target == "zeros" and p.log_target:  # the pattern "holes" has those infinities
        return None
    is_plain = p.target == "even" and not p.log_target
    prepare = None if is_plain else partial(_prepare_target, p)
    target = Operand(make_shape(p), domain=(0, 1), prepare=prepare)
    return {"input": Operand(make_shape(p)), "target": target} | select_unusual(p, OPTIONS)


@op("losses", divergence_cases, not_covered=DEPRECATED)
def kl_div(input: Var, target: Var, *, reduction: str = "mean", log_target: bool = False) -> Var:
    """target·(log target - input), as in PyTorch: `input` holds logarithms of probabilities.

    A target of zero adds nothing. Beside an infinite `input`, or as a `log_target` of -inf, it may
    give NaN. `mean` divides by the number of elements, and `batchmean` by the first axis.
    """
    is_zero = np.asarray(target.exact == (-np.inf if log_target else 0))
    target = no_gradient_at(target, is_zero)
    weights = exp(target) if log_target else target
    logs = where(is_zero, 0.0, target) if log_target else log(where(is_zero, 1.0, target))
    is_open = is_zero & np.isinf(input.exact)
    scores = where(is_open, 0.0, no_gradient_at(input, is_open))
    # The two products cancel where the distributions are close, and their difference does not.
    losses = either(weights * logs - weights * scores, lambda: weights * (logs - scores))
    losses = or_nan(losses, is_open | (is_zero & log_target))
    if reduction == "batchmean":
        return reduce_losses(losses, "mean", input.shape[0] if input.ndim else 1)
    return reduce_losses(losses, reduction, losses.size)
