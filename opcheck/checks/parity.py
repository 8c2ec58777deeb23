"""Do the outputs, gradients and updated state agree with the reference?"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from opcheck.cases.generate import CaseGenerator, generate_parity_cases
from opcheck.cases.space import Point
from opcheck.cases.sparsity import densify
from opcheck.cases.variations import changes_dtype
from opcheck.checks import lost_terms
from opcheck.checks.evidence import record_evidence
from opcheck.checks.trial import Trial, list_due_tensors
from opcheck.checks.verdicts import is_excused, judge_error
from opcheck.core.arrays import Array
from opcheck.core.call import ExecutionError, Executor, Outcome, Returned, Sparse
from opcheck.core.case import ORDINARY, UPSTREAM, Case
from opcheck.core.dtypes import (
    FLOAT_DTYPES,
    FORMATS,
    INTEGER_DTYPES,
    any_nonzero,
    get_dtype_name,
    round_to,
    to_float64,
)
from opcheck.core.grades import Grade, find_lowest
from opcheck.core.operand import DENSE
from opcheck.core.result import GRADIENT, SECOND_GRADIENT, TANGENT, Finding, Status, Verdict
from opcheck.core.spec import COMPARED
from opcheck.judge.grading import Effort
from opcheck.reference.definition import Op
from opcheck.reference.evaluation import Evaluation

# The hard values on which a textbook formula, or a statistic saved in 16 bits, loses the most.
_TELLING = ("offset", "broad", "wide", "tiny", "larger", "smaller")
_SMALL = 2**15


def list_cases(op: Op, dtype: str, level: str) -> list[Case]:
    cases = generate_parity_cases(op.space, op.spec.name, dtype, level)
    return list({x.id: x for x in cases + lost_terms.list_cases(op, dtype, level)}.values())


def list_points_around(generator: CaseGenerator, held: Point) -> Iterator[list[Point]]:
    """Yield by level, all with `held`: the usual case, every option value, and every pair."""
    options = generator.options
    yield [held, *(point | held for point in generator.option_cover[:2])]
    yield [generator.small_sizes | held, *generator.cover(options, "around", held)]
    yield generator.cover(options, "around", held, lambda a, b: True)


def run(trial: Trial, backend: Executor) -> Verdict:
    return judge_outcome(trial, backend.execute(trial.evaluation.call))


def run_with_evidence(trial: Trial, backend: Executor) -> Verdict:
    """Run the case, name the tensors that it judged, and grade them."""
    outcome = backend.execute(trial.evaluation.call)
    verdict = judge_outcome(trial, outcome, _choose_effort(trial.case))
    verdict = record_evidence(verdict, trial, outcome)
    grades: dict[str, Grade] = {}
    for name, grade in (verdict.grades or {}).items():
        # The items of a list are judged, and so graded, under the list's name.
        label = name if name in verdict.judged else name.rpartition(".")[0]
        if label in verdict.judged:
            grades[label] = find_lowest([grade, grades.get(label, grade)])
    return replace(verdict, grades=grades or None) if verdict.grades else verdict


def _choose_effort(case: Case) -> Effort | None:
    """Decide what a case's grades may cost.

    A block is a chain by design, and gets none. Nor does a call with one operand in a wider dtype,
    which a kernel may convert to the tested one.
    """
    if case.graph or case.dtype not in FLOAT_DTYPES or changes_dtype(case.variation):
        return None
    if case.device:
        return Effort.NONE
    words = [str(case.params[name]) for name in case.changed] if case.is_given else [case.values]
    is_telling = any(word.startswith(_TELLING) for word in words)
    is_telling = is_telling and sum(x.size for x in case.operands.values()) <= _SMALL
    is_usual = not (case.changed or case.layouts) and case.values == ORDINARY
    return Effort.FULL if is_usual or is_telling else Effort.IN_DOUBT


def judge_outcome(trial: Trial, outcome: Outcome, grading: Effort | None = None) -> Verdict:
    """Hold one run to the reference's budget."""
    error = outcome.error
    if error and is_excused(error, trial.case):
        is_plain = trial.case.is_given or trial.evaluation.op.space.is_refusable(trial.case.params)
        reason = "" if is_plain else "mixed dtypes: "
        error = replace(error, kind="unsupported", message=reason + error.message)
    if error and (error.stage == "forward" or error.kind == "crash"):
        return judge_error(error)

    answer, findings = collect_answer(trial, outcome)
    verdict = trial.judge.verdict(answer, outcome.precision, grading)
    failed = verdict.status is Status.FAIL
    if error and error.kind != "unsupported":
        findings += judge_error(error).findings
    if findings:
        findings += verdict.findings if failed else ()
        combined = Verdict(status=Status.FAIL, findings=tuple(findings), diagnose=verdict.diagnose)
    elif error and not failed:
        combined = judge_error(error)
    else:
        return verdict
    return replace(combined, unjudged=verdict.unjudged, grades=verdict.grades)


