"""Runs a plan's work units in one pytest process."""

import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from time import monotonic

from opcheck.causes import format_failures
from opcheck.core.collector import gc_slowed
from opcheck.core.errors import UsageError
from opcheck.core.files.results import encode_results
from opcheck.core.result import Result, Status, checked_something
from opcheck.core.result_text import format_counts
from opcheck.runner.execution import run_cases, run_finds
from opcheck.runner.handles import BackendHandle, launch_backends, make_handles
from opcheck.runner.plan import Cases, Item, Plan
from opcheck.runner.pool import Pool
from opcheck.runner.units import (
    PRIMARY,
    WorkUnit,
    divide_plan,
    list_shared_cases,
    list_toggled_cases,
)

_SEND_EVERY_SECONDS = 0.5


class Session:
    """A plan and its backends. Each xdist worker has one, and so has the controller.

    selected: the items that pytest selected. dropped: why each default backend is left out.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan, self.selected = plan, plan.shard_items
        self.dropped: dict[str, str] = {}
        self._backends = ExitStack()
        self._listed: dict[tuple[Item, int], list[Cases]] = {}
        self._collector = ExitStack()
        self._collector.enter_context(gc_slowed())

    @cached_property
    def pools(self) -> list[Pool]:
        """The backends' processes. The first use starts them loading."""
        return launch_backends(self.plan, self._backends, on_drop=self.dropped.__setitem__)

    @cached_property
    def handles(self) -> list[BackendHandle]:
        return make_handles(self.pools, self.plan)

    def list_units(self, workers: int) -> list[WorkUnit]:
        handles = []
        with suppress(UsageError):  # the controller refuses the run, so that it is said just once
            _ = self.pools
            handles = self.handles if "toggles" in self.plan.checks else []
        return divide_plan(self.plan, handles, workers)

    def select(self, items: Iterable[tuple[str, str]]) -> None:
        """Narrow the plan's items to those that pytest selected, if it selected any."""
        self.selected = list(filter(set(items).__contains__, self.plan.items)) or self.selected

    def count_cases(self, item: Item, processes: Collection[int], keep: bool = False) -> list[int]:
        """Count an item's cases: those that all backends share, and then each backend's own.

        keep: this process will probably run them, and then need not list them again.
        """
        listed = {(item, process): self._list_cases(item, process) for process in processes}
        self._listed |= listed if keep else {}
        counts = [sum(map(len, parts)) for parts in zip(*listed.values(), strict=True)]
        counts[0] += len(self.plan.get_finds(item)) * (PRIMARY in processes)
        return counts

    def count_stretch(self, units: Sequence[WorkUnit], first: WorkUnit, workers: int) -> str:
        """List the cases of the stretch of units that xdist gives a worker at the start.

        Return their counts as JSON for the controller, which would else list every case once more.
        """
        stretch = units[units.index(first) :][: math.ceil(len(units) / workers)]
        items = [unit.item for unit in stretch if unit.item and not unit.part]
        processes = {unit.process for unit in units}
        keep = self.plan.options.level == "quick"  # the others' cases would take gigabytes
        return json.dumps([[item, self.count_cases(item, processes, keep)] for item in items])

    def run_unit(self, unit: WorkUnit) -> Iterator[Result]:
        try:
            for item in [unit.item] if unit.item else self.selected[unit.part :: unit.parts]:
                listed = self._listed.pop((item, unit.process), None)
                shared, *own = listed or self._list_cases(item, unit.process)
                yield from run_cases(unit.take_part(shared), self.handles, self.plan)
                for handle, cases in zip(self.handles, own, strict=True):
                    yield from run_cases(unit.take_part(cases), [handle], self.plan)
                if unit.item:
                    finds = self.plan.get_finds(item)[unit.part :: unit.parts]
                    yield from run_finds(finds, self.pools, self.plan)
        finally:
            for pool in self.pools:
                pool.close_secondary()

    def _list_cases(self, item: Item, process: int) -> list[Cases]:
        shared = list_shared_cases(self.plan, item, process)
        return [shared, *(list_toggled_cases(self.plan, item, process, h) for h in self.handles)]

    def stop_backends(self) -> None:
        self._backends.close()

    def close(self) -> None:
        self.stop_backends()
        self._collector.close()


class UnitRun:
    """What a test of the suite gets: one work unit, to be run on every backend.

    send: takes results for the controller and, once the unit is complete, the backends'
        environments. Both are JSON, since a NumPy value would kill an xdist worker.
    """

    def __init__(
        self, session: Session, unit: WorkUnit, send: Callable[[str, str | None], object]
    ) -> None:
        self._session, self._unit, self._send = session, unit, send
        self._results: list[Result] = []

    def run(self) -> None:
        backends = [handle.description for handle in self._session.handles]
        sent, environments = 0, None
        last_result = last_sent = monotonic()
        try:
            for result in self._session.run_unit(self._unit):
                # Cases overlap, so only sums of these times are exact.
                now = monotonic()
                self._results.append(replace(result, seconds=round(now - last_result, 5)))
                last_result = now
                if now - last_sent > _SEND_EVERY_SECONDS or result.status is Status.CRASH:
                    unsent, sent = self._results[sent:], len(self._results)
                    self._send(encode_results(unsent), None)
                    last_sent = monotonic()
            # A worker may have another card, or another machine, than the controller.
            environments = json.dumps({backend.name: backend.environment for backend in backends})
        finally:
            self._send(encode_results(self._results[sent:]), environments)

    @property
    def failure(self) -> str | None:
        results, strict = self._results, self._session.plan.options.strict
        failures = [result for result in results if result.fails(strict)]
        return (
            f"{format_counts(results)}\n\n{format_failures(failures, results, 3)}"
            if failures
            else None
        )

    @property
    def reason_to_skip(self) -> str | None:
        results = self._results
        return None if checked_something(results) else f"nothing checked: {format_counts(results)}"
