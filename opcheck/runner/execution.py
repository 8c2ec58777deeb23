"""Runs cases on backends. A child process works on a few while those before them are judged."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from time import monotonic

from threadpoolctl import ThreadpoolController

from opcheck.checks.reruns import Rerunner
from opcheck.checks.trial import Trial
from opcheck.core.call import Call, Outcome
from opcheck.core.case import Case
from opcheck.core.checksums import Checksums
from opcheck.core.collector import gc_slowed
from opcheck.core.result import Result, Status
from opcheck.core.toggles import SHIPPED_TOGGLES
from opcheck.judge.verdict import Judge
from opcheck.runner.handles import BackendHandle, make_handles
from opcheck.runner.integrity import judge_stray_writes, refuse_when_out_of_memory
from opcheck.runner.job import Job
from opcheck.runner.plan import Plan, SavedCase
from opcheck.runner.pool import Pool
from opcheck.runner.process import BackendProcess

# Switching between processes costs as much as a small case, so those are submitted in batches. A
# batch shrinks if it is slow, which keeps results coming, and ends once it holds this much data.
_MAX_JOBS, _MAX_SECONDS, _MAX_ELEMENTS = 32, 0.5, 2**14
# Cases on a user's own data share the budgets of this many recent calls, and of one large call.
_MAX_JUDGES = 4
_get_thread_pools = cache(ThreadpoolController)

_Cases = Iterable[tuple[str, Case]]


def run_cases(
    cases: _Cases,
    handles: Sequence[BackendHandle],
    plan: Plan,
    diagnose_known: bool = False,
) -> Generator[Result, None, None]:
    """Run each case, given with its check's name, on each kernel of each backend, in order."""
    runner = _Runner(handles, plan, diagnose_known)
    # The reference's products are small, and idle BLAS threads would spin on others' cores.
    with _get_thread_pools().limit(limits=1, user_api="blas"), closing(runner):
        for run, group in groupby(cases, lambda pair: runner.choose_method(pair[1])):
            yield from run(group)


class _Runner:
    """Makes the trials and jobs of a sequence of cases. Neighbours share what they can."""

    def __init__(self, handles: Sequence[BackendHandle], plan: Plan, diagnose_known: bool) -> None:
        self._handles, self._plan, self._diagnose_known = handles, plan, diagnose_known
        self._rerunner = plan.rerunner or Rerunner(plan.has_dtype_of)
        self._latest: tuple[str, Trial] | None = None
        self._judges: dict[str, Judge] = {}
        self._large_judges: dict[str, Judge] = {}

    def close(self) -> None:
        """Let go of all data."""
        self._latest, self._judges, self._large_judges = None, {}, {}

    def choose_method(self, case: Case) -> Callable[[_Cases], Iterator[Result]]:
        if case.device:
            return self._run_large
        return self._run_beside_large_data if case.is_given else self._run_in_batches

    def _run_in_batches(self, cases: _Cases) -> Iterator[Result]:
        jobs = (
            self._make_job(check, trial, *kernel)
            for check, case in cases
            for trial in [self._make_trial(check, case)]
            for kernel in self._list_kernels(case)
        )
        last: list[Job] = []
        with gc_slowed():  # not for large cases, where a kernel's cycles could fill the device
            # The sanitizer's output could not be told apart within a batch.
            for batch in _make_batches(jobs, 1 if self._plan.sanitizer else _MAX_JOBS):
                _submit_early_calls(batch, self._plan.case_timeout)
                yield from _run_and_release(last, self._diagnose_known)
                last = batch
            yield from _run_and_release(last, self._diagnose_known)

    def _run_beside_large_data(self, cases: _Cases) -> Iterator[Result]:
        """Run small cases, and fail the last if large inputs or a large judge changed meanwhile.

        Verifying those after each small case would cost more than the case does.
        """
        cases, checksums = list(cases), Checksums()
        count = sum(len(self._list_kernels(case)) for _, case in cases)
        when = f", in this case or one of the {count - 1} before it" if count > 1 else ""
        for done, result in enumerate(self._run_in_batches(cases), start=1):
            is_due = done == count and result.status is not Status.CRASH
            if is_due and (verdict := judge_stray_writes(checksums, when)):
                self.close()
                result = replace(result, **vars(verdict), known=None, rerun=None)
            yield result

    def _run_large(self, cases: _Cases) -> Iterator[Result]:
        """Run each case by itself, so that no data is made before its turn or kept after it."""
        for check, case in cases:
            for kernel in self._list_kernels(case):
                with refuse_when_out_of_memory(case.device):
                    result = self._run_job(check, case, *kernel)
                if result.status is Status.CRASH:  # the kernel may have written any of it
                    self.close()
                yield result

    def _run_job(self, check: str, case: Case, handle: BackendHandle, kernel: str | None) -> Result:
        job = self._make_job(check, self._make_trial(check, case), handle, kernel)
        return job.run(self._diagnose_known)

    def _list_kernels(self, case: Case) -> list[tuple[BackendHandle, str | None]]:
        return [(h, kernel) for h in self._handles for kernel in h.description.kernels(case.op)]

    def _make_job(self, check: str, trial: Trial, handle: BackendHandle, kernel: str | None) -> Job:
        adds_evidence = "parity" not in self._plan.checks
        timeout, is_familiar = self._plan.case_timeout, self._plan.is_familiar
        return Job(
            check, trial, handle, kernel, timeout, adds_evidence, is_familiar, self._rerunner
        )

    def _make_trial(self, check: str, case: Case) -> Trial:
        """Make a case's trial. Neighbours that make the same call share its data and reference."""
        latest, self._latest = self._latest, None
        if latest and (check, case.bare_id) == (latest[0], latest[1].case.bare_id):
            trial = latest[1].with_case(case)
        else:
            del latest  # its memory is needed now
            if case.device and case.data_id not in self._large_judges:
                self._large_judges.clear()
            trial = Trial(self._plan.ops[case.op], case, self._plan.options.seed)
            if case.is_given:
                judges = self._large_judges if case.device else self._judges
                judges[case.data_id] = trial.judge = judges.pop(case.data_id, trial.judge)
                if len(judges) > _MAX_JUDGES:
                    del judges[next(iter(judges))]
        self._latest = check, trial
        return trial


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
