"""Tells when a pass on small whole numbers is exact, so that its sums cannot hide a lost term.

A sum of whole numbers is exact in any order while its running total fits the accumulator. But a
kernel may not add the same terms as the reference: it may apply a later factor to each of them,
keep a running mean, or transform them as Winograd's and FFT's convolutions do. So sums count as
exact only in a pass that has whole numbers throughout, and no division and no convolution. A first
pass finds that out.
"""

from dataclasses import dataclass

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.dtypes import any_nonzero, binade, max_or_zero

# The noise that an exact sum keeps at most. It admits a kernel that is merely close, as one that
# normalises its terms is, and is a thirtieth of the least term.
MOST_NOISE = 2.0**-4
# No running total strays further from its straight line, in roots of the sum of squares.
_WANDERING = 8
# Any way to group the products of such numbers is exact, even in bfloat16.
_FEW_BITS = 5


@dataclass
class Exactness:
    """What the passes of one case have shown. is_possible: nothing has ruled exact sums out."""

    is_possible: bool = True

    def require_whole(self, exact: Array) -> None:
        self.is_possible = self.is_possible and not any_nonzero(exact != np.rint(exact))

    def spares_sum(self, exact: Array, squares: Array, unit: float) -> bool:
        """True if these sums are exact in an accumulator with this unit roundoff."""
        self.require_whole(exact)
        self.require_whole(squares)
        fits = max_or_zero(np.abs(exact) + _WANDERING * np.sqrt(squares)) * unit <= 1
        return self.is_possible and fits

    def spares_value(self, x: Array) -> bool:
        """True if no rounding has touched these values, and none to 16 bits would."""
        if not self.is_possible or len(x) > 1:
            return False
        digits = x * 2.0 ** (_FEW_BITS - 1) / np.maximum(binade(x), 1)
        return not any_nonzero(digits != np.rint(digits))
