"""Runs jobs in a process each, since faulty kernels keep state and may crash."""

import os
import signal
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from time import monotonic
from typing import Any, TypeVar

T = TypeVar("T")

DIED, TOO_SLOW = "the process died", "the time ran out"
_MOST_SECONDS = 900
_PRELOADED = ["opcheck.api.checking", "benchmarks.kernels.faults", "torch._decomp"]


def each_apart(
    work: Callable[..., T],
    jobs: Iterable[tuple[Any, ...]],
    workers: int | None = None,
    preload: Iterable[str] = (),
) -> Iterator[T | str]:
    """The results in the jobs' order, or else DIED or TOO_SLOW.

    preload: further modules to import before the fork. Only those of a program's first call count.
    """
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    context = get_context("forkserver")
    context.set_forkserver_preload([*_PRELOADED, *preload])

    def apart(job: tuple[Any, ...]) -> T | str:
        start = monotonic()
        with ProcessPoolExecutor(1, context, _prepare) as process:
            try:
                return process.submit(work, *job).result()
            except BrokenProcessPool:
                return DIED if monotonic() - start < _MOST_SECONDS else TOO_SLOW

    with ThreadPoolExecutor(workers or len(os.sched_getaffinity(0))) as threads:
        yield from threads.map(apart, jobs)


def _prepare() -> None:
    warnings.simplefilter("ignore")
    signal.alarm(_MOST_SECONDS)
