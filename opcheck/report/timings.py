"""The timings of `opcheck bench`: their file, and their table."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from opcheck.core.call import BOTH, FORWARD
from opcheck.core.errors import UsageError
from opcheck.core.result import Status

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
    kernel: str | None = None
    case: str
    repeats: int = 0
    status: Status
    note: str | None = None
    known: str | None = None
    seconds: Mapping[str, float] = field(default_factory=dict)
    dense: tuple[str, str] | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Timing":
        seconds = {part: time for part, time in fields.get("seconds", {}).items() if time > 0}
        dense = tuple(fields["dense"]) if len(fields.get("dense", ())) == 2 else None
        typed: dict[str, Any] = {
            "status": Status(fields["status"]),
            "seconds": seconds,
            "dense": dense,
        }
        return cls(**fields | typed)


class Bench(NamedTuple):
    """One file of timings."""

    header: Mapping[str, Any]
    timings: Sequence[Timing]


class TimingsFile:
    """A header line, then one line for each timing, written as they come."""

    def __init__(self, folder: Path, header: Mapping[str, Any]) -> None:
        self.path = folder / TIMINGS_FILE
        try:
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
            return next((status for status in Status if status in statuses), "not run")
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
