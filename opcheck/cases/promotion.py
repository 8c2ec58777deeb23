"""Draws float8 operands that tell a sum which moves to float32 from one that never does.

The first term of each sum is large. The second only spreads the results over the grid of their
dtype, and the rest of the first 128 are zeros. Those after them lie just under the last place that
tensor cores keep beside the first. A sum that is promoted gets them all. One that stays in the
short accumulator cuts off each of them whole.
"""

import numpy as np
from numpy.random import Generator

from opcheck.core.arrays import Array, Shape
from opcheck.core.precision import Precision

# The name of the pattern, and of the hard input of `compare`.
FRONT_LOADED = "front_loaded"
FIRST_RUN, LEADING = Precision().float8_promotion, 2
# More would lose so much under a declared `fast_accum` that zeros would pass.
_MOST_SMALL = 512
# The first terms are 64, whose 13th fraction bit is 2**-7. The second are multiples of that bit.
_LARGE, _SECOND = 8, np.arange(16) / 8
# The product of two lies under that bit.
_SMALL = {"float8_e4m3fn": 11 / 128, "float8_e5m2": 10 / 128}


def draw_front_loaded(shape: Shape, axis: int, dtype: str, rng: Generator) -> Array:
    """Return one operand of a product that sums along `axis`."""
    values = np.zeros(shape, np.float32)
    terms = np.moveaxis(values, axis, 0)
    terms[:1] = _LARGE
    terms[1:LEADING] = rng.choice(_SECOND, terms[1:LEADING].shape)
    terms[FIRST_RUN : FIRST_RUN + _MOST_SMALL] = _SMALL[dtype]
    return values
