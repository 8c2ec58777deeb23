"""Casts, views and integer arithmetic of a NumPy reference. Codes have no gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.dtypes import INTEGER_DTYPES, NARROW_DTYPES, numpy_dtype, to_float64
from opcheck.core.errors import Unmodelled
from opcheck.core.low_bit import E2M1
from opcheck.reference.engine import Var, align, arithmetic
from opcheck.reference.quantising import (
    TO_WHOLE_NUMBERS,
    cast_to_narrow,
    quantise,
    saturate_noise,
)

NARROW = (*NARROW_DTYPES, E2M1)
# The types of which a value takes one byte in NumPy.
BYTES = (*NARROW, "int8", "uint8")


def round_to_whole(name: str, x: Var, holds_codes: bool) -> Var:
    return Var(quantise(TO_WHOLE_NUMBERS[name], *_read(x, holds_codes), arithmetic()))


def cast(x: Var, dtype: str, holds_codes: bool) -> Var:
    if dtype in NARROW:
        return Var(cast_to_narrow(dtype, *_read(x, holds_codes), arithmetic()))
    if dtype not in INTEGER_DTYPES:
        raise Unmodelled(f"a conversion to {dtype}", "Use np.trunc or a comparison")
    limits, whole = np.iinfo(dtype), round_to_whole("trunc", x, holds_codes).samples
    whole = saturate_noise(whole, limits.min, limits.max)
    return Var(to_float64(whole.astype(np.int64).astype(dtype)))


def view_bits(x: Var, source: str | None, target: str) -> Var:
    if source is None or source not in BYTES or target not in BYTES:
        raise Unmodelled(f"a view as {target}", "Only 8-bit types may be viewed as each other")
    return Var(to_float64(x.samples.astype(numpy_dtype(source)).view(numpy_dtype(target))))


def compute_in_integers(
    ufunc: Callable[..., Array], operands: Sequence[Var], dtypes: Sequence[Any]
) -> tuple[Var, str]:
    """Return a result that wraps round as NumPy's does, and its dtype. `dtypes` may be numbers."""
    dtype = np.result_type(*dtypes)
    y = ufunc(*(x.astype(np.int64).astype(dtype) for x in align(*operands)))
    return Var(to_float64(y)), y.dtype.name


def _read(x: Var, holds_codes: bool) -> tuple[Array, Array]:
    """Return the samples for `quantise`. A flipped code is final, and is not amplified again."""
    return (
        (x.samples[:1], x.samples) if holds_codes else (x.samples, arithmetic().perturb(x.samples))
    )
