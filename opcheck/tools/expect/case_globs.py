"""Finds a few globs that match some cases and none of the others."""

import glob
import heapq
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import combinations

# Such a word is matched with its commas, or `rows=1` would match `rows=17` too.
_SIZE = re.compile(r"\w+=[1-9]\d*")


def cover(wanted: Collection[str], others: Collection[str]) -> list[str]:
    """Return globs that match all of `wanted` and none of `others`: the last parts of ids.

    Each is a setting or a pair of settings that several wanted cases share, or else a whole id.
    """
    cases = [*sorted(wanted), *sorted(set(others).difference(wanted))]
    # A set of cases is an integer with one bit for each.
    left = (1 << len(wanted)) - 1
    forbidden = ((1 << len(cases)) - 1) ^ left
    matches = _match_words(cases)
    chosen: list[str] = []
    for find_candidates in (_single_words, _pairs_of_words):
        own = (cases[index] for index in _members(left))
        candidates = {
            pattern: bits
            for case in own
            for pattern, bits in find_candidates(case, matches)
            if not bits & forbidden
        }
        # A case only ever leaves `left`, so a count in the queue is an upper bound.
        queue = [(-(bits & left).bit_count(), pattern) for pattern, bits in candidates.items()]
        heapq.heapify(queue)
        while queue and queue[0][0] < -1:
            bound, pattern = heapq.heappop(queue)
            if (count := (candidates[pattern] & left).bit_count()) < -bound:
                heapq.heappush(queue, (-count, pattern))
                continue
            # The bits of a pair ignore the order of its words, so the glob itself decides.
            bits = sum(1 << i for i, case in enumerate(cases) if fnmatchcase(case, pattern))
            if bits & left and not bits & forbidden:
                chosen.append(pattern)
                left &= ~bits
    return sorted(chosen) + [glob.escape(cases[index]) for index in _members(left)]


def _members(bits: int) -> list[int]:
    return [index for index, bit in enumerate(reversed(bin(bits))) if bit == "1"]


def _word_globs(case: str) -> list[str]:
    words = case.split(",")
    return [
        f"{'*,' * (index > 0)}{word}{',*' * (index < len(words) - 1)}"
        if _SIZE.fullmatch(word)
        else f"*{glob.escape(word)}*"
        for index, word in enumerate(words)
        if word
    ]


def _match_words(cases: Iterable[str]) -> dict[str, int]:
    matches: dict[str, int] = defaultdict(int)
    for index, case in enumerate(cases):
        for pattern in _word_globs(case):
            matches[pattern] |= 1 << index
    return matches


def _single_words(case: str, matches: dict[str, int]) -> Iterator[tuple[str, int]]:
    return ((pattern, matches[pattern]) for pattern in _word_globs(case))


def _pairs_of_words(case: str, matches: dict[str, int]) -> Iterator[tuple[str, int]]:
    for first, second in combinations(_word_globs(case), 2):
        # Neighbours share one comma.
        yield first + second.removeprefix("*").removeprefix(","), matches[first] & matches[second]
