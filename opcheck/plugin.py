"""The pytest plugin. It imports nothing heavy until an opcheck suite or option is in play."""

import os
import re
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from opcheck.core.errors import UsageError
from opcheck.core.options import DECLARATIONS, Options

if TYPE_CHECKING:
    from opcheck.report.baseline import Baseline
    from opcheck.report.overall import Report
    from opcheck.runner.record import Recorder
    from opcheck.runner.session import Session, UnitRun

_SESSION = pytest.StashKey["Session"]()
# Under xdist the controller sees only node ids. These end in the name of a work unit.
_NODE_ID = re.compile(
    r"::test_opcheck_op\[(?:process(?P<process>\d+)|(?P<op>\w+)-(?P<dtype>\w+))(?:-\d+of\d+)?\]$"
)
# The phase of a test report that only carries results, from the middle of a test.
_INTERIM: Any = "opcheck"
_FLAGS = {name: option for name, option in DECLARATIONS.items() if option.flag.in_pytest}
# These only adjust a run, so they may be given where no opcheck suite is collected.
_ADJUSTING = ("level", "sample", "seed", "strict", "timeout", "out")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opcheck")
    for name, option in _FLAGS.items():
        parsing: dict[str, Any] = {"action": "store_true"}
        if option.flag_type is not bool:
            action = "append" if option.is_repeatable else "store"
            parsing = {"action": action, "type": option.flag_type, "metavar": option.flag.metavar}
        flag = f"--opcheck-{option.flag.name}"
        group.addoption(flag, dest=f"opcheck_{name}", default=None, help=option.help, **parsing)


def pytest_configure(config: pytest.Config) -> None:
    if not any(isinstance(plugin, Controller) for plugin in config.pluginmanager.get_plugins()):
        config.pluginmanager.register(Controller(), "opcheck-controller")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config: pytest.Config) -> None:
    """Keep xdist from copying pytest into the folder of a remote worker, which has its own."""
    if _is_asked_for(config) or "opcheck.suites" in config.args:
        session: Any = config.pluginmanager.getplugin("dsession")
        own = {Path(pytest.__file__).resolve().parent.with_name(n) for n in ("pytest", "_pytest")}
        session.nodemanager.roots = [root for root in session.nodemanager.roots if root not in own]


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    """Hand a worker the validated options, if the controller has them by now."""
    if session := node.config.stash.get(_SESSION, None):
        node.workerinput["opcheck_options"] = asdict(session.plan.options)
    if node.gateway.spec.popen:
        node.workerinput["opcheck_controller"] = os.getpid()


def pytest_sessionstart(session: pytest.Session) -> None:
    if _is_asked_for(session.config):
        _get_session(session.config)  # a mistyped name is refused before any work starts


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "opcheck_item" in metafunc.fixturenames:
        workers = getattr(metafunc.config, "workerinput", {}).get("workercount", 1)
        units = _get_session(metafunc.config).list_units(workers)
        metafunc.parametrize("opcheck_item", units, ids=str, indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, Any, Any]:
    """Hide the tests of secondary processes from `-k`, as they serve whichever ops it selects."""
    found = ((index, item, _NODE_ID.search(item.nodeid)) for index, item in enumerate(items))
    hidden = {item: index for index, item, match in found if match and match["process"]}
    had_ops = bool(_parse_items(item.nodeid for item in items))
    items[:] = [item for item in items if item not in hidden]
    result = yield
    selected = _parse_items(item.nodeid for item in items)
    if selected or (hidden and not had_ops):
        _get_session(config).select(selected)
        for item, index in hidden.items():
            items.insert(index, item)
    return result


@pytest.fixture
def opcheck_item(request: pytest.FixtureRequest) -> "UnitRun":
    """One work unit of the selection. For opcheck's own suites."""
    from opcheck.runner.session import UnitRun

    node = request.node

    def send(*payload: str | None) -> None:
        report = pytest.TestReport(
            node.nodeid, node.location, {}, "passed", None, _INTERIM, opcheck_payload=payload
        )
        node.ihook.pytest_runtest_logreport(report=report)

    return UnitRun(_get_session(request.config), request.param, send)


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report: pytest.TestReport) -> tuple[str, str, str] | None:
    return ("", "", "") if report.when == _INTERIM else None


