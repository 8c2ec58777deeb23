"""Labels, counts and lists of results, in the words that every way in prints."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from opcheck.core.result import Result

T = TypeVar("T")

KNOWN = "known"
# The worst first. A failure that a known issue covers counts as known, not under its status.
LABELS = ("crash", "fail", KNOWN, "imprecise", "pass", "inconclusive", "unsupported")


def get_label(result: Result) -> str:
    return KNOWN if result.known else result.status


def count_labels(results: Iterable[Result]) -> dict[str, int]:
    counts = Counter(map(get_label, results))
    return {label: counts[label] for label in LABELS if counts[label]}


def format_counts(results: Iterable[Result]) -> str:
    """Count results by label, as in "2 fail, 1,024 pass"."""
    return format_label_counts(count_labels(results))


def format_label_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {label}" for label, count in counts.items()) or "no results"


def sort_worst_first(results: Iterable[Result]) -> list[Result]:
    """Sort by label, with parity first as the plainest. The page's script does the same."""
    return sorted(
        results,
        key=lambda r: (LABELS.index(get_label(r)), r.check != "parity", -(r.budget_used or 0)),
    )


def interleave(items: Sequence[T], key: Callable[[T], Hashable]) -> list[T]:
    """Reorder items so that the first of every key comes before the second of any."""
    turns: dict[Hashable, Iterator[int]] = defaultdict(itertools.count)
    return sorted(items, key=lambda item: next(turns[key(item)]))
