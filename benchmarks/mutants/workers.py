"""Forks the processes that score mutants, and takes a mutant up again where it killed one."""

import faulthandler
import os
import resource
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing import get_context
from multiprocessing.connection import Connection, wait
from time import monotonic
from typing import Any

from benchmarks.mutants.record import HANGS, Mutant
from benchmarks.mutants.scoring import CRASHES, Scorer
from benchmarks.mutants.subject import Subject

# A mutant that has killed so many processes in one step is left unfinished.
_MOST_DEATHS = 3
_MOST_BYTES = 12 * 2**30


@dataclass
class _Worker:
    process: Any
    pipe: Connection
    mutant: Mutant


def score_all(
    subject: Subject,
    take_next: Callable[[], Mutant | None],
    workers: int,
    deadline: float = float("inf"),
) -> Iterator[Mutant]:
    """Yield each mutant as it begins, after each judge, and as it stands at the deadline.

    On a GPU a process is used until it dies, since a context is slow to start. Elsewhere each
    mutant has its own, since it may have spoilt the heap.
    """
    busy: dict[Any, _Worker] = {}

    def start(mutant: Mutant) -> None:
        ours, theirs = get_context("fork").Pipe()
        arguments = (subject, theirs, ours)
        process = get_context("fork").Process(target=_serve, args=arguments, daemon=True)
        process.start()
        theirs.close()
        ours.send(mutant)
        busy[ours] = _Worker(process, ours, mutant)

    try:
        while monotonic() < deadline:
            while len(busy) < workers and (mutant := take_next()):
                start(mutant)
                yield mutant
            if not busy:
                return
            for pipe in wait(list(busy), min(max(deadline - monotonic(), 0), 60)):
                worker = busy[pipe]
                try:
                    message = worker.pipe.recv()
                except (EOFError, ConnectionError):
                    del busy[pipe]
                    worker.process.join()
                    is_hung = -worker.process.exitcode in (signal.SIGALRM, signal.SIGPROF)
                    worker.mutant.deaths.append(HANGS if is_hung else CRASHES)
                    if len(worker.mutant.deaths) < _MOST_DEATHS:
                        start(worker.mutant)
                    continue
                if isinstance(message, str):
                    print(f"{worker.mutant.name} is left unfinished:\n{message}", file=sys.stderr)
                    busy.pop(pipe).process.kill()
                    continue
                before, worker.mutant = worker.mutant, message
                if (before.verdict, len(before.caught)) != (message.verdict, len(message.caught)):
                    yield message
                if not message.is_finished:
                    continue
                if subject.on_gpu and (mutant := take_next()):
                    worker.mutant = mutant
                    worker.pipe.send(mutant)
                    yield mutant
                else:
                    busy.pop(pipe).process.kill()
        yield from (worker.mutant for worker in busy.values())
    finally:
        for worker in busy.values():
            worker.process.kill()


def _serve(subject: Subject, pipe: Connection, parents_end: Connection) -> None:
    parents_end.close()  # so that this process ends if its parent is killed
    faulthandler.disable()
    for number in (signal.SIGALRM, signal.SIGPROF):
        signal.signal(number, signal.SIG_DFL)
    if not subject.on_gpu:  # CUDA reserves far more addresses than it uses
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a mutant's last words
    try:
        while True:
            mutant = pipe.recv()
            Scorer(subject, mutant, pipe.send).finish()
            pipe.send(mutant)
    except Exception:
        pipe.send(traceback.format_exc())