class Controller:
    """Writes the results and the report, in xdist's controller or in the only process.

    `opcheck run` makes its own, with the session, and hands it to pytest.
    refusal: the error that kept the run from starting. on_progress: called as results arrive.
    """

    def __init__(
        self, session: "Session | None" = None, baseline: "Baseline | None" = None
    ) -> None:
        self._session, self._baseline = session, baseline
        self._recorder: Recorder | None = None
        self._complete_tests: set[str] = set()
        self._folder_lock = ExitStack()
        self.report: Report | None = None
        self.refusal: UsageError | None = None
        self.on_progress: Callable[[Recorder], object] = lambda recorder: None

    def pytest_configure(self, config: pytest.Config) -> None:
        self._config = config
        if self._session:
            config.stash[_SESSION] = self._session

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._begin([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._begin(ids)
        if self._recorder:
            _get_session(self._config).stop_backends()  # the workers have their own

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not (self._recorder and _NODE_ID.search(report.nodeid)):
            return
        if report.when == _INTERIM:
            lines, environments = vars(report).pop("opcheck_payload")
            self._recorder.add(lines, environments)
            if environments:
                self._complete_tests.add(report.nodeid)
            self.on_progress(self._recorder)
        elif report.failed and report.nodeid not in self._complete_tests:
            self._recorder.errors.append(f"{report.nodeid}: {report.longreprtext}")

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._session = self._config.stash.get(_SESSION, None)
        try:
            self.finish()
        except UsageError as error:
            pytest.exit(f"opcheck: {error}", pytest.ExitCode.USAGE_ERROR)
        if self.report and self.report.problems and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.report:
            from opcheck.core.files.folder import PAGE_FILE

            terminalreporter.section("opcheck")
            for line in (*self.report.list_closing_lines(), self.report.verdict):
                terminalreporter.line(line)
            terminalreporter.line(f"report: {self._folder / PAGE_FILE}")

    def finish(self) -> None:
        """Stop the backends and, if the run began, write its report. Safe to call again."""
        if self._session:
            self._session.close()
        with self._folder_lock:
            if self._recorder and not self.report:
                from opcheck.report.outputs import publish
                from opcheck.report.overall import Report
                from opcheck.report.reading import read_timings
                from opcheck.report.summary import Summary

                run = Summary(self._recorder.finish(), self._recorder.results)
                report = Report([run], self._baseline, read_timings(self._folder))
                publish(report, self._folder)
                self.report = report

    def _begin(self, node_ids: Sequence[str]) -> None:
        config = self._config
        if self._recorder or hasattr(config, "workerinput") or config.option.collectonly:
            return
        matches = filter(None, map(_NODE_ID.search, node_ids))
        try:
            if processes := {int(match["process"] or 0) for match in matches}:
                _get_session(config).select(_parse_items(node_ids))
                self._start_recording(_get_session(config), processes)
            elif self._session or _is_asked_for(config):
                raise UsageError("no opcheck suite was collected. Add: --pyargs opcheck.suites")
        except UsageError as error:
            self.refusal = error
            pytest.exit(f"opcheck: {error}", pytest.ExitCode.USAGE_ERROR)

    def _start_recording(self, session: "Session", processes: set[int]) -> None:
        from opcheck.core.files import folder
        from opcheck.runner.record import Recorder

        _ = session.handles  # a backend that cannot run must leave the folder as it is
        out = Path(session.plan.options.out)
        # A user's other tests may change the current folder.
        self._folder = out if self._session else self._config.invocation_params.dir / out
        folder.require_replaceable(self._folder, (folder.RESULTS_FILE, *folder.REPORT_FILES))
        self._folder_lock.enter_context(folder.lock_folder(self._folder))
        if self._baseline:
            self._baseline.keep_from(self._folder)
        self._recorder = Recorder(session, processes, self._folder)


def _parse_items(node_ids: Iterable[str]) -> list[tuple[str, str]]:
    """Return the op and the dtype of each test that has them."""
    matches = filter(None, map(_NODE_ID.search, node_ids))
    return [(match["op"], match["dtype"]) for match in matches if match["op"]]


def _get_flags(config: pytest.Config) -> dict[str, Any]:
    return {name: config.getoption(f"opcheck_{name}") for name in _FLAGS}


def _is_asked_for(config: pytest.Config) -> bool:
    return any(value for name, value in _get_flags(config).items() if name not in _ADJUSTING)


def _get_session(config: pytest.Config) -> "Session":
    """Return this process's session. The first call makes it, and imports the runner."""
    if _SESSION not in config.stash:
        import msgspec

        from opcheck.runner.cards import select_card
        from opcheck.runner.plan import make_plan
        from opcheck.runner.session import Session
        from opcheck.runner.settings import resolve_options
        from opcheck.runner.supervisor import exit_with_parent

        try:
            if handed := getattr(config, "workerinput", {}).get("opcheck_options"):
                options = msgspec.convert(handed, Options)
            else:
                options = resolve_options(_get_flags(config))
            config.stash[_SESSION] = Session(make_plan(options))
        except UsageError as error:
            raise pytest.UsageError(f"opcheck: {error}") from None
        if worker := getattr(config, "workerinput", None):
            select_card(int(re.sub(r"\D", "", worker["workerid"]) or 0))
            if worker.get("opcheck_controller") == os.getppid():
                exit_with_parent(os.getppid())
    return config.stash[_SESSION]
