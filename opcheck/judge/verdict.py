"""Turns a kernel's tensors into a verdict, drawing as many noise samples as that takes."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Protocol

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.dtypes import FORMATS
from opcheck.core.precision import Precision
from opcheck.core.result import GRADIENT, Status, Unjudged, Verdict
from opcheck.judge.budget import WORST_LIMIT, Budget, Measure, compare_with_rounding
from opcheck.judge.wording import describe_failure

_BATCH = 8
# A few noise samples underestimate some element's sigma, so a near miss gets all of these batches.
_ALL_BATCHES = 4
_SMALL = 4096
_IMPRECISE_SLACK = 2**5
# More samples do not rescue a miss by more than this, unless they flip a branch, or the noise is
# float64's own last bit, which a few samples may all leave alone.
_FAR_MISS = 4
# Correct rounding is at most sqrt(3) standard deviations of itself.
_ROUNDING_USES = 3**0.5 / WORST_LIMIT
_AT_TIES = "the data has ties: what is wanted follows the valid choices that fit the answer best"
_INCONCLUSIVE = {
    Unjudged.TIED: "the answer does not show what the kernel chose at its ties",
    Unjudged.ZEROS_PASS: "zeros would pass too",
    Unjudged.UNCHANGED_PASSES: "no update at all would pass too",
}

Tensors = Mapping[str, Array]


class Sampler(Protocol):
    def exact(self, tensor: str) -> Array: ...

    def draw_samples(self, precision: Precision, slack: float, batch: int, size: int) -> Tensors:
        """Return each tensor's exact value, then `size` noise samples. Repeatable."""


class TieMatch(Sampler, Protocol):
    """The reference under a kernel's choices at ties."""

    @property
    def undecided(self) -> Collection[str]:
        """The tensors that depend on choices which could not be inferred."""

    def refine(self) -> "TieMatch":
        """Search for the valid choices that fit the kernel's answer best."""

    def widen(self, tensors: Collection[str]) -> "TieMatch | None":
        """Let these tensors vary with the choices that are still open. None if there are none."""


class Oracle(Sampler, Protocol):
    """What the judge needs of the reference."""

    # Whether a noise sample so far took a branch on a rounded value.
    has_branches: bool

    def dtype(self, tensor: str) -> str: ...

    def initial_value(self, tensor: str) -> Array | None: ...

    def match_ties(
        self, answer: Tensors, precision: Precision, fits: Callable[[], bool]
    ) -> TieMatch | None:
        """Guess the answer's choices at ties. `fits` tells if it passes under the oracle's own."""


