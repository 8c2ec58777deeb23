"""One case on one kernel: its calls, its time and its result."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path

from opcheck.backends.base import HOST, Backend, execute_call
from opcheck.cases.settings import select_startup_setting
from opcheck.checks import CHECKS
from opcheck.checks.blocks import add_node_search, require_optimisations
from opcheck.checks.contracts import find_nonfinite, find_trial_breach
from opcheck.checks.evidence import record_backward_evidence, record_evidence, record_mode_evidence
from opcheck.checks.explanations import explain_failure, explain_lost_device
from opcheck.checks.reruns import Rerunner
from opcheck.checks.scenario import get_scenario
from opcheck.checks.trial import Trial, list_due_tensors
from opcheck.core.call import Call, Outcome
from opcheck.core.case import FORMS, JVP, Case
from opcheck.core.clues import Reruns
from opcheck.core.contract import Contract
from opcheck.core.coverage import GRADIENT_CHECKS, NOT_LISTED
from opcheck.core.errors import DoesNotFit
from opcheck.core.identities import HELPERS
from opcheck.core.known.matching import apply_known_issues
from opcheck.core.result import (
    FORM_NOT_LISTED,
    OUTSIDE_CONTRACT,
    WRONG_STATUSES,
    Finding,
    Result,
    Status,
    Unjudged,
    Verdict,
)
from opcheck.runner.child import Description
from opcheck.runner.handles import BackendHandle
from opcheck.runner.integrity import DeviceDamaged, execute_beside_oracle, refuse_when_out_of_memory
from opcheck.runner.pool import Pool
from opcheck.runner.process import BackendProcess

_MIN_TIMEOUT = 1e-3


class Job:
    """Runs a check on one case and kernel. To the check, it is the `Executor` that makes calls.

    timeout: the seconds that all of the case's calls may take together.
    adds_evidence: name the tensors that the check's first call judged, as parity does by itself.
    is_familiar: true for a failure whose cause need not be sought again.
    rerunner: runs a new failure again with one change at a time.
    """

    def __init__(
        self,
        check: str,
        trial: Trial,
        handle: BackendHandle,
        kernel: str | None,
        timeout: float,
        adds_evidence: bool = False,
        is_familiar: Callable[[Verdict], bool] | None = None,
        rerunner: Rerunner | None = None,
    ) -> None:
        self._check, self._trial, self._handle, self._kernel = check, trial, handle, kernel
        self.timeout, self._spent, self._is_decided = timeout, 0.0, False
        # Gives the outcome of the job's only call, if that was submitted early and has been made.
        self.await_early_outcome: Callable[[], Outcome | None] = lambda: None
        self._adds_evidence, self._sanitizer_report = adds_evidence, ""
        self._is_familiar, self._contract = is_familiar, trial.case.contract
        self._rerunner = rerunner
        self._reruns: Reruns | None = None
        self._first_outcome: Outcome | None = None
        self._block_runs: list[tuple[Call, Outcome]] = []
        backend, case = handle.description, trial.case
        self.toggles, self.may_vary = backend.toggles, _may_vary(backend, case, kernel)
        reason = find_reason_to_decline(backend, case) or _find_lacking_form(backend, case, kernel)
        if backend.contracts and not case.graph:
            self._contract |= backend.find_contract(case.op)
            self._trial = trial.with_case(replace(case, contract=self._contract))
        if not reason and (field := find_trial_breach(self._contract, trial)):
            reason = f"{OUTSIDE_CONTRACT}: {field}"
        self.declined = Verdict(status=Status.UNSUPPORTED, note=reason) if reason else None

    @property
    def early_call(self) -> tuple[BackendProcess, Call] | None:
        """The job's only call and its process, if it may be submitted before the job runs."""
        pool = self._handle.runs_in
        if isinstance(pool, Pool) and CHECKS[self._check].plain and not self.declined:
            call = self._trial.evaluation.call
            must_wait = call.is_multi_device or self._trial.case.contract.finite
            return None if must_wait else (pool.primary, self._with_kernel(call))
        return None

    @property
    def size(self) -> int:
        return sum(operand.size for operand in self._trial.case.operands.values())

    def run(self, diagnose_known: bool) -> Result:
        """Return the result, with a new failure's cause and the library's second opinion on it.

        diagnose_known: search for the cause of a known failure too.
        """
        result = self._reach_result(diagnose_known, diagnose=True)
        opinion = self._handle.second_opinion
        return opinion.review(result, self._trial) if opinion else result

    def run_undiagnosed(self) -> Result:
        """Return the result without the search for a failure's cause, which may cost many calls."""
        return self._reach_result(diagnose_known=False, diagnose=False)

    def execute(self, call: Call) -> Outcome:
        if (outcome := self.await_early_outcome()) is None:
            is_large = call.tiling and call.tiling.is_large
            with _lock_card(self._handle.description.card) if is_large else nullcontext():
                outcome = self._execute_now(call)
        # The search for a cause does not count against the case's time.
        if not self._is_decided:
            self._spent += outcome.seconds
            if self._adds_evidence:
                self._first_outcome = self._first_outcome or outcome
            self._block_runs += [(call, outcome)] if call.graph else []
        self._sanitizer_report = self._sanitizer_report or outcome.sanitizer_report
        return outcome

    def make_result(self, verdict: Verdict, diagnose_known: bool = False) -> Result:
        """Give a verdict its id and its rerun command, and apply the known issues to it."""
        case, handle, kernel = self._trial.case, self._handle, self._kernel
        backend = handle.description.name
        result = Result(
            id=f"{backend}{f'/{kernel}' if kernel else ''}:{self._check}:{case.id}",
            op=case.op,
            backend=backend,
            dtype=case.dtype,
            check=self._check,
            kernel=kernel,
            contract=case.contract or None,
            **vars(verdict),
        )
        if not result.findings:
            return result
        result = apply_known_issues(
            replace(result, rerun=handle.format_rerun(result.id, case)), handle.known_issues
        )
        return result.with_diagnosis(diagnose_known or not result.known)

    def _reach_result(self, diagnose_known: bool, diagnose: bool) -> Result:
        def run_on(backend: Backend) -> Result:
            job = copy(self)
            job._handle = replace(self._handle, runs_in=backend, isolation=None)
            job._block_runs = []
            result = job._reach_result(diagnose_known, diagnose)
            if not self._trial.case.device:  # reruns are new cases, which only a child may try
                self._rerunner, self._reruns = None, result.reruns
            return result

        isolation = self._handle.isolation
        if isolation and (result := isolation.run_first(self._check, self._trial, run_on)):
            return result
        try:
            with refuse_when_out_of_memory(self._trial.case.device):
                verdict = self._judge(diagnose_known)
                return self._complete_result(verdict, diagnose_known, diagnose)
        except DeviceDamaged as damage:
            fields = explain_lost_device(self._trial.case, damage.verdict)
            return self.make_result(replace(damage.verdict, explained_by=fields))

    def _complete_result(self, verdict: Verdict, diagnose_known: bool, diagnose: bool) -> Result:
        """Make the result, with a failure's cause and the contract that would explain it."""
        plain = self.make_result(replace(verdict, diagnose=None))
        if not (diagnose and plain.findings and (diagnose_known or not plain.known)):
            return plain
        result = replace(plain, explained_by=self._explain(verdict))
        # These checks look only for a lower precision, which costs many passes of the reference.
        is_explained = result.explained_by and self._check in ("parity", "modes")
        is_plain = is_explained or (self._is_familiar and self._is_familiar(result))
        result = replace(result, diagnose=verdict.diagnose).with_diagnosis(not is_plain)
        return replace(result, reruns=self._rerun(result))

    def _rerun(self, result: Result) -> Reruns | None:
        is_plain = self._check != "random" and not self._sanitizer_report
        if self._rerunner and result.status is Status.FAIL and is_plain:
            with suppress(DoesNotFit):
                kernel = result.backend, result.kernel
                return self._rerunner.rerun(kernel, self._trial, result, self)
        return self._reruns

    def _explain(self, verdict: Verdict) -> Contract | None:
        trial, usual = self._trial, self._contract
        if verdict.status is Status.CRASH:  # each try may cost a process and the timeout
            return explain_lost_device(trial.case, verdict)
        if verdict.status is not Status.FAIL or self._sanitizer_report:
            return None

        def rerun(other: Trial) -> Verdict:
            self._contract = other.case.contract
            try:
                return CHECKS[self._check].run(other, self)
            finally:
                self._contract = usual

        # A failure must not be lost for want of memory to explain it.
        with suppress(DoesNotFit), refuse_when_out_of_memory(trial.case.device):
            return explain_failure(trial, verdict, self, rerun)
        return None

    def _judge(self, diagnose_known: bool) -> Verdict:
        run_check = CHECKS[self._check].run
        verdict = self.declined or self._decline_nonfinite() or run_check(self._trial, self)
        if (first := self._first_outcome) and self._check in GRADIENT_CHECKS:
            verdict = record_mode_evidence(verdict, self._trial, first, self._execute_now)
        elif first and self._check == JVP:
            is_offered = verdict.status is not Status.UNSUPPORTED
            verdict = record_evidence(verdict, self._trial, first) if is_offered else verdict
        elif first and not (self._trial.case.invalid or self._check in FORMS):
            verdict = record_backward_evidence(verdict, self._trial, first)
        if self._sanitizer_report:
            verdict = _add_sanitizer_finding(verdict, self._sanitizer_report)
        if self._block_runs:
            verdict = require_optimisations(verdict, self._block_runs, self.toggles)
            # Each try at a crash may cost a process and the timeout.
            wrong = WRONG_STATUSES if diagnose_known else (Status.FAIL,)
            if verdict.status in wrong and verdict.findings[0].symptom != "unoptimised":
                verdict = add_node_search(verdict, self._trial, lambda cut: run_check(cut, self))
        self._spent, self._is_decided, self.await_early_outcome = 0, True, lambda: None
        return verdict

    def _decline_nonfinite(self) -> Verdict | None:
        case = self._trial.case
        if not (case.contract.finite and (tensor := find_nonfinite(self._trial))):
            return None
        # If this is the user's own call, no other case makes up for it.
        is_due = case.is_given and not case.may_refuse and self._check == "parity"
        return Verdict(
            status=Status.UNSUPPORTED,
            note=f"{OUTSIDE_CONTRACT}: finite, as {tensor} has NaN or infinity",
            unjudged={list_due_tensors(self._trial.evaluation)[0]: Unjudged.DECLINED}
            if is_due
            else None,
        )

    def _with_kernel(self, call: Call) -> Call:
        call = call.with_contract(self._contract) if self._contract else call
        return replace(call, kernel=self._kernel) if self._kernel else call

    def _execute_now(self, call: Call) -> Outcome:
        call, pool = self._with_kernel(call), self._handle.runs_in
        if not self._trial.case.device:
            return self._send(call)
        if isinstance(pool, Pool) or not pool.takes_torch_arrays:
            call = call.to_host()
        return execute_beside_oracle(partial(self._send, call))

    def _send(self, call: Call) -> Outcome:
        pool = self._handle.runs_in
        if not isinstance(pool, Pool):
            return execute_call(pool, call)
        setting = tuple((name, value) for name, value in call.setting.items() if value is not None)
        variables = select_startup_setting(setting, self.toggles)
        process = pool.get_secondary(variables) if variables or call.fresh else pool.primary
        return process.execute(call, max(self.timeout - self._spent, _MIN_TIMEOUT))


