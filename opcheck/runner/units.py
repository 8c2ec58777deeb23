"""Divides a plan into pytest items, so that few processes are started and few are alive at once."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import groupby
from typing import NamedTuple

from opcheck.cases.blocks import list_block_settings
from opcheck.cases.settings import list_settings, select_startup_setting
from opcheck.checks import replay, toggles
from opcheck.checks.scenario import get_scenario, list_checks_needing_process
from opcheck.core.case import Setting
from opcheck.core.toggles import FOR_BLOCKS, Toggle, index_toggles
from opcheck.runner.handles import BackendHandle
from opcheck.runner.plan import Cases, Item, Plan

# The processes that a backend is run in. After these come one for each setting that needs one.
PRIMARY, SECOND = 0, 1
_MANY_WORKERS = 4
_PARTS_AT_FULL, _PARTS_OF_A_ROW = 2, 3


class WorkUnit(NamedTuple):
    """One pytest item: an item's cases in the usual process, or every `parts`-th of them.

    With no item: what the selected items, or every `parts`-th of them, need of a further process.
    """

    item: Item | None
    process: int = PRIMARY
    part: int = 0
    parts: int = 1

    def own(self, cases: Cases) -> Cases:
        """The cases of one call stay together."""
        if self.parts == 1 or self.item is None:
            return cases
        calls = [list(group) for _, group in groupby(cases, lambda pair: pair[1].bare_id)]
        return [pair for call in calls[self.part :: self.parts] for pair in call]

    def __str__(self) -> str:
        words = self.item or [f"process{self.process}"]
        return "-".join([*words, *[f"{self.part + 1}of{self.parts}"] * (self.parts > 1)])


def divide_plan(plan: Plan, handles: Sequence[BackendHandle], workers: int) -> list[WorkUnit]:
    """The work in runs of equal length and cost, each with its costliest first.

    xdist gives each worker one such run, and lets idle workers take from the ends of others.
    """

    def cost(item: Item) -> tuple[int, int]:
        op = plan.ops[item.op]
        return op.parts, 2 * len(op.space.sizes) + len(op.space.options)

    items = plan.shard_items
    splits = workers >= _MANY_WORKERS and plan.options.level != "quick"
    usual = [
        WorkUnit(item, PRIMARY, part, parts)
        for item in (sorted(items, key=cost, reverse=True) if workers > 1 else items)
        for parts in [plan.ops[item.op].parts if splits else 1]
        for part in range(parts)
    ]
    # A shard with no item needs a test too, to write its results file.
    needs_second = not items or set(list_checks_needing_process()) & set(plan.checks)
    processes: dict[int, int] = {SECOND: 1} if needs_second else {}
    for number, settings in (pair for s in handles for pair in _settings(plan, s).items()):
        # A row of toggles has all of the blocks too, and may wait for the card at each launch.
        is_row = any(len(setting) > 1 for setting in settings)
        processes[number] = max(processes.get(number, 1), _PARTS_OF_A_ROW if is_row else 1)
    least = _PARTS_AT_FULL if plan.options.level == "full" else 1
    further = [
        WorkUnit(None, number, part, parts)
        for number in sorted(processes.keys() - {PRIMARY})
        for parts in [max(processes[number], least) if splits else 1]
        for part in range(parts)
    ]
    ordered = further + usual if workers > 1 else usual + further
    # xdist's longer runs are the last ones.
    return [share for hand in reversed(range(workers)) for share in ordered[hand::workers]]


def list_shared_cases(plan: Plan, item: Item, process: int) -> Cases:
    """Those that are the same for every backend."""
    if process > SECOND:
        return []
    checks = list_checks_needing_process() if process == SECOND else plan.checks
    cases = plan.without_finds(plan.list_cases(item, checks))
    is_second = process == SECOND
    return [pair for pair in cases if get_scenario(pair[1].ordeal).needs_process == is_second]


def list_toggled_cases(plan: Plan, item: Item, process: int, handle: BackendHandle) -> Cases:
    """Those that depend on the backend's toggles."""
    op, backend, level = plan.ops[item.op], handle.description, plan.options.level
    is_block = op.spec.is_block
    under = (
        partial(toggles.list_block_cases_under, backend.toggles)
        if is_block
        else toggles.list_cases_under
    )
    cases = [
        case
        for setting in _settings(plan, handle, is_block).get(process, ())
        for case in under(setting, op, item.dtype, level)
    ]
    # A call's settings follow each other, so that they share its reference.
    found = [("toggles", case) for case in sorted(cases, key=lambda case: case.bare_id)]
    if "replay" in plan.checks and process == PRIMARY and backend.captures:
        replays = replay.list_cases_on(backend.toggles, backend.captures, op, item.dtype, level)
        found += [("replay", case) for case in replays]
    return plan.without_finds(plan.sample_cases(found))


def _settings(
    plan: Plan, handle: BackendHandle, of_blocks: bool = False
) -> dict[int, list[Setting]]:
    if "toggles" not in plan.checks:
        return {}
    return _by_process(tuple(handle.description.toggles.values()), plan.options.level, of_blocks)


@cache
def _by_process(
    declared: tuple[Toggle, ...], level: str, of_blocks: bool
) -> dict[int, list[Setting]]:
    """Blocks use the processes of the ops."""
    named = index_toggles(declared)
    for_ops = list_settings({name: t for name, t in named.items() if name not in FOR_BLOCKS}, level)
    groups: dict[Setting, list[Setting]] = {
        select_startup_setting(setting, named): [] for setting in for_ops
    }
    for setting in list_block_settings(named, level) if of_blocks else for_ops:
        groups.setdefault(select_startup_setting(setting, named), []).append(setting)
    return {PRIMARY: groups.pop((), []), **dict(enumerate(groups.values(), SECOND + 1))}
