"""Starts the backends and the workers of a search, and returns its verdict."""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import cast

from opcheck.core.errors import UsageError
from opcheck.core.files import finds
from opcheck.core.options import Options
from opcheck.runner.cards import select_card
from opcheck.runner.handles import BackendHandle, launch_backends, make_handles
from opcheck.runner.job import find_reason_to_decline
from opcheck.runner.plan import Item, Plan, make_plan
from opcheck.runner.settings import locate_in_project
from opcheck.runner.supervisor import exit_with_parent
from opcheck.runner.workers import count_workers, fit_workers
from opcheck.tools.explore.log import SearchLog
from opcheck.tools.explore.search import Search, Tally

MAX_SECONDS = 7 * 24 * 60 * 60
# Below this, a further worker takes as long to start as it would search.
_SECONDS_WORTH_WORKERS = 20
_STOP_SECONDS = 20


def run_search(options: Options, seconds: float) -> tuple[str, int]:
    """Search until the time is up or Ctrl-C. Return the verdict's line and the exit status."""
    if not 0 < seconds <= MAX_SECONDS:
        raise UsageError(f"--time must be over 0 and at most {MAX_SECONDS:,} seconds")
    file, workers = Path(options.finds or locate_in_project(finds.FILE_NAME)), str(options.workers)
    finds.require_writable(file)
    options = replace(options, finds=str(file) if file.exists() else None)
    plan = make_plan(options)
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
            _search_in_workers(options, items, seconds, count, log)
        elif items:
            Search(plan, handles, partial(log.add, 0)).run(items, seconds)
        is_complete = True
    return log.finish(is_complete)


def _is_offered(item: Item, plan: Plan, handles: Sequence[BackendHandle]) -> bool:
    """False if every backend declines the op's usual case in this dtype."""
    usual = plan.ops[item.op].space.make_case(*item, {})
    return not (usual and all(find_reason_to_decline(h.description, usual) for h in handles))


def _search_in_workers(
    options: Options, items: Sequence[Item], seconds: float, count: int, log: SearchLog
) -> None:
    """Share the items among `count` processes, each with backends of its own."""
    context, ops = multiprocessing.get_context("spawn"), list(dict.fromkeys(i.op for i in items))
    numbers: dict[Connection, int] = {}
    with ExitStack() as cleanup:
        for number in range(count):
            # An op stays with one worker where it can, which then knows all its finds.
            own = set(ops[number % len(ops) :: count])
            ours, theirs = context.Pipe(duplex=False)
            arguments = (options, [i for i in items if i.op in own], seconds, number, theirs)
            worker = context.Process(target=_work, args=(*arguments, os.getpid()))
            with theirs:
                worker.start()
            cleanup.callback(_stop, worker)
            numbers[cleanup.enter_context(ours)] = number
        while numbers:
            for connection in cast(list[Connection], wait(numbers)):
                try:
                    message = connection.recv()
                except EOFError:
                    message = "it died"
                number = numbers[connection]
                if isinstance(message, str):
                    del numbers[connection]
                    errors = {str(number): f"a worker ended early: {message}"} if message else {}
                    message = Tally(errors=errors)
                log.add(number, message)


def _stop(worker: BaseProcess) -> None:
    worker.terminate()
    worker.join(_STOP_SECONDS)
    worker.kill()


def _work(
    options: Options,
    items: list[Item],
    seconds: float,
    number: int,
    parent: Connection,
    parent_id: int,
) -> None:
    """Run one worker's search. Its last message is a text: empty, or the error that stopped it."""
    exit_with_parent(parent_id)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt, ConnectionError):
        error = ""
        with ExitStack() as cleanup:
            try:
                select_card(number)
                plan = make_plan(options)  # a plan cannot be pickled
                handles = make_handles(launch_backends(plan, cleanup), plan)
                Search(plan, handles, parent.send).run(items, seconds, number)
            except Exception:
                error = traceback.format_exc(-3)
            finally:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the backends must be stopped
        parent.send(error)
