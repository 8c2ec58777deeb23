"""Finds a few globs that match some cases and none of the others."""

import glob
import heapq
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import combinations

# A word that gives a size is matched with its commas, or `rows=1` would match `rows=17` too.
_SIZE = re.compile(r"\w+=[1-9]\d*")


def find_covering_globs(wanted: Collection[str], others: Collection[str]) -> list[str]:
    """Return globs that match all of `wanted` and none of `others`, by a greedy set cover.

    A case is the last part of an id: words joined by commas. Each glob is a word or a pair of words
    that several wanted cases share, or else a whole case.
    """
    cases = [*sorted(wanted), *sorted(set(others).difference(wanted))]
    # A set of cases is an integer with one bit for each.
    uncovered = (1 << len(wanted)) - 1
    forbidden = ((1 << len(cases)) - 1) ^ uncovered
    matches = _index_by_word(cases)
    chosen: list[str] = []
    for propose in (_propose_words, _propose_pairs):
        own = (cases[index] for index in _list_set_bits(uncovered))
        candidates = {
            pattern: bits
            for case in own
            for pattern, bits in propose(case, matches)
            if not bits & forbidden
        }
        # A case only ever leaves `uncovered`, so a count in the queue is an upper bound.
        queue = [(-(bits & uncovered).bit_count(), pattern) for pattern, bits in candidates.items()]
        heapq.heapify(queue)
        while queue and queue[0][0] < -1:
            bound, pattern = heapq.heappop(queue)
            if (count := (candidates[pattern] & uncovered).bit_count()) < -bound:
                heapq.heappush(queue, (-count, pattern))
                continue
            # The bits of a pair ignore the order of its words, so the glob itself decides.
            bits = sum(1 << i for i, case in enumerate(cases) if fnmatchcase(case, pattern))
            if bits & uncovered and not bits & forbidden:
                chosen.append(pattern)
                uncovered &= ~bits
    return sorted(chosen) + [glob.escape(cases[index]) for index in _list_set_bits(uncovered)]


def _list_set_bits(bits: int) -> list[int]:
    return [index for index, bit in enumerate(reversed(bin(bits))) if bit == "1"]


def _list_word_globs(case: str) -> list[str]:
    words = case.split(",")
    return [
        f"{'*,' * (index > 0)}{word}{',*' * (index < len(words) - 1)}"
        if _SIZE.fullmatch(word)
        else f"*{glob.escape(word)}*"
        for index, word in enumerate(words)
        if word
    ]


def _index_by_word(cases: Iterable[str]) -> dict[str, int]:
    """Return, for the glob of each word, the set of the cases that have the word."""
    matches: dict[str, int] = defaultdict(int)
    for index, case in enumerate(cases):
        for pattern in _list_word_globs(case):
            matches[pattern] |= 1 << index
    return matches


def _propose_words(case: str, matches: dict[str, int]) -> Iterator[tuple[str, int]]:
    return ((pattern, matches[pattern]) for pattern in _list_word_globs(case))


def _propose_pairs(case: str, matches: dict[str, int]) -> Iterator[tuple[str, int]]:
    for first, second in combinations(_list_word_globs(case), 2):
        # Neighbours share one comma.
        yield first + second.removeprefix("*").removeprefix(","), matches[first] & matches[second]
