"""Writes the timings file of `opcheck bench`: a header line, and then a line for each timing."""

import json
from collections.abc import Mapping
from pathlib import Path

import msgspec

from opcheck.core.files.folder import TIMINGS_FILE, writing_to
from opcheck.core.files.header import Stored
from opcheck.core.result import Status
from opcheck.core.validation import Count, Finite

FORMAT = 1
# The op whose bandwidth the other memory-bound workloads are held against.
COPY = "clone"


class TimingsHeader(Stored):
    started: str
    seed: Count
    size: Count  # of the inputs, in MiB
    backends: Mapping[str, Mapping[str, str]]  # each one's environment


class Timing(Stored, kw_only=True, omit_defaults=True):
    """How long one kernel took for one workload. A wrong kernel has no `seconds`.

    op, workload, dtype, backend, kernel: what was timed.
    case, repeats: a small case, and how many copies of it were timed as one call.
    status, note, known: as in a result.
    seconds: the time of the `forward` pass, and of `both` passes.
    dense: the op and the workload of a sparse workload's dense twin.
    traffic: if it is memory-bound, the bytes that the forward pass must read and write.
    """

    op: str
    workload: str = ""
    dtype: str
    backend: str
    kernel: str | None = None
    case: str
    repeats: Count = 0
    status: Status
    note: str | None = None
    known: str | None = None
    seconds: Mapping[str, Finite] = {}
    dense: tuple[str, str] | None = None
    traffic: Count = 0


class TimingsFile:
    def __init__(self, folder: Path, header: TimingsHeader) -> None:
        self.path = folder / TIMINGS_FILE
        fields = {"format": FORMAT, **msgspec.structs.asdict(header)}
        with writing_to(folder, "timings"):
            self.path.write_text(json.dumps(fields) + "\n")

    def append(self, timing: Timing) -> None:
        with self.path.open("a") as file:
            # A time may be a NumPy float, which msgspec does not know.
            file.write(json.dumps(msgspec.to_builtins(timing, enc_hook=float)) + "\n")
