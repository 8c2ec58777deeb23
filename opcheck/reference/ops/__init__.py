"""The catalogue. Importing a family's module registers its ops."""

from opcheck.reference.definition import OPS
from opcheck.reference.ops import (  # noqa: F401
    activations,
    binary,
    convolution,
    losses,
    normalisation,
    pointwise,
    products,
    recurrent,
    reductions,
)

__all__ = ["OPS"]
