"""The precision of products, as the environment sets it at the time of a call."""

import os

from opcheck.core.errors import require
from opcheck.core.precision import Precision
from opcheck.core.toggles import TF32, TRUE_FP16

_WITH_PRODUCTS = ("products", "convolution", "recurrent", "attention", "sparse")


def is_on(name: str) -> bool:
    return require(f"value of {name}", os.environ.get(name) or "0", ("0", "1")) == "1"


def uses_tf32(dtype: str) -> bool:
    return dtype == "float32" and is_on(TF32.name)


def sums_in_float16(dtype: str) -> bool:
    return dtype == "float16" and is_on(TRUE_FP16.name)


def read_precision(family: str, dtype: str) -> Precision:
    if family not in _WITH_PRODUCTS:
        return Precision()
    return Precision(
        matmul_input="tf32" if uses_tf32(dtype) else None,
        accumulator=dtype if sums_in_float16(dtype) else None,
    )
