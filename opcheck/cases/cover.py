"""Small sets of rows in which every value, or every pair of values, occurs."""

import random
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import Any

Row = dict[str, Any]
Setting = tuple[str, Any]

_ATTEMPTS = 24


def cover(
    factors: Mapping[str, Sequence[Any]],
    effective: Callable[[Row], Row | None],
    key: str,
    pairwise: bool,
) -> list[Row]:
    """Greedily build rows until all values (or pairs) that can take effect have occurred.

    `effective` gives the settings of a row that take effect, or None for an invalid row.
    Ready-made generators know only invalid rows, and would count a layout on an absent operand.
    """
    rng = random.Random(key)
    settings = [(name, value) for name, values in factors.items() for value in values]
    rows: list[Row] = []

    def attempt(fixed: Sequence[Setting], gain: Callable[[Setting, Row], int]) -> Row | None:
        for tries in range(_ATTEMPTS):
            row = dict(fixed)
            for name in rng.sample(list(factors), len(factors)):
                if name not in row:
                    values = rng.sample(list(factors[name]), len(factors[name]))
                    # The greedy choice may be the invalid one, so later tries are random.
                    greedy = tries < 2
                    row[name] = max(values, key=lambda v: gain((name, v), row) if greedy else 0)
            taken = effective(row)
            if taken is not None and all(setting in taken.items() for setting in fixed):
                return taken
        return None

    unseen = set(settings)
    for setting in settings:
        if setting in unseen and (row := attempt([setting], lambda s, _: s in unseen)) is not None:
            rows.append(row)
            unseen -= set(row.items())
    if not pairwise:
        return rows

    possible = [setting for setting in settings if setting not in unseen]
    unmet = {a: {b for b in possible if b[0] != a[0]} for a in possible}

    def meet(row: Row) -> None:
        for setting in row.items():
            unmet.get(setting, set()).difference_update(row.items())

    def new_pairs(setting: Setting, row: Row) -> int:
        return len(unmet[setting].intersection(row.items())) if setting in unmet else -1

    for row in rows:
        meet(row)
    for a, b in combinations(possible, 2):
        if b in unmet[a] and (row := attempt([a, b], new_pairs)) is not None:
            rows.append(row)
            meet(row)
    return rows
