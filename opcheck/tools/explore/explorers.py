"""Several searches side by side, each in a process with backends of its own."""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import cast

from threadpoolctl import threadpool_limits

from opcheck.runner.cards import select_card
from opcheck.runner.handles import BackendHandle, launch_backends, make_handles
from opcheck.runner.plan import Item, Plan
from opcheck.runner.supervisor import exit_with_parent
from opcheck.tools.explore.exploring import Explorer, Found, Tally

Report = Callable[[int, Found | Tally], object]
_GRACE = 20


def explore_here(
    plan: Plan,
    handles: Sequence[BackendHandle],
    items: Sequence[Item],
    seconds: float,
    report: Callable[[Found | Tally], object],
    stream: int = 0,
) -> None:
    with threadpool_limits(limits=1, user_api="blas"):
        Explorer(plan, handles, report).explore(items, seconds, stream)


def explore_in_workers(
    planner: Callable[[], Plan], items: Sequence[Item], seconds: float, count: int, report: Report
) -> None:
    """planner: unlike a plan, it can be pickled. report: gets the worker's number too."""
    context, ops = multiprocessing.get_context("spawn"), list(dict.fromkeys(i.op for i in items))
    numbers: dict[Connection, int] = {}
    with ExitStack() as cleanup:
        for number in range(count):
            # An op stays with one worker where it can, which then knows all its finds.
            own = set(ops[number % len(ops) :: count])
            ours, theirs = context.Pipe(duplex=False)
            arguments = (planner, [i for i in items if i.op in own], seconds, number, theirs)
            worker = context.Process(target=_work, args=(*arguments, os.getpid()))
            with theirs:
                worker.start()
            cleanup.callback(_end, worker)
            numbers[cleanup.enter_context(ours)] = number
        while numbers:
            for connection in cast(list[Connection], wait(numbers)):
                try:
                    news = connection.recv()
                except EOFError:
                    news = "it died"
                number = numbers[connection]
                if isinstance(news, str):
                    del numbers[connection]
                    errors = {str(number): f"a worker ended early: {news}"} if news else {}
                    news = Tally(errors=errors)
                report(number, news)


def _end(worker: BaseProcess) -> None:
    worker.terminate()
    worker.join(_GRACE)
    worker.kill()


def _work(
    planner: Callable[[], Plan],
    items: list[Item],
    seconds: float,
    number: int,
    parent: Connection,
    parent_id: int,
) -> None:
    """Its last message is the empty text, or what stopped it."""
    exit_with_parent(parent_id)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt, ConnectionError):
        ending = ""
        with ExitStack() as cleanup:
            try:
                select_card(number)
                plan = planner()
                handles = make_handles(launch_backends(plan, cleanup), plan)
                explore_here(plan, handles, items, seconds, parent.send, number)
            except Exception:
                ending = traceback.format_exc(-3)
            finally:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the backends must be stopped
        parent.send(ending)
