"""Parts of cases that variable-length and paged attention share."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from opcheck.cases.space import Builder, Option, Params, Space, space
from opcheck.core.arrays import Array
from opcheck.core.case import Arguments, Case
from opcheck.core.operand import Operand
from opcheck.core.tiling import Tiling
from opcheck.reference.ops.common import omit_unset
from opcheck.reference.ops.state_space_cases import widen

SCORE_OPTIONS: dict[str, Any] = {
    # Ordinary scores reach the first cap, and broad ones the second.
    "softcap": Option(0.0, 1.5, 30.0),
    "alibi": Option(False, True),
    "sinks": Option(False, True),
}


def mixed_space(samples: Tiling | None = None, **details: Any) -> Callable[[Builder], Space]:
    """Like `space`, for an op that must take float32 scales or statistics beside any dtype."""
    return lambda build: replace(space(**details)(build), samples=samples, allows_mixed_dtypes=True)


def make_constant(values: Array, dtype: str) -> Operand:
    return Operand(values.shape, "constant", dtype, prepare=lambda *_: values)


def build_score_options(p: Params, heads: int, requires_grad: bool) -> Arguments:
    slopes = 2.0 ** (-8 * np.arange(1, heads + 1) / (heads + 2))
    sinks = Operand((heads,), "parameter", domain=(-1, 4), requires_grad=requires_grad)
    return omit_unset(
        {
            "softcap": p.softcap,
            "alibi_slopes": p.alibi and make_constant(slopes, "float32"),
            "sinks": p.sinks and sinks,
            "return_lse": p.return_lse,
        }
    )


def list_result_dtypes(case: Case) -> tuple[str, str]:
    """Return the dtypes of an attention's output and logsumexp."""
    return case.dtype, widen(case.dtype)
