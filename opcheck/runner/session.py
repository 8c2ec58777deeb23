"""opcheck's state in one pytest process. The plugin imports this only once a suite is in play."""

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from opcheck.errors import UsageError
from opcheck.report.results import PAGE_FILE
from opcheck.report.summary import Summary, counts_text, examples
from opcheck.result import Result, checked_something
from opcheck.runner.execution import run_cases
from opcheck.runner.plan import Plan, Share
from opcheck.runner.process import BackendProcess
from opcheck.runner.record import Record
from opcheck.runner.subjects import Subject, launch, subjects_of


class Session:
    """A worker runs items and the controller records them. Without xdist one process is both."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        self.plan, self.folder = plan, folder
        self.record: Record | None = None
        self.summary: Summary | None = None
        self.refusal: UsageError | None = None
        self.on_progress: Callable[[Record], object] = lambda record: None
        self._cleanup = ExitStack()

    @cached_property
    def processes(self) -> list[BackendProcess]:
        """Asking for them starts them loading."""
        return launch(self.plan, self._cleanup)

    @cached_property
    def subjects(self) -> list[Subject]:
        return subjects_of(self.processes, self.plan)

    @property
    def page(self) -> Path:
        return self.folder / PAGE_FILE

    def begin(self, items: Sequence[tuple[str, str]]) -> Record:
        if self.record is None:
            plan = replace(self.plan, items=tuple(filter(set(items).__contains__, self.plan.items)))
            self.record = Record(plan, self.subjects, self.folder)
        return self.record

    def receive(self, payload: str | None, error: str | None) -> None:
        """Take an item's results, or the error that kept it from giving any."""
        assert self.record is not None
        if payload is not None:
            self.record.add([Result.from_json(fields) for fields in json.loads(payload)])
        elif error is not None:
            self.record.errors.append(error)
        self.on_progress(self.record)

    def stop_backends(self) -> None:
        self._cleanup.close()

    def finish(self) -> Summary | None:
        self.stop_backends()
        if self.record is not None and self.summary is None:
            self.summary = self.record.finish()
        return self.summary


class ItemRun:
    """What a suite's test gets: one op and dtype, to be run on every backend."""

    def __init__(self, session: Session, share: Share) -> None:
        self._session, self._share = session, share
        self._results: list[Result] | None = None

    def run(self) -> None:
        plan, (item, part, parts) = self._session.plan, self._share
        cases = plan.cases(item)[part::parts]
        self._results = list(run_cases(cases, self._session.subjects, plan.seed))

    @property
    def payload(self) -> str | None:
        """JSON text, since a NumPy value in a report would kill an xdist worker."""
        return None if self._results is None else json.dumps([r.to_json() for r in self._results])

    @property
    def failure(self) -> str | None:
        results = self._results or []
        failures = [result for result in results if result.fails(self._session.plan.strict)]
        return f"{counts_text(results)}\n\n{examples(failures, 3)}" if failures else None

    @property
    def reason_to_skip(self) -> str | None:
        results = self._results or []
        return None if checked_something(results) else f"nothing checked: {counts_text(results)}"
