"""From a failure to the scenes that may show it, each with its data."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opcheck.checks import CHECKS, parity
from opcheck.checks.scenario import get_scenario
from opcheck.checks.trial import Trial
from opcheck.core.call import Buffer, Call, Outcome
from opcheck.core.case import UPSTREAM, Case
from opcheck.core.dtypes import Array, get_dtype_name
from opcheck.core.operand import DENSE
from opcheck.core.precision import Precision
from opcheck.core.result import GRADIENT, Finding, Result, Status
from opcheck.core.toggles import PRECISION
from opcheck.runner.forks import THREADS
from opcheck.runner.handles import BackendHandle
from opcheck.runner.job import Job
from opcheck.runner.plan import Plan
from opcheck.runner.process import HUNG
from opcheck.tools.faults import Fault, find_main_fault, measure_faults
from opcheck.tools.repro.budgets import limits_of
from opcheck.tools.repro.spec import OTHER, Course, NoScript, Scene, Test

_SHRINK = "Add --shrink, which drops that if the fault does not need it"
_REPORT = "Report the rerun command instead"
_IN_VALUES = ("value", "nonfinite", "shape", "dtype", "missing")
_IN_BITS = ("varies", "toggle", "overwritten")
_BY_ITSELF = ("exception", "crash", "accepted")
_REFUSALS = {
    "randomness": f"it takes opcheck's statistical tests of the masks to see. {_REPORT}",
    "replay": f"opcheck itself captures the block's CUDA graphs. {_REPORT}",
    "unoptimised": f"it is in opcheck's own counts of what a block did. {_REPORT}",
    "sanitizer": "only the sanitizer sees it. Report the sanitizer's text above instead",
    "out-of-bounds": "it takes opcheck's allocator to see. On a GPU, --sanitize shows it too",
}


class Staged(NamedTuple):
    """fault: what the script must be seen to show. expected: the data beside the inputs."""

    scene: Scene
    fault: Fault
    expected: dict[str, Array]

    def data(self, has_strides: bool) -> dict[str, Array]:
        call, data = self.scene.call, dict(self.expected)
        own = self.scene.buffers(call)
        others = self.scene.buffers(call.others["other"]) if call.others else {}
        for name, buffer in own.items():
            data |= _stored(name, buffer, has_strides, 0)
        for name, buffer in others.items():  # its memory is used again for the call itself
            data |= _stored(OTHER + name, buffer, has_strides, own.get(name, buffer).base.nbytes)
        return data


class _Recording(Job):
    runs: list[tuple[Call, Outcome]]

    def execute(self, call: Call) -> Outcome:
        self.runs.append((replace(call, kernel=self._kernel), outcome := super().execute(call)))
        return outcome


def staged(case: Case, failure: Result, handle: BackendHandle, plan: Plan) -> Iterator[Staged]:
    trial = Trial(plan.ops[case.op], case, plan.options.seed)
    new = measure_faults(failure, handle.known_issues)
    main, _ = find_main_fault(failure, handle.known_issues)
    findings = sorted(
        (f for f in failure.findings if Fault.from_finding(f) in new),
        key=lambda f: Fault.from_finding(f) != main,
    )
    _require_stageable(case, failure, findings)
    findings = list(filter(_is_showable, findings))
    fault = Fault.from_finding(findings[0])
    findings = [f for f in findings if (f.symptom in _IN_BITS) == (fault.symptom in _IN_BITS)]
    runs = _runs(trial, failure, handle, plan)
    for call, outcome in _candidates(case, runs):
        if call.tiling:
            raise NoScript(f"opcheck itself repeats the case on the device. {_SHRINK}")
        if call.is_multi_device:
            raise NoScript(f"it needs several GPUs. {_REPORT}")
        outcome = outcome.runs.get("1") or outcome.all_runs[0]
        precision = outcome.precision
        if PRECISION not in (handle.description.toggles[n].may_change for n, _ in case.setting):
            precision = runs[0][1].precision
        is_lenient = failure.status is not Status.IMPRECISE and not plan.options.strict
        tests, expected = _tests(trial, call, outcome, findings, precision, is_lenient)
        is_in_form = any(
            f.symptom in ("shape", "missing") and GRADIENT not in f.tensor for f in findings
        )
        needs_backward = fault.symptom == "crash" or any(
            f.tensor.startswith((GRADIENT, "backward"))
            or f.symptom in ("side-effect", "out-of-bounds", "overwritten")
            for f in findings
        )
        inherited = {n: os.environ[n] for n in handle.description.toggles if n in os.environ}
        scene = Scene(
            summary=_summary(failure, findings, handle),
            call=call,
            outputs=[] if case.invalid else trial.evaluation.outputs,
            course=_course(case, fault),
            tests=tests,
            runs_backward=bool(call.upstream) and needs_backward and not is_in_form,
            variables=inherited | {"OMP_NUM_THREADS": str(THREADS)},
            may_crash=fault.symptom == "crash",
            timeout=plan.case_timeout if fault.cause == HUNG else None,
        )
        yield Staged(scene, replace(fault, tensor=_renamed(fault.tensor, trial)), expected)


def _require_stageable(case: Case, failure: Result, findings: list[Finding]) -> None:
    if failure.check == "replay":
        raise NoScript(f"opcheck itself captures the block's CUDA graphs. {_SHRINK}")
    if failure.check == "random" and findings[0].symptom not in _BY_ITSELF:
        raise NoScript(_REFUSALS["randomness"])
    if not any(map(_is_showable, findings)):
        raise NoScript(_REFUSALS.get(findings[0].symptom, f"it takes opcheck to see. {_REPORT}"))


def _is_showable(finding: Finding) -> bool:
    if finding.symptom in ("out-of-bounds", "side-effect"):
        return finding.tensor != "allocation" and not finding.tensor.startswith(GRADIENT)
    return finding.symptom not in _REFUSALS


def _runs(
    trial: Trial, failure: Result, handle: BackendHandle, plan: Plan
) -> list[tuple[Call, Outcome]]:
    """The calls that its check makes."""
    if failure.status is Status.CRASH and CHECKS[failure.check].plain:  # a hang is costly to repeat
        return [(replace(trial.evaluation.call, kernel=failure.kernel), Outcome())]
    job = _Recording(failure.check, trial, handle, failure.kernel, plan.case_timeout)
    job.runs = []
    job.run_undiagnosed()
    return job.runs


def _candidates(case: Case, runs: list[tuple[Call, Outcome]]) -> list[tuple[Call, Outcome]]:
    """A check ends with the call that fails, but tries each poison, and the setting's absence."""
    if case.ordeal == "guards":
        return runs
    return ([run for run in runs if any(run[0].setting.values())] or runs)[-1:]


