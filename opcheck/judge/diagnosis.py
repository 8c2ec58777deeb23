"""Looks for the lower precision that would explain a failure."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Protocol

import numpy as np

from opcheck.core.dtypes import FORMATS
from opcheck.core.precision import REQUANTISED_FORMATS, Precision
from opcheck.judge.budget import Budget, Measure
from opcheck.judge.limits import RMS_LIMIT
from opcheck.judge.sampling import Tensors


class Products(Protocol):
    has_float8_products: bool
    has_float_operands: bool


def suggest_precision(
    oracle: Products,
    dtype: str,
    declared: Precision,
    wrong: Tensors,
    judged: Mapping[str, tuple[Budget, Measure]],
    find_unexplained: Callable[[Precision], Iterable[object]],
) -> str:
    """find_unexplained: yields the wrong tensors that miss another precision's budget too."""

    def find_first(others: Iterable[tuple[str, Precision]]) -> list[tuple[str, Precision]]:
        return list(islice((x for x in others if not any(find_unexplained(x[1]))), 1))

    found = find_first(_list_lower_precisions(declared, dtype, oracle.has_float8_products))
    # A narrow accumulator errs about as much as quantised operands do, so both are named.
    is_open = all(other.accumulator != declared.accumulator for _, other in found)
    if is_open and oracle.has_float_operands and _are_errors_dense(wrong, judged):
        found += find_first(
            (f"operands requantised to {name}", replace(declared, requantise=name))
            for name in REQUANTISED_FORMATS
            if name != declared.requantise
        )
    hints = (
        f"behaves like {words}; if that is meant, declare precision=opcheck.{other!r}"
        for words, other in found
    )
    return "\nit also ".join(hints) or "no lower precision explains this"


def _are_errors_dense(wrong: Tensors, judged: Mapping[str, tuple[Budget, Measure]]) -> bool:
    """True if high errors are all over each tensor, as those of quantised operands are."""
    each = ((judged[name][0], got) for name, got in wrong.items())
    high = (own.compute_shares(got) > RMS_LIMIT / own.worst_limit for own, got in each)
    return all(4 * np.count_nonzero(marks) > marks.size for marks in high)


def _list_lower_precisions(
    declared: Precision, dtype: str, has_float8_products: bool
) -> Iterator[tuple[str, Precision]]:
    """Yield the precisions that a kernel may have used instead, the least drastic first."""
    if has_float8_products and not declared.fast_accum:
        yield "float8 fast accumulation", replace(declared, fast_accum=True)
    if dtype not in FORMATS:
        return
    narrower = {"float64": ["float32"], "float32": ["float16", "bfloat16"]}.get(dtype, [])
    others = [("flush-to-zero", replace(declared, flush_to_zero=True))]
    if dtype == "float32":
        others.append(("TF32", replace(declared, matmul_input="tf32")))
    for name in narrower or [dtype]:
        others.append((f"a {name} accumulator", replace(declared, accumulator=name)))
    others += [(f"{name} arithmetic", replace(declared, storage=name)) for name in narrower]
    yield from ((words, other) for words, other in others if other != declared)
