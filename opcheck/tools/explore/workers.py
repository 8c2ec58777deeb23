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

from opcheck.runner.cards import select_card
from opcheck.runner.handles import launch_backends, make_handles
from opcheck.runner.plan import Item, Plan
from opcheck.runner.supervisor import exit_with_parent
from opcheck.tools.explore.search import Failure, Search, Tally

_STOP_SECONDS = 20


def search_in_workers(
    make_plan: Callable[[], Plan],
    items: Sequence[Item],
    seconds: float,
    count: int,
    report: Callable[[int, Failure | Tally], object],
) -> None:
    """Share the items among `count` workers, and report what each sends, with its number.

    make_plan: builds the plan in each worker, since a plan cannot be pickled.
    """
    context, ops = multiprocessing.get_context("spawn"), list(dict.fromkeys(i.op for i in items))
    numbers: dict[Connection, int] = {}
    with ExitStack() as cleanup:
        for number in range(count):
            # An op stays with one worker where it can, which then knows all its finds.
            own = set(ops[number % len(ops) :: count])
            ours, theirs = context.Pipe(duplex=False)
            arguments = (make_plan, [i for i in items if i.op in own], seconds, number, theirs)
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
                report(number, message)


def _stop(worker: BaseProcess) -> None:
    worker.terminate()
    worker.join(_STOP_SECONDS)
    worker.kill()


def _work(
    make_plan: Callable[[], Plan],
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
                plan = make_plan()
                handles = make_handles(launch_backends(plan, cleanup), plan)
                Search(plan, handles, parent.send).run(items, seconds, number)
            except Exception:
                error = traceback.format_exc(-3)
            finally:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the backends must be stopped
        parent.send(error)
