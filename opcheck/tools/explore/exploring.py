"""Searches ops' spaces for failures until the time is up, and shrinks each new one."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from random import Random
from time import monotonic
from typing import NamedTuple

from opcheck.cases.space import Point
from opcheck.checks import checks_for
from opcheck.checks.trial import Trial
from opcheck.core.case import OFF, ON, Case
from opcheck.core.errors import UsageError
from opcheck.core.result import Result, Status
from opcheck.report.summary import label_of
from opcheck.runner.execution import run_cases
from opcheck.runner.finds import run_finds
from opcheck.runner.handles import BackendHandle
from opcheck.runner.ids import parse_id
from opcheck.runner.job import Job, find_reason_to_decline
from opcheck.runner.plan import Item, Plan
from opcheck.runner.pool import Pool
from opcheck.runner.process import HUNG
from opcheck.tools.explore.search_coverage import extract_evidence
from opcheck.tools.faults import CLEARLY, Fault, faults_in, main_fault
from opcheck.tools.shrinking import shrink

# A visit to an op starts short, so that all ops are reached, and grows with each round.
_FIRST_EXAMPLES, _MOST_EXAMPLES = 12, 400
_VISITS_AN_OP, _SHORTEST_VISIT = 2, 0.3
# A known hang would eat the time, so only one that is new gets the plan's timeout.
_FIRST_TIMEOUT = 15.0
_SHRINK_TRIES, _SHRINK_SECONDS = 200, 30
_MOST_SHRINKS_OF_A_KIND = 4
_OTHER_SEEDS = 3
_IDLE_ROUNDS = 3
BY_CHANCE = "near misses"


class Kind(NamedTuple):
    """Failures of one kind are most likely one bug, whatever their dtype and sizes."""

    backend: str
    kernel: str | None
    op: str
    fault: Fault


@dataclass(frozen=True)
class Found:
    """needs: the words of its id beside the sizes. is_final: False while it is being shrunk.

    is_repeatable: False if it passed when it was run by itself.
    """

    kind: Kind
    needs: frozenset[str]
    result: Result
    message: str
    is_final: bool = True
    is_repeatable: bool = True


@dataclass
class Tally:
    """labels: results by backend and label. evidence: what was judged, by its repr."""

    cases: Counter[str] = field(default_factory=Counter)
    labels: Counter[tuple[str, str]] = field(default_factory=Counter)
    known: Counter[str] = field(default_factory=Counter)
    evidence: dict[str, Result] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    def add(self, other: "Tally") -> None:
        self.cases += other.cases
        self.labels += other.labels
        self.known += other.known
        self.evidence |= other.evidence
        self.errors = other.errors | self.errors


def offered(plan: Plan, handles: Sequence[BackendHandle]) -> list[Item]:
    """The items that some backend would not decline outright."""

    def is_taken(item: Item) -> bool:
        usual = plan.ops[item.op].space.case(*item, {})
        return not (usual and all(find_reason_to_decline(s.description, usual) for s in handles))

    return list(filter(is_taken, plan.items))


class _VisitOver(BaseException):
    """Hypothesis would take an Exception for a failing example."""


class Explorer:
    def __init__(
        self,
        plan: Plan,
        handles: Sequence[BackendHandle],
        report: Callable[[Found | Tally], object],
    ) -> None:
        self._plan, self._handles, self._report = plan, handles, report
        self._by_name = {handle.description.name: handle for handle in handles}
        self._tally = Tally()
        self._tried: set[str] = set()
        self._found: list[Found] = []
        self._shrinks: Counter[Kind] = Counter()

    def explore(self, items: Sequence[Item], seconds: float, stream: int = 0) -> None:
        """stream: sets this search apart from those of other workers on the same items."""
        self._rerun_finds(items)
        rng, dtypes = Random(f"{self._plan.seed} {stream}"), dict[str, list[str]]()
        for item in rng.sample(items, len(items)):
            dtypes.setdefault(item.op, []).append(item.dtype)
        longest = max(seconds / _VISITS_AN_OP / len(items), _SHORTEST_VISIT)
        with _private_hypothesis():
            deadline, idle = monotonic() + seconds, 0
            for turn in count():
                before = len(self._tried)
                for op, own in dtypes.items():
                    if monotonic() > deadline:
                        return
                    examples = min(_FIRST_EXAMPLES * (turn + 1), _MOST_EXAMPLES)
                    item, end = Item(op, own[turn % len(own)]), min(deadline, monotonic() + longest)
                    self._visit(item, examples, end, rng.getrandbits(64))
                # A small space runs out of cases.
                idle = idle + 1 if len(self._tried) == before else 0
                if idle > _IDLE_ROUNDS * max(map(len, dtypes.values())):
                    return

    def _rerun_finds(self, items: Sequence[Item]) -> None:
        """Those that still fail stand for their kind, so that the file does not grow for them."""
        pools = [s.runs_in for s in self._handles if isinstance(s.runs_in, Pool)]
        for find in (find for item in items for find in self._plan.get_finds(item)):
            for result in run_finds([find], pools, self._plan):
                if result.fails(self._plan.strict):
                    self._keep(self._found_in(find.case, result, result.message))

    def _visit(self, item: Item, examples: int, end: float, seed: int) -> None:
        import hypothesis

        from opcheck.tools.explore.sampling import points

        @hypothesis.seed(seed)
        @hypothesis.settings(
            hypothesis.settings.get_profile("default"),
            max_examples=examples,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.target],
            database=None,
            deadline=None,
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
        )
        @hypothesis.given(points(self._plan.ops[item.op], item.dtype))
        def search(point: Point) -> None:
            if (used := self._try(item, point)) is not None:
                hypothesis.target(used)  # it climbs towards cases that use more of their budget
            if monotonic() > end:
                raise _VisitOver

        try:
            with suppress(_VisitOver):
                search()
        finally:
            tally, self._tally = self._tally, Tally()
            self._report(tally)

    def _try(self, item: Item, point: Point) -> float | None:
        """The most budget that a passing kernel used."""
        named = item.op
        try:
            case = self._plan.ops[item.op].space.case(*item, point)
            if case is None or (named := case.id) in self._tried:
                return None
            check = next(iter(checks_for(case)), "parity")
            try:
                parse_id(f":{check}:{case.id}", self._plan.ops)
            except UsageError:
                return None
            self._tried.add(case.id)
            trial, timeout = Trial(self._plan.ops[item.op], case, self._plan.seed), self._timeout
            results = [
                Job(check, trial, handle, kernel, timeout).run_undiagnosed()
                for handle in self._handles
                for kernel in handle.description.kernels(item.op)
            ]
        except Exception as error:
            text = f"{named} could not be judged: {type(error).__name__}: {error}"
            self._tally.errors.setdefault(item.op, text)
            return None
        self._tally.cases[item.op] += 1
        for result in results:
            self._count(check, case, result)
        return max((r.budget_used or 0 for r in results if r.status is Status.PASS), default=0)

    @property
    def _timeout(self) -> float:
        return self._plan.timeout or _FIRST_TIMEOUT

    def _count(self, check: str, case: Case, result: Result) -> None:
        if result.fails(self._plan.strict):
            label, result = self._investigated(check, case, result)
        else:
            label = label_of(result)
        self._tally.labels[result.backend, label] += 1
        self._tally.known.update((result.known or "").split())
        if evidence := extract_evidence(result):
            self._tally.evidence[repr(evidence)] = evidence

    def _investigated(self, check: str, case: Case, result: Result) -> tuple[str, Result]:
        """The label under which a failure counts."""
        handle, found = self._by_name[result.backend], self._found_in(case, result, result.message)
        kind, faults = found.kind, faults_in(result, handle.known_issues)
        if self._is_explained(found, faults) or self._shrinks[kind] >= _MOST_SHRINKS_OF_A_KIND:
            return label_of(result), result
        handle = handle.with_kernel(case.op, result.kernel) if result.kernel else handle
        if max(faults.values()) < CLEARLY and not self._fails_on_other_data(check, case, handle):
            return BY_CHANCE, result
        if kind.fault.cause != HUNG or self._plan.timeout:
            self._report(replace(found, is_final=False))
        assert isinstance(handle.runs_in, Pool)
        handle.runs_in.renew()
        [again] = run_cases([(check, case)], [handle], self._plan)
        if kind.fault.cause == HUNG and not (self._plan.timeout or again.fails(self._plan.strict)):
            return label_of(again), again
        self._shrinks[kind] += 1
        if not again.fails(self._plan.strict):
            self._keep(replace(found, is_repeatable=False))
            return label_of(result), result
        small = shrink(
            check, case, handle, self._plan, again, tries=_SHRINK_TRIES, seconds=_SHRINK_SECONDS
        )
        self._keep(self._found_in(small.case, small.result, small.message))
        return label_of(result), result

    def _is_explained(self, found: Found, faults: dict[Fault, float]) -> bool:
        return any(
            other.kind[:3] == found.kind[:3]
            and other.kind.fault in faults
            and other.needs <= found.needs
            for other in self._found
            if other.is_repeatable
        )

    def _fails_on_other_data(self, check: str, case: Case, handle: BackendHandle) -> bool:
        """Among so many cases, a sound kernel's rounding errors now and then just pass a limit."""
        seeds = range(self._plan.seed + 1, self._plan.seed + 1 + _OTHER_SEEDS)
        runs = (run_cases([(check, case)], [handle], replace(self._plan, seed=n)) for n in seeds)
        return sum(r.fails(self._plan.strict) for run in runs for r in run) > _OTHER_SEEDS / 2

    def _found_in(self, case: Case, result: Result, message: str) -> Found:
        fault, _ = main_fault(result, self._by_name[result.backend].known_issues)
        sizes = self._plan.ops[case.op].space.sizes
        words = replace(case, gradients=ON) if case.gradients == OFF else case
        needs = {w for w in words.id.rpartition(":")[2].split(",") if w.split("=")[0] not in sizes}
        needs |= {f"{name}=0" for name in sizes if case.params[name] == 0}
        kind = Kind(result.backend, result.kernel, case.op, fault)
        return Found(kind, frozenset(needs - {""}), result, message)

    def _keep(self, found: Found) -> None:
        self._found.append(found)
        self._report(found)


@contextmanager
def _private_hypothesis() -> Iterator[None]:
    """It would leave a .hypothesis folder in the user's own."""
    with tempfile.TemporaryDirectory(prefix="opcheck-") as folder:
        from hypothesis.configuration import set_hypothesis_home_dir

        set_hypothesis_home_dir(folder)
        yield
