"""Covering arrays: few rows in which every value, or every wanted pair of values, occurs."""

import random
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import Any

Row = dict[str, Any]
Choice = tuple[str, Any]

_GREEDY_TRIES = 3
_TRIES = 12


def build_cover(
    factors: Mapping[str, Sequence[Any]],
    select_effective: Callable[[Row], Row | None],
    key: str,
    crosses: Callable[[str, str], bool] | None = None,
) -> list[Row]:
    """Greedily build rows until every value has occurred, and every pair of factors that `crosses`.

    `select_effective` returns the part of a row that takes effect, or None for an invalid row.
    Ready-made generators know only invalid rows, and would count a layout on an absent operand.
    """
    rng, rows = random.Random(key), []
    choices = [(name, value) for name, values in factors.items() for value in values]

    def shuffle(items: Sequence[Any]) -> list[Any]:
        return sorted(items, key=lambda _: rng.random())

    def build_row(fixed: Sequence[Choice], gain: Callable[[Choice, Row], int]) -> Row | None:
        for tries in range(_TRIES):
            row = dict(fixed)
            for name in shuffle([name for name in factors if name not in row]):
                # The greedy choice may be the invalid one, so later tries are random or plain.
                if tries < _GREEDY_TRIES:
                    row[name] = max(shuffle(factors[name]), key=lambda v: gain((name, v), row))
                elif tries % 2 and rng.random() < 0.8:
                    row[name] = factors[name][0]
                else:
                    row[name] = rng.choice(factors[name])
            taken = select_effective(row)
            if taken is not None and all(choice in taken.items() for choice in fixed):
                return taken
        return None

    unseen = set(choices)
    for choice in choices:
        if choice in unseen and (row := build_row([choice], lambda s, _: s in unseen)) is not None:
            rows.append(row)
            unseen.difference_update(row.items())
    if crosses is None:
        return rows

    possible = [choice for choice in choices if choice not in unseen]
    unmet = {a: {b for b in possible if a[0] != b[0] and crosses(a[0], b[0])} for a in possible}

    def mark_pairs(row: Row) -> None:
        for choice in row.items():
            unmet.get(choice, set()).difference_update(row.items())

    def count_new_pairs(choice: Choice, row: Row) -> int:
        return len(unmet[choice].intersection(row.items())) if choice in unmet else -1

    for row in rows:
        mark_pairs(row)
    for a, b in combinations(possible, 2):
        if b in unmet[a] and (row := build_row([a, b], count_new_pairs)) is not None:
            rows.append(row)
            mark_pairs(row)
    return rows
