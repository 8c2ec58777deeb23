"""opcheck's state in one pytest process. The plugin imports this only once a suite is in play."""

import gc
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from opcheck.core.errors import UsageError
from opcheck.core.files.folder import PAGE_FILE, REPORT_FILES, RESULTS_FILE
from opcheck.core.files.results import encode_results
from opcheck.core.result import Result, Status, checked_something
from opcheck.core.result_text import format_counts, format_failures
from opcheck.runner.child import GC_THRESHOLD
from opcheck.runner.execution import run_cases, run_finds
from opcheck.runner.handles import BackendHandle, launch_backends, make_handles
from opcheck.runner.plan import Plan
from opcheck.runner.pool import Pool
from opcheck.runner.units import WorkUnit, divide_plan, list_shared_cases, list_toggled_cases

if TYPE_CHECKING:
    from opcheck.report.baseline import Baseline
    from opcheck.report.overall import Report
    from opcheck.runner.record import Record

_SEND_EVERY_SECONDS = 0.5


class Session:
    """A worker runs items and the controller records them. Without xdist one process is both."""

    def __init__(self, plan: Plan, folder: Path, baseline: "Baseline | None" = None) -> None:
        self.plan, self.folder, self._baseline = plan, folder, baseline
        self.selected = plan.shard_items
        self.record: Record | None = None
        self.report: Report | None = None
        self.refusal: UsageError | None = None
        # By default backend that cannot run here, the reason.
        self.dropped: dict[str, str] = {}
        self.on_progress: Callable[[Record], object] = lambda record: None
        self._cleanup, self._folder_lock = ExitStack(), ExitStack()
        self._usual_thresholds = gc.get_threshold()
        gc.set_threshold(GC_THRESHOLD)

    @cached_property
    def pools(self) -> list[Pool]:
        """Asking for them starts the backends loading."""
        return launch_backends(self.plan, self._cleanup, on_drop=self.dropped.__setitem__)

    @cached_property
    def handles(self) -> list[BackendHandle]:
        return make_handles(self.pools, self.plan)

    def shares(self, workers: int) -> list[WorkUnit]:
        handles = []
        with suppress(UsageError):  # `begin` refuses the run, where that can be said just once
            _ = self.pools
            handles = self.handles if "toggles" in self.plan.checks else []
        return divide_plan(self.plan, handles, workers)

    def results_of(self, share: WorkUnit) -> Iterator[Result]:
        try:
            for item in [share.item] if share.item else self.selected[share.part :: share.parts]:
                cases = list_shared_cases(self.plan, item, share.process)
                yield from run_cases(share.own(cases), self.handles, self.plan)
                for handle in self.handles:
                    cases = list_toggled_cases(self.plan, item, share.process, handle)
                    yield from run_cases(share.own(cases), [handle], self.plan)
                if share.item:
                    finds = self.plan.get_finds(item)[share.part :: share.parts]
                    yield from run_finds(finds, self.pools, self.plan)
        finally:
            for pool in self.pools:
                pool.close_secondary()

    def select(self, items: Iterable[tuple[str, str]]) -> None:
        """Narrows the plan's items to those that pytest selected, if it selected any."""
        self.selected = list(filter(set(items).__contains__, self.plan.items)) or self.selected

    @property
    def page(self) -> Path:
        return self.folder / PAGE_FILE

    def begin(self, processes: set[int]) -> "Record":
        # Workers need neither these nor their libraries.
        from opcheck.core.files.folder import lock_folder, require_replaceable
        from opcheck.runner.record import Record

        if self.record is None:
            handles = self.handles  # a backend that cannot run must leave the folder as it is
            require_replaceable(self.folder, (RESULTS_FILE, *REPORT_FILES))
            self._folder_lock.enter_context(lock_folder(self.folder))
            if self._baseline:
                self._baseline.keep_from(self.folder)
            self.record = Record(
                self.plan, handles, self.selected, processes, self.folder, self.dropped
            )
        return self.record

    def receive(self, payload: str) -> None:
        assert self.record is not None
        self.record.add(payload)
        self.on_progress(self.record)

    def receive_error(self, error: str) -> None:
        """What kept an item from giving all of its results."""
        assert self.record is not None
        self.record.errors.append(error)

    def receive_environments(self, payload: str) -> None:
        assert self.record is not None
        self.record.environments[payload] = None

    def stop_backends(self) -> None:
        self._cleanup.close()

    def finish(self) -> "Report | None":
        self.stop_backends()
        with self._folder_lock:
            if self.record is not None and self.report is None:
                self.report = self.record.finish(self._baseline)
        gc.set_threshold(*self._usual_thresholds)
        return self.report


class ItemRun:
    """What a suite's test gets: one share, to be run on every backend."""

    def __init__(self, session: Session, share: WorkUnit, send: Callable[[str], object]) -> None:
        """send: takes results as JSON lines, since a NumPy value would kill an xdist worker."""
        self._session, self._share, self._send = session, share, send
        self._results: list[Result] = []
        self._sent = 0
        self.is_finished = False

    def run(self) -> None:
        _ = self._session.handles  # loading them is no part of a case's time
        last_sent = monotonic()
        try:
            for result in _timed(self._session.results_of(self._share)):
                self._results.append(result)
                if monotonic() - last_sent > _SEND_EVERY_SECONDS or result.status is Status.CRASH:
                    self._send(self.unsent())
                    last_sent = monotonic()
        except BaseException:
            self._send(self.unsent())
            raise
        self.is_finished = True

    def unsent(self) -> str:
        results, self._sent = self._results[self._sent :], len(self._results)
        return encode_results(results)

    @property
    def environments(self) -> str:
        """A worker may have another card, or another machine, than the controller."""
        backends = [handle.description for handle in self._session.handles]
        return json.dumps({backend.name: backend.environment for backend in backends})

    @property
    def failure(self) -> str | None:
        failures = [
            result for result in self._results if result.fails(self._session.plan.options.strict)
        ]
        return (
            f"{format_counts(self._results)}\n\n{format_failures(failures, 3)}"
            if failures
            else None
        )

    @property
    def reason_to_skip(self) -> str | None:
        results = self._results
        return None if checked_something(results) else f"nothing checked: {format_counts(results)}"


def _timed(results: Iterable[Result]) -> Iterator[Result]:
    """Give each result the time since the one before. Cases overlap, so only sums are exact."""
    last = monotonic()
    for result in results:
        now = monotonic()
        yield replace(result, seconds=round(now - last, 5))
        last = now
