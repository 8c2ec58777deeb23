"""Runs cases on backends. A child process works on a few while those before them are judged."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from time import monotonic
from typing import NamedTuple

from threadpoolctl import ThreadpoolController

from opcheck.checks.trial import Trial
from opcheck.core.call import Call, Outcome
from opcheck.core.case import Case
from opcheck.core.result import Result
from opcheck.core.toggles import SHIPPED_TOGGLES
from opcheck.judge.verdict import Judge
from opcheck.runner.handles import BackendHandle, make_handles
from opcheck.runner.job import Job
from opcheck.runner.plan import Plan, SavedCase
from opcheck.runner.pool import Pool

# Switching between processes costs as much as a small case, so those go over in batches. A batch
# shrinks if it is slow, which keeps results coming, and ends once it holds this much data.
_MOST_JOBS, _MOST_SECONDS, _MOST_ELEMENTS = 32, 0.5, 2**14
# Cases on given data share the budgets of so many recent calls.
_MOST_JUDGES = 4
_thread_pools = cache(ThreadpoolController)


class _Task(NamedTuple):
    job: Job
    trial: Trial
    handle: BackendHandle

    def finish(self, diagnose_known: bool) -> Result:
        result, opinion = self.job.run(diagnose_known), self.handle.second_opinion
        return opinion.review(result, self.trial) if opinion else result


def run_cases(
    cases: Iterable[tuple[str, Case]],
    handles: Sequence[BackendHandle],
    plan: Plan,
    diagnose_known: bool = False,
) -> Generator[Result, None, None]:
    tasks = (
        _Task(Job(check, trial, handle, kernel, plan.case_timeout), trial, handle)
        for check, trial in _trials(cases, plan)
        for handle in handles
        for kernel in handle.description.kernels(trial.case.op)
    )
    # The reference's products are small, and idle BLAS threads would spin on others' cores.
    with _thread_pools().limit(limits=1, user_api="blas"):
        last: list[_Task] = []
        # The sanitizer's output could not be told apart within a batch.
        for batch in _batches(tasks, 1 if plan.sanitizer else _MOST_JOBS):
            _begin([task.job for task in batch], plan.case_timeout)
            yield from _results(last, diagnose_known)
            last = batch
        yield from _results(last, diagnose_known)


def run_finds(finds: Iterable[SavedCase], pools: list[Pool], plan: Plan) -> Iterator[Result]:
    """Run saved cases, each with its own seed."""
    for check, case, seed in finds:
        seeded = plan.with_options(seed=seed)
        # A backend declines a shipped toggle that it does not offer.
        own = tuple(pair for pair in case.setting if pair[0] not in SHIPPED_TOGGLES)
        handles = [handle.with_toggles_from(own) for handle in make_handles(pools, seeded)]
        for result in run_cases([(check, case)], handles, seeded):
            yield replace(result, find_seed=seed)


def _results(batch: list[_Task], diagnose_known: bool) -> Iterator[Result]:
    """Each job is let go at once, so that the next reuses its memory while that is in the cache."""
    while batch:
        yield batch.pop(0).finish(diagnose_known)


def _batches(tasks: Iterable[_Task], most: int) -> Iterator[list[_Task]]:
    batch: list[_Task] = []
    length, elements = 1, 0
    for task in tasks:
        batch.append(task)
        elements += task.job.size
        if len(batch) >= length or elements > _MOST_ELEMENTS:
            began = monotonic()
            yield batch
            length = (
                min(2 * length, most) if monotonic() - began < _MOST_SECONDS else length // 4 + 1
            )
            batch, elements = [], 0
    yield batch


def _begin(batch: Sequence[Job], timeout: float) -> None:
    ahead: dict[Pool, list[tuple[Job, Call]]] = defaultdict(list)
    for job in batch:
        if plain := job.plain_call:
            ahead[plain[0]].append((job, plain[1]))
    for pool, own in ahead.items():
        outcomes = pool.primary.submit([call for _, call in own], timeout)
        for index, (job, _) in enumerate(own):
            job.early = partial(_if_made, outcomes, index)


def _if_made(outcomes: Callable[[], list[Outcome]], index: int) -> Outcome | None:
    return outcomes()[index] if index < len(outcomes()) else None


def _trials(cases: Iterable[tuple[str, Case]], plan: Plan) -> Iterator[tuple[str, Trial]]:
    """Neighbours that make the same call share its data and its reference."""
    trial = None
    judges: dict[str, Judge] = {}
    for check, case in cases:
        if trial and (check, case.bare_id) == (trial[0], trial[1].case.bare_id):
            trial = check, trial[1].with_case(case)
        else:
            trial = check, Trial(plan.ops[case.op], case, plan.options.seed)
            if case.is_given:
                judges[case.data_id] = trial[1].judge = judges.pop(case.data_id, trial[1].judge)
                if len(judges) > _MOST_JUDGES:
                    del judges[next(iter(judges))]
        yield trial
