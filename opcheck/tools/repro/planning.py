"""Turns a failure into the specs of scripts that may show it, each with its data."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from opcheck.cases.stretching import Stretch
from opcheck.cases.values import PAST_53_BITS
from opcheck.checks import CHECKS, parity
from opcheck.checks.trial import Trial
from opcheck.core.arrays import Array
from opcheck.core.call import Buffer, Call, Outcome
from opcheck.core.case import ACCUMULATE, REPEAT, UPSTREAM, WRITE, Case
from opcheck.core.dtypes import ML_DTYPES, get_dtype_name
from opcheck.core.operand import CSR, ROWS
from opcheck.core.result import GRADIENT, Finding, Result, Status
from opcheck.core.steps import Read, Seed, Steps, StreamStep, Upload, list_run_names, run_once
from opcheck.core.toggles import PRECISION
from opcheck.runner.forks import THREADS
from opcheck.runner.handles import BackendHandle
from opcheck.runner.job import Job
from opcheck.runner.plan import Plan
from opcheck.runner.process import HUNG
from opcheck.tools.faults import Fault, find_main_fault, measure_faults
from opcheck.tools.repro.budgets import export_budget
from opcheck.tools.repro.long_cases import find_source, stretch_budget
from opcheck.tools.repro.spec import (
    REPORT_INSTEAD,
    Method,
    NoScript,
    ReproSpec,
    TensorCheck,
    name_data,
)

_SHRINK_INSTEAD = "Add --shrink, which drops that if the fault does not need it"
# Symptoms, by how a script sees them.
_AGAINST_THE_REFERENCE = ("value", "nonfinite", "shape", "dtype", "missing")
_IN_MEMORY = ("side-effect", "out-of-bounds")
_BETWEEN_RUNS: dict[str, Method] = {
    "varies": "repeats",
    "toggle": "toggles",
    "overwritten": "rereads",
}
_IN_THE_CALL_ITSELF = ("exception", "crash", "accepted")
_REFUSALS = {
    "randomness": f"it takes opcheck's statistical tests of the masks to see. {REPORT_INSTEAD}",
    "unoptimised": f"it is in opcheck's own counts of what a block did. {REPORT_INSTEAD}",
    "sanitizer": "only the sanitizer sees it. Report the sanitizer's text above instead",
    "out-of-bounds": "it takes opcheck's allocator to see. On a GPU, --sanitize shows it too",
}
_TORCH_LAYOUTS = {CSR: "sparse_csr", ROWS: "sparse_coo"}


class Attempt(NamedTuple):
    """A script to try, the fault that it must show, and the arrays that its checks read."""

    spec: ReproSpec
    fault: Fault
    expected: dict[str, Array]

    def collect_data(self) -> dict[str, Array]:
        """Return the contents of the script's .npz file."""
        calls = {prefix: self.spec.name_buffers(call) for prefix, call in self.spec.calls.items()}
        data = dict(self.expected)
        for prefix, buffers in calls.items():
            for name, buffer in buffers.items():
                # One call's memory may be used again for another's tensor of the same name.
                size = max(other.get(name, buffer).base.nbytes for other in calls.values())
                data |= _export_buffer(name_data(prefix, name), buffer, size)
        return data


class _RecordingJob(Job):
    calls: list[tuple[Call, Outcome]]

    def execute(self, call: Call) -> Outcome:
        self.calls.append((replace(call, kernel=self._kernel), outcome := super().execute(call)))
        return outcome


