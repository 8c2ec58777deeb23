"""Times a kernel by events on its device's stream."""

from collections.abc import Callable
from itertools import pairwise
from statistics import median
from typing import TypeVar

Event = TypeVar("Event")

_SECONDS, _LEAST_RUNS, _MOST_RUNS = 0.1, 3, 20


def measure_median_seconds(
    run: Callable[[], object], now: Callable[[], Event], between: Callable[[Event, Event], float]
) -> float:
    """Of runs that follow each other with no wait, so the host counts only where it is slower."""

    def each(count: int) -> list[float]:
        events = [now()]
        for _ in range(count):
            run()
            events.append(now())
        return [between(*pair) for pair in pairwise(events)]

    warm = max(each(2)[1], 1e-9)
    return median(each(min(max(int(_SECONDS / warm), _LEAST_RUNS), _MOST_RUNS)))
