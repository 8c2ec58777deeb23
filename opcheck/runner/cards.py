"""Spreads workers over the GPUs of their machine, and measures the free memory on those."""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile

from opcheck.backends import driver
from opcheck.backends.base import HOST, Backend
from opcheck.backends.driver import HEADROOM, CardMemory
from opcheck.core.gpus import VISIBLE, read_compute_capabilities
from opcheck.runner.process import BackendProcess, NoAnswer

# Hands the controller's choice to its workers: for each, the index of its card among the visible.
_ASSIGNED = "OPCHECK_WORKER_CARDS"


def assign_cards(places: Sequence[int]) -> None:
    """Set the card that each worker started from now on will take."""
    os.environ[_ASSIGNED] = ",".join(map(str, places))


def select_card(worker: int) -> None:
    """Make the worker's card the first that backends started from now on see."""
    cards = _list_visible_cards()
    if len(cards) > 1:
        assigned = [int(place) for place in os.environ.get(_ASSIGNED, "").split(",") if place]
        first = (assigned[worker % len(assigned)] if assigned else worker) % len(cards)
        os.environ[VISIBLE] = ",".join(cards[first:] + cards[:first])


def is_on_gpu(process: BackendProcess) -> bool:
    """Wait for a backend to load, and say whether it runs on a GPU."""
    return not process.refusal and process.description.card != HOST


def measure_cards(process: BackendProcess) -> dict[str, CardMemory]:
    """Return the memory of the cards that a backend sees. Empty on a CPU, or if nothing can tell.

    The backend's process is asked, since it has a context already.
    """
    with suppress(NoAnswer):
        if is_on_gpu(process):
            return process.ask(_measure_in_backend)
    return {}


def is_crowded(process: BackendProcess) -> bool:
    """True if one more process on the backend's card would take the room left to other workers."""
    cards = measure_cards(process)
    own = cards and cards.get(process.description.card, next(iter(cards.values())))
    return bool(own and own.free - own.context < HEADROOM)


def _measure_in_backend(backend: Backend) -> dict[str, CardMemory]:
    with suppress(NotImplementedError, RuntimeError):  # the card is not NVIDIA's
        return driver.measure_cards()
    free = getattr(backend, "measure_free_memory", lambda: None)()
    return {} if free is None else {backend.card(): CardMemory(free, driver.CONTEXT_BYTES)}


def _list_visible_cards() -> list[str]:
    """Return the names of the visible cards. CUDA ignores all from the first invalid name on."""
    if VISIBLE not in os.environ:
        return list(map(str, range(_count_cards() or 0)))
    names = (name.strip() for name in os.environ[VISIBLE].split(","))
    cards = list(takewhile(lambda name: name and not name.startswith("-"), names))
    return cards[: _count_cards()] if cards[1:] else cards


def _count_cards() -> int | None:
    capabilities = read_compute_capabilities()
    return None if capabilities is None else len(capabilities)
