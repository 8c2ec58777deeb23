"""Dropout, under the mask that the kernel under test was seen to draw."""

import numpy as np

from opcheck.reference.definition import call_context
from opcheck.reference.engine import Var
from opcheck.reference.primitives.allowances import no_gradient_at, or_nan
from opcheck.reference.primitives.choices import where


def apply_dropout(x: Var, rate: float) -> Var:
    """Apply the kernel's mask. Until one has been seen, everything is kept and nothing scaled."""
    kept = call_context.get().kept
    if rate == 1:
        # A value that is not finite may be left out, or be multiplied by zero.
        lost = ~np.isfinite(x.exact)
        return or_nan(where(lost, 0.0, no_gradient_at(x, lost)) * 0.0, lost)
    if rate == 0 or kept is None:
        return x
    # A probe's output shows the mask in its leading corner.
    return where(kept[tuple(map(slice, x.shape))], x * (1 / (1 - rate)), 0.0)
