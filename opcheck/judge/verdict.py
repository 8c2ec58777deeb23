"""Turns a kernel's tensors into a verdict, drawing as many noise samples as that takes.

It starts with 8 samples, and draws 32 before it fails a near miss, an op that branches or a float64
tensor. Among millions of elements, some branches flip in the kernel and in no sample, so a large
case goes on to 64 and 128 while each step excuses over half of the wrong elements.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, Protocol

import numpy as np

from opcheck.core.arrays import Array, Device
from opcheck.core.dtypes import FLOAT_DTYPES, FORMATS, HALF_DTYPES
from opcheck.core.precision import Precision
from opcheck.core.result import GRADIENT, Status, Unjudged, Verdict
from opcheck.judge.budget import Budget, Measure
from opcheck.judge.diagnosis import fit_precisions
from opcheck.judge.grading import Effort, Grader, Steps, hold_to_grade
from opcheck.judge.limits import FAR_MISS, WORST_LIMIT
from opcheck.judge.pieces import compare_with_rounding
from opcheck.judge.quantised import CloseSamples
from opcheck.judge.sampling import (
    BATCH,
    NEAR_MISS_SAMPLES,
    Budgets,
    DeviceBudgets,
    DeviceSampler,
    HostBudgets,
    Sampler,
    Tensors,
)
from opcheck.judge.wording import describe_failure

_IMPRECISE_SLACK = 2**5
# Among very many close branches, some flip in the kernel and in none of the samples so far. With
# over 256 samples, one flip among them would no longer excuse the kernel's.
_BRANCH_SAMPLES = (64, 128)
# Correct rounding is at most sqrt(3) standard deviations of itself.
_ROUNDING_USES = 3**0.5 / WORST_LIMIT
_AT_TIES = "the data has ties: what is wanted follows the valid choices that fit the answer best"
_INCONCLUSIVE = {
    Unjudged.TIED: "the answer does not show what the kernel chose at its ties",
    Unjudged.ZEROS_PASS: "zeros would pass too",
    Unjudged.UNCHANGED_PASSES: "no update at all would pass too",
}


class TieMatch(Protocol):
    """The reference under a kernel's choices at ties. It draws samples as its oracle does."""

    @property
    def undecided(self) -> Collection[str]:
        """The tensors that depend on choices which could not be inferred."""

    def refine(self) -> "TieMatch":
        """Search for the valid choices that fit the kernel's answer best."""

    def widen(self, tensors: Collection[str]) -> "TieMatch | None":
        """Let these tensors vary with the choices that are still open. None if there are none."""


class Oracle(Sampler, DeviceSampler, Steps, Protocol):
    """What the judge needs of the reference."""

    # Whether a noise sample so far took a branch on a rounded value.
    has_branches: bool
    # Whether one multiplied float8 matrices.
    has_float8_products: bool
    # Whether one multiplied a matrix that holds no codes.
    has_float_operands: bool
    # Whether one rounded many 16-bit values to codes.
    has_quantised: bool

    @property
    def device(self) -> Device | None:
        """Where a large case lies. Its samples come one by one, and a small case's in batches."""

    def dtype(self, tensor: str) -> str: ...

    def packing(self, tensor: str) -> str | None: ...

    def is_projected(self, tensor: str) -> bool: ...

    def initial_value(self, tensor: str) -> Array | None: ...

    def match_ties(
        self, answer: Tensors, precision: Precision, fits: Callable[[], bool]
    ) -> TieMatch | None:
        """Guess the answer's choices at ties. `fits` tells if it passes under the oracle's own."""


