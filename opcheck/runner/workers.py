"""How many workers a run starts."""

import os
import sys
from collections.abc import Sequence

from opcheck.backends.driver import CardMemory
from opcheck.core import gpus
from opcheck.core.errors import UsageError
from opcheck.runner.cards import assign_cards, is_on_gpu, measure_cards
from opcheck.runner.plan import Plan
from opcheck.runner.pool import Pool

MAX_WORKERS = 256
# Each worker brings a copy of the backend's libraries and, on a GPU, a context.
_MAX_AUTO_WORKERS = 16
_ITEMS_WORTH_A_WORKER = 4
_MIB = 2**20
# What a process takes on a card beyond its context: libraries' kernels, workspaces and tensors.
# On Hopper it is about 640 MiB, since cuBLAS keeps 32 for each thread and stream.
WORKING_BYTES = 704 * _MIB
# For these a worker starts a secondary process of each backend, beside its primary one.
_CHECKS_WITH_SECONDARY_PROCESSES = {"determinism", "toggles"}


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def count_workers(text: str, items: int) -> int:
    """Return how many workers to start for this many items. text: what follows -n."""
    if text == "auto":
        return min(count_cores(), _MAX_AUTO_WORKERS, -(-items // _ITEMS_WORTH_A_WORKER))
    if not (text.isdecimal() and len(text) < 9 and int(text) <= MAX_WORKERS):
        raise UsageError(f"-n takes auto or a number from 0 to {MAX_WORKERS}, not {text!r}")
    return min(int(text), items)


def fit_workers(count: int, text: str, plan: Plan, pools: Sequence[Pool]) -> int:
    """Return how many of `count` workers the GPUs have room for, and give each its card.

    text: what follows -n. Only `auto` is lowered: a number that cannot fit is refused.
    pools: the controller's backends. Their memory is taken by the time that the cards are measured.
    """
    if not gpus.find_gpu():
        return count
    on_gpu = [pool.primary for pool in pools if is_on_gpu(pool.primary)]
    if not (on_gpu and (cards := measure_cards(on_gpu[0]))):
        return count
    names, memory = list(cards), list(cards.values())
    own = [names.index(card) if (card := p.description.card) in names else 0 for p in on_gpu]
    secondary = own if _CHECKS_WITH_SECONDARY_PROCESSES.intersection(plan.checks) else []
    places = _place_workers(count, own + secondary, memory, WORKING_BYTES if text == "auto" else 0)
    if count > 1 and len(places) < count:
        most = max(len(places), 1)
        room = f"{_describe_memory(memory)}, and a worker starts {len(own + secondary)}"
        if text != "auto":
            raise UsageError(f"-n {text} does not fit: {room}. Drop -n, or give at most {most}")
        print(f"opcheck: running {most} of {count} workers: {room}", file=sys.stderr)
        count = most
    # A single worker is the controller itself, whose primary processes are there already.
    if count <= 1 and not _has_room(secondary, memory, working=0):
        raise UsageError(
            f"there is no room for this run: {_describe_memory(memory)}, and the checks "
            f"determinism and toggles start {len(secondary)} more. End a program that uses the "
            f"GPU, choose another card with {gpus.VISIBLE}, or run fewer backends with -b or "
            "other checks with --check"
        )
    if len(cards) > 1:
        assign_cards(places)
    return count


def _place_workers(
    count: int, processes: list[int], cards: list[CardMemory], working: int
) -> list[int]:
    """Return the first card of each worker that fits, spread as evenly as the memory allows.

    processes: the card of each of a worker's processes, counted from its first.
    """
    places: list[int] = []
    taken: list[int] = []
    for _ in range(count):
        for first in sorted(range(len(cards)), key=places.count):
            wanted = taken + [(first + card) % len(cards) for card in processes]
            if _has_room(wanted, cards, working):
                places.append(first)
                taken = wanted
                break
    return places


def _has_room(processes: list[int], cards: list[CardMemory], working: int) -> bool:
    return all(
        processes.count(place) * (card.context + working) <= card.free
        for place, card in enumerate(cards)
    )


def _describe_memory(cards: list[CardMemory]) -> str:
    free = " and ".join(f"{card.free // _MIB:,}" for card in cards)
    owner = "the GPUs have" if cards[1:] else "the GPU has"
    return f"{owner} {free} MiB free, each process needs {cards[0].context // _MIB:,} MiB or more"
