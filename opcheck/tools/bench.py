"""Times workloads on backends. A kernel whose answer is not right gets no time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from opcheck.checks import parity
from opcheck.checks.trial import Trial, worst
from opcheck.core.dtypes import TESTABLE_FLOATS
from opcheck.core.errors import UsageError, require
from opcheck.core.result import Status, Verdict
from opcheck.core.tiling import Tiling
from opcheck.reference.ops import OPS
from opcheck.report.timings import Timing
from opcheck.runner.handles import BackendHandle
from opcheck.runner.job import Job
from opcheck.runner.plan import Plan
from opcheck.tools.workloads import WORKLOADS, Workload

MOST_MEBIBYTES = 2**14
_USUAL_DTYPES = ("float32", "float16")
_RIGHT = (Status.PASS, Status.IMPRECISE)


def selected(ops: Sequence[str], dtypes: Sequence[str]) -> list[tuple[Workload, str]]:
    """A sparse workload brings its dense twin."""
    for pattern in ops:
        if not any(fnmatchcase(workload.op, pattern) for workload in WORKLOADS):
            names = ", ".join(dict.fromkeys(workload.op for workload in WORKLOADS))
            raise UsageError(f"no workload has the op {pattern!r}. Choose from: {names}")
    named = [w for w in WORKLOADS if any(fnmatchcase(w.op, pattern) for pattern in ops or "*")]
    chosen = [w for w in WORKLOADS if w in named or any(w is other.dense for other in named)]
    kinds = [
        require("dtype", dtype, TESTABLE_FLOATS) for dtype in dict.fromkeys(dtypes or _USUAL_DTYPES)
    ]
    return [(workload, dtype) for dtype in kinds for workload in chosen]


def timings(
    workload: Workload, dtype: str, handles: Sequence[BackendHandle], plan: Plan, mebibytes: int
) -> Iterator[Timing]:
    trial = Trial(OPS[workload.op], workload.case(dtype), plan.seed)
    sizes = {name: buffer.base.nbytes for name, buffer in trial.evaluation.inputs.items()}
    tiling = workload.tiled(sizes, mebibytes * 2**20)
    for handle in handles:
        for kernel in handle.description.kernels(workload.op):
            job = Job("parity", trial, handle, kernel, plan.case_timeout)
            verdict, seconds = (job.declined, {}) if job.declined else _timed(trial, job, tiling)
            texts = [f"{finding.tensor}: {finding.text}" for finding in verdict.findings]
            yield Timing(
                op=workload.op,
                workload=workload.label,
                dtype=dtype,
                backend=handle.description.name,
                kernel=kernel,
                case=trial.case.id,
                repeats=tiling.counts[0],
                status=verdict.status,
                note=next(iter(texts), verdict.note),
                known=job.make_result(replace(verdict, diagnose=None)).known,
                seconds=seconds if verdict.status in _RIGHT else {},
                dense=(workload.dense.op, workload.dense.label) if workload.dense else None,
            )


def _timed(trial: Trial, job: Job, tiling: Tiling) -> tuple[Verdict, dict[str, float]]:
    """The gradient of an operand that all repeats share is judged in the small case alone."""
    call = trial.evaluation.call
    small = job.execute(call)
    if (verdict := parity.judged(trial, small)).status not in _RIGHT:
        return verdict, {}
    large = job.execute(replace(call, tiling=tiling, timed=True))
    shared = {name: g for name, g in small.gradients.items() if not tiling.find_tile(name)}
    ends = (replace(end, gradients=shared | end.gradients) for end in large.runs)
    verdict = worst([verdict, *(parity.judged(trial, end) for end in ends)])
    if verdict.status in _RIGHT and not large.timings:
        return Verdict(status=Status.UNSUPPORTED, note="the backend times nothing"), {}
    return verdict, large.timings