class Judge:
    """Judges answers to one case. Noise samples are drawn on demand, and shared by all backends."""

    def __init__(self, oracle: Oracle, dtype: str, match: TieMatch | None = None) -> None:
        self._oracle, self._dtype, self._match = oracle, dtype, match
        self._sampler: Any = match or oracle
        self._budgets: dict[tuple[Precision, float], Budgets] = {}
        self._close: dict[Precision, CloseSamples] = {}

    def verdict(
        self, answer: Tensors, precision: Precision, grading: Effort | None = None
    ) -> Verdict:
        """Judge the kernel's tensors, which have the right shapes. A small case's are float64.

        grading: how much to spend on the grades of a case that does not fail. None gives none.
        """
        answer = {name: got for name, got in answer.items() if got.size}
        shares: dict[str, float] = {}
        judged: dict[str, tuple[Budget, Measure]] = {}
        for name, got in answer.items():
            if (share := self._compare_with_rounding(name, got, precision)) <= 1:
                shares[name] = share * _ROUNDING_USES
                continue
            budgets = self._get_budgets(precision)
            is_first = not (judged or self._match)
            if is_first and (found := self._judge_at_ties(answer, precision, grading)):
                return found
            judged[name] = self._measure(name, got, budgets)
            shares[name] = judged[name][1].used
        used = float(f"{max(shares.values()):.2g}") if shares else None
        over = {name: answer[name] for name, share in shares.items() if share > 1}
        unjudged = {
            name: cause
            for name, (budget, _) in judged.items()
            if name not in over and (cause := self._find_weakness(name, budget, precision))
        }
        if self._match:
            unjudged |= {name: Unjudged.TIED for name in self._match.undecided if name not in over}
        verdict = partial(Verdict, unjudged=unjudged or None)

        def with_grades(found: Verdict) -> Verdict:
            if grading is None:
                return found
            own = {name: got for name, got in answer.items() if name not in unjudged}
            return self._add_grades(found, own, judged, precision, grading)

        if not over:
            for cause, words in _INCONCLUSIVE.items():
                if names := [name for name in unjudged if unjudged[name] is cause]:
                    note = f"{words}, for {', '.join(names)}"
                    return with_grades(verdict(status=Status.INCONCLUSIVE, note=note))
            return with_grades(verdict(status=Status.PASS, budget_used=used))

        wrong = dict(self._find_unexplained(over, judged, precision, _IMPRECISE_SLACK))
        findings = tuple(
            describe_failure(
                name,
                got,
                *judged[name],
                self._oracle.initial_value(name),
                partial(self._rejudge, name, judged[name][0].exact, precision),
            )
            for name, got in (wrong or over).items()
        )
        if not wrong:
            return with_grades(
                verdict(status=Status.IMPRECISE, budget_used=used, findings=findings)
            )
        others = partial(self._find_budgets, wrong, judged)
        diagnose = partial(
            fit_precisions, self._oracle, self._dtype, precision, wrong, judged, others
        )
        return verdict(status=Status.FAIL, budget_used=used, findings=findings, diagnose=diagnose)

    def exact(self, name: str, precision: Precision | None = None) -> Array:
        """Return a tensor's exact value. Once noise samples are drawn, it comes with them.

        A large case always draws one, and its precision decides between float32 and float64.
        """
        if self._oracle.device and (precision or not self._budgets):
            return self._get_budgets(precision or Precision()).exact(name)
        source: Sampler | Budgets = next(iter(self._budgets.values()), self._sampler)
        return source.exact(name)

    def allowed(self, name: str, precision: Precision) -> Array:
        """Return the largest error that each element of a tensor may have."""
        return self._get_budgets(precision).get(name, BATCH).assemble(lambda piece: piece.allowed)

    def budget(self, name: str, precision: Precision, imprecise: bool = False) -> Budget:
        """Return a tensor's budget, from all the noise samples that a near miss gets."""
        budgets = self._get_budgets(precision, _IMPRECISE_SLACK if imprecise else 1)
        return budgets.get(name, NEAR_MISS_SAMPLES)

    def _add_grades(
        self,
        verdict: Verdict,
        answer: Tensors,
        judged: Mapping[str, tuple[Budget, Measure]],
        precision: Precision,
        effort: Effort,
    ) -> Verdict:
        """Grade the tensors of a case that has not failed. Only those in `judged` have errors."""
        known = {name: budget.exact for name, (budget, _) in judged.items()}
        get_budgets = cache(partial(self._get_budgets, known=known))
        grader = Grader(self._oracle, self._dtype, precision, effort, get_budgets)
        marks = {
            name: grader.grade(name, got, judged.get(name))
            for name, got in answer.items()
            if self._oracle.dtype(name) in FLOAT_DTYPES and not self._oracle.is_projected(name)
        }
        return hold_to_grade(verdict, {n: mark for n, mark in marks.items() if mark}, precision)

    def _judge_at_ties(
        self, answer: Tensors, precision: Precision, grading: Effort | None
    ) -> Verdict | None:
        """Judge an answer under the valid choices that fit it best. None if no tie matters."""
        find_own_misfits = partial(self._find_misfits, answer, precision)
        match = self._oracle.match_ties(answer, precision, lambda: not find_own_misfits())
        if match is None:
            return None
        judge = Judge(self._oracle, self._dtype, match)
        if not judge._find_misfits(answer, precision):
            return judge.verdict(answer, precision, grading)
        if (refined := match.refine()) is not match:
            match, judge = refined, Judge(self._oracle, self._dtype, refined)
        if widened := match.widen(judge._find_misfits(answer, precision)):
            judge = Judge(self._oracle, self._dtype, widened)
        return _note_ties(judge.verdict(answer, precision, grading))

    def _find_misfits(self, answer: Tensors, precision: Precision) -> list[str]:
        """Return the tensors over their budget. A small one's far miss gets no further samples."""

        def is_over(name: str, got: Array) -> bool:
            if self._compare_with_rounding(name, got, precision) <= 1:
                return False
            budgets = self._get_budgets(precision)
            used = budgets.get(name, BATCH).measure(got).used
            if used > FAR_MISS and not self._oracle.device:  # there a branch may flip rarely
                return True
            return self._measure(name, got, budgets)[1].used > 1

        return [name for name, got in answer.items() if is_over(name, got)]

    def _compare_with_rounding(self, name: str, got: Array, precision: Precision) -> float:
        dtype, is_gradient = self._oracle.dtype(name), name.startswith(GRADIENT)
        return compare_with_rounding(got, self.exact(name, precision), dtype, is_gradient)

    def _find_weakness(self, name: str, budget: Budget, precision: Precision) -> Unjudged | None:
        """Return why a tensor's pass says little, or None if a wrong answer would have failed."""
        unconstrained = budget.count_unconstrained()
        # In a large case, an index that the noise samples disagree on is left open.
        is_index = budget.dtype not in FORMATS and self._oracle.device and self._oracle.has_branches
        if unconstrained and is_index:
            return Unjudged.TIED
        if budget.passes_zeros(partial(self._sampler.exact, name)):
            return Unjudged.ZEROS_PASS
        before = self._oracle.initial_value(name)
        if (
            before is not None
            and budget.measure(before).used <= 1
            and self._compare_with_rounding(name, before, precision) > 1
        ):
            return Unjudged.UNCHANGED_PASSES
        return Unjudged.UNDEFINED if 2 * unconstrained >= budget.exact.size else None

    def _rejudge(
        self, name: str, exact: Array, declared: Precision, got: Array, changes: Mapping[str, Any]
    ) -> float:
        """Return the share of its budget that `got` uses once these fields are changed."""
        budgets = self._get_budgets(replace(declared, **changes), known={name: exact})
        return self._measure(name, got, budgets)[1].used

    def _find_unexplained(
        self,
        over: Tensors,
        judged: Mapping[str, tuple[Budget, Measure]],
        precision: Precision,
        slack: float = 1,
    ) -> Iterator[tuple[str, Array]]:
        """Yield the tensors that miss the budget of this precision, as they do the declared one."""
        budgets = self._get_budgets(precision, slack, {n: judged[n][0].exact for n in over})
        for name, got in over.items():
            if not self._explains(name, got, *judged[name], budgets):
                yield name, got

    def _find_budgets(
        self, wrong: Tensors, judged: Mapping[str, tuple[Budget, Measure]], precision: Precision
    ) -> dict[str, Budget] | None:
        """Return the wrong tensors' budgets under another precision, if they all meet those."""
        budgets = self._get_budgets(precision, 1, {name: judged[name][0].exact for name in wrong})
        if all(self._explains(name, got, *judged[name], budgets) for name, got in wrong.items()):
            return {name: budgets.get(name, BATCH) for name in wrong}
        return None

    def _explains(
        self, name: str, got: Array, declared: Budget, missed: Measure, budgets: Budgets
    ) -> bool:
        """True if a tensor that misses its declared budget fits its own among these."""
        if self._oracle.device and _still_misses(got, declared, missed, budgets.get(name, BATCH)):
            return False
        budget, measure = self._measure(name, got, budgets)
        # A budget so wide that it hardly tells this answer from zeros explains nothing.
        return measure.used <= 1 and (
            declared.used_by_zeros <= 1 or measure.used <= budget.used_by_zeros / FAR_MISS
        )

    def _measure(self, name: str, got: Array, budgets: Budgets) -> tuple[Budget, Measure]:
        """Measure a tensor against its budget, and then test how it was quantised, if it was."""
        budget, measure = self._measure_in_budget(name, got, budgets)
        precision, oracle = budgets.precision, self._oracle
        is_16_bit = precision.storage_type(self._dtype) in HALF_DTYPES
        if measure.used > 1 or not (oracle.has_quantised and is_16_bit and budget.dtype in FORMATS):
            return budget, measure
        if precision not in self._close:
            is_large = bool(oracle.device)
            self._close[precision] = CloseSamples(self._sampler, is_large, self._dtype, precision)
        return budget, max(measure, self._close[precision].measure(name, got, budget))

    def _measure_in_budget(self, name: str, got: Array, budgets: Budgets) -> tuple[Budget, Measure]:
        """Measure a tensor against one batch of noise samples, and more if that may help."""
        earlier = budget = budgets.get(name, BATCH)
        measure = budget.measure(got)
        may_jump = self._oracle.has_branches or budget.dtype == "float64"
        # In the first few samples, the errors of two constants may have cancelled.
        may_jump |= measure.test == "scale" and abs(measure.got) < _find_constant_error(budget)
        if measure.used <= 1 or (measure.used > FAR_MISS and not may_jump):
            return budget, measure
        budget = budgets.get(name, NEAR_MISS_SAMPLES)
        measure = budget.measure(got)
        if isinstance(budgets, DeviceBudgets) and self._oracle.has_branches:
            for samples in _BRANCH_SAMPLES:
                if measure.used <= 1 or not _are_misses_dwindling(got, earlier, budget):
                    break
                earlier, budget = budget, budgets.extend(name, budget, samples)
                measure = budget.measure(got)
        return budget, measure

    def _get_budgets(
        self, precision: Precision, slack: float = 1, known: Tensors | None = None
    ) -> Budgets:
        """Return the budgets under a precision. A large case keeps only the last declared one's.

        known: in a diagnosis, the tensors in question with their exact values.
        """
        key, oracle = (precision, slack), self._oracle
        if found := self._budgets.get(key):
            return found
        if not oracle.device:
            self._budgets[key] = HostBudgets(self._sampler, oracle, self._dtype, *key)
        elif known:
            return DeviceBudgets(self._sampler, oracle, self._dtype, *key, known)
        else:
            self._budgets.clear()
            self._budgets[key] = DeviceBudgets(self._sampler, oracle, self._dtype, *key)
        return self._budgets[key]


def _note_ties(verdict: Verdict) -> Verdict:
    return replace(verdict, note=_AT_TIES) if verdict.findings else verdict


def _find_constant_error(budget: Budget) -> float:
    """Return the scale error that a few rounded constants may give a 16-bit tensor."""
    return FAR_MISS * FORMATS[budget.dtype].unit if budget.dtype in HALF_DTYPES else 0


def _are_misses_dwindling(got: Array, earlier: Budget, later: Budget) -> bool:
    """True if more samples excused most of the wrong elements, as they do at close branches."""
    before, after = (np.count_nonzero(b.compute_shares(got) > 1) for b in (earlier, later))
    return bool(0 < 2 * after < before)


def _still_misses(got: Array, declared: Budget, missed: Measure, other: Budget) -> bool:
    """True if another precision hardly lessens a miss, so that it deserves no more samples."""
    if missed.test in ("rms", "scale"):
        measure = other.measure(got)
        used = measure.used if measure.test == missed.test else 0
    else:  # elsewhere, a branch may have flipped in the kernel alone
        worst = int(np.argmax(declared.compute_shares(got)))
        used = other.compute_shares(got).item(worst)
    return used > max(1, missed.used / 2)
