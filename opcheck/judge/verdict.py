"""From a kernel's tensors to a status."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Protocol

import numpy as np

from opcheck.core.dtypes import FORMATS, Array
from opcheck.core.precision import Precision
from opcheck.core.result import GRADIENT, Status, Unjudged, Verdict
from opcheck.judge.budget import WORST_LIMIT, Budget, Measure, rounding_share
from opcheck.judge.wording import describe_failure

_BATCH = 8
# A few replays underestimate some element's spread, so a near miss gets all of these.
_ALL_BATCHES = 4
_SMALL = 4096
_IMPRECISE_SLACK = 2**5
# More replays do not rescue a miss by more than this, unless they flip a branch, or the noise is
# float64's own last bit, which a few replays may all leave alone.
_HOPELESS = 4
# Correct rounding is at most sqrt(3) standard deviations of itself.
_ROUNDING_USES = 3**0.5 / WORST_LIMIT
_AT_TIES = "the data has ties: what is wanted follows the valid choices that fit the answer best"
_INCONCLUSIVE = {
    Unjudged.TIED: "the answer does not show what the kernel chose at its ties",
    Unjudged.ZEROS_PASS: "zeros would pass too",
    Unjudged.UNCHANGED_PASSES: "no update at all would pass too",
}

Tensors = Mapping[str, Array]


class Oracle(Protocol):
    @property
    def has_branches(self) -> bool:
        """Whether a replay so far took a branch on a rounded value."""

    def exact(self, tensor: str) -> Array: ...

    def dtype(self, tensor: str) -> str: ...

    def initial_value(self, tensor: str) -> Array | None: ...

    def draw_samples(self, precision: Precision, slack: float, batch: int, size: int) -> Tensors:
        """Each tensor's exact value, then `size` replays. The same arguments give the same."""

    def follow(self, answer: Tensors, precision: Precision) -> "Follower | None":
        """Guess the answer's choices at the ties that the first replays met. None without ties."""


class Follower(Oracle, Protocol):
    """An oracle that makes a kernel's choices at ties."""

    @property
    def undecided(self) -> Collection[str]:
        """The tensors that depend on choices which could not be inferred."""

    def refine(self) -> "Follower":
        """Search for the valid choices that fit the kernel's answer best."""

    def widen(self, tensors: Collection[str]) -> "Follower | None":
        """Let these tensors vary with the choices that are still open. None if there are none."""


