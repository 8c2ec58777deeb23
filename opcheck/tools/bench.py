"""Times workloads on backends. A kernel whose answer is not right gets no time."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from pathlib import Path

from threadpoolctl import threadpool_limits

from opcheck.checks import parity
from opcheck.checks.trial import Trial
from opcheck.checks.verdicts import combine_verdicts
from opcheck.core.dtypes import TESTABLE_FLOATS
from opcheck.core.errors import UsageError, require
from opcheck.core.files.folder import TIMINGS_FILE, lock_folder, require_replaceable
from opcheck.core.files.timings import Timing, TimingsFile, TimingsHeader
from opcheck.core.result import Status, Verdict
from opcheck.core.tiling import Tiling
from opcheck.reference.ops import OPS
from opcheck.runner.child import Description
from opcheck.runner.handles import BackendHandle, start_backends
from opcheck.runner.job import Job
from opcheck.runner.plan import Plan
from opcheck.tools.low_bit_workloads import LOW_BIT_WORKLOADS
from opcheck.tools.workloads import FLOAT_WORKLOADS, Workload

WORKLOADS = [*FLOAT_WORKLOADS, *LOW_BIT_WORKLOADS]
MAX_MEBIBYTES = 2**14
_DEFAULT_DTYPES = ("float32", "float16")
_CORRECT = (Status.PASS, Status.IMPRECISE)


@dataclass
class BenchRun:
    backends: list[Description]
    path: Path
    timings: list[Timing] = field(default_factory=list)
    is_interrupted: bool = False


def run_bench(
    plan: Plan, ops: Sequence[str], dtypes: Sequence[str], mebibytes: int, folder: Path
) -> BenchRun:
    """Time the selected workloads, and write each timing into the folder as it comes."""
    if not 0 < mebibytes <= MAX_MEBIBYTES:
        raise UsageError(f"--size takes from 1 to {MAX_MEBIBYTES:,} MiB, not {mebibytes}")
    workloads = _select_workloads(ops, dtypes)
    require_replaceable(folder, [TIMINGS_FILE])
    # Idle BLAS threads would spin while a kernel is timed.
    with threadpool_limits(1, "blas"), start_backends(plan) as handles, lock_folder(folder):
        backends = {h.description.name: h.description.environment for h in handles}
        started = datetime.now(UTC).isoformat(timespec="seconds")
        header = TimingsHeader(started, plan.options.seed, mebibytes, backends)
        file = TimingsFile(folder, header)
        run = BenchRun([handle.description for handle in handles], file.path)
        try:
            for number, (workload, dtype) in enumerate(workloads, start=1):
                print(f"{number} of {len(workloads)}: {workload.op} in {dtype}", file=sys.stderr)
                for timing in list(_time_workload(workload, dtype, handles, plan, mebibytes)):
                    file.append(timing)
                    run.timings.append(timing)
        except KeyboardInterrupt:
            run.is_interrupted = True
    return run


def _select_workloads(ops: Sequence[str], dtypes: Sequence[str]) -> list[tuple[Workload, str]]:
    """List each workload that a glob matches, and those it is compared with, in each dtype."""
    for pattern in ops:
        if not any(fnmatchcase(workload.op, pattern) for workload in WORKLOADS):
            names = ", ".join(dict.fromkeys(workload.op for workload in WORKLOADS))
            raise UsageError(f"no workload has the op {pattern!r}. Choose from: {names}")
    named = [w for w in WORKLOADS if any(fnmatchcase(w.op, pattern) for pattern in ops or "*")]
    chosen = [w for w in WORKLOADS if w in named or any(o.is_compared_with(w) for o in named)]
    dtypes = [require("dtype", name, TESTABLE_FLOATS) for name in dtypes or _DEFAULT_DTYPES]
    return [(workload, dtype) for dtype in dict.fromkeys(dtypes) for workload in chosen]


def _time_workload(
    workload: Workload, dtype: str, handles: Sequence[BackendHandle], plan: Plan, mebibytes: int
) -> Iterator[Timing]:
    trial = Trial(OPS[workload.op], workload.make_case(dtype), plan.options.seed)
    tiling = workload.make_tiling(trial.case, mebibytes * 2**20)
    traffic = workload.traffic(trial.evaluation, tiling) if workload.traffic else 0
    for handle in handles:
        for kernel in handle.description.kernels(workload.op):
            job = Job("parity", trial, handle, kernel, plan.case_timeout)
            verdict, seconds = (
                (job.declined, {}) if job.declined else _judge_and_time(trial, job, tiling)
            )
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
                seconds=seconds if verdict.status in _CORRECT else {},
                dense=(workload.dense.op, workload.dense.label) if workload.dense else None,
                traffic=traffic * tiling.counts[0],
            )


def _judge_and_time(trial: Trial, job: Job, tiling: Tiling) -> tuple[Verdict, dict[str, float]]:
    """Judge the small case, and if it is right, time and judge it at full size."""
    call = trial.evaluation.call
    small = job.execute(call)
    if (verdict := parity.judge_outcome(trial, small)).status not in _CORRECT:
        return verdict, {}
    large = job.execute(replace(call, tiling=tiling, timed=True))
    # The gradient of an operand that all repeats share is judged in the small case alone.
    shared = {name: g for name, g in small.gradients.items() if not tiling.find_tile(name)}
    ends = (replace(end, gradients=shared | end.gradients) for end in large.all_runs)
    verdict = combine_verdicts([verdict, *(parity.judge_outcome(trial, end) for end in ends)])
    if verdict.status in _CORRECT and not large.timings:
        return Verdict(status=Status.UNSUPPORTED, note="the backend times nothing"), {}
    return verdict, large.timings