def plan_attempts(
    case: Case, failure: Result, handle: BackendHandle, plan: Plan
) -> Iterator[Attempt]:
    """Yield an attempt for each of the case's calls that may be the faulty one."""
    trial, toggles = Trial(plan.ops[case.op], case, plan.options.seed), handle.description.toggles
    findings = _select_findings(failure, handle)
    renews = failure.contract and (failure.contract.overwrites or failure.contract.backward_once)
    if renews and case.mode in (WRITE, ACCUMULATE, REPEAT):
        raise NoScript(f"opcheck itself renews what each backward pass spoils. {_SHRINK_INSTEAD}")
    fault = Fault.from_finding(findings[0])
    calls = _record_calls(trial, failure, handle, plan)
    trial, stretch = find_source(trial, [call for call, _ in calls])
    method = _BETWEEN_RUNS.get(fault.symptom, "raises" if case.invalid else "checks")
    if method == "repeats" and any(call.fresh for call, _ in calls):
        method = "processes"
    # A toggle earns another budget only if it is declared to change the precision.
    changes_precision = any(toggles[name].may_change == PRECISION for name, _ in case.setting)
    is_lenient = failure.status is not Status.IMPRECISE and not plan.options.strict
    inherited = {name: os.environ[name] for name in toggles if name in os.environ}
    for call, outcome in _select_calls(calls):
        steps = _select_steps(call, method)
        run = outcome.runs.get(list_run_names(steps)[0], outcome.all_runs[0])
        run = replace(run, precision=(outcome if changes_precision else calls[0][1]).precision)
        checks, expected = _make_checks(trial, call, run, findings, is_lenient, stretch)
        spec = ReproSpec(
            summary=_summarise(failure, findings, handle),
            call=call,
            outputs=[] if case.invalid else trial.evaluation.outputs,
            steps=steps,
            runs_backward=bool(call.upstream) and _needs_backward(fault, findings),
            method=method,
            checks=checks,
            tensors=list(dict.fromkeys(_name_in_script(f.tensor, trial) for f in findings)),
            variables=inherited | {"OMP_NUM_THREADS": str(THREADS)},
            may_crash=fault.symptom == "crash",
            timeout=plan.case_timeout if fault.cause == HUNG else None,
        )
        yield Attempt(spec, replace(fault, tensor=_name_in_script(fault.tensor, trial)), expected)


def _select_findings(failure: Result, handle: BackendHandle) -> list[Finding]:
    """List the new findings that one script can show together, the main one first."""
    new = measure_faults(failure, handle.known_issues)
    main, _ = find_main_fault(failure, handle.known_issues)
    findings = [finding for finding in failure.findings if Fault.from_finding(finding) in new]
    findings.sort(key=lambda finding: Fault.from_finding(finding) != main)
    if failure.check == "replay":
        raise NoScript(f"opcheck itself captures the block's CUDA graphs. {_SHRINK_INSTEAD}")
    if f"values={PAST_53_BITS}" in failure.id:
        raise NoScript(f"a script compares in float64, which cannot hold these. {REPORT_INSTEAD}")
    if "ordeal=after_update" in failure.id:
        raise NoScript(
            f"its exact answer depends on the state that the kernel left. {REPORT_INSTEAD}"
        )
    if failure.check == "random" and main.symptom not in _IN_THE_CALL_ITSELF:
        raise NoScript(_REFUSALS["randomness"])
    if not (findings := list(filter(_is_showable, findings))):
        raise NoScript(_REFUSALS.get(main.symptom, f"it takes opcheck to see. {REPORT_INSTEAD}"))
    compares_runs = findings[0].symptom in _BETWEEN_RUNS
    return [finding for finding in findings if (finding.symptom in _BETWEEN_RUNS) == compares_runs]


def _is_showable(finding: Finding) -> bool:
    if finding.symptom in _IN_MEMORY:
        return finding.tensor != "allocation" and not finding.tensor.startswith(GRADIENT)
    return finding.symptom not in _REFUSALS


def _needs_backward(fault: Fault, findings: list[Finding]) -> bool:
    """True if the findings may come from the backward pass, and the outputs allow one."""
    if any(f.symptom in ("shape", "missing") and GRADIENT not in f.tensor for f in findings):
        return False
    return fault.symptom == "crash" or any(
        f.tensor.startswith((GRADIENT, "backward")) or f.symptom in (*_IN_MEMORY, "overwritten")
        for f in findings
    )


def _record_calls(
    trial: Trial, failure: Result, handle: BackendHandle, plan: Plan
) -> list[tuple[Call, Outcome]]:
    """Run the failed check again, and list the calls that it makes."""
    if failure.status is Status.CRASH and CHECKS[failure.check].plain:  # a hang is costly to repeat
        return [(replace(trial.evaluation.call, kernel=failure.kernel), Outcome())]
    job = _RecordingJob(failure.check, trial, handle, failure.kernel, plan.case_timeout)
    job.calls = []
    job.run_undiagnosed()
    return job.calls


def _select_calls(calls: list[tuple[Call, Outcome]]) -> Iterator[tuple[Call, Outcome]]:
    """Yield the calls that may be the faulty one.

    A check ends with the call that fails. But it tries every poison, and after a call with toggles
    it may make one without.
    """
    if all(call.poison is None for call, _ in calls):
        calls = ([pair for pair in calls if any(pair[0].setting.values())] or calls)[-1:]
    for call, outcome in calls:
        if call.tiling:
            raise NoScript(f"opcheck itself repeats the case on the device. {_SHRINK_INSTEAD}")
        if call.is_multi_device:
            raise NoScript(f"it needs several GPUs. {REPORT_INSTEAD}")
        yield call, outcome


