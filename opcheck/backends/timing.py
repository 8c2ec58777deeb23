"""Times a kernel by events on its device's stream, or by the host's clock."""

from collections.abc import Callable
from itertools import pairwise
from statistics import median
from time import perf_counter
from typing import TypeVar

Event = TypeVar("Event")

_TARGET_SECONDS, _LEAST_RUNS, _MOST_RUNS = 0.1, 3, 20


def measure_median_seconds(
    work: Callable[[], object],
    record_event: Callable[[], Event],
    seconds_between: Callable[[Event, Event], float],
) -> float:
    """Time runs that follow each other with no wait, so the host counts only where it is slower."""

    def time_runs(count: int) -> list[float]:
        events = [record_event()]
        for _ in range(count):
            work()
            events.append(record_event())
        return [seconds_between(*pair) for pair in pairwise(events)]

    warm = max(time_runs(2)[1], 1e-9)
    return median(time_runs(min(max(int(_TARGET_SECONDS / warm), _LEAST_RUNS), _MOST_RUNS)))


def measure_host_seconds(work: Callable[[], object]) -> float:
    """Time work that is done by the time it returns."""
    return measure_median_seconds(work, perf_counter, lambda start, end: end - start)
