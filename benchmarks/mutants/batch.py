"""Draws a seed's mutants, evenly over the rules and the files."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from multiprocessing import get_context
from typing import TypeVar

from benchmarks.mutants.record import Mutant
from benchmarks.mutants.subject import Site, Subject

T = TypeVar("T")
# A batch takes at most one in so many of a rule's edits, which leaves fresh ones for other seeds.
_SPARING = 4


def find_sites(subject: Subject, workers: int) -> list[Site]:
    """Survey in child processes, since one that has run a backward pass must not fork."""
    hosts = list(subject.list_hosts())
    with get_context("fork").Pool(workers, _adopt, (subject,)) as pool:
        return list(subject.list_sites(dict(zip(hosts, pool.map(_survey, hosts, 1), strict=True))))


def _adopt(subject: Subject) -> None:
    global _subject
    _subject = subject


_subject: Subject


def _survey(host: str) -> object:
    return _subject.survey(host)


def draw_batch(sites: Iterable[Site], source: str, seed: int) -> Iterator[Mutant]:
    """The rules take turns, and within each the files do. Any first few are thus a fair sample."""
    chance = random.Random(f"{source} {seed}")
    decks: dict[str, dict[str, list[Site]]] = defaultdict(lambda: defaultdict(list))
    for site in sites:
        decks[site.edit.rule][site.edit.file].append(site)

    def deal(files: dict[str, list[Site]]) -> list[Site]:
        # Rounding at random lets a file with one edit take part in some batches, and not in all.
        piles = [
            chance.sample(own, (len(own) + chance.randrange(_SPARING)) // _SPARING)
            for own in files.values()
        ]
        return _take_turns(chance.sample(piles, len(piles)))

    for number, site in enumerate(_take_turns([deal(decks[rule]) for rule in sorted(decks)])):
        yield Mutant(seed, source, number, site.edit, *chance.choice(site.hosts))


def _take_turns(piles: list[list[T]]) -> list[T]:
    return [item for turn in zip_longest(*piles) for item in turn if item is not None]
