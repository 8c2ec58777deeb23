"""Dropout, under the mask that the kernel under test was seen to draw."""

from opcheck.reference.choices import where
from opcheck.reference.definition import circumstances
from opcheck.reference.engine import Var


def dropped(x: Var, rate: float) -> Var:
    """Before a mask has been seen, everything is kept and nothing is scaled."""
    kept = circumstances.get().kept
    if rate == 1:
        return x * 0.0
    if rate == 0 or kept is None:
        return x
    # A probe's output shows the mask in its leading corner.
    return where(kept[tuple(map(slice, x.shape))], x * (1 / (1 - rate)), 0.0)
