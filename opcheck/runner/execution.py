"""Runs cases on backends."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path

from filelock import FileLock
from threadpoolctl import ThreadpoolController

from opcheck.backends.base import HOST, answered
from opcheck.call import Call, Outcome
from opcheck.case import Case
from opcheck.cases.settings import process_of
from opcheck.checks import CHECKS
from opcheck.checks.trial import Trial
from opcheck.reference.ops import OPS
from opcheck.report.known import excused
from opcheck.result import Finding, Result, Status, Verdict
from opcheck.runner.plan import Plan
from opcheck.runner.pool import Pool
from opcheck.runner.subjects import Subject

_LEAST_TIMEOUT = 1e-3
_thread_pools = cache(ThreadpoolController)


class _Job:
    """One case on one kernel of one backend. It is the executor that the check sees."""

    def __init__(
        self, check: str, trial: Trial, subject: Subject, kernel: str | None, timeout: float
    ) -> None:
        self._check, self._trial, self._subject, self._kernel = check, trial, subject, kernel
        self._timeout, self._spent, self._is_decided = timeout, 0.0, False
        self._begun: Callable[[], Outcome] | None = None
        self._alarms = ""
        backend, case = subject.description, trial.case
        self.toggles, self.may_vary = backend.toggles, backend.may_vary(case.op, kernel)
        self._declined = None
        if case.op not in backend.ops:
            self._declined = "the backend does not list this op"
        elif case.extension and not backend.extensions:
            self._declined = "the call is beyond PyTorch's signature"
        elif case.needs_streams and backend.card == HOST:
            self._declined = "only a GPU has streams"

    def begin(self) -> None:
        """Lets a child process work on this case while the one before it is judged."""
        pool = self._subject.runs_in
        if isinstance(pool, Pool) and CHECKS[self._check].plain and not self._declined:
            call = replace(self._trial.evaluation.call, kernel=self._kernel)
            self._begun = pool.usual.begin(call, self._timeout)

    def execute(self, call: Call) -> Outcome:
        if self._begun:
            outcome = self._begun()
        else:
            is_large = call.tiling and call.tiling.is_large
            with _turn_on(self._subject.description.card) if is_large else nullcontext():
                outcome = self._answer(replace(call, kernel=self._kernel))
        self._spent += 0 if self._is_decided else outcome.seconds
        self._alarms = self._alarms or outcome.alarms
        return outcome

    def _answer(self, call: Call) -> Outcome:
        pool = self._subject.runs_in
        if not isinstance(pool, Pool):
            return answered(pool, call)
        setting = tuple((name, value) for name, value in call.setting.items() if value is not None)
        variables = process_of(setting, self.toggles)
        process = pool.other(variables) if variables or call.fresh else pool.usual
        return process.execute(call, max(self._timeout - self._spent, _LEAST_TIMEOUT))

    def result(self, diagnose_known: bool) -> Result:
        case, subject, kernel = self._trial.case, self._subject, self._kernel
        if self._declined:
            verdict = Verdict(status=Status.UNSUPPORTED, note=self._declined)
        else:
            verdict = CHECKS[self._check].run(self._trial, self)
        if self._alarms:
            verdict = _alarmed(verdict, self._alarms)
        # The search for a cause does not count against the case's time.
        self._spent, self._is_decided = 0, True
        backend = subject.description.name
        result = Result(
            id=f"{backend}{f'/{kernel}' if kernel else ''}:{self._check}:{case.id}",
            op=case.op,
            backend=backend,
            dtype=case.dtype,
            check=self._check,
            kernel=kernel,
            **vars(verdict),
        )
        if not result.findings:
            return result
        result = excused(
            replace(result, rerun=subject.rerun(result.id, case)), subject.known_issues
        )
        return result.diagnosed(diagnose_known or not result.known)


def run_cases(
    cases: Iterable[tuple[str, Case]],
    subjects: Sequence[Subject],
    plan: Plan,
    diagnose_known: bool = False,
) -> Generator[Result, None, None]:
    jobs = (
        _Job(check, trial, subject, kernel, plan.seconds_a_case)
        for check, trial in _trials(cases, plan.seed)
        for subject in subjects
        for kernel in subject.description.kernels(trial.case.op)
    )
    # The reference's products are small, and idle BLAS threads would spin on others' cores.
    with _thread_pools().limit(limits=1, user_api="blas"):
        last = None
        for job in jobs:
            job.begin()
            if last:
                yield last.result(diagnose_known)
            last = job
        if last:
            yield last.result(diagnose_known)


def _trials(cases: Iterable[tuple[str, Case]], seed: int) -> Iterator[tuple[str, Trial]]:
    """Neighbours that make the same call share its data and its reference."""
    trial = None
    for check, case in cases:
        if trial and (check, case.bare_id) == (trial[0], trial[1].case.bare_id):
            trial = check, trial[1].of(case)
        else:
            trial = check, Trial(OPS[case.op], case, seed)
        yield trial


def _alarmed(verdict: Verdict, alarms: str) -> Verdict:
    finding = Finding("device", "sanitizer", alarms)
    if verdict.status in (Status.CRASH, Status.FAIL):
        return replace(verdict, findings=(finding, *verdict.findings))
    return Verdict(status=Status.FAIL, findings=(finding,))


def _turn_on(card: str) -> FileLock:
    """Shared by all of this user's workers and runs. The system frees it if its holder dies."""
    name = hashlib.blake2b(f"{os.getuid()} {card}".encode(), digest_size=8).hexdigest()
    return FileLock(Path(tempfile.gettempdir()) / f"opcheck-{name}.lock")
