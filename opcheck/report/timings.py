"""The table of the timings that `opcheck bench` took."""

from collections.abc import Sequence
from typing import NamedTuple

from opcheck.core.call import BOTH, FORWARD
from opcheck.core.files.timings import COPY, Timing, TimingsHeader
from opcheck.core.result import Status

_PASSES = {FORWARD: "forward", BOTH: "with backward"}


class Bench(NamedTuple):
    """One file of timings."""

    header: TimingsHeader
    timings: list[Timing]


def build_timings_table(
    timings: Sequence[Timing], backends: Sequence[str]
) -> list[tuple[str, ...]]:
    """Tabulate each backend's fastest right kernel, and its time over the first backend's."""
    groups: dict[tuple[str, str, str], list[Timing]] = {}
    copies: dict[str, float] = {}  # the best bandwidth of any backend, by dtype
    for timing in timings:
        groups.setdefault((timing.op, timing.workload, timing.dtype), []).append(timing)
        if timing.op == COPY and (seconds := timing.seconds.get(FORWARD, 0)) > 0:
            copies[timing.dtype] = max(copies.get(timing.dtype, 0), timing.traffic / seconds)

    def find_fastest(key: tuple[str, str, str], backend: str, part: str) -> Timing | None:
        own = [
            t for t in groups.get(key, ()) if t.backend == backend and t.seconds.get(part, 0) > 0
        ]
        return min(own, key=lambda timing: timing.seconds[part], default=None)

    def format_cell(key: tuple[str, str, str], backend: str, part: str) -> str:
        best = find_fastest(key, backend, part)
        if best is None:
            statuses = {timing.status for timing in groups[key] if timing.backend == backend}
            return next((status for status in Status if status in statuses), "not run")
        seconds = best.seconds[part]
        text = f"{seconds * 1000:.3f} ms" + (f" {best.kernel}" if best.kernel else "")
        if backend != backends[0] and (first := find_fastest(key, backends[0], part)):
            text += f", {seconds / first.seconds[part]:.2f}x"
        if best.dense and (dense := find_fastest((*best.dense, best.dtype), backend, part)):
            text += f", {seconds / dense.seconds[part]:.2f} of dense"
        if part == FORWARD and best.traffic and (copy := copies.get(best.dtype)):
            text += f", {best.traffic / seconds / copy:.0%} of a copy"
        return text

    return [("op", "workload", "dtype", "pass", *backends)] + [
        (*key, words, *(format_cell(key, backend, part) for backend in backends))
        for key, own in groups.items()
        for part, words in _PASSES.items()
        if part == FORWARD or any(part in timing.seconds for timing in own)
    ]
