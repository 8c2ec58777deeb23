"""The timings of `opcheck bench`: their file, and their table."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from opcheck.call import BOTH, FORWARD
from opcheck.errors import UsageError
from opcheck.result import Status

FORMAT = 1
TIMINGS_FILE = "bench.jsonl"
_PASSES = {FORWARD: "forward", BOTH: "with backward"}


@dataclass(frozen=True, kw_only=True)
class Timing:
    """case: the small one, of which `repeats` were timed. dense: its twin's op and workload."""

    op: str
    workload: str
    dtype: str
    backend: str
    kernel: str | None
    case: str
    repeats: int
    status: Status
    note: str | None
    known: str | None
    seconds: Mapping[str, float]
    dense: tuple[str, str] | None


class TimingsFile:
    """A header line, then one line for each timing, written as they come."""

    def __init__(self, folder: Path, header: Mapping[str, Any]) -> None:
        self.path = folder / TIMINGS_FILE
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.path.write_text(json.dumps({"format": FORMAT, **header}) + "\n")
        except OSError as error:
            message = f"cannot write timings to {folder}: {error.strerror}. Choose another folder"
            raise UsageError(message) from None

    def append(self, timing: Timing) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps({k: v for k, v in asdict(timing).items() if v}) + "\n")


def table(timings: Sequence[Timing], backends: Sequence[str]) -> list[tuple[str, ...]]:
    """Each backend's fastest right kernel, and its time over that of the first backend."""
    groups: dict[tuple[str, str, str], list[Timing]] = {}
    for timing in timings:
        groups.setdefault((timing.op, timing.workload, timing.dtype), []).append(timing)

    def fastest(key: tuple[str, str, str], backend: str, part: str) -> Timing | None:
        own = [t for t in groups.get(key, ()) if t.backend == backend and part in t.seconds]
        return min(own, key=lambda timing: timing.seconds[part], default=None)

    def cell(key: tuple[str, str, str], backend: str, part: str) -> str:
        best = fastest(key, backend, part)
        if best is None:
            statuses = {timing.status for timing in groups[key] if timing.backend == backend}
            return next(status for status in Status if status in statuses)
        seconds = best.seconds[part]
        text = f"{seconds * 1000:.3f} ms" + (f" {best.kernel}" if best.kernel else "")
        if backend != backends[0] and (first := fastest(key, backends[0], part)):
            text += f", {seconds / first.seconds[part]:.2f}x"
        if best.dense and (dense := fastest((*best.dense, best.dtype), backend, part)):
            text += f", {seconds / dense.seconds[part]:.2f} of dense"
        return text

    return [("op", "workload", "dtype", "pass", *backends)] + [
        (*key, words, *(cell(key, backend, part) for backend in backends))
        for key, own in groups.items()
        for part, words in _PASSES.items()
        if part == FORWARD or any(part in timing.seconds for timing in own)
    ]