def judge_incomplete(trial: Trial, outcome: Outcome, names: Sequence[str] = ()) -> Verdict | None:
    """Return a verdict if the named runs, or the only run, stopped early or are missing.

    The runs of a kernel that has no backward pass count as complete.
    """
    runs = [outcome.runs[name] for name in names if name in outcome.runs]
    for run in runs or [outcome]:
        if run.error and (run.error.kind, run.error.stage) != ("unsupported", "backward"):
            return judge_outcome(trial, run)
    if len(runs) < len(names):
        text = f"the backend made {len(runs) or 1} of the {len(names)} runs that this case needs"
        return judge_error(ExecutionError("unsupported", text))
    return None


def collect_answer(trial: Trial, outcome: Outcome) -> tuple[dict[str, Array], list[Finding]]:
    """Return the tensors whose values can be judged, and findings on everything but values.

    A small case's tensors are converted to float64. The judge converts a large one's in pieces.
    """
    reference = trial.evaluation
    names = reference.outputs
    if len(outcome.outputs) != len(names):
        text = f"returned {len(outcome.outputs)} tensors, wanted {len(names)}: {', '.join(names)}"
        return {}, [Finding("forward", "missing", text)]
    answer, findings = {}, _find_side_effects(reference, outcome)
    sparse = reference.op.sparse_results(reference.case)
    for name, got in _collect_due(reference, outcome).items():
        shape, dtype = reference.shape(name), reference.dtype(name)
        if got is None:
            # Autograd engines give no gradient where it is zero by construction.
            exact = trial.judge.exact(name, outcome.precision)
            if any_nonzero(np.isfinite(exact) & (exact != 0)):
                text = "the kernel gives no gradient (a forward-only one needs gradients=False)"
                text = "this output gets no tangent" if name.startswith(TANGENT) else text
                findings.append(Finding(name, "missing", text))
            continue
        if got.shape != shape:
            findings.append(Finding(name, "shape", f"got shape {got.shape}, wanted {shape}"))
            continue
        storage, values = (
            (got.entries.storage, got.values) if isinstance(got, Sparse) else (DENSE, got)
        )
        # A gradient may come in any storage, unless the call asks for one.
        if storage != (wanted := sparse.get(name, DENSE if name in names else storage)):
            findings.append(Finding(name, "storage", f"got {storage} storage, wanted {wanted}"))
        is_wider = _is_wider_output(reference, name, get_dtype_name(values.dtype))
        if get_dtype_name(values.dtype) != dtype and not is_wider:
            findings.append(Finding(name, "dtype", f"got {values.dtype.name}, wanted {dtype}"))
        try:
            dense = densify(got) if isinstance(got, Sparse) else got
        except ValueError:
            findings.append(Finding(name, "storage", "its indices lie outside its shape"))
        else:
            # In the reference's type it overflows and underflows just where the budget expects.
            dense = round_to(dense, dtype) if is_wider and dtype in FLOAT_DTYPES else dense
            answer[name] = reference.project(name, dense if reference.device else to_float64(dense))
    return answer, findings


def _is_wider_output(reference: Evaluation, name: str, got: str) -> bool:
    """True if a kernel returns a type that holds every value of the user's reference's type."""
    wanted = reference.dtype(name)
    if got != wanted and changes_dtype(reference.case.variation):  # kernels promote as they like
        given = {operand.dtype for operand in reference.case.operands.values()}
        is_float_output = name in reference.outputs and wanted in FLOAT_DTYPES
        return is_float_output and got in {*given, "float32"} & {*FLOAT_DTYPES}
    if got == wanted or not reference.op.spec.name.startswith(COMPARED):
        return False
    is_of_one_kind = any({got, wanted} <= set(kind) for kind in (FLOAT_DTYPES, INTEGER_DTYPES))
    if not (is_of_one_kind and name in reference.outputs):
        return False
    if got in INTEGER_DTYPES:
        return np.can_cast(wanted, got)
    ours, theirs = FORMATS[got], FORMATS[wanted]
    return ours.unit < theirs.unit and ours.tiny <= theirs.tiny and ours.largest >= theirs.largest


def _collect_due(reference: Evaluation, outcome: Outcome) -> dict[str, Returned | None]:
    """Return each tensor that is due, or None where the backend left it out."""
    names = reference.outputs
    returned = {GRADIENT + name: gradient for name, gradient in outcome.gradients.items()}
    for key, gradient in outcome.second.items():
        name = key if isinstance(key, str) else f"{UPSTREAM}.{names[key]}"
        returned[SECOND_GRADIENT + name] = gradient
    returned |= {TANGENT + names[index]: t for index, t in outcome.tangents.items()}
    returned |= zip(names, outcome.outputs, strict=True)
    for name, buffer in reference.inputs.items():
        if buffer.is_state:
            returned[name] = buffer.view(outcome.state.get(name, buffer.base))
    shapes_fit = [y.shape for y in outcome.outputs] == list(map(reference.shape, names))
    due = list_due_tensors(reference, with_gradients=shapes_fit and not outcome.error)
    return {name: returned.get(name) for name in due}


def _find_side_effects(reference: Evaluation, outcome: Outcome) -> list[Finding]:
    findings = []
    for name, buffer in reference.inputs.items():
        if name in outcome.state and buffer.find_writes_outside(outcome.state[name]).size:
            findings.append(Finding(name, "side-effect", "memory between its elements was written"))
        if not buffer.requires_grad and outcome.gradients.get(name) is not None:
            findings.append(
                Finding(GRADIENT + name, "side-effect", "a frozen input got a gradient")
            )
    return findings