def _course(case: Case, fault: Fault) -> Course:
    if fault.symptom == "varies":
        return "processes" if get_scenario(case.ordeal).needs_process else "repeats"
    by_symptom: dict[str, Course] = {
        "accepted": "raises",
        "toggle": "toggled",
        "overwritten": "held",
    }
    if fault.symptom in by_symptom:
        return by_symptom[fault.symptom]
    if case.invalid:
        return "raises"
    if case.ordeal == "held":
        return "interleaved"
    return "after" if (case.ordeal or "").startswith("after_") else "once"


def _tests(
    trial: Trial,
    call: Call,
    outcome: Outcome,
    findings: list[Finding],
    precision: Precision,
    is_lenient: bool,
) -> tuple[list[Test], dict[str, Array]]:
    reference, tests, data = trial.evaluation, list[Test](), dict[str, Array]()
    for finding in findings:
        name, symptom = _renamed(finding.tensor, trial), finding.symptom
        if symptom in _IN_BITS:
            tests.append(Test("bits", name))
        elif symptom == "storage":
            wanted = reference.op.sparse_results(reference.case).get(name, DENSE)
            tests.append(Test("storage", name, (wanted,)))
        elif symptom in ("side-effect", "out-of-bounds"):
            buffer = call.all_buffers[finding.tensor]
            data[f"fixed.{name}"] = fixed = np.ones(buffer.base.shape, bool)
            buffer.view(fixed)[...] = not buffer.is_state
            tests.append(Test("written", name))
        elif symptom in _IN_VALUES and name not in ("forward", "backward"):
            # A state with guard bands no longer fits the reference's buffer.
            got = (
                None
                if call.poison and outcome.state
                else parity.collect_answer(reference, outcome)[0].get(name)
            )
            arrays, overall = limits_of(trial, name, precision, got, is_lenient)
            data |= {f"{kind}.{name}": array for kind, array in arrays.items()}
            has_lens = (
                name.startswith(GRADIENT)
                and name.removeprefix(GRADIENT) in reference.op.gradient_projections
            )
            tests.append(Test("logits" if has_lens else "values", name, (reference.dtype(name),)))
            tests += [Test("overall", name, overall)] if overall and not has_lens else []
    return list(dict.fromkeys(tests)), data


def _renamed(tensor: str, trial: Trial) -> str:
    """A script names an upstream gradient after its output, and a call by its position."""
    kind, _, place = tensor.partition(".")
    is_upstream = kind == UPSTREAM and place.isdecimal()
    return f"{UPSTREAM}.{trial.evaluation.outputs[int(place)]}" if is_upstream else tensor


def _summary(failure: Result, findings: list[Finding], handle: BackendHandle) -> str:
    facts = [f"  {finding.tensor}: {_first_line(finding)}" for finding in findings[:4]]
    return "\n".join(
        [
            "It exits with 0 only if the fault is gone. Its data is in the .npz file beside it.",
            "",
            failure.id,
            *facts,
            f"Seen with {handle.description.facts}.",
        ]
    )


def _first_line(finding: Finding) -> str:
    return finding.text.partition("\n")[0].replace("±", "+/-")


def _stored(name: str, buffer: Buffer, has_strides: bool, least_bytes: int) -> dict[str, Array]:
    if buffer.entries:
        indices = zip(("rows", "columns"), buffer.entries.indices, strict=False)
        places = {f"{kind}.{name}": index.astype(np.int64) for kind, index in indices}
        return {name: _plain(buffer.view()[buffer.entries.indices]), **places}
    if not has_strides:
        return {name: _plain(buffer.view().flatten())}
    spare = max(-(-least_bytes // buffer.base.itemsize) - buffer.base.size, 0)
    return {name: np.pad(_plain(buffer.base), (0, spare))}


def _plain(array: Array) -> Array:
    """NumPy by itself has no bfloat16, and float32 holds it exactly."""
    return array.astype(np.float32) if get_dtype_name(array.dtype) == "bfloat16" else array
