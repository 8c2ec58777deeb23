"""Small sets of rows in which every value, or every wanted pair of values, occurs."""

import random
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import Any

Row = dict[str, Any]
Setting = tuple[str, Any]

_GREEDY_TRIES = 3
_TRIES = 12


def build_cover(
    factors: Mapping[str, Sequence[Any]],
    effective: Callable[[Row], Row | None],
    key: str,
    crosses: Callable[[str, str], bool] | None = None,
) -> list[Row]:
    """Greedily build rows until every value has occurred, and every pair of factors that `crosses`.

    `effective` gives the settings of a row that take effect, or None for an invalid row.
    Ready-made generators know only invalid rows, and would count a layout on an absent operand.
    """
    rng, rows = random.Random(key), []
    settings = [(name, value) for name, values in factors.items() for value in values]

    def shuffled(items: Sequence[Any]) -> list[Any]:
        return sorted(items, key=lambda _: rng.random())

    def attempt(fixed: Sequence[Setting], gain: Callable[[Setting, Row], int]) -> Row | None:
        for tries in range(_TRIES):
            row = dict(fixed)
            for name in shuffled([name for name in factors if name not in row]):
                # The greedy choice may be the invalid one, so later tries are random or plain.
                if tries < _GREEDY_TRIES:
                    row[name] = max(shuffled(factors[name]), key=lambda v: gain((name, v), row))
                else:
                    row[name] = (
                        factors[name][0]
                        if tries % 2 and rng.random() < 0.8
                        else rng.choice(factors[name])
                    )
            taken = effective(row)
            if taken is not None and all(setting in taken.items() for setting in fixed):
                return taken
        return None

    unseen = set(settings)
    for setting in settings:
        if setting in unseen and (row := attempt([setting], lambda s, _: s in unseen)) is not None:
            rows.append(row)
            unseen.difference_update(row.items())
    if crosses is None:
        return rows

    possible = [setting for setting in settings if setting not in unseen]
    unmet = {a: {b for b in possible if a[0] != b[0] and crosses(a[0], b[0])} for a in possible}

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
