"""Writes the results and the report, in xdist's controller or in the only process."""

from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from opcheck.core.errors import UsageError
from opcheck.plugin.calls import PARCEL, TRACKER, CallTracker
from opcheck.plugin.suites import (
    COUNTS,
    INTERIM,
    NODE_ID,
    SESSION,
    get_flags,
    get_session,
    is_asked_for,
    parse_items,
)

if TYPE_CHECKING:
    from opcheck.core.result import Result
    from opcheck.plugin.tally import Tally
    from opcheck.report.baseline import Baseline
    from opcheck.report.overall import Report
    from opcheck.runner.record import Recorder
    from opcheck.runner.session import Session

# With one of these options, pytest runs no test.
_DRY_RUNS = ("collectonly", "setuponly", "showfixtures", "show_fixtures_per_test")
# How pytest shows what `get_session` refuses.
_REFUSAL = "UsageError: opcheck: "


class Controller:
    """Records the suites' results and the calls of other tests, and reports on them.

    `opcheck run` makes its own, with the session, and hands it to pytest.
    refusal: the error that kept the run from starting. on_progress: called as results arrive.
    """

    def __init__(
        self, session: "Session | None" = None, baseline: "Baseline | None" = None
    ) -> None:
        self._session, self._baseline, self._is_command = session, baseline, bool(session)
        self._recorder: Recorder | None = None
        self._tally: Tally | None = None
        self._complete_tests: set[str] = set()
        self._failures_by_test: dict[str, list[Result]] = defaultdict(list)
        self._collection_errors: list[pytest.CollectReport] = []
        self._folder_lock = ExitStack()
        self._awaits_counts = False
        self.report: Report | None = None
        self.refusal: UsageError | None = None
        self.on_progress: Callable[[Recorder], object] = lambda recorder: None

    def pytest_configure(self, config: pytest.Config) -> None:
        self._config = config
        if self._session:
            config.stash[SESSION] = self._session

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """Let the workers count the cases. Only the command knows how xdist deals out its tests."""
        if self._is_command:
            self._awaits_counts = node.workerinput[COUNTS] = True

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._collection_errors += [report] * report.failed

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        node_ids = [item.nodeid for item in session.items]
        self._tracker.log.is_reported |= any(map(NODE_ID.search, node_ids))
        self._begin(node_ids)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._begin(ids)
        if self._recorder and SESSION in self._config.stash:
            get_session(self._config).stop_backends()  # the workers have their own

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, Any, Any]:
        """Record a report, and turn an old failure into an xfail before anything counts it."""
        if self._recorder and NODE_ID.search(report.nodeid):
            self._add_unit(self._recorder, report)
        elif self._tally:
            self._tally.add(report)
        return (yield)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if self._tally:
            self._tally.add_leftovers(getattr(node, "workeroutput", {}).pop(PARCEL, ""))

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._session = self._config.stash.get(SESSION, None)
        if self._tally:
            self._tally.add_leftovers(self._tracker.take_lines())
        try:
            self.finish(0 if self._is_command else session.exitstatus)
        except UsageError as error:
            pytest.exit(f"opcheck: {error}", pytest.ExitCode.USAGE_ERROR)
        # The option may well be set for a whole project, of which some tests need no opcheck.
        is_wrong = self.report and self.report.problems and not self.report.is_idle
        if is_wrong and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.report:
            from opcheck.core.files.folder import PAGE_FILE
            from opcheck.report.closing import list_closing_lines

            terminalreporter.section("opcheck")
            ending = [self.report.verdict, f"report: {self._folder / PAGE_FILE}"]
            for line in (*list_closing_lines(self.report, ending), *ending):
                terminalreporter.line(line)
        elif self._tracker.log.is_reported and not self._is_dry:
            terminalreporter.line("opcheck: no test ran, so no report was written")

    def finish(self, pytest_status: int = 0) -> None:
        """Stop the backends and, if the run began, write its report. Safe to call again."""
        if self._session:
            self._session.close()
        with self._folder_lock:
            if (recorder := self._recorder) and not self.report:
                from opcheck.report.outputs import publish

                report = self._make_report(recorder)
                if pytest_status and not report.problems:  # as when another plugin objects
                    recorder.errors.append(f"pytest exited with status {int(pytest_status)}")
                    report = self._make_report(recorder)
                publish(report, self._folder)
                self.report = report

    @property
    def _tracker(self) -> CallTracker:
        tracker = self._config.pluginmanager.get_plugin(TRACKER)
        assert isinstance(tracker, CallTracker)
        return tracker

    @property
    def _is_dry(self) -> bool:
        return any(getattr(self._config.option, name, False) for name in _DRY_RUNS)

    def _make_report(self, recorder: "Recorder") -> "Report":
        from opcheck.report.overall import Report
        from opcheck.report.reading import read_timings
        from opcheck.report.summary import Summary

        header = recorder.finish(self._tally.count_tests() if self._tally else None)
        run = Summary(header, recorder.results, stored_calls=recorder.calls)
        return Report([run], self._baseline, read_timings(self._folder))

    def _add_unit(self, recorder: "Recorder", report: pytest.TestReport) -> None:
        if counts := vars(report).pop(COUNTS, None):
            recorder.add_counts(counts)
        elif report.when == INTERIM:
            lines, environments = vars(report).pop("opcheck_payload")
            results = recorder.add(lines, environments)
            self._failures_by_test[report.nodeid] += [r for r in results if r.findings]
            if environments:
                self._complete_tests.add(report.nodeid)
            if not recorder.is_waiting:
                self.on_progress(recorder)
        elif report.failed and report.nodeid not in self._complete_tests:
            recorder.errors.append(f"{report.nodeid}: {report.longreprtext}")
        elif report.failed and report.when == "call" and self._tally:
            self._tally.excuse_if_old(report, self._failures_by_test[report.nodeid], [])

    def _begin(self, node_ids: Sequence[str]) -> None:
        config = self._config
        if self._recorder or hasattr(config, "workerinput") or self._is_dry:
            return
        matches = filter(None, map(NODE_ID.search, node_ids))
        # A mistyped path or option must leave the last run's results as they are.
        errors = [each for each in self._collection_errors if _REFUSAL not in each.longreprtext]
        try:
            if processes := {int(match["process"] or 0) for match in matches}:
                get_session(config).select(parse_items(node_ids))
                self._start_recording(get_session(config), processes, node_ids)
            elif self._session or is_asked_for(config):
                raise UsageError("no opcheck suite was collected. Add: --pyargs opcheck.suites")
            elif self._tracker.log.is_reported and (node_ids or errors):
                self._start_recording(None, processes, node_ids)
        except UsageError as error:
            self.refusal = error
            pytest.exit(f"opcheck: {error}", pytest.ExitCode.USAGE_ERROR)

    def _start_recording(
        self, session: "Session | None", processes: set[int], node_ids: Sequence[str]
    ) -> None:
        from opcheck.core.files import folder
        from opcheck.plugin.tally import Tally
        from opcheck.report.reading import read_baseline
        from opcheck.runner.record import Recorder
        from opcheck.runner.settings import resolve_options

        config = self._config
        if session:
            _ = session.handles  # a backend that cannot run must leave the folder as it is
        flags = {"out": get_flags(config)["out"]}
        out = Path((session.plan.options if session else resolve_options(flags, flags)).out)
        # A user's other tests may change the current folder.
        self._folder = out if self._is_command else config.invocation_params.dir / out
        if baseline := config.getoption("opcheck_baseline"):
            self._baseline = read_baseline(Path(baseline))
        folder.require_replaceable(self._folder, (folder.RESULTS_FILE, *folder.REPORT_FILES))
        self._folder_lock.enter_context(folder.lock_folder(self._folder))
        if self._baseline:
            self._baseline.keep_from(self._folder)
        has_tests = not self._is_command
        self._recorder = Recorder(session, processes, self._folder, has_tests, self._awaits_counts)
        if not self._is_command:
            others = [name for name in node_ids if not NODE_ID.search(name)]
            self._tally = Tally(self._recorder, others, self._baseline, self._collection_errors)
