"""Spreads workers over the GPUs of their machine."""

import os
from itertools import takewhile

from opcheck.gpus import VISIBLE, compute_capabilities


def take_a_card(worker: int) -> None:
    """The backends started from now on see it first, and the others after it."""
    cards = _visible()
    if len(cards) > 1:
        first = worker % len(cards)
        os.environ[VISIBLE] = ",".join(cards[first:] + cards[:first])


def _visible() -> list[str]:
    """CUDA ignores the list from its first invalid name on."""
    if VISIBLE not in os.environ:
        return list(map(str, range(_count() or 0)))
    names = (name.strip() for name in os.environ[VISIBLE].split(","))
    cards = list(takewhile(lambda name: name and not name.startswith("-"), names))
    return cards[: _count()] if cards[1:] else cards


def _count() -> int | None:
    capabilities = compute_capabilities()
    return None if capabilities is None else len(capabilities)
