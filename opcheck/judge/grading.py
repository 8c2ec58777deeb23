"""Grades a tensor that has not failed, by the finest arithmetic that explains its errors.

A kernel that computes in float32 and rounds once gives the correct rounding of a number within
float32's noise of the exact one. So what counts is the *excess*: the error beyond half an ulp. In a
16-bit tensor one more rounding makes that a hundred times the noise, in a quarter of the elements.
That gap is what keeps a grade the same from seed to seed.

The noise of the finer arithmetic costs a pass of the reference. Most cases go without, since their
excess is either next to nothing or plainly that of a 16-bit rounding.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple, Protocol

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.dtypes import FORMATS, HALF_DTYPES, ignore_float_errors, max_or_zero
from opcheck.core.grades import Grade
from opcheck.core.precision import Inside, Precision
from opcheck.core.result import ERROR_CAP, Finding, Status, Verdict
from opcheck.judge.budget import Budget, Measure
from opcheck.judge.pieces import HALF_ULP, Piece
from opcheck.judge.sampling import BATCH, Budgets

# The finer arithmetic is taken as so much coarser, so that no kernel of that grade comes near it.
_SLACK = 4
# In ulps of a 16-bit and of a wider type: an excess that is slight, and one that is plain.
_NARROW_EXCESS, _WIDE_EXCESS = (2**-7, 2**-3), (2**5, 2**9)
# An excess shows nothing where the budget's sigma is over so many 16-bit ulps, or times itself.
_CANCELS = 4
# A tensor's excess is plain if that of so many elements is, and of one in so many.
_FEWEST, _NARROW_ONE_IN, _WIDE_ONE_IN = 3, 32, 2


class Effort(Enum):
    """When noise samples are drawn for a grade. Under a demand they always are."""

    NONE = auto()
    IN_DOUBT = auto()
    # Also where the excess is slight beside a typical element, as in the tail of a softplus.
    FULL = auto()


class Steps(Protocol):
    """What the noise samples so far have met."""

    has_textbook_steps: bool
    has_narrow_steps: bool
    has_float_operands: bool
    has_float8_products: bool


class Mark(NamedTuple):
    """A grade. Where noise samples denied a better one, `excess` is the worst over their limit."""

    grade: Grade
    excess: float | None = None


class Grader:
    """Grades the tensors of one answer. get_budgets: takes a precision and a slack."""

    def __init__(
        self,
        steps: Steps,
        dtype: str,
        declared: Precision,
        effort: Effort,
        get_budgets: Callable[[Precision, float], Budgets],
    ) -> None:
        self._steps, self._dtype, self._declared = steps, dtype, declared
        self._effort = Effort.FULL if declared.grade else effort
        self._get_budgets = get_budgets
        self._inner = "float64" if dtype == "float64" else "float32"
        self._best = Grade.FLOAT64 if dtype == "float64" else Grade.FLOAT32
        self._inside = Inside(
            storage=self._inner, float8_promotion=0, flush_to_zero=declared.flush_to_zero
        )

    def grade(self, name: str, got: Array, judged: tuple[Budget, Measure] | None) -> Mark | None:
        """Grade a tensor, or return None if that would cost more than it is worth.

        judged: its budget and its use of it, unless it is correctly rounded.
        """
        if judged is None:
            return Mark(Grade.CORRECT)
        budget, measure = judged
        is_narrow = budget.dtype in HALF_DTYPES
        if measure.used > 1 and not is_narrow and self._dtype not in HALF_DTYPES:
            return Mark(Grade.REDUCED, measure.used)
        may_be_textbook = self._steps.has_textbook_steps or not budget.summary.is_finite
        is_wide = not is_narrow and self._has_wide_budget()
        if is_wide and not (may_be_textbook and self._effort is Effort.FULL):
            return Mark(self._best)
        has_16_bits = is_narrow or self._dtype in HALF_DTYPES or self._steps.has_narrow_steps
        low = Grade.CHAIN if has_16_bits and not self._steps.has_float8_products else Grade.REDUCED
        if not (is_wide or self._declared.grade):
            is_slight, is_plain = _screen(got, budget)
            if is_plain or (is_slight and self._effort is not Effort.FULL):
                return Mark(low if is_plain else self._best)
        if self._effort is Effort.NONE:
            return None
        if (excess := self._measure(name, got, replace(self._inside, is_stable=True))) <= 1:
            return Mark(self._best)
        if is_wide or (may_be_textbook and self._measure(name, got, self._inside) <= 1):
            return Mark(Grade.TEXTBOOK, excess)
        return Mark(low, excess)

    def _has_wide_budget(self) -> bool:
        """True if the case was judged by the inner type's arithmetic, so that a pass tells all."""
        declared, steps = self._declared, self._steps
        types = (declared.storage_type(self._dtype), declared.accumulator)
        cuts = declared.matmul_input or declared.partial_sums or declared.requantise
        is_cut = (cuts and steps.has_float_operands) or steps.has_float8_products
        is_inner = all(name in (None, self._inner) for name in types)
        return is_inner and not (is_cut or steps.has_narrow_steps)

    @ignore_float_errors
    def _measure(self, name: str, got: Array, inside: Inside) -> float:
        """Return the largest excess, over the error that this arithmetic may have."""
        budget, worst = self._get_budgets(inside, _SLACK).get(name, BATCH), 0.0
        for piece in budget.split():
            if (excess := _find_excess(piece, got, budget.dtype)) is None:
                return ERROR_CAP
            allowed = piece.compute_sigma(self._inner, _SLACK) * budget.worst_limit
            worst = max(worst, max_or_zero(excess / allowed))
        return min(worst, ERROR_CAP)


