"""`opcheck bench`."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

from threadpoolctl import threadpool_limits

from opcheck.cli.listing import print_rows
from opcheck.core.errors import UsageError
from opcheck.core.result import Status
from opcheck.report.folder import lock_folder, require_replaceable
from opcheck.report.summary import CLEAN, INCOMPLETE, WRONG
from opcheck.report.timings import TIMINGS_FILE, Timing, TimingsFile, table
from opcheck.runner.handles import launch_backends, make_handles
from opcheck.runner.plan import Plan
from opcheck.tools.bench import MOST_MEBIBYTES, selected, timings


def run_bench(
    plan: Plan, ops: Sequence[str], dtypes: Sequence[str], mebibytes: int, folder: Path
) -> int:
    if not 0 < mebibytes <= MOST_MEBIBYTES:
        raise UsageError(f"--size takes from 1 to {MOST_MEBIBYTES:,} MiB, not {mebibytes}")
    workloads, status = selected(ops, dtypes), CLEAN
    found: list[Timing] = []
    require_replaceable(folder, [TIMINGS_FILE])
    with ExitStack() as cleanup:
        # Idle BLAS threads would spin while a kernel is timed.
        cleanup.enter_context(threadpool_limits(1, "blas"))
        handles = make_handles(launch_backends(plan, cleanup), plan)
        backends = {s.description.name: s.description.environment for s in handles}
        started = datetime.now(UTC).isoformat(timespec="seconds")
        header = {"started": started, "seed": plan.seed, "size": mebibytes, "backends": backends}
        cleanup.enter_context(lock_folder(folder))
        file = TimingsFile(folder, header)
        try:
            for number, (workload, dtype) in enumerate(workloads, start=1):
                print(f"{number} of {len(workloads)}: {workload.op} in {dtype}", file=sys.stderr)
                for timing in list(timings(workload, dtype, handles, plan, mebibytes)):
                    file.append(timing)
                    found.append(timing)
        except KeyboardInterrupt:
            status = INCOMPLETE
    for handle in handles:
        print(f"{handle.description.name}: {handle.description.facts}")
    print_rows(table(found, list(backends)))
    wrong = [timing for timing in found if timing.status in (Status.FAIL, Status.CRASH)]
    for timing in wrong:
        kernel = f"/{timing.kernel}" if timing.kernel else ""
        print(f"not timed, since it is wrong: {timing.backend}{kernel} {timing.case}")
        print(f"  known issue: {timing.known}" if timing.known else f"  {timing.note}")
    print(f"timings: {file.path}")
    if not (is_timed := any(timing.seconds for timing in found)):
        print("nothing was timed")
    return status or (CLEAN if is_timed and all(timing.known for timing in wrong) else WRONG)
