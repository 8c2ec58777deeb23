"""Looks for the lower precision under which a failure would pass, and whether it errs alike."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Protocol

import numpy as np

from opcheck.core.arrays import Array, to_host
from opcheck.core.clues import Diagnosis, Fit
from opcheck.core.dtypes import FORMATS, ignore_float_errors, to_float64
from opcheck.core.precision import REQUANTISED_FORMATS, Precision
from opcheck.judge.budget import Budget, Measure
from opcheck.judge.limits import RMS_LIMIT
from opcheck.judge.pieces import WHOLE
from opcheck.judge.sampling import Tensors

# A precision affects the elements whose sigma it multiplies by more than this.
_AFFECTED = 2
# Noise samples round at every step, and a real kernel may round at one in a thousand.
_LEAST_RMS = 1 / 32
# Of rounding errors, the median is about two thirds of the RMS. Far less means a few gross ones.
_LEAST_MEDIAN = 1 / 8


class Products(Protocol):
    has_float8_products: bool
    has_float_operands: bool


def fit_precisions(
    oracle: Products,
    dtype: str,
    declared: Precision,
    wrong: Tensors,
    judged: Mapping[str, tuple[Budget, Measure]],
    find_budgets: Callable[[Precision], Mapping[str, Budget] | None],
) -> Diagnosis:
    """Find the least drastic precision that fits. One case is no proof: `causes` weighs them all.

    find_budgets: gives the wrong tensors' budgets under a precision, if they all meet those.
    """

    def find_first(others: Iterable[tuple[str, Precision]]) -> dict[Precision, Fit]:
        for rank, (words, other) in enumerate(others):
            if budgets := find_budgets(other):
                alike = (_errs_alike(got, judged[n][0], budgets[n]) for n, got in wrong.items())
                return {other: Fit(words, repr(other), all(alike), rank)}
        return {}

    found = find_first(_list_lower_precisions(declared, dtype, oracle.has_float8_products))
    # A narrow accumulator errs about as much as quantised operands do, so both are named.
    is_open = all(other.accumulator != declared.accumulator for other in found)
    if is_open and oracle.has_float_operands and _are_errors_dense(wrong, judged):
        found |= find_first(
            (f"operands requantised to {name}", replace(declared, requantise=name))
            for name in REQUANTISED_FORMATS
            if name != declared.requantise
        )
    return Diagnosis(fits=tuple(found.values()))


@ignore_float_errors
def _errs_alike(got: Array, declared: Budget, other: Budget) -> bool:
    """True if the errors are about as large as the other precision's, wherever that has any."""
    if declared.dtype not in FORMATS:
        return True
    own, wider = (budget.cut(declared.summary.subset or WHOLE) for budget in (declared, other))
    error, sigma, least = (
        to_float64(to_host(x)) for x in (own.take(got) - own.exact, wider.sigma, own.sigma)
    )
    z = np.abs(error / sigma)
    z, affected = z[np.isfinite(z)], (sigma > _AFFECTED * least)[np.isfinite(z)]
    if not (z := z[affected] if affected.any() else z).size:
        return False
    rms = np.sqrt(np.mean(z * z))
    return bool(rms >= _LEAST_RMS and np.median(z) >= _LEAST_MEDIAN * rms)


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