@ignore_float_errors
def _screen(got: Array, budget: Budget) -> tuple[bool, bool]:
    """Tell, without further samples, if the excess is slight and if it is plain."""
    is_narrow = budget.dtype in HALF_DTYPES
    slight, large = _NARROW_EXCESS if is_narrow else _WIDE_EXCESS
    plain, elements, is_slight = 0, 0, True
    for piece in budget.split():
        if (excess := _find_excess(piece, got, budget.dtype)) is None:
            return False, False
        ulp, count = FORMATS[budget.dtype].ulp(piece.finite_exact), np.count_nonzero(piece.exact)
        typical = float(ulp.sum()) / max(int(count), 1)
        is_slight &= max_or_zero(excess / np.maximum(ulp, typical)) <= slight
        # Where the maths cancels, float32's own noise may be as large.
        is_telling = piece.sigma < (ulp * _CANCELS if is_narrow else excess * _CANCELS)
        plain += int(np.count_nonzero((excess > ulp * large) & is_telling))
        elements += int(count)
    one_in = _NARROW_ONE_IN if is_narrow else _WIDE_ONE_IN
    return is_slight, plain >= max(_FEWEST, elements / one_in)


def _find_excess(piece: Piece, got: Array, dtype: str) -> Array | None:
    """Return each error less half an ulp, or None if an element is wrongly finite or not finite."""
    error, wrong = piece.compare(piece.take(got))
    if wrong is not None:
        return None
    size = np.maximum(np.abs(piece.finite_exact), np.abs(piece.finite_exact + error))
    excess: Array = np.maximum(np.abs(error) - FORMATS[dtype].ulp(size) * HALF_ULP, 0)
    return excess


def hold_to_grade(verdict: Verdict, marks: Mapping[str, Mark], declared: Precision) -> Verdict:
    """Give a verdict its grades, and fail it if one is below the grade that is demanded."""
    verdict = replace(verdict, grades={name: mark.grade for name, mark in marks.items()} or None)
    if declared.grade is None:
        return verdict
    wanted = Grade(declared.grade)
    findings = tuple(
        Finding(name, "grade", _describe_shortfall(mark, wanted))
        for name, mark in marks.items()
        if mark.grade.rank > wanted.rank
    )
    if not findings:
        return verdict
    return replace(verdict, status=Status.FAIL, findings=findings, note=None)


def _describe_shortfall(mark: Mark, wanted: Grade) -> str:
    text = f'its grade is "{mark.grade}", and "{wanted}" is demanded\n{mark.grade.meaning}'
    if mark.excess is None or mark.excess >= ERROR_CAP:
        return text
    return f"{text}: up to {mark.excess:.3g} times what a stable formula in the wide type may"
