"""How many workers a run starts."""

import os
import sys

from opcheck.errors import UsageError

MAX_WORKERS = 256
# Each worker brings a copy of the backend's libraries and, on a GPU, a context.
_MOST_AUTO_WORKERS = 16
_ITEMS_WORTH_A_WORKER = 4


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def worker_count(text: str, items: int) -> int:
    if text == "auto":
        return min(cores(), _MOST_AUTO_WORKERS, -(-items // _ITEMS_WORTH_A_WORKER))
    if not (text.isdecimal() and len(text) < 9 and int(text) <= MAX_WORKERS):
        raise UsageError(f"-n takes auto or a number from 0 to {MAX_WORKERS}, not {text!r}")
    return min(int(text), items)
