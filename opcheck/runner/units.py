"""Divides a plan into work units, so that few processes are started and few are alive at once."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from typing import NamedTuple

from opcheck.cases.blocks import list_block_settings
from opcheck.cases.settings import list_settings, select_startup_setting
from opcheck.checks import forms, parity, replay, toggles
from opcheck.checks.contracts import find_breach
from opcheck.checks.scenario import get_scenario, list_checks_needing_process
from opcheck.checks.shares import PRIMARY_DTYPE
from opcheck.checks.trial import Trial
from opcheck.core.case import FORMS, Setting
from opcheck.core.collector import gc_slowed
from opcheck.core.dtypes import DEFAULT_FLOATS
from opcheck.core.result import Status
from opcheck.core.toggles import FOR_BLOCKS, Toggle, index_toggles
from opcheck.runner.handles import BackendHandle
from opcheck.runner.job import Job
from opcheck.runner.plan import Cases, Item, Plan

# A backend's processes are numbered: its primary one, a twin of that, and then one for each
# setting that needs a fresh process.
PRIMARY, TWIN = 0, 1
# With fewer workers than this, no work unit is split into parts.
_MANY_WORKERS = 4
_PARTS_AT_FULL, _PARTS_OF_A_COMBINATION = 2, 3


class WorkUnit(NamedTuple):
    """One pytest test: an item's cases in the primary process, or every `parts`-th of them.

    With no item, it holds the cases of a secondary process, for every `parts`-th selected item.
    """

    item: Item | None
    process: int = PRIMARY
    part: int = 0
    parts: int = 1

    def take_part(self, cases: Cases) -> Cases:
        """Return this unit's part of an item's cases. Those that make one call stay together."""
        if self.parts == 1 or self.item is None:
            return cases
        calls = [list(group) for _, group in groupby(cases, lambda pair: pair[1].bare_id)]
        return [pair for call in calls[self.part :: self.parts] for pair in call]

    def __str__(self) -> str:
        words = self.item or [f"process{self.process}"]
        return "-".join([*words, *[f"{self.part + 1}of{self.parts}"] * (self.parts > 1)])


def divide_plan(plan: Plan, handles: Sequence[BackendHandle], workers: int) -> list[WorkUnit]:
    """List the work units in one stretch per worker, of equal cost and with the costliest first.

    xdist gives each worker one such stretch, and lets idle workers take from the ends of others.
    """
    may_split = workers >= _MANY_WORKERS and plan.options.level != "quick"

    def estimate_cost(item: Item) -> tuple[int, int]:
        op = plan.ops[item.op]
        return op.parts, 2 * len(op.space.sizes) + len(op.space.options)

    def split(item: Item | None, process: int, parts: int) -> list[WorkUnit]:
        parts = parts if may_split else 1
        return [WorkUnit(item, process, part, parts) for part in range(parts)]

    items = (
        sorted(plan.shard_items, key=estimate_cost, reverse=True)
        if workers > 1
        else plan.shard_items
    )
    primary = [unit for item in items for unit in split(item, PRIMARY, plan.ops[item.op].parts)]
    parts = _count_secondary_parts(plan, handles)
    secondary = [unit for number in sorted(parts) for unit in split(None, number, parts[number])]
    # A secondary process would compile, or wait for, what the costliest items have cached by then.
    middle = len(primary) // 3 if plan.options.level == "quick" else 0
    middle = middle if workers > 1 else len(primary)
    ordered = primary[:middle] + secondary + primary[middle:]
    # xdist's longer stretches are the last ones.
    return [unit for worker in reversed(range(workers)) for unit in ordered[worker::workers]]


@gc_slowed()
def list_shared_cases(plan: Plan, item: Item, process: int) -> Cases:
    """List the cases of an item in one process that are the same for every backend."""
    if process > TWIN:
        return []
    checks = list_checks_needing_process() if process == TWIN else plan.checks
    cases = plan.without_finds(plan.list_cases(item, checks))
    is_twin = process == TWIN
    return [pair for pair in cases if get_scenario(pair[1].ordeal).needs_process == is_twin]


def list_toggled_cases(plan: Plan, item: Item, process: int, handle: BackendHandle) -> Cases:
    """List the cases of an item in one process that depend on what the backend declares."""
    if (fitted := _fit_plan(plan, item, handle)) is plan:
        return _list_cases_by_toggles(plan, item, process, handle)
    shared = {(check, case.id) for check, case in list_shared_cases(plan, item, process)}
    own = [p for p in list_shared_cases(fitted, item, process) if (p[0], p[1].id) not in shared]
    return own + _list_cases_by_toggles(fitted, item, process, handle)


def _fit_plan(plan: Plan, item: Item, handle: BackendHandle) -> Plan:
    """Return the plan whose cases make up for the shared ones that a backend will not take."""
    if item.op not in handle.description.ops:
        return plan
    # A contract removes cases, and with them the options and values that they cover.
    if contract := handle.description.find_contract(item.op):
        plan = plan.with_contract(item.op, contract)
    # At `quick`, float32 does most of the work of the other floats.
    relies = item.dtype in DEFAULT_FLOATS and item.dtype != PRIMARY_DTYPE
    if relies and plan.takes_shares(item.op) and _declines_float32(plan, item.op, handle):
        return replace(plan, has_shares=False)
    return plan


def _declines_float32(plan: Plan, op: str, handle: BackendHandle) -> bool:
    """True if one of the op's kernels declines its usual case in float32.

    Only a function in this process is asked. A run must count its cases without calling a kernel.
    """
    if op not in handle.declines_float32:
        usual = parity.list_cases(plan.ops[op], PRIMARY_DTYPE, "quick")[0]
        trial = Trial(plan.ops[op], usual.without_gradients(), plan.options.seed)
        jobs = (
            Job("parity", trial, handle, kernel, plan.case_timeout)
            for kernel in handle.description.kernels(op)
        )
        statuses = (job.run_undiagnosed().status for job in jobs)
        handle.declines_float32[op] = Status.UNSUPPORTED in statuses
    return handle.declines_float32[op]


def _list_cases_by_toggles(plan: Plan, item: Item, process: int, handle: BackendHandle) -> Cases:
    op, backend, level = plan.ops[item.op], handle.description, plan.options.level
    is_block = op.spec.is_block
    list_under = (
        partial(toggles.list_block_cases_under, backend.toggles)
        if is_block
        else toggles.list_cases_under
    )
    cases = [
        case
        for setting in _group_settings(plan, handle, is_block).get(process, ())
        for case in list_under(setting, op, item.dtype, level)
    ]
    # A call's settings follow each other, so that they share its reference.
    found = [("toggles", case) for case in sorted(cases, key=lambda case: case.bare_id)]
    if "replay" in plan.checks and process == PRIMARY and backend.captures:
        replays = replay.list_cases_on(backend.toggles, backend.captures, op, item.dtype, level)
        found += [("replay", case) for case in replays]
    for form in (form for form in FORMS if form in plan.checks and process == PRIMARY):
        # Where the backend lacks the form, one case is enough to show that.
        is_offered = item.op in backend.forms[form]
        cases = forms.list_cases(form, op, item.dtype, level if is_offered else "quick")
        kept = [(form, case) for case in cases if not find_breach(op.space.contract, case)]
        found += (
            kept if is_offered else [p for p in kept[:1] if forms.is_conceivable(form, op, p[1])]
        )
    return plan.without_finds(plan.sample_cases(plan.take_shares(item, found)))


def _count_secondary_parts(plan: Plan, handles: Sequence[BackendHandle]) -> dict[int, int]:
    """Return, by the number of each secondary process, the parts that its work is worth."""
    least = _PARTS_AT_FULL if plan.options.level == "full" else 1
    # A shard with no item needs a test too, to write its results file.
    needs_twin = not plan.shard_items or set(list_checks_needing_process()) & set(plan.checks)
    parts = {TWIN: least} if needs_twin else {}
    for handle in handles:
        for number, settings in _group_settings(plan, handle).items():
            # A combination of toggles has all blocks too, and may wait for the card at each launch.
            is_slow = any(len(setting) > 1 for setting in settings)
            parts[number] = max(parts.get(number, least), _PARTS_OF_A_COMBINATION if is_slow else 1)
    parts.pop(PRIMARY, None)
    return parts


def _group_settings(
    plan: Plan, handle: BackendHandle, of_blocks: bool = False
) -> dict[int, list[Setting]]:
    """Return the settings of a backend's toggles, by the number of the process that runs them."""
    if "toggles" not in plan.checks:
        return {}
    return _assign_settings(
        tuple(handle.description.toggles.values()), plan.options.level, of_blocks
    )


@cache
def _assign_settings(
    declared: tuple[Toggle, ...], level: str, of_blocks: bool
) -> dict[int, list[Setting]]:
    named = index_toggles(declared)
    for_ops = list_settings({name: t for name, t in named.items() if name not in FOR_BLOCKS}, level)
    # Blocks share the processes of the ops, so those are numbered first.
    groups: dict[Setting, list[Setting]] = {
        select_startup_setting(setting, named): [] for setting in for_ops
    }
    for setting in list_block_settings(named, level) if of_blocks else for_ops:
        groups.setdefault(select_startup_setting(setting, named), []).append(setting)
    return {PRIMARY: groups.pop((), []), **dict(enumerate(groups.values(), TWIN + 1))}