def _select_steps(call: Call, method: Method) -> Steps:
    """Return the steps that a script takes for a call, reading only the runs that it judges."""
    # A script has one stream, so of a scenario with several it can only show a plain run's fault.
    needs_streams = any(isinstance(step, StreamStep) for step in call.steps)
    steps = call.steps if call.steps and not needs_streams else run_once("1")
    # Only the case's own call has a reference.
    judged = {step.run for step in steps if isinstance(step, Upload) and step.call is None}
    if call.is_seeded:  # a run without a seed rightly draws other masks
        seeded = (step for before, step in pairwise(steps) if isinstance(before, Seed))
        judged &= {step.run for step in seeded if isinstance(step, Upload)}
    if method == "rereads":
        reads = Counter(step.run for step in steps if isinstance(step, Read))
        judged = {run for run in judged if reads[run] > 1}
    return tuple(step for step in steps if not isinstance(step, Read) or step.run in judged)


def _make_checks(
    trial: Trial,
    call: Call,
    run: Outcome,
    findings: list[Finding],
    is_lenient: bool,
    stretch: Stretch | None,
) -> tuple[list[TensorCheck], dict[str, Array]]:
    """Return the checks that look for the findings in one run, and the arrays that they read."""
    reference, checks, data = trial.evaluation, list[TensorCheck](), dict[str, Array]()
    projected = {GRADIENT + name for name in reference.op.gradient_projections}
    for finding in findings:
        name, symptom = _name_in_script(finding.tensor, trial), finding.symptom
        if symptom == "storage":
            storage = reference.op.sparse_results(reference.case).get(name, "")
            checks.append(
                TensorCheck("check_layout", name, (_TORCH_LAYOUTS.get(storage, "strided"),))
            )
        elif symptom in _IN_MEMORY:
            buffer = call.all_buffers[finding.tensor]
            data[f"fixed.{name}"] = fixed = np.ones(buffer.base.shape, bool)
            buffer.view(fixed)[...] = not buffer.is_state
            checks.append(TensorCheck("check_untouched", name))
        elif symptom in _AGAINST_THE_REFERENCE and name not in ("forward", "backward"):
            # A state with guard bands no longer fits the reference's buffer.
            is_unfit = stretch or (call.poison and run.state)
            got = {} if is_unfit else parity.collect_answer(trial, run)[0]
            arrays, limits = export_budget(trial, name, run.precision, got.get(name), is_lenient)
            arrays = stretch_budget(stretch, name, arrays) if stretch else arrays
            data |= {f"{kind}.{name}": array for kind, array in arrays.items()}
            function = "check_logit_gradient" if name in projected else "check_values"
            # In place, a comparison's result has the dtype of its operand.
            into = dict(zip(reference.outputs, call.into, strict=False)).get(name)
            dtype = get_dtype_name(call.buffers[into].base.dtype) if into else reference.dtype(name)
            checks.append(TensorCheck(function, name, (dtype,)))
            if limits and name not in projected:
                checks.append(TensorCheck("check_statistics", name, limits))
    return list(dict.fromkeys(checks)), data


def _name_in_script(tensor: str, trial: Trial) -> str:
    """Name an upstream gradient after its output, where a call names it by its position."""
    kind, _, place = tensor.partition(".")
    is_upstream = kind == UPSTREAM and place.isdecimal()
    return f"{UPSTREAM}.{trial.evaluation.outputs[int(place)]}" if is_upstream else tensor


def _summarise(failure: Result, findings: list[Finding], handle: BackendHandle) -> list[str]:
    lines = (f"  {f.tensor}: {f.text}".partition("\n")[0].replace("±", "+/-") for f in findings[:4])
    return [failure.id, *lines, f"Seen with {handle.description.facts}."]


def _export_buffer(name: str, buffer: Buffer, size: int) -> dict[str, Array]:
    """Return the arrays from which a script builds a tensor, in memory of `size` bytes or more."""
    if buffer.entries:
        indices = zip(("rows", "columns"), buffer.entries.indices, strict=False)
        places = {f"{kind}.{name}": index.astype(np.int64) for kind, index in indices}
        return {name: _widen_bfloat16(buffer.view()[buffer.entries.indices]), **places}
    spare = -(-size // buffer.base.itemsize) - buffer.base.size
    return {name: np.pad(_widen_bfloat16(buffer.base), (0, spare))}


def _widen_bfloat16(array: Array) -> Array:
    """Return an array that NumPy can load by itself. float32 holds bfloat16 exactly."""
    return array.astype(np.float32) if get_dtype_name(array.dtype) in ML_DTYPES else array
