"""Primitives of low-bit arithmetic."""

from opcheck.core.low_bit import LOW_BIT_FORMATS
from opcheck.reference.arithmetic import Arithmetic
from opcheck.reference.engine import Var, align, arithmetic
from opcheck.reference.primitives.choices import apply_step


def in_float32() -> Arithmetic:
    """Return the arithmetic in which kernels scale a value to quantise it, whatever its dtype."""
    return arithmetic().for_node("float32", has_products=True).in_accumulator


def round_to_codes(x: Var, name: str) -> Var:
    """Round to a low-bit format, and saturate. Near a boundary the samples take both sides."""
    return apply_step(LOW_BIT_FORMATS[name].round, x)


def add_float8_error(product: Var, a: Var, b: Var, fast_accum: bool = False) -> Var:
    """Give `a @ b` the error of tensor cores, if both hold float8 values, scaled or not."""
    left, right = (x[:1] for x in align(a, b))
    samples = arithmetic().truncate_float8_sum(product.samples, left, right, fast_accum)
    return product.with_samples(samples)
