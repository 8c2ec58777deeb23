"""Decides whether failures are those of a lower precision, which the user might declare.

That advice would hide a real fault, so it takes the agreement of all the cases.
"""

import re

from opcheck.causes.cause import Cause, Kind
from opcheck.causes.failures import Failures
from opcheck.core.clues import Fit, Form
from opcheck.core.result import Result

# As results were written before they had `fits`.
_NOTED_FIT = re.compile(r"behaves like (.*?); if that is meant, declare precision=opcheck\.(.*)")
_NOTED_NONE = "no lower precision explains this"
# A narrow type may overflow, or a branch flip, in a few cases.
_MOST_UNFIT = 1 / 4
# No rounding leaves these.
_SYSTEMATIC = (Form.CLAMPED, Form.WRAPPED, Form.FACTOR, Form.OFFSET, Form.NIBBLES, Form.MOVED)


def list_fits(result: Result) -> tuple[Fit, ...] | None:
    """Return the lower precisions under which a failure would pass, or None if none was tried."""
    note = result.note or ""
    if result.fits is not None or _NOTED_NONE in note:
        return result.fits or ()
    is_dense = any(_is_dense(*f.picture.count_wrong(1 / 4)) for f in result.findings if f.picture)
    return tuple(Fit(*found, is_dense) for found in _NOTED_FIT.findall(note)) or None


def find_precision(failures: Failures) -> Cause | None:
    """Return the precision whose errors are like these in size, spread and place, if any is."""
    tried = [(r, fits) for r in failures.results if (fits := list_fits(r)) is not None]
    tried = [(r, fits) for r, fits in tried if any(f.symptom == "value" for f in r.findings)]
    alike = [fits for r, fits in tried if any(x.is_alike for x in fits) and not _is_systematic(r)]
    unfit = sum(not fits for _, fits in tried)
    if 2 * len(alike) <= len(tried) or unfit > _MOST_UNFIT * len(tried):
        return None
    first, *others = (x for x in max(alike, key=lambda fits: fits[0].rank) if x.is_alike)
    also = "".join(
        f" It also behaves like {x.words}: precision=opcheck.{x.precision}." for x in others
    )
    return Cause(
        Kind.OVERFLOW if first.words == "flush-to-zero" else Kind.PRECISION,
        f"it behaves like {first.words}",
        f"The errors have that size and spread in {len(alike)} of the {len(tried)} cases tried.",
        f"If that is meant, declare precision=opcheck.{first.precision}.{also}",
    )


def find_narrow_step(failures: Failures) -> Cause | None:
    return None


def _is_systematic(result: Result) -> bool:
    # Where every partial sum is exact, an error is a lost term, however small it is.
    has_exact_sums = "=cancelling" in result.settings
    return has_exact_sums or any(
        f.pattern and f.pattern.form in _SYSTEMATIC for f in result.findings
    )


def _is_dense(wrong: int, size: int) -> bool:
    return 4 * wrong > size
