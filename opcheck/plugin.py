"""The pytest plugin. It imports nothing heavy until an opcheck suite or option is in play."""

import re
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from opcheck.errors import UsageError

if TYPE_CHECKING:
    from opcheck.runner.session import ItemRun, Session

SESSION = pytest.StashKey["Session"]()
_ITEM_RUN = pytest.StashKey["ItemRun"]()
# Under xdist the controller sees only node ids.
_NODE_ID = re.compile(r"::test_opcheck_op\[(\w+)-(\w+)(?:-\d+of\d+)?\]$")
_REPEATABLE = {
    "backend": "a backend's name, or file.py:Class (default: the GPU's, or else torch-cpu)",
    "op": "an op's name or a glob (default: all)",
    "dtype": "a dtype (default: all)",
    "check": "a check (default: all)",
    "known": "a known-issues file",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opcheck")
    for name, text in _REPEATABLE.items():
        group.addoption(
            f"--opcheck-{name}", action="append", default=[], help=f"{text}; repeatable"
        )
    group.addoption("--opcheck-level", default="quick", help="quick (default), standard or full")
    group.addoption("--opcheck-seed", type=int, default=0, help="seeds the data (default: 0)")
    group.addoption("--opcheck-strict", action="store_true", help="`imprecise` results fail too")
    group.addoption("--opcheck-out", default="reports", help="folder for results and the report")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Reporting(config), "opcheck-reporting")


def pytest_sessionstart(session: pytest.Session) -> None:
    if _is_asked_for(session.config):
        _session(session.config)  # a mistyped name is refused before any work starts


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "opcheck_item" in metafunc.fixturenames:
        workers = getattr(metafunc.config, "workerinput", {}).get("workercount", 1)
        session = _session(metafunc.config)
        if workers > 1:
            _ = session.processes
        shares = session.plan.dealt(workers)
        metafunc.parametrize("opcheck_item", shares, ids=str, indirect=True)


@pytest.fixture
def opcheck_item(request: pytest.FixtureRequest) -> "ItemRun":
    """One op and dtype of the selection. For opcheck's own suites."""
    from opcheck.runner.session import ItemRun

    run = request.node.stash[_ITEM_RUN] = ItemRun(_session(request.config), request.param)
    return run


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    report = yield
    if report.when == "call" and _ITEM_RUN in item.stash:
        report.opcheck_payload = item.stash[_ITEM_RUN].payload
        del item.stash[_ITEM_RUN]
    return report


class _Reporting:
    """The hooks of the process that writes results: xdist's controller, or the only process."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._is_worker = hasattr(config, "workerinput")
        self._began = False

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._begin(item.nodeid for item in session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._begin(ids)
        if self._began:
            _session(self._config).stop_backends()  # the workers have their own

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._began and _NODE_ID.search(report.nodeid):
            error = f"{report.nodeid}: {report.longreprtext}" if report.failed else None
            _session(self._config).receive(vars(report).pop("opcheck_payload", None), error)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        summary = self._config.stash[SESSION].finish() if SESSION in self._config.stash else None
        if summary and summary.problems and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        session = self._config.stash.get(SESSION, None)
        if session and session.summary:
            terminalreporter.section("opcheck")
            for line in (*session.summary.closing_lines(), session.summary.verdict):
                terminalreporter.line(line)
            terminalreporter.line(f"report: {session.page}")

    def _begin(self, node_ids: Iterable[str]) -> None:
        if self._began or self._is_worker or self._config.option.collectonly:
            return
        items = [(found[1], found[2]) for found in map(_NODE_ID.search, node_ids) if found]
        try:
            if items:
                _session(self._config).begin(list(dict.fromkeys(items)))
                self._began = True
            elif _is_asked_for(self._config):
                raise UsageError("no opcheck suite was collected. Add: --pyargs opcheck.suites")
        except UsageError as error:
            _session(self._config).refusal = error
            pytest.exit(f"opcheck: {error}", pytest.ExitCode.USAGE_ERROR)


def _is_asked_for(config: pytest.Config) -> bool:
    return any(config.getoption(f"opcheck_{name}") for name in _REPEATABLE)


def _session(config: pytest.Config) -> "Session":
    if SESSION not in config.stash:
        from opcheck.runner.plan import Plan
        from opcheck.runner.session import Session

        option = config.option
        try:
            plan = Plan.of(
                backends=option.opcheck_backend,
                ops=option.opcheck_op,
                dtypes=option.opcheck_dtype,
                checks=option.opcheck_check,
                level=option.opcheck_level,
                seed=option.opcheck_seed,
                strict=option.opcheck_strict,
                known_files=option.opcheck_known,
            )
        except UsageError as error:
            raise pytest.UsageError(f"opcheck: {error}") from None
        config.stash[SESSION] = Session(plan, Path(option.opcheck_out).absolute())
    return config.stash[SESSION]
