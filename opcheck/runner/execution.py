"""Runs cases on backends. A child process works on a few while those before them are judged."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from time import monotonic

from threadpoolctl import ThreadpoolController

from opcheck.checks.trial import Trial
from opcheck.core.call import Call, Outcome
from opcheck.core.case import Case
from opcheck.core.coverage import GRADIENT_CHECKS
from opcheck.core.result import Result
from opcheck.core.toggles import SHIPPED_TOGGLES
from opcheck.judge.verdict import Judge
from opcheck.runner.handles import BackendHandle, make_handles
from opcheck.runner.job import Job
from opcheck.runner.plan import Plan, SavedCase
from opcheck.runner.pool import Pool
from opcheck.runner.process import BackendProcess

# Switching between processes costs as much as a small case, so those are submitted in batches. A
# batch shrinks if it is slow, which keeps results coming, and ends once it holds this much data.
_MAX_JOBS, _MAX_SECONDS, _MAX_ELEMENTS = 32, 0.5, 2**14
# Cases on a user's own data share the budgets of this many recent calls.
_MAX_JUDGES = 4
_get_thread_pools = cache(ThreadpoolController)


def run_cases(
    cases: Iterable[tuple[str, Case]],
    handles: Sequence[BackendHandle],
    plan: Plan,
    diagnose_known: bool = False,
) -> Generator[Result, None, None]:
    """Run each case, given with its check's name, on each kernel of each backend, in order."""
    stand_ins = () if "parity" in plan.checks else GRADIENT_CHECKS
    jobs = (
        Job(check, trial, handle, kernel, plan.case_timeout, adds_evidence=check in stand_ins)
        for check, trial in _make_trials(cases, plan)
        for handle in handles
        for kernel in handle.description.kernels(trial.case.op)
    )
    # The reference's products are small, and idle BLAS threads would spin on others' cores.
    with _get_thread_pools().limit(limits=1, user_api="blas"):
        last: list[Job] = []
        # The sanitizer's output could not be told apart within a batch.
        for batch in _make_batches(jobs, 1 if plan.sanitizer else _MAX_JOBS):
            _submit_early_calls(batch, plan.case_timeout)
            yield from _run_and_release(last, diagnose_known)
            last = batch
        yield from _run_and_release(last, diagnose_known)


def run_finds(finds: Iterable[SavedCase], pools: list[Pool], plan: Plan) -> Iterator[Result]:
    """Run saved cases, each with its own seed."""
    for check, case, seed in finds:
        seeded = plan.with_options(seed=seed)
        # A backend declines a shipped toggle that it does not offer.
        own = tuple(pair for pair in case.setting if pair[0] not in SHIPPED_TOGGLES)
        handles = [handle.with_toggles_from(own) for handle in make_handles(pools, seeded)]
        for result in run_cases([(check, case)], handles, seeded):
            yield replace(result, find_seed=seed)


def _run_and_release(batch: list[Job], diagnose_known: bool) -> Iterator[Result]:
    """Run each job and drop it, so that the next reuses its memory while that is in the cache."""
    while batch:
        yield batch.pop(0).run(diagnose_known)


def _make_batches(jobs: Iterable[Job], max_length: int) -> Iterator[list[Job]]:
    batch: list[Job] = []
    length, elements = 1, 0
    for job in jobs:
        batch.append(job)
        elements += job.size
        if len(batch) >= length or elements > _MAX_ELEMENTS:
            began = monotonic()
            yield batch
            is_quick = monotonic() - began < _MAX_SECONDS
            length = min(2 * length, max_length) if is_quick else length // 4 + 1
            batch, elements = [], 0
    yield batch


def _submit_early_calls(batch: Sequence[Job], timeout: float) -> None:
    by_process: dict[BackendProcess, dict[Job, Call]] = defaultdict(dict)
    for job in batch:
        if early := job.early_call:
            by_process[early[0]][job] = early[1]
    for process, calls in by_process.items():
        await_outcomes = process.submit(list(calls.values()), timeout)
        for index, job in enumerate(calls):
            job.await_early_outcome = partial(_pick_outcome, await_outcomes, index)


def _pick_outcome(await_outcomes: Callable[[], list[Outcome]], index: int) -> Outcome | None:
    """Return one outcome of a batch, or None if a crash kept its call from being made."""
    outcomes = await_outcomes()
    return outcomes[index] if index < len(outcomes) else None


def _make_trials(cases: Iterable[tuple[str, Case]], plan: Plan) -> Iterator[tuple[str, Trial]]:
    """Make each case's trial. Neighbours that make the same call share its data and reference."""
    trial = None
    judges: dict[str, Judge] = {}
    for check, case in cases:
        if trial and (check, case.bare_id) == (trial[0], trial[1].case.bare_id):
            trial = check, trial[1].with_case(case)
        else:
            trial = check, Trial(plan.ops[case.op], case, plan.options.seed)
            if case.is_given:
                judges[case.data_id] = trial[1].judge = judges.pop(case.data_id, trial[1].judge)
                if len(judges) > _MAX_JUDGES:
                    del judges[next(iter(judges))]
        yield trial
