"""Runs cases on backends."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path

from filelock import FileLock
from threadpoolctl import ThreadpoolController

from opcheck.call import Call, Outcome
from opcheck.case import Case
from opcheck.checks import CHECKS
from opcheck.checks.trial import Trial
from opcheck.reference.ops import OPS
from opcheck.report.known import excused
from opcheck.result import Result, Status, Verdict
from opcheck.runner.process import BackendProcess
from opcheck.runner.subjects import Subject

_thread_pools = cache(ThreadpoolController)


class _Job:
    """One case on one kernel of one backend. It is the executor that the check sees."""

    def __init__(self, check: str, trial: Trial, subject: Subject, kernel: str | None) -> None:
        self._check, self._trial, self._subject, self._kernel = check, trial, subject, kernel
        self._begun: Callable[[], Outcome] | None = None
        backend, case = subject.description, trial.case
        self._declined = None
        if case.op not in backend.ops:
            self._declined = "the backend does not list this op"
        elif case.extension and not backend.extensions:
            self._declined = "the call is beyond PyTorch's signature"

    def begin(self) -> None:
        """Lets a child process work on this case while the one before it is judged."""
        executor = self._subject.executor
        if (
            isinstance(executor, BackendProcess)
            and CHECKS[self._check].plain
            and not self._declined
        ):
            self._begun = executor.begin(replace(self._trial.evaluation.call, kernel=self._kernel))

    def execute(self, call: Call) -> Outcome:
        if self._begun:
            return self._begun()
        with _turn_on(self._subject.description.card) if call.tiling else nullcontext():
            return self._subject.executor.execute(replace(call, kernel=self._kernel))

    def result(self, diagnose_known: bool) -> Result:
        case, subject, kernel = self._trial.case, self._subject, self._kernel
        if self._declined:
            verdict = Verdict(status=Status.UNSUPPORTED, note=self._declined)
        else:
            verdict = CHECKS[self._check].run(self._trial, self)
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
    seed: int,
    diagnose_known: bool = False,
) -> Generator[Result, None, None]:
    jobs = (
        _Job(check, trial, subject, kernel)
        for check, case in cases
        for trial in [Trial(OPS[case.op], case, seed)]
        for subject in subjects
        for kernel in subject.description.kernels(case.op)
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


def _turn_on(card: str) -> FileLock:
    """Shared by all of this user's workers and runs. The system frees it if its holder dies."""
    name = hashlib.blake2b(f"{os.getuid()} {card}".encode(), digest_size=8).hexdigest()
    return FileLock(Path(tempfile.gettempdir()) / f"opcheck-{name}.lock")
