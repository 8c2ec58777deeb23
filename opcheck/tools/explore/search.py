"""Searches ops' spaces for failures until the time is up, and shrinks each new one."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from random import Random
from time import monotonic
from typing import NamedTuple

from threadpoolctl import threadpool_limits

from opcheck.cases.space import Point
from opcheck.checks import find_checks
from opcheck.checks.trial import Trial
from opcheck.core.case import OFF, ON, Case
from opcheck.core.coverage import BACKWARD_CAUSES
from opcheck.core.errors import UsageError
from opcheck.core.result import Result, Status
from opcheck.core.result_text import get_label
from opcheck.runner.execution import run_cases, run_finds
from opcheck.runner.handles import BackendHandle
from opcheck.runner.ids import parse_id
from opcheck.runner.job import Job
from opcheck.runner.plan import Item, Plan
from opcheck.runner.pool import Pool
from opcheck.runner.process import HUNG
from opcheck.tools.explore.sampling import climb, keep_hypothesis_files_private
from opcheck.tools.faults import CLEAR_ERROR, Fault, find_main_fault, measure_faults
from opcheck.tools.shrinking import shrink

# A visit to an op starts short, so that all ops are reached, and grows with each round.
_FIRST_EXAMPLES, _MAX_EXAMPLES = 12, 400
_VISITS_PER_OP, _MIN_VISIT_SECONDS = 2, 0.3
# A known hang would eat the time, so a case gets the full timeout only to confirm a new one.
_FIRST_TIMEOUT = 15.0
_SHRINK_TRIES, _SHRINK_SECONDS = 200, 30
_MAX_SHRINKS_PER_KIND = 4
_OTHER_SEEDS = 3
_MAX_IDLE_ROUNDS = 3
NEAR_MISSES = "near misses"


class FailureKind(NamedTuple):
    """Failures of one kind are most likely one bug, whatever their dtype and sizes."""

    backend: str
    kernel: str | None
    op: str
    fault: Fault


@dataclass(frozen=True)
class Failure:
    """A failure that the search has met.

    conditions: the words of its id other than the sizes, such as options and layouts.
    is_final: False while it is being shrunk.
    is_repeatable: False if it passed when it was run in a new process.
    """

    kind: FailureKind
    conditions: frozenset[str]
    result: Result
    message: str
    is_final: bool = True
    is_repeatable: bool = True


@dataclass
class Tally:
    """Counts of what a search has tried."""

    cases: Counter[str] = field(default_factory=Counter)  # by op
    labels: Counter[tuple[str, str]] = field(default_factory=Counter)  # by backend and label
    known: Counter[str] = field(default_factory=Counter)  # by known issue
    evidence: dict[str, Result] = field(default_factory=dict)  # what was judged, by its repr
    errors: dict[str, str] = field(default_factory=dict)  # the first of each op or worker

    def add(self, other: "Tally") -> None:
        self.cases += other.cases
        self.labels += other.labels
        self.known += other.known
        self.evidence |= other.evidence
        self.errors = other.errors | self.errors

    def add_evidence(self, result: Result) -> None:
        """Keep only what a result judged, which many cases share, for `measure_coverage`.

        A search draws few cases of each op and dtype, so one that shows nothing is just left out.
        """
        if not (result.judged or result.budget_used is not None or result.fails()):
            return
        causes = (result.unjudged or {}).items()
        lacking = {name: cause for name, cause in causes if cause in BACKWARD_CAUSES}
        evidence = Result(
            id="",
            op=result.op,
            backend=result.backend,
            dtype=result.dtype,
            check="parity",
            kernel=result.kernel,
            status=Status.PASS,
            budget_used=0,
            note=result.note if lacking else None,
            judged=result.judged,
            unjudged=lacking,
        )
        self.evidence[repr(evidence)] = evidence


Report = Callable[[Failure | Tally], object]


class Search:
    """One process's search. It reports each failure at once, and a tally after each visit."""

    def __init__(self, plan: Plan, handles: Sequence[BackendHandle], report: Report) -> None:
        self._plan, self._report = plan, report
        self._seed, self._strict = plan.options.seed, plan.options.strict
        self._handles = {handle.description.name: handle for handle in handles}
        self._tried: set[str] = set()
        self._failures: list[Failure] = []
        self._shrinks: Counter[FailureKind] = Counter()

    def run(self, items: Sequence[Item], seconds: float, worker: int = 0) -> None:
        """Visit the ops in turn. Each `worker` number draws other cases from the same seed."""
        rng, dtypes = Random(f"{self._seed} {worker}"), dict[str, list[str]]()
        for item in rng.sample(items, len(items)):
            dtypes.setdefault(item.op, []).append(item.dtype)
        visit_seconds = max(seconds / _VISITS_PER_OP / len(items), _MIN_VISIT_SECONDS)
        with threadpool_limits(limits=1, user_api="blas"), keep_hypothesis_files_private():
            self._rerun_finds(items)
            deadline, idle_rounds = monotonic() + seconds, 0
            for turn in count():
                tried_before = len(self._tried)
                examples = min(_FIRST_EXAMPLES * (turn + 1), _MAX_EXAMPLES)
                for op, own in dtypes.items():
                    if monotonic() > deadline:
                        return
                    end = min(deadline, monotonic() + visit_seconds)
                    self._visit(Item(op, own[turn % len(own)]), examples, end, rng.getrandbits(64))
                # A small space runs out of cases.
                idle_rounds = idle_rounds + 1 if len(self._tried) == tried_before else 0
                if idle_rounds > _MAX_IDLE_ROUNDS * max(map(len, dtypes.values())):
                    return

    def _rerun_finds(self, items: Sequence[Item]) -> None:
        """Keep the saved finds that still fail, so that no second one of their kind is saved."""
        pools = [h.runs_in for h in self._handles.values() if isinstance(h.runs_in, Pool)]
        for find in (find for item in items for find in self._plan.get_finds(item)):
            for result in run_finds([find], pools, self._plan):
                if result.fails(self._strict):
                    self._keep(self._make_failure(find.case, result, result.message))

    def _visit(self, item: Item, examples: int, end: float, seed: int) -> None:
        tally = Tally()
        try:
            op, score = self._plan.ops[item.op], partial(self._try_point, item, tally)
            climb(op, item.dtype, score, examples=examples, deadline=end, seed=seed)
        finally:
            self._report(tally)

    def _try_point(self, item: Item, tally: Tally, point: Point) -> float | None:
        """Run a point's case. Return the most budget that a passing kernel used, if it was run.

        Unlike `run_cases`, this seeks no cause or second opinion: most failures here are repeats.
        """
        op, name = self._plan.ops[item.op], item.op
        try:
            case = op.space.make_case(*item, point)
            if case is None or (name := case.id) in self._tried:
                return None
            check = next(iter(find_checks(case)), "parity")
            try:
                parse_id(f":{check}:{case.id}", self._plan.ops)
            except UsageError:  # it could not be saved or rerun
                return None
            self._tried.add(case.id)
            trial = Trial(op, case, self._seed)
            timeout = self._plan.options.timeout or _FIRST_TIMEOUT
            results = [
                Job(check, trial, handle, kernel, timeout).run_undiagnosed()
                for handle in self._handles.values()
                for kernel in handle.description.kernels(item.op)
            ]
        except Exception as error:
            text = f"{name} could not be judged: {type(error).__name__}: {error}"
            tally.errors.setdefault(item.op, text)
            return None
        tally.cases[item.op] += 1
        for result in results:
            label = get_label(result)
            if result.fails(self._strict):
                label, result = self._investigate(check, case, result)
            tally.labels[result.backend, label] += 1
            tally.known.update((result.known or "").split())
            tally.add_evidence(result)
        return max((r.budget_used or 0 for r in results if r.status is Status.PASS), default=0)

    def _investigate(self, check: str, case: Case, result: Result) -> tuple[str, Result]:
        """Confirm, shrink and report a new failure. Return the label and the result to count."""
        handle, plan = self._handles[result.backend], self._plan
        failure = self._make_failure(case, result, result.message)
        kind, faults = failure.kind, measure_faults(result, handle.known_issues)
        if self._is_duplicate(failure, faults) or self._shrinks[kind] >= _MAX_SHRINKS_PER_KIND:
            return get_label(result), result
        handle = handle.with_kernel(case.op, result.kernel) if result.kernel else handle
        is_clear = max(faults.values()) >= CLEAR_ERROR
        if not (is_clear or self._fails_on_other_data(check, case, handle)):
            return NEAR_MISSES, result
        may_be_only_slow = kind.fault.cause == HUNG and not plan.options.timeout
        if not may_be_only_slow:
            self._report(replace(failure, is_final=False))
        assert isinstance(handle.runs_in, Pool)
        handle.runs_in.renew()
        [again] = run_cases([(check, case)], [handle], plan)
        if again.fails(self._strict):
            small = shrink(case, again, handle, plan, tries=_SHRINK_TRIES, seconds=_SHRINK_SECONDS)
            self._keep(self._make_failure(small.case, small.result, small.message))
        elif may_be_only_slow:
            return get_label(again), again
        else:
            self._keep(replace(failure, is_repeatable=False))
        self._shrinks[kind] += 1
        return get_label(result), result

    def _is_duplicate(self, failure: Failure, faults: dict[Fault, float]) -> bool:
        """True if an earlier failure of this kernel has one of the faults, on fewer conditions."""
        return any(
            earlier.kind == failure.kind._replace(fault=earlier.kind.fault)
            and earlier.kind.fault in faults
            and earlier.conditions <= failure.conditions
            for earlier in self._failures
            if earlier.is_repeatable
        )

    def _fails_on_other_data(self, check: str, case: Case, handle: BackendHandle) -> bool:
        """True if the case fails on most other seeds too.

        Among so many cases, a sound kernel's rounding errors now and then just pass a limit.
        """
        seeds = range(self._seed + 1, self._seed + 1 + _OTHER_SEEDS)
        plans = (self._plan.with_options(seed=seed) for seed in seeds)
        results = (r for plan in plans for r in run_cases([(check, case)], [handle], plan))
        return sum(result.fails(self._strict) for result in results) > _OTHER_SEEDS / 2

    def _make_failure(self, case: Case, result: Result, message: str) -> Failure:
        fault, _ = find_main_fault(result, self._handles[result.backend].known_issues)
        sizes = self._plan.ops[case.op].space.sizes
        # Shrinking switches gradients off where it can, so that is no condition of the fault.
        case_id = (replace(case, gradients=ON) if case.gradients == OFF else case).id
        words = filter(None, case_id.rpartition(":")[2].split(","))
        conditions = {word for word in words if word.partition("=")[0] not in sizes}
        conditions |= {f"{name}=0" for name in sizes if case.params[name] == 0}
        kind = FailureKind(result.backend, result.kernel, case.op, fault)
        return Failure(kind, frozenset(conditions), result, message)

    def _keep(self, failure: Failure) -> None:
        self._failures.append(failure)
        self._report(failure)