def find_reason_to_decline(backend: Description, case: Case) -> str | None:
    """Return why the backend cannot take the case, if its description alone shows that."""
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
    if bound := [op for op in _list_inner_ops(backend, case) if backend.find_contract(op)]:
        return f"it calls {bound[0]} in ways that its contract may forbid"
    if case.extension and not backend.extensions:
        return "the call is beyond PyTorch's signature"
    needs_streams = get_scenario(case.ordeal).needs_streams
    return "only a GPU has streams" if needs_streams and backend.card == HOST else None


def _find_lacking_form(backend: Description, case: Case, kernel: str | None) -> str | None:
    if (form := get_scenario(case.ordeal).check) not in FORMS:
        return None
    if case.op not in backend.forms[form]:
        return f"{FORM_NOT_LISTED} `{form}_ops`"
    general = backend.kernels(case.op)[-1]
    return None if kernel == general else f"the op's forms count as those of its kernel {general}"


def _list_inner_ops(backend: Description, case: Case) -> list[str]:
    """List the ops that a block or an identity may call on tensors of its own making."""
    if case.graph:
        return [node.op.name for node in case.graph.nodes]
    return [op for op in HELPERS if op in backend.ops] if case.identity else []


def _may_vary(backend: Description, case: Case, kernel: str | None) -> bool:
    """True if the case's bits may vary. A block's node may run on any of its op's kernels."""
    if not case.graph:
        return backend.may_vary(case.op, kernel)
    ops = {node.op.name for node in case.graph.nodes}
    return any(backend.may_vary(op, each) for op in ops for each in backend.kernels(op))


def _add_sanitizer_finding(verdict: Verdict, report: str) -> Verdict:
    finding = Finding("device", "sanitizer", report)
    if verdict.status in WRONG_STATUSES:
        return replace(verdict, findings=(finding, *verdict.findings))
    return Verdict(status=Status.FAIL, findings=(finding,))


def _lock_card(card: str) -> AbstractContextManager[object]:
    """Lock a card against this user's other large cases. The lock is freed if its holder dies."""
    from filelock import FileLock  # it is slow to import, and only large cases need it

    name = hashlib.blake2b(f"{os.getuid()} {card}".encode(), digest_size=8).hexdigest()
    return FileLock(Path(tempfile.gettempdir()) / f"opcheck-{name}.lock")
