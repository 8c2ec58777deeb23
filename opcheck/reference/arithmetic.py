"""The hooks through which primitives round their results. Here they do nothing: see `rounding`.

Every array has a leading axis of samples. Sample 0 is the exact value, and each further one is a
noise sample: the same computation with simulated rounding. A value that no rounding has touched
has sample 0 alone.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.precision import Precision


class NeedsFloat64(BaseException):
    """A pass on float32 samples has met a float64 constant. No user's handler may catch this."""


class Arithmetic:
    """Exact arithmetic: float64 as NumPy does it. The docstrings say what `Rounded` does."""

    precision = Precision()
    is_rounded: ClassVar[bool] = False

    def for_node(self, dtype: str, has_products: bool = False) -> "Arithmetic":
        """Return the arithmetic of one graph node. Only products use the declared accumulator."""
        return self

    def fix_grid(self) -> "Arithmetic":
        """Return a variant that stores all results on one grid, in the samples of shared dither.

        A stored value then comes through an exact step, such as a product with -1, unchanged.
        """
        return self

    def load(self, x: Array) -> Array:
        """Read an operand, whose subnormals may be flushed to zero."""
        return x

    def store(self, x: Array, library: bool = False, overwrite: bool = False) -> Array:
        """Round a result. A library function may be a few ulp worse than a basic operation.

        overwrite: nothing else uses `x`, so its memory may be reused.
        """
        return x

    def round_constant(self, x: Array) -> Array:
        return x

    def round_factor(self, x: Array, divides: bool = False) -> Array:
        """Round a constant that multiplies or divides, and that a kernel may fold with others."""
        return x

    def round_sum(
        self,
        x: Array,
        squares: Callable[[], Array],
        count: int | Array,
        product: bool = False,
        gain: float = 1,
    ) -> Array:
        """Round a sum of `count` terms, whose squares add up to `squares`. May overwrite `x`.

        gain: it errs as a sum of so many times as many terms does, since some of them recur.
        """
        return x

    def is_exact_sum(self, x: Array, squares: Callable[[], Array]) -> bool:
        """True if these sums, whose terms' squares add up to `squares`, are exact in any order."""
        return False

    def allow_other_terms(self) -> None:
        """Note that a kernel may add up other terms than these, so that no sum is exact."""

    def round_matmul_operand(self, x: Array) -> Array:
        return x

    def requantise(self, x: Array) -> Array:
        """Give a product's operand the error of the format that `Precision.requantise` names."""
        return x

    def truncate_float8_sum(self, x: Array, a: Array, b: Array, fast_accum: bool = False) -> Array:
        """Give the product `x` of the exact float8 matrices `a` and `b` the tensor cores' error."""
        return x

    def add_operand_error(self, x: Array, sizes: Array) -> Array:
        """Give a product the error of a rounded operand. sizes: the norms of its sums' terms."""
        return x

    def add_error(self, x: Array, scale: Callable[[], Array], relative: bool = False) -> Array:
        """Add the error of one float32 (or float64) rounding of a number as large as `scale`."""
        return x

    def spread_error(self, x: Array, factors: Sequence[Array] = ()) -> Array:
        """Under the `imprecise` budget, give each element the error of a typical one.

        factors: the tensors that `x` sums products of. One such product is the least that counts.
        """
        return x

    def perturb(self, x: Array) -> Array:
        """Amplify the noise of a value to branch on, so that a close call flips in some samples."""
        return x

    def either(self, x: Array, other: Callable[[], Array]) -> Array:
        """Give half of the noise samples the other valid answer."""
        return x

    def allow_textbook(self) -> bool:
        """True if the noise is to cover a textbook formula that is less accurate than need be."""
        return False

    def rarely(self, x: Array, other: Array) -> Array:
        """Give one noise sample in eight the other valid answer."""
        return x

    def choose_randomly(self, chosen: Array, tied: Array) -> Array:
        """Let each noise sample toss a coin for each tied candidate."""
        return chosen

    def jitter(self, x: Array, share: float) -> Array:
        """Move each noisy value by up to this share of itself, which breaks ties at random."""
        return x

    def mirror_errors(self, x: Array) -> Array:
        """Negate the error of half of the noise samples, so that it cannot cancel its own cause."""
        return x

    def flush_subnormals(self, x: Array) -> Array:
        """Let subnormal results be zero, as they are when a formula's denominator overflows."""
        return x

    def repeat_dither(self, steps: range) -> Iterator[int]:
        """Give each step of a loop the same dither, so that an error may recur and build up."""
        return iter(steps)

    def find_overflows(self, x: Array) -> Array:
        """Mark the exact values that are NaN or too large to be stored."""
        return ~np.isfinite(x)

    @property
    def is_16_bit(self) -> bool:
        """True if results are stored more coarsely than they are computed."""
        return False

    @property
    def backward(self) -> "Arithmetic":
        return self

    @property
    def with_wide_range(self) -> "Arithmetic":
        """A variant with the storage type's precision and the compute type's range."""
        return self

    @property
    def in_accumulator(self) -> "Arithmetic":
        return self

    @property
    def summing_in_storage(self) -> "Arithmetic":
        return self


EXACT = Arithmetic()