class Judge:
    """Judges answers to one case. Replays are drawn on demand, and shared by all backends."""

    def __init__(self, oracle: Oracle, dtype: str, undecided: Collection[str] = ()) -> None:
        self._oracle, self._dtype, self._undecided = oracle, dtype, undecided
        self._batches: dict[tuple[Precision, float], list[Tensors]] = {}
        self._budgets: dict[tuple[str, Precision, float, int], Budget] = {}

    def verdict(self, answer: Tensors, precision: Precision) -> Verdict:
        """`answer` holds float64 copies of the kernel's tensors, with the right shapes."""
        answer = {name: got for name, got in answer.items() if got.size}
        shares: dict[str, float] = {}
        judged: dict[str, tuple[Budget, Measure]] = {}
        for name, got in answer.items():
            if (share := self._rounding_share(name, got)) <= 1:
                shares[name] = share * _ROUNDING_USES
                continue
            self._draw(precision, 1)
            if not judged and (follower := self._oracle.follow(answer, precision)):
                return self._judge_choices(follower, answer, precision)
            judged[name] = self._settle(name, got, precision)
            shares[name] = judged[name][1].used
        used = float(f"{max(shares.values()):.2g}") if shares else None
        over = {name: answer[name] for name, share in shares.items() if share > 1}
        unjudged = {
            name: cause
            for name, (budget, _) in judged.items()
            if name not in over and (cause := self._find_blind_spot(name, budget))
        } | {name: Unjudged.TIED for name in self._undecided if name not in over}
        verdict = partial(Verdict, unjudged=unjudged or None)
        if not over:
            for cause, words in _INCONCLUSIVE.items():
                if blind := [name for name in unjudged if unjudged[name] is cause]:
                    note = f"{words}, for {', '.join(blind)}"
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
            for words, other in _alternatives(precision, self._dtype)
            if all(self._explains(n, got, judged[n][0], other) for n, got in wrong.items())
        )
        diagnose = partial(next, hints, "no lower precision explains this")
        return verdict(status=Status.FAIL, budget_used=used, findings=findings, diagnose=diagnose)

    def exact(self, name: str) -> Array:
        """Return a tensor's exact value. Once there are replays, their first lane holds it."""
        drawn = next((batches[0] for batches in self._batches.values() if batches), None)
        return drawn[name][0, ...] if drawn else self._oracle.exact(name)

    def allowed(self, name: str, precision: Precision) -> Array:
        """The largest error that each element of a tensor may have."""
        return self._budget(name, precision, 1, 1).allowed

    def budget(self, name: str, precision: Precision, imprecise: bool = False) -> Budget:
        """With all the replays that a near miss gets."""
        return self._budget(name, precision, _IMPRECISE_SLACK if imprecise else 1, _ALL_BATCHES)

    def _judge_choices(self, follower: Follower, answer: Tensors, precision: Precision) -> Verdict:
        """Judge an answer against the reference under the valid choices that fit it best."""
        judge = Judge(follower, self._dtype)
        if not judge._find_misfits(answer, precision):
            return judge.verdict(answer, precision)
        follower = follower.refine()
        judge = Judge(follower, self._dtype)
        if widened := follower.widen(judge._find_misfits(answer, precision)):
            judge = Judge(widened, self._dtype, widened.undecided)
        verdict = judge.verdict(answer, precision)
        return replace(verdict, note=_AT_TIES) if verdict.findings else verdict

    def _find_misfits(self, answer: Tensors, precision: Precision) -> list[str]:
        """Return the tensors over their budget. A far miss gets no further replays here."""

        def is_over(name: str, got: Array) -> bool:
            used = self._budget(name, precision, 1, 1).measure(got).used
            return used > _HOPELESS or self._settle(name, got, precision)[1].used > 1

        return [n for n, x in answer.items() if self._rounding_share(n, x) > 1 and is_over(n, x)]

    def _rounding_share(self, name: str, got: Array) -> float:
        dtype, is_gradient = self._oracle.dtype(name), name.startswith(GRADIENT)
        return rounding_share(got, self.exact(name), dtype, is_gradient)

    def _find_blind_spot(self, name: str, budget: Budget) -> Unjudged | None:
        """Return why a tensor's pass says little, or None if a wrong answer would have failed."""
        if budget.is_blind:
            return Unjudged.ZEROS_PASS
        if self._may_idle(name, budget):
            return Unjudged.UNCHANGED_PASSES
        return (
            Unjudged.UNDEFINED
            if 2 * np.count_nonzero(budget.unconstrained) >= budget.unconstrained.size
            else None
        )

    def _rejudge(
        self, name: str, declared: Precision, got: Array, changes: Mapping[str, Any]
    ) -> float:
        """Return the share of its budget that `got` uses once these fields are changed."""
        return self._settle(name, got, replace(declared, **changes))[1].used

    def _may_idle(self, name: str, budget: Budget) -> bool:
        """Whether a tensor that the op must change would pass unchanged."""
        before = self._oracle.initial_value(name)
        if before is None or budget.measure(before).used > 1:
            return False
        return rounding_share(before, budget.exact, budget.dtype, name.startswith(GRADIENT)) > 1

    def _explains(
        self, name: str, got: Array, declared: Budget, precision: Precision, slack: float = 1
    ) -> bool:
        budget, measure = self._settle(name, got, precision, slack)
        # A budget so wide that it hardly tells this answer from zeros explains nothing.
        telling = declared.zeros_use <= 1 or measure.used <= budget.zeros_use / _HOPELESS
        return measure.used <= 1 and telling

    def _settle(
        self, name: str, got: Array, precision: Precision, slack: float = 1
    ) -> tuple[Budget, Measure]:
        for batches in (1, _ALL_BATCHES):
            budget = self._budget(name, precision, slack, batches)
            measure = budget.measure(got)
            may_jump = self._oracle.has_branches or budget.dtype == "float64"
            if measure.used <= 1 or (measure.used > _HOPELESS and not may_jump):
                break
        return budget, measure

    def _draw(self, precision: Precision, slack: float) -> list[Tensors]:
        """Return the batches of replays so far, which are at least one."""
        drawn = self._batches.setdefault((precision, slack), [])
        if not drawn:
            drawn.append(self._oracle.draw_samples(precision, slack, 0, _BATCH))
        return drawn

    def _budget(self, name: str, precision: Precision, slack: float, batches: int) -> Budget:
        key = (name, precision, slack, batches)
        if key not in self._budgets:
            drawn = self._draw(precision, slack)
            if batches > 1 and len(drawn) == 1:
                # On small tensors a pass costs the same whatever its number of replays.
                small = sum(samples[0].size for samples in drawn[0].values()) < _SMALL
                sizes = [_BATCH * (batches - 1)] if small else [_BATCH] * (batches - 1)
                drawn += [
                    self._oracle.draw_samples(precision, slack, *pair)
                    for pair in enumerate(sizes, 1)
                ]
            samples = drawn[0][name]
            if batches > 1:
                halves = [np.array_split(batch[name][1:], 2) for batch in drawn[:batches]]
                samples = np.concatenate([samples[:1], *chain(*zip(*halves, strict=True))])
            unit = FORMATS[precision.compute_type(self._dtype)].unit * slack
            dtype = self._oracle.dtype(name)
            self._budgets[key] = Budget(samples, dtype, name.startswith(GRADIENT), unit)
        return self._budgets[key]


def _alternatives(declared: Precision, dtype: str) -> Iterator[tuple[str, Precision]]:
    """Precisions that a kernel may have used instead, the least drastic first."""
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
