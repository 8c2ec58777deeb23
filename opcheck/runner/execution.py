"""Runs cases on backends."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from threadpoolctl import ThreadpoolController

from opcheck.case import Case
from opcheck.checks import CHECKS
from opcheck.checks.trial import Trial
from opcheck.reference.ops import OPS
from opcheck.report.known import excused
from opcheck.result import Result, Status, Verdict
from opcheck.runner.subjects import Subject

_thread_pools = cache(ThreadpoolController)


def run_cases(
    cases: Iterable[tuple[str, Case]], subjects: Sequence[Subject], seed: int
) -> Iterator[Result]:
    for check, case in cases:
        trial = Trial(OPS[case.op], case, seed)
        # The reference's products are small, and idle BLAS threads would spin on others' cores.
        with _thread_pools().limit(limits=1, user_api="blas"):
            results = [_result(check, trial, subject) for subject in subjects]
        yield from results


def _result(check: str, trial: Trial, subject: Subject) -> Result:
    case, backend = trial.case, subject.description
    if case.op not in backend.ops:
        verdict = Verdict(status=Status.UNSUPPORTED, note="the backend does not list this op")
    elif case.extension and not backend.extensions:
        verdict = Verdict(status=Status.UNSUPPORTED, note="the call is beyond PyTorch's signature")
    else:
        verdict = CHECKS[check].run(trial, subject.executor)
    result = Result(
        id=f"{backend.name}:{check}:{case.id}",
        op=case.op,
        backend=backend.name,
        dtype=case.dtype,
        check=check,
        **vars(verdict),
    )
    if not result.findings:
        return result
    return excused(replace(result, rerun=subject.rerun(result.id, case)), subject.known_issues)
