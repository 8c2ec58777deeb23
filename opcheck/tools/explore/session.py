"""Starts the backends and the workers of a search, and returns its verdict."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from opcheck.core.errors import UsageError
from opcheck.core.files import finds
from opcheck.core.options import Options
from opcheck.runner.handles import BackendHandle, launch_backends, make_handles
from opcheck.runner.job import find_reason_to_decline
from opcheck.runner.plan import Item, Plan, make_plan
from opcheck.runner.settings import locate_in_project
from opcheck.runner.workers import count_workers, fit_workers
from opcheck.tools.explore.log import SearchLog
from opcheck.tools.explore.search import Search
from opcheck.tools.explore.workers import search_in_workers

MAX_SECONDS = 7 * 24 * 60 * 60
# Below this, a further worker takes as long to start as it would search.
_SECONDS_WORTH_WORKERS = 20


def run_search(options: Options, seconds: float) -> tuple[str, int]:
    """Search until the time is up or Ctrl-C. Return the verdict's line and the exit status."""
    if not 0 < seconds <= MAX_SECONDS:
        raise UsageError(f"--time must be over 0 and at most {MAX_SECONDS:,} seconds")
    file, workers = Path(options.finds or locate_in_project(finds.FILE_NAME)), str(options.workers)
    finds.require_writable(file)
    plan = _make_plan(options, file)
    count_workers(workers, 1)  # a bad one is refused before the backends load
    log, is_complete = SearchLog(plan, file), False
    with suppress(KeyboardInterrupt), ExitStack() as cleanup:
        pools = launch_backends(plan, cleanup)
        handles = make_handles(pools, plan)
        items = [item for item in plan.items if _is_offered(item, plan, handles)]
        log.begin([handle.description for handle in handles], items)
        is_brief = workers == "auto" and seconds < _SECONDS_WORTH_WORKERS
        count = 1 if is_brief else count_workers(workers, len(items))
        if (count := fit_workers(count, workers, plan, pools)) > 1:
            cleanup.close()
            options = replace(options, backends=[pool.primary.source for pool in pools])
            search_in_workers(partial(_make_plan, options, file), items, seconds, count, log.add)
        elif items:
            Search(plan, handles, partial(log.add, 0)).run(items, seconds)
        is_complete = True
    return log.finish(is_complete)


def _make_plan(options: Options, finds_file: Path) -> Plan:
    return make_plan(replace(options, finds=str(finds_file) if finds_file.exists() else None))


def _is_offered(item: Item, plan: Plan, handles: Sequence[BackendHandle]) -> bool:
    """False if every backend declines the op's usual case in this dtype."""
    usual = plan.ops[item.op].space.make_case(*item, {})
    return not (usual and all(find_reason_to_decline(h.description, usual) for h in handles))
