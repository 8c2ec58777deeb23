"""One case on one kernel: its calls, its time and its result."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

from opcheck.backends.base import HOST, execute_call
from opcheck.cases.settings import select_startup_setting
from opcheck.checks import CHECKS
from opcheck.checks.blocks import add_node_search, require_optimisations
from opcheck.checks.scenario import get_scenario
from opcheck.checks.trial import Trial
from opcheck.core.call import Call, Outcome
from opcheck.core.case import Case
from opcheck.core.coverage import NOT_LISTED
from opcheck.core.known.matching import apply_known_issues
from opcheck.core.result import WRONG_STATUSES, Finding, Result, Status, Verdict
from opcheck.runner.child import Description
from opcheck.runner.handles import BackendHandle
from opcheck.runner.pool import Pool

_LEAST_TIMEOUT = 1e-3


class Job:
    """The executor that a check sees."""

    def __init__(
        self, check: str, trial: Trial, handle: BackendHandle, kernel: str | None, timeout: float
    ) -> None:
        self._check, self._trial, self._handle, self._kernel = check, trial, handle, kernel
        self._timeout, self._spent, self._is_decided = timeout, 0.0, False
        # The outcome of its one call, if that was handed over ahead and has been made.
        self.early: Callable[[], Outcome | None] = lambda: None
        self._alarms = ""
        backend, case = handle.description, trial.case
        self.toggles, self.may_vary = backend.toggles, _may_vary(backend, case, kernel)
        reason = find_reason_to_decline(backend, case)
        self.declined = Verdict(status=Status.UNSUPPORTED, note=reason) if reason else None
        self._block_runs: list[tuple[Call, Outcome]] = []

    @property
    def plain_call(self) -> tuple[Pool, Call] | None:
        """Its only call and where that goes, if it may be made ahead."""
        pool = self._handle.runs_in
        if isinstance(pool, Pool) and CHECKS[self._check].plain and not self.declined:
            call = self._trial.evaluation.call
            return None if call.is_multi_device else (pool, self._for_kernel(call))
        return None

    @property
    def size(self) -> int:
        return sum(operand.size for operand in self._trial.case.operands.values())

    def execute(self, call: Call) -> Outcome:
        if (outcome := self.early()) is None:
            is_large = call.tiling and call.tiling.is_large
            with _turn_on(self._handle.description.card) if is_large else nullcontext():
                outcome = self._answer(self._for_kernel(call))
        self._spent += 0 if self._is_decided else outcome.seconds
        self._block_runs += [(call, outcome)] if call.graph and not self._is_decided else []
        self._alarms = self._alarms or outcome.sanitizer_report
        return outcome

    def _for_kernel(self, call: Call) -> Call:
        return replace(call, kernel=self._kernel) if self._kernel else call

    def _answer(self, call: Call) -> Outcome:
        pool = self._handle.runs_in
        if not isinstance(pool, Pool):
            return execute_call(pool, call)
        setting = tuple((name, value) for name, value in call.setting.items() if value is not None)
        variables = select_startup_setting(setting, self.toggles)
        process = pool.get_secondary(variables) if variables or call.fresh else pool.primary
        return process.execute(call, max(self._timeout - self._spent, _LEAST_TIMEOUT))

    def run(self, diagnose_known: bool) -> Result:
        return self.make_result(self._verdict(diagnose_known), diagnose_known)

    def run_undiagnosed(self) -> Result:
        """Without the search for a failure's cause, which may cost many calls."""
        return self.make_result(replace(self._verdict(diagnose_known=False), diagnose=None))

    def _verdict(self, diagnose_known: bool) -> Verdict:
        verdict = self.declined or CHECKS[self._check].run(self._trial, self)
        if self._alarms:
            verdict = _alarmed(verdict, self._alarms)
        if self._block_runs:
            verdict = require_optimisations(verdict, self._block_runs, self.toggles)
            # Each try at a crash may cost a process and the timeout.
            wrong = WRONG_STATUSES if diagnose_known else (Status.FAIL,)
            if verdict.status in wrong and verdict.findings[0].symptom != "unoptimised":
                check = CHECKS[self._check].run
                verdict = add_node_search(verdict, self._trial, lambda cut: check(cut, self))
        # The search for a cause does not count against the case's time.
        self._spent, self._is_decided, self.early = 0, True, lambda: None
        return verdict

    def make_result(self, verdict: Verdict, diagnose_known: bool = False) -> Result:
        case, handle, kernel = self._trial.case, self._handle, self._kernel
        backend = handle.description.name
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
        result = apply_known_issues(
            replace(result, rerun=handle.rerun(result.id, case)), handle.known_issues
        )
        return result.with_diagnosis(diagnose_known or not result.known)


def find_reason_to_decline(backend: Description, case: Case) -> str | None:
    if case.graph:
        lacking = dict.fromkeys(n.op.name for n in case.graph.nodes if n.op.name not in backend.ops)
        if backend.captures is None:
            return "the backend runs no blocks"
        if lacking:
            return f"the backend does not list {', '.join(lacking)}"
    elif case.op not in backend.ops:
        return NOT_LISTED
    if lacking := dict.fromkeys(name for name, _ in case.setting if name not in backend.toggles):
        return f"the backend has no toggle {', '.join(lacking)}"
    if case.extension and not backend.extensions:
        return "the call is beyond PyTorch's signature"
    needs_streams = get_scenario(case.ordeal).needs_streams
    return "only a GPU has streams" if needs_streams and backend.card == HOST else None


def _may_vary(backend: Description, case: Case, kernel: str | None) -> bool:
    """A block's node may run on any of its op's kernels."""
    if not case.graph:
        return backend.may_vary(case.op, kernel)
    ops = {node.op.name for node in case.graph.nodes}
    return any(backend.may_vary(op, each) for op in ops for each in backend.kernels(op))


def _alarmed(verdict: Verdict, alarms: str) -> Verdict:
    finding = Finding("device", "sanitizer", alarms)
    if verdict.status in WRONG_STATUSES:
        return replace(verdict, findings=(finding, *verdict.findings))
    return Verdict(status=Status.FAIL, findings=(finding,))


def _turn_on(card: str) -> AbstractContextManager[object]:
    """Shared by all of this user's workers and runs. The system frees it if its holder dies."""
    from filelock import FileLock  # it is slow to import, and only large cases need it

    name = hashlib.blake2b(f"{os.getuid()} {card}".encode(), digest_size=8).hexdigest()
    return FileLock(Path(tempfile.gettempdir()) / f"opcheck-{name}.lock")
