"""Decides whether failures are those of a lower precision, which the user might declare.

That advice would hide a real fault, so it takes the agreement of all the cases.
"""

import re
from collections.abc import Sequence
from statistics import fmean

from opcheck.causes.cause import OPEN, Cause, Kind
from opcheck.causes.failures import Failures
from opcheck.causes.least import LeastCase
from opcheck.core.clues import Fit, Form, Pattern, Role
from opcheck.core.dtypes import HALF_DTYPES
from opcheck.core.result import Result

# As results were written before they had `fits`.
_NOTED_FIT = re.compile(r"behaves like (.*?); if that is meant, declare precision=opcheck\.(.*)")
_NOTED_NONE = "no lower precision explains this"
# A narrow type may overflow, or a branch flip, in a few cases.
_MOST_UNFIT = 1 / 4
# Of a tensor's typical size.
_NEAR_ZERO = 1 / 8
# As normalised errors: a few steps of float32, and of bfloat16.
_LAST_BITS, _FEW_STEPS = 2.0**-17, 2.0**-4
_FLOAT32_STEP, _BFLOAT16_ROUNDING = 2.0**-23, 2.0**-8
_MANY = 8
_TOO_NARROW = "Look for a value that is stored, summed or compared in too narrow a type."
_SYSTEMATIC = (
    Form.CLAMPED,
    Form.WRAPPED,
    Form.FACTOR,
    Form.OFFSET,
    Form.NIBBLES,
    Form.MOVED,
    Form.SMOOTH,
)
# Rounding leaves these too, but with errors of both signs.
_ONE_SIDED = (Form.ROW_FACTORS, Form.ONE_STEP)


def list_fits(result: Result) -> tuple[Fit, ...] | None:
    """Return the lower precisions under which a failure would pass, or None if none was tried."""
    note = result.note or ""
    if result.fits is not None or _NOTED_NONE in note:
        return result.fits or ()
    is_dense = any(_is_dense(*f.picture.count_wrong(1 / 4)) for f in result.findings if f.picture)
    return tuple(Fit(words, text, is_dense) for words, text in _NOTED_FIT.findall(note)) or None


def find_precision(failures: Failures) -> Cause | None:
    """Return the precision whose errors are like these in size, spread and place, if any is."""
    tried = [(r, fits) for r in failures.results if (fits := list_fits(r)) is not None]
    finite = {id(r) for r in failures.results if any(f.symptom == "value" for f in r.findings)}
    if 2 * len(finite) < len(failures.results):
        return None
    tried = [(r, fits) for r, fits in tried if id(r) in finite]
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


def find_narrow_step(least: LeastCase) -> Cause | None:
    """Find a step that is less precise than the rest. No declared precision would be true of it."""
    pattern, is_16_bit = least.pattern, least.dtype in HALF_DTYPES
    advice = _TOO_NARROW
    if pattern.form is Form.SMOOTH and not least.passing_dtypes:
        return None
    if pattern.held_by and not (least.is_gross or least.list_needs(Role.DTYPE)):
        return _describe_type(pattern.held_by)
    error = pattern.error or 1
    if pattern.form is Form.MOVED and error < _LAST_BITS:
        evidence = "It takes values that differ only in their last bits for equal."
        return Cause(Kind.PRECISION, "it compares in too few bits", evidence, advice)
    is_last_bit = not pattern.form and pattern.size != 0 and error < _FLOAT32_STEP
    is_noise = is_last_bit or _has_both_signs([pattern])
    if least.dtype == "float64" and error < _LAST_BITS and is_noise:
        evidence = "The errors are no larger than float32's."
        return Cause(Kind.PRECISION, "some step is short of float64's precision", evidence, advice)
    if ("float32" if is_16_bit else "float64") not in least.passing_dtypes and not (
        least.dtype == "float64" and least.passing_dtypes
    ):
        return None
    if least.dtype == "float16" and "bfloat16" in least.passing_dtypes and least.is_clear:
        evidence = "The same case passes in bfloat16, which has fewer bits and a wider range."
        return Cause(Kind.OVERFLOW, "an intermediate result leaves float16's range", evidence)
    if least.is_gross or pattern.tail:
        return None if least.dtype == "float32" else OPEN
    evidence = f"The errors are small, and the same case passes in {least.passing_dtypes[0]}."
    if pattern.size is not None and pattern.size < _NEAR_ZERO:
        evidence += " They show on results near zero, as after a subtraction that cancels."
    return Cause(Kind.PRECISION, "some step loses precision", evidence, advice)


