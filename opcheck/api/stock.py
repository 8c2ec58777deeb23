"""Says how PyTorch's own kernel does on the cases that a user's kernel fails."""

from contextlib import suppress
from dataclasses import replace

from opcheck.backends.base import Backend
from opcheck.causes.plain import INHERITED
from opcheck.checks import CHECKS
from opcheck.checks.trial import Trial
from opcheck.core.case import Case
from opcheck.core.known.entry import KnownIssue
from opcheck.core.known.file import load_issues
from opcheck.core.known.matching import IssueIndex
from opcheck.core.result import WRONG_STATUSES, Result, Status
from opcheck.runner.child import describe
from opcheck.runner.handles import BackendHandle
from opcheck.runner.job import Job
from opcheck.runner.plan import Plan

_OWN = "PyTorch's own kernel"


class StockKernels:
    """PyTorch's kernels for the ops of a plan, in this process, with their known faults."""

    def __init__(self, backend: Backend, plan: Plan) -> None:
        description, self._plan = describe(backend), plan
        path = description.known_issues
        issues = load_issues(path, None, CHECKS, shipped=True) if path else []
        own = IssueIndex(x for x in issues if x.applies_to(backend.name, description.environment))
        self._handle = BackendHandle(description, backend, own, lambda result_id, _: result_id)
        self._issues = own

    def may_share(self, failure: Result) -> bool:
        """True if a known fault of PyTorch's covers such a case, tensor and symptom."""
        issues = self._find_issues(failure)
        return any(issue.matches_finding(f) for issue in issues for f in failure.findings)

    def review(self, case: Case, failure: Result) -> Result:
        """Return the failure with a line on how PyTorch does, if that has a kernel for its case."""
        line = None
        with suppress(Exception):  # nothing that goes wrong here may lose the failure
            line = None if _OWN in (failure.note or "") else self._compare(case, failure)
        return replace(failure, note="\n".join(filter(None, [failure.note, line])) or None)

    def _find_issues(self, failure: Result) -> list[KnownIssue]:
        kernels = self._handle.description.kernels(failure.op)
        return [x for kernel in kernels for x in self._issues.find(replace(failure, kernel=kernel))]

    def _compare(self, case: Case, failure: Result) -> str | None:
        # Nothing would contain these, in the caller's process.
        harmful = {"crash", "out-of-bounds"}
        if issue := next((x for x in self._find_issues(failure) if harmful & {*x.symptoms}), None):
            return f"{_OWN} was not tried: it is known to crash on such a case ({issue.name})"
        plan, handle = self._plan, self._handle
        trial = Trial(plan.ops[case.op], case, plan.options.seed)
        results = [
            Job(failure.check, trial, handle, kernel, plan.case_timeout).run_undiagnosed()
            for kernel in handle.description.kernels(case.op)
        ]
        wrong = [result for result in results if result.status in WRONG_STATUSES]
        if same := next((result for result in wrong if _gives_the_same(result, failure)), None):
            known = (x for x in self._issues if x.name in (same.known or "").split())
            names = (f"{INHERITED}, in its known fault {x.name}: {x.reason}" for x in known)
            return next(names, INHERITED)
        if any(result.status in (Status.PASS, Status.IMPRECISE) for result in results):
            return f"{_OWN} passes this case"
        if not wrong:
            return None
        fault = f" (its known fault {wrong[0].known})" if wrong[0].known else ""
        return f"{_OWN} fails this case too, with other results{fault}"


def _gives_the_same(stock: Result, failure: Result) -> bool:
    """True if all that is wrong with a failure is wrong with PyTorch's result, to the digit."""
    theirs = {(f.tensor, f.first_line) for f in stock.findings}
    return all((f.tensor, f.first_line) in theirs for f in failure.findings)
