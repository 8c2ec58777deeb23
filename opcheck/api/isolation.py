"""Tries each case in a child process first, so that a kernel cannot lose the caller's device.

A case that does no harm there runs in this process too. So no pass rests on the child's copy of the
kernel, and a failure does only once that copy has been seen to do what the kernel does here.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace

from opcheck.api.progress import report_progress
from opcheck.backends.base import HOST, Backend, is_out_of_memory
from opcheck.backends.transfer import Transfer
from opcheck.cases.views import CONTIGUOUS, lay_out
from opcheck.checks.scenario import get_other_dtype, get_scenario
from opcheck.checks.trial import Trial
from opcheck.core.call import Call, ExecutionError, Outcome
from opcheck.core.case import OFF, ON, REPEATING, Case
from opcheck.core.errors import require
from opcheck.core.result import WRONG_STATUSES, Result, Status
from opcheck.runner.handles import BackendHandle
from opcheck.runner.isolated import ISOLATE_VARIABLE, CannotIsolate, IsolatedBackend
from opcheck.runner.job import Job
from opcheck.runner.plan import Cases, Plan

NOT_ISOLATED = "a child process"
IN_CHILD = "it ran in a child process, so this one is unharmed"
_IN_CALLER = "it ran in this process, whose later tests may be unable to use the device"
_DECLINES = "the kernel takes no plain case on which to compare its copy with it"
# Options of a user's own call that change only its floating-point values.
_HARMLESS_OPTIONS = ("scale", "state_dict")
# Sizes at which even a kernel that demands whole vectors or tiles does no harm.
_ALIGNED_SIZES = (16, 128)
_SURVIVED = ExecutionError("unsupported", "it did no harm in the child process")


def wants_isolation(handle: BackendHandle) -> bool:
    """True on a device that can be lost, unless the environment says otherwise."""
    default = "0" if handle.description.card == HOST or not hasattr(os, "fork") else "1"
    value = os.environ.get(ISOLATE_VARIABLE) or default
    return require(f"value of {ISOLATE_VARIABLE}", value, ("0", "1")) == "1"


def is_risky(case: Case, plan: Plan) -> bool:
    """True for the cases that are likeliest to crash a kernel."""
    return bool(case.layouts or get_other_dtype(case)) or _may_overrun(case, plan)


def _may_overrun(case: Case, plan: Plan) -> bool:
    """True if a kernel that gets this case wrong may well go far outside its tensors."""
    options = plan.ops[case.op].space.options if case.is_given else {}
    return (
        any(layout in REPEATING for layout in case.layouts.values())
        or any(not operand.size for operand in case.operands.values())
        or any(name in options and name not in _HARMLESS_OPTIONS for name in case.changed)
        or bool(case.invalid)
    )


class Isolation:
    """The child process of one call, and what it has been shown to do.

    handle: that of the backend in this process. not_run: gains the reason if no child can be used.
    """

    def __init__(self, plan: Plan, handle: BackendHandle, not_run: dict[str, str]) -> None:
        backend = handle.runs_in
        assert isinstance(backend, Backend)
        self._plan, self._handle, self._not_run = plan, handle, not_run
        self._child = IsolatedBackend(backend, _choose_transfer(backend))
        # The ways to send the kernel that have not failed yet, as values of `imports_tests`.
        self._ways, self._is_sent = [False, True], False
        self._agrees = self._takes_large = False
        self._harmless: set[str] = set()
        self._contained: set[str] = set()
        self._early_failures: dict[tuple[str, str], Result] = {}

    def prepare(self, cases: Cases) -> bool:
        """Get the child ready for these cases. Return False if they must do without it."""
        small = [case for _, case in cases if not case.device]
        if small and not self._agrees:
            self._agrees = self._find_way(lambda: self._compare_on_plain_case(small))
            if self._agrees and _DECLINES in self._not_run.get(NOT_ISOLATED, ""):
                del self._not_run[NOT_ISOLATED]  # that was said of a dtype which it does not take
            return self._agrees
        return bool(self._ways) if self._is_sent or not cases else self._find_way(lambda: None)

    def run_first(
        self, check: str, trial: Trial, run_on: Callable[[Backend], Result]
    ) -> Result | None:
        """Try a case in the child. Return its result if it must not be run in this process."""
        case = trial.case
        if failure := self._early_failures.pop((check, case.id), None):
            return failure
        is_repeat = case.bare_id in self._harmless and not (case.setting or get_other_dtype(case))
        if is_repeat or get_scenario(case.ordeal).needs_streams or not self._is_trusted(trial):
            return None
        try:
            result = run_on(_SurvivalTest(self._child) if case.device else self._child)
        except CannotIsolate as error:
            self._give_up(str(error))
            return None
        if not self._is_harmful(case, result):
            self._harmless.add(case.bare_id)
            return None
        self._contained.add(result.id)
        return _add_note(result, IN_CHILD)

    def has_contained(self, result: Result) -> bool:
        return result.id in self._contained

    def explain_loss(self, result: Result) -> Result:
        """Add to a crash in this process what that means, and why no child process took it."""
        why = self._not_run.get(NOT_ISOLATED)
        cause = f"No child process took it: {why}" if why else "No child process showed that"
        return _add_note(result, f"{_IN_CALLER}. {cause}")

    def close(self) -> None:
        self._ways = []
        self._child.close()

    def _is_trusted(self, trial: Trial) -> bool:
        """True if a failure of this case in the child would be the kernel's own."""
        case = trial.case
        if not (self._ways and case.device):
            return bool(self._ways) and self._agrees
        # The user's own call has been made in this process already.
        is_usual = case.params == self._plan.ops[case.op].space.usual
        if not (self._agrees or self._takes_large) and (is_usual or case.layouts):
            self._takes_large = self._find_way(lambda: self._try_as_given(trial))
        return (self._agrees or self._takes_large) and bool(case.layouts or not is_usual)

    def _is_harmful(self, case: Case, result: Result) -> bool:
        if result.status is Status.CRASH:  # the child has only the memory that this process leaves
            return not any(
                is_out_of_memory(ExecutionError("crash", f.text)) for f in result.findings
            )
        symptoms = {finding.symptom for finding in result.findings}
        is_wrong = result.status is Status.FAIL and bool(symptoms & {"value", "nonfinite"})
        return "out-of-bounds" in symptoms or (is_wrong and _may_overrun(case, self._plan))

    def _find_way(self, test: Callable[[], str | None]) -> bool:
        """Send the kernel in each way until `test` passes.

        test: raises CannotIsolate if the copy differs, and gives a reason if it cannot tell.
        """
        reasons = []
        while self._ways:
            try:
                if not self._is_sent:
                    report_progress("loading the kernel in a child process")
                    self._child.send(imports_tests=self._ways[0])
                self._is_sent = True
                if doubt := test():
                    self._note(doubt)
                return not doubt
            except CannotIsolate as error:
                reasons.append(str(error))
                self._ways, self._is_sent = self._ways[1:], False
        if reasons:
            self._note(reasons[0])
        return False

    def _compare_on_plain_case(self, cases: list[Case]) -> str | None:
        """Run a plain case in the child and, unless it crashes there, here too."""
        doubt = None
        for case in self._list_plain_cases(cases):
            trial = Trial(self._plan.ops[case.op], case, self._plan.options.seed)
            there = self._make_job(trial, self._child).run_undiagnosed()
            if there.status is Status.CRASH:
                doubt = f"the kernel crashes there on plain cases ({there.findings[0].first_line})"
                continue
            here = self._make_job(trial, self._handle.runs_in).run(diagnose_known=False)
            if here.status in WRONG_STATUSES:  # a kernel may be wrong only in its first call
                self._early_failures["parity", case.id] = here
            if _summarise(there) != _summarise(here):
                found = there.findings[0].first_line if there.findings else there.status
                raise CannotIsolate(f"the kernel does not do there what it does here ({found})")
            if here.status is not Status.UNSUPPORTED and "exception" not in _summarise(here):
                return None
        return doubt or _DECLINES

    def _list_plain_cases(self, cases: list[Case]) -> Iterator[Case]:
        first, space = cases[0], self._plan.ops[cases[0].op].space
        sizes = {name: first.params[name] for name in space.sizes}
        named = {name: size for name, size in space.sizes.items() if not size.is_implicit}
        aligned = ({name: n for name in named if named[name].allows(n)} for n in _ALIGNED_SIZES)
        gradients, seen = OFF if all(case.gradients == OFF for case in cases) else ON, set()
        for point in (sizes, {}, *(sizes | each for each in aligned)):
            case = space.make_case(first.op, first.dtype, point | {"gradients": gradients})
            if case and not (case.device or case.id in seen or is_risky(case, self._plan)):
                seen.add(case.id)
                yield case

    def _try_as_given(self, trial: Trial) -> str | None:
        """Make a large call without the case's views, to show that a crash is due to the case."""
        call, plain = trial.evaluation.call, {}
        given = {name: operand.geometry for name, operand in trial.case.operands.items()}
        for name, buffer in call.all_buffers.items():
            own = lay_out(buffer.view(), given.get(name) or CONTIGUOUS)
            plain[name] = replace(buffer, base=own.base, strides=own.strides, offset=own.offset)
        error = self._child.execute(call.with_buffers(plain)).error
        if error and is_out_of_memory(error):
            return "the given shape does not fit the memory that is left for one"
        if error and error.kind != "unsupported":
            cause = error.message.partition("\n")[0]
            raise CannotIsolate(f"the kernel fails there at the given shape ({cause})")
        return None

    def _make_job(self, trial: Trial, backend: object) -> Job:
        assert isinstance(backend, Backend)
        handle = replace(self._handle, runs_in=backend)
        return Job("parity", trial, handle, None, self._plan.case_timeout)

    def _give_up(self, reason: str) -> None:
        self._ways = []
        self._note(reason)

    def _note(self, reason: str) -> None:
        self._not_run[NOT_ISOLATED] = (
            f"{reason}. So the cases that may lose the device ran in this process. A kernel that "
            "is defined in an importable module can usually be sent to a child"
        )


class _SurvivalTest(Backend):
    """Makes a large call in the child, and declines it unless it crashes. No values come back."""

    takes_torch_arrays = True

    def __init__(self, child: Backend) -> None:
        self._child = child

    def execute(self, call: Call) -> Outcome:
        outcome = self._child.execute(call)
        has_crashed = outcome.is_crash and not is_out_of_memory(outcome.error)
        return outcome if has_crashed else Outcome(error=_SURVIVED)


def _add_note(result: Result, note: str) -> Result:
    return replace(result, note="\n".join(filter(None, [result.note, note])))


def _choose_transfer(backend: Backend) -> Transfer:
    if not backend.takes_torch_arrays:
        return Transfer()
    from opcheck.backends.torch.transfer import TorchTransfer

    return TorchTransfer()


def _summarise(result: Result) -> set[str]:
    """Return what two runs of one kernel must agree in, though their bits may differ."""
    if result.status is Status.UNSUPPORTED:
        return {result.status}
    findings = result.findings if result.status in WRONG_STATUSES else ()
    return {word for finding in findings for word in finding.kind}
