"""Spreads workers over the GPUs of their machine."""

import os
import subprocess
import sys
from itertools import takewhile

from opcheck.backends import driver

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def take_a_card(worker: int) -> None:
    """The backends started from now on see it first, and the others after it."""
    cards = _visible()
    if len(cards) > 1:
        first = worker % len(cards)
        os.environ[_VISIBLE] = ",".join(cards[first:] + cards[:first])


def _visible() -> list[str]:
    """CUDA ignores the list from its first invalid name on."""
    if _VISIBLE not in os.environ:
        return list(map(str, range(_count() or 0)))
    names = (name.strip() for name in os.environ[_VISIBLE].split(","))
    cards = list(takewhile(lambda name: name and not name.startswith("-"), names))
    return cards[: _count()] if cards[1:] else cards


def _count() -> int | None:
    """Asked in another process, since one that has started the driver cannot fork."""
    if not driver.cuda_version():
        return None
    command = [sys.executable, "-I", "-S", driver.__file__]
    answer = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return int(answer) if answer.isdecimal() else None
