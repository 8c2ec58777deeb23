"""Divides a plan into pytest items, so that few processes are started and few are alive at once."""

from collections.abc import Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

from opcheck.case import Case, Setting
from opcheck.cases.settings import process_of, settings_of
from opcheck.checks import determinism, toggles
from opcheck.reference.ops import OPS
from opcheck.runner.plan import Item, Plan
from opcheck.runner.subjects import Subject
from opcheck.toggles import Toggle, by_name

# The processes that a backend is run in. After these come one for each setting that needs one.
USUAL, SECOND = 0, 1
_MANY_WORKERS = 4
_PARTS_AT_FULL = 2

Cases = list[tuple[str, Case]]


class Share(NamedTuple):
    """One pytest item: an item's cases in the usual process, or every `parts`-th of them.

    With no item: what all selected items need of one further process.
    """

    item: Item | None
    process: int = USUAL
    part: int = 0
    parts: int = 1

    def own(self, cases: Cases) -> Cases:
        """The cases of one call stay together."""
        if self.parts == 1:
            return cases
        calls = [list(group) for _, group in groupby(cases, lambda pair: pair[1].bare_id)]
        return [pair for call in calls[self.part :: self.parts] for pair in call]

    def __str__(self) -> str:
        words = self.item or [f"process{self.process}"]
        return "-".join([*words, *[f"{self.part + 1}of{self.parts}"] * (self.parts > 1)])


def dealt(plan: Plan, subjects: Sequence[Subject], workers: int) -> list[Share]:
    """The work in runs of equal length and cost, each with its costliest first.

    xdist gives each worker one such run, and lets idle workers take from the ends of others.
    """

    def cost(item: Item) -> tuple[int, int]:
        op = OPS[item.op]
        return op.parts, 2 * len(op.space.sizes) + len(op.space.options)

    splits = workers >= _MANY_WORKERS and plan.level != "quick"
    usual = [
        Share(item, USUAL, part, parts)
        for item in (sorted(plan.items, key=cost, reverse=True) if workers > 1 else plan.items)
        for parts in [OPS[item.op].parts if splits else 1]
        for part in range(parts)
    ]
    processes = {SECOND} if "determinism" in plan.checks else set()
    processes |= {n for subject in subjects for n in _settings(plan, subject) if n != USUAL}
    parts = _PARTS_AT_FULL if splits and plan.level == "full" else 1
    further = [Share(None, n, part, parts) for n in sorted(processes) for part in range(parts)]
    ordered = further + usual if workers > 1 else usual + further
    # xdist's longer runs are the last ones.
    return [share for hand in reversed(range(workers)) for share in ordered[hand::workers]]


def shared_cases(plan: Plan, item: Item, process: int) -> Cases:
    """Those that are the same for every backend."""
    if process > SECOND:
        return []
    cases = plan.cases(item, ["determinism"] if process == SECOND else plan.checks)
    return [pair for pair in cases if determinism.needs_process(pair[1]) == (process == SECOND)]


def toggled_cases(plan: Plan, item: Item, process: int, subject: Subject) -> Cases:
    cases = [
        case
        for setting in _settings(plan, subject).get(process, ())
        for case in toggles.cases_under(setting, OPS[item.op], item.dtype, plan.level)
    ]
    # A call's settings follow each other, so that they share its reference.
    return [("toggles", case) for case in sorted(cases, key=lambda case: case.bare_id)]


def _settings(plan: Plan, subject: Subject) -> dict[int, list[Setting]]:
    if "toggles" not in plan.checks:
        return {}
    return _by_process(tuple(subject.description.toggles.values()), plan.level)


@cache
def _by_process(declared: tuple[Toggle, ...], level: str) -> dict[int, list[Setting]]:
    named, groups = by_name(declared), dict[Setting, list[Setting]]()
    for setting in settings_of(named, level):
        groups.setdefault(process_of(setting, named), []).append(setting)
    return {USUAL: groups.pop((), []), **dict(enumerate(groups.values(), SECOND + 1))}