def find_narrow_count(least: LeastCase) -> Cause | None:
    """Find rows of a long 16-bit case that are too large, as when their divisor stops growing."""
    is_too_large = least.pattern.form is Form.ROW_FACTORS and least.pattern.above == 1
    if not (is_too_large and least.dtype in HALF_DTYPES and least.list_needs(Role.SIZE)):
        return None
    if least.reruns.failed.get(f"float32:{least.reruns.least}"):
        return None
    if not {"float16", "float32"} & {*least.passing_dtypes}:
        return OPEN  # a dropped tile would do the same
    evidence = f"Long rows are too large, and the same case passes in {least.passing_dtypes[0]}."
    return Cause(Kind.PRECISION, "a count or a sum stops growing", evidence, _TOO_NARROW)


def find_rounded_factor(failures: Failures) -> Cause | None:
    """Find tensors that are each off by one factor near 1, now above and now below."""
    offs = [p.value - 1 for p in failures.patterns if p.form is Form.FACTOR and p.value]
    if 2 * len(offs) < len(failures.patterns) or not min(offs, default=0) < 0 < max(offs):
        return None
    if max(map(abs, offs)) > 2 * _BFLOAT16_ROUNDING:
        return None
    evidence = "Each result is off by one factor within 1% of 1, now above it and now below."
    return Cause(Kind.PRECISION, "a scale is rounded to too few bits", evidence, _TOO_NARROW)


def find_16_bit_noise(failures: Failures) -> Cause | None:
    """Find small errors of both signs in many 16-bit cases, and in no wider one."""
    patterns, words = failures.patterns, (sample.words for sample in failures.failed)
    if len(patterns) < _MANY or any(each["dtype"] not in HALF_DTYPES for each in words):
        return None
    small = [p for p in patterns if (p.error or 1) < _FEW_STEPS and not (p.tail or _is_biased(p))]
    if len(small) < (1 - _MOST_UNFIT) * len(patterns) or not _has_both_signs(small):
        return None
    evidence = "The errors are small, have both signs, and show in 16 bits alone."
    advice = "Look for a value that is stored or summed in 16 bits, and should be in float32."
    return Cause(Kind.PRECISION, "some step loses precision", evidence, advice)


def _has_both_signs(patterns: Sequence[Pattern]) -> bool:
    return abs(fmean(pattern.above or 0 for pattern in patterns) - 1 / 2) < 1 / 3


def find_narrower_type(failures: Failures) -> Cause | None:
    """Find a narrower type that holds the wrong elements of most failures."""
    held = [p.held_by for p in failures.patterns if p.held_by and (p.error or 1) < _FEW_STEPS]
    return _describe_type(held[0]) if 2 * len(held) > len(failures.patterns) else None


def _describe_type(dtype: str) -> Cause:
    evidence = f"Every wrong element is exactly a number of {dtype}."
    return Cause(Kind.PRECISION, f"it goes through {dtype}", evidence, _TOO_NARROW)


def find_rounding(least: LeastCase) -> Cause | None:
    """Find results that are the neighbours of the right ones."""
    pattern = least.pattern
    if pattern.form is not Form.ONE_STEP:
        return None
    if pattern.tail:
        return OPEN
    evidence = "Each wrong element is one step from the right one."
    if pattern.above == 0:
        return Cause(Kind.ROUNDING, "it truncates where it should round to nearest", evidence)
    advice = "Check the rounding mode and its ties, and that no value is rounded twice."
    return Cause(Kind.ROUNDING, "it rounds the wrong way", evidence, advice)


def _is_systematic(result: Result) -> bool:
    """True for errors that no rounding leaves, whatever their size."""
    # Where every partial sum is exact, an error is a lost term.
    if "=cancelling" in result.settings:
        return True
    if any("fast accumulation" in fit.words for fit in result.fits or ()):
        return False  # tensor cores truncate, which shrinks every result alike
    return any(finding.pattern and _is_biased(finding.pattern) for finding in result.findings)


def _is_biased(pattern: Pattern) -> bool:
    is_one_sided = pattern.above in (0, 1) and pattern.share > _MOST_UNFIT
    return pattern.form in _SYSTEMATIC or (pattern.form in _ONE_SIDED and is_one_sided)


def _is_dense(wrong: int, size: int) -> bool:
    return 4 * wrong > size