class Judge:
    """Judges answers to one case. Noise samples are drawn on demand, and shared by all backends."""

    def __init__(self, oracle: Oracle, dtype: str, match: TieMatch | None = None) -> None:
        self._oracle, self._dtype, self._match = oracle, dtype, match
        self._sampler: Sampler = match or oracle
        self._batches: dict[tuple[Precision, float], list[Tensors]] = {}
        self._budgets: dict[tuple[str, Precision, float, int], Budget] = {}

    def verdict(self, answer: Tensors, precision: Precision) -> Verdict:
        """Judge an answer: float64 copies of the kernel's tensors, with the right shapes."""
        answer = {name: got for name, got in answer.items() if got.size}
        shares: dict[str, float] = {}
        judged: dict[str, tuple[Budget, Measure]] = {}
        for name, got in answer.items():
            if (share := self._compare_with_rounding(name, got)) <= 1:
                shares[name] = share * _ROUNDING_USES
                continue
            self._draw(precision, 1)
            if not (judged or self._match) and (found := self._judge_at_ties(answer, precision)):
                return found
            judged[name] = self._measure(name, got, precision)
            shares[name] = judged[name][1].used
        used = float(f"{max(shares.values()):.2g}") if shares else None
        over = {name: answer[name] for name, share in shares.items() if share > 1}
        unjudged = {
            name: cause
            for name, (budget, _) in judged.items()
            if name not in over and (cause := self._find_weakness(name, budget))
        }
        if self._match:
            unjudged |= {name: Unjudged.TIED for name in self._match.undecided if name not in over}
        verdict = partial(Verdict, unjudged=unjudged or None)
        if not over:
            for cause, words in _INCONCLUSIVE.items():
                if names := [name for name in unjudged if unjudged[name] is cause]:
                    note = f"{words}, for {', '.join(names)}"
                    return verdict(status=Status.INCONCLUSIVE, note=note)
            return verdict(status=Status.PASS, budget_used=used)

        wrong = {
            name: got
            for name, got in over.items()
            if not self._explains(name, got, judged[name][0], precision, _IMPRECISE_SLACK)
        }
        findings = tuple(
            describe_failure(
                name,
                got,
                *judged[name],
                self._oracle.initial_value(name),
                partial(self._rejudge, name, precision),
            )
            for name, got in (wrong or over).items()
        )
        if not wrong:
            return verdict(status=Status.IMPRECISE, budget_used=used, findings=findings)
        hints = (
            f"behaves like {words}; if that is meant, declare precision=opcheck.{other!r}"
            for words, other in _list_lower_precisions(precision, self._dtype)
            if all(self._explains(n, got, judged[n][0], other) for n, got in wrong.items())
        )
        diagnose = partial(next, hints, "no lower precision explains this")
        return verdict(status=Status.FAIL, budget_used=used, findings=findings, diagnose=diagnose)

    def exact(self, name: str) -> Array:
        """Return a tensor's exact value. Once noise samples are drawn, it comes with them."""
        drawn = next((batches[0] for batches in self._batches.values() if batches), None)
        return drawn[name][0, ...] if drawn else self._sampler.exact(name)

    def allowed(self, name: str, precision: Precision) -> Array:
        """Return the largest error that each element of a tensor may have."""
        return self._get_budget(name, precision, 1, 1).allowed

    def budget(self, name: str, precision: Precision, imprecise: bool = False) -> Budget:
        """Return a tensor's budget, from all the noise samples that a near miss gets."""
        return self._get_budget(name, precision, _IMPRECISE_SLACK if imprecise else 1, _ALL_BATCHES)

    def _judge_at_ties(self, answer: Tensors, precision: Precision) -> Verdict | None:
        """Judge an answer under the valid choices that fit it best. None if no tie matters."""
        find_own_misfits = partial(self._find_misfits, answer, precision)
        match = self._oracle.match_ties(answer, precision, lambda: not find_own_misfits())
        if match is None:
            return None
        judge = Judge(self._oracle, self._dtype, match)
        if not judge._find_misfits(answer, precision):
            return judge.verdict(answer, precision)
        match = match.refine()
        judge = Judge(self._oracle, self._dtype, match)
        if widened := match.widen(judge._find_misfits(answer, precision)):
            judge = Judge(self._oracle, self._dtype, widened)
        verdict = judge.verdict(answer, precision)
        return replace(verdict, note=_AT_TIES) if verdict.findings else verdict

    def _find_misfits(self, answer: Tensors, precision: Precision) -> list[str]:
        """Return the tensors over their budget. A far miss gets no further noise samples here."""

        def is_over(name: str, got: Array) -> bool:
            if self._compare_with_rounding(name, got) <= 1:
                return False
            used = self._get_budget(name, precision, 1, 1).measure(got).used
            return used > _FAR_MISS or self._measure(name, got, precision)[1].used > 1

        return [name for name, got in answer.items() if is_over(name, got)]

    def _compare_with_rounding(self, name: str, got: Array) -> float:
        dtype, is_gradient = self._oracle.dtype(name), name.startswith(GRADIENT)
        return compare_with_rounding(got, self.exact(name), dtype, is_gradient)

    def _find_weakness(self, name: str, budget: Budget) -> Unjudged | None:
        """Return why a tensor's pass says little, or None if a wrong answer would have failed."""
        if budget.passes_zeros:
            return Unjudged.ZEROS_PASS
        before = self._oracle.initial_value(name)
        if (
            before is not None
            and budget.measure(before).used <= 1
            and self._compare_with_rounding(name, before) > 1
        ):
            return Unjudged.UNCHANGED_PASSES
        is_half_undefined = 2 * np.count_nonzero(budget.unconstrained) >= budget.exact.size
        return Unjudged.UNDEFINED if is_half_undefined else None

    def _rejudge(
        self, name: str, declared: Precision, got: Array, changes: Mapping[str, Any]
    ) -> float:
        """Return the share of its budget that `got` uses once these fields are changed."""
        return self._measure(name, got, replace(declared, **changes))[1].used

    def _explains(
        self, name: str, got: Array, declared: Budget, precision: Precision, slack: float = 1
    ) -> bool:
        """True if a tensor that misses its declared budget fits that of this precision."""
        budget, measure = self._measure(name, got, precision, slack)
        # A budget so wide that it hardly tells this answer from zeros explains nothing.
        beats_zeros = (
            declared.used_by_zeros <= 1 or measure.used <= budget.used_by_zeros / _FAR_MISS
        )
        return measure.used <= 1 and beats_zeros

    def _measure(
        self, name: str, got: Array, precision: Precision, slack: float = 1
    ) -> tuple[Budget, Measure]:
        """Measure a tensor against one batch of noise samples, and after a near miss all."""
        for batches in (1, _ALL_BATCHES):
            budget = self._get_budget(name, precision, slack, batches)
            measure = budget.measure(got)
            may_jump = self._oracle.has_branches or budget.dtype == "float64"
            if measure.used <= 1 or (measure.used > _FAR_MISS and not may_jump):
                break
        return budget, measure

    def _draw(self, precision: Precision, slack: float) -> list[Tensors]:
        """Return the batches of noise samples so far, which are at least one."""
        drawn = self._batches.setdefault((precision, slack), [])
        if not drawn:
            drawn.append(self._sampler.draw_samples(precision, slack, 0, _BATCH))
        return drawn

    def _get_budget(self, name: str, precision: Precision, slack: float, batches: int) -> Budget:
        key = (name, precision, slack, batches)
        if key not in self._budgets:
            drawn = self._draw(precision, slack)
            if batches > 1 and len(drawn) == 1:
                # On small tensors a pass costs the same whatever its number of samples.
                small = sum(samples[0].size for samples in drawn[0].values()) < _SMALL
                sizes = [_BATCH * (batches - 1)] if small else [_BATCH] * (batches - 1)
                for batch, size in enumerate(sizes, 1):
                    drawn.append(self._sampler.draw_samples(precision, slack, batch, size))
            samples = drawn[0][name]
            if batches > 1:  # those with a shared dither stay in the first half
                halves = [np.array_split(tensors[name][1:], 2) for tensors in drawn]
                samples = np.concatenate([samples[:1], *chain(*zip(*halves, strict=True))])
            unit = FORMATS[precision.compute_type(self._dtype)].unit * slack
            dtype = self._oracle.dtype(name)
            self._budgets[key] = Budget(samples, dtype, name.startswith(GRADIENT), unit)
        return self._budgets[key]


def _list_lower_precisions(declared: Precision, dtype: str) -> Iterator[tuple[str, Precision]]:
    """Yield the precisions that a kernel may have used instead, the least drastic first."""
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
