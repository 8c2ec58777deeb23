"""The pytest plugin. It imports nothing heavy until an opcheck suite or option is in play."""

import os
import re
from collections.abc import Generator, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from opcheck.core.errors import UsageError
from opcheck.core.options import DECLARATIONS, Options

if TYPE_CHECKING:
    from opcheck.runner.session import ItemRun, Session

SESSION = pytest.StashKey["Session"]()
_ITEM_RUN = pytest.StashKey["ItemRun"]()
# Under xdist the controller sees only node ids.
_NODE_ID = re.compile(r"::test_opcheck_op\[(?:process(\d+)|(\w+)-(\w+))(?:-\d+of\d+)?\]$")
# The phase of a report that only carries results, from the middle of a test.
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
    config.pluginmanager.register(_Reporting(config), "opcheck-reporting")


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
    if session := node.config.stash.get(SESSION, None):
        node.workerinput["opcheck_options"] = asdict(session.plan.options)
    if node.gateway.spec.popen:
        node.workerinput["opcheck_controller"] = os.getpid()


def pytest_sessionstart(session: pytest.Session) -> None:
    if _is_asked_for(session.config):
        _session(session.config)  # a mistyped name is refused before any work starts


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "opcheck_item" in metafunc.fixturenames:
        workers = getattr(metafunc.config, "workerinput", {}).get("workercount", 1)
        shares = _session(metafunc.config).shares(workers)
        metafunc.parametrize("opcheck_item", shares, ids=str, indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, Any, Any]:
    """The tests of further processes serve whichever ops `-k` selects, so it must not see them."""
    found = ((index, item, _NODE_ID.search(item.nodeid)) for index, item in enumerate(items))
    further = {item: index for index, item, match in found if match and match[1]}
    had_ops = bool(_items_in(item.nodeid for item in items))
    items[:] = [item for item in items if item not in further]
    result = yield
    selected = _items_in(item.nodeid for item in items)
    if selected or (further and not had_ops):
        _session(config).select(selected)
        for item, index in further.items():
            items.insert(index, item)
    return result


@pytest.fixture
def opcheck_item(request: pytest.FixtureRequest) -> "ItemRun":
    """One share of the selection. For opcheck's own suites."""
    from opcheck.runner.session import ItemRun

    node = request.node

    def send(payload: str) -> None:
        report = pytest.TestReport(
            node.nodeid, node.location, {}, "passed", None, _INTERIM, opcheck_payload=payload
        )
        node.ihook.pytest_runtest_logreport(report=report)

    run = node.stash[_ITEM_RUN] = ItemRun(_session(request.config), request.param, send)
    return run


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    report = yield
    if report.when == "call" and _ITEM_RUN in item.stash:
        run = item.stash[_ITEM_RUN]
        report.opcheck_payload = run.unsent() if run.is_finished else None
        report.opcheck_environments = run.environments if run.is_finished else None
        del item.stash[_ITEM_RUN]
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report: pytest.TestReport) -> tuple[str, str, str] | None:
    return ("", "", "") if report.when == _INTERIM else None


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
            if environments := vars(report).pop("opcheck_environments", None):
                _session(self._config).receive_environments(environments)
            if (payload := vars(report).pop("opcheck_payload", None)) is not None:
                _session(self._config).receive(payload)
            elif report.failed:
                _session(self._config).receive_error(f"{report.nodeid}: {report.longreprtext}")

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        try:
            report = self._config.stash[SESSION].finish() if SESSION in self._config.stash else None
        except UsageError as error:
            pytest.exit(f"opcheck: {error}", pytest.ExitCode.USAGE_ERROR)
        if report and report.problems and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        session = self._config.stash.get(SESSION, None)
        if session and session.report:
            terminalreporter.section("opcheck")
            for line in (*session.report.list_closing_lines(), session.report.verdict):
                terminalreporter.line(line)
            terminalreporter.line(f"report: {session.page}")

    def _begin(self, node_ids: Iterable[str]) -> None:
        if self._began or self._is_worker or self._config.option.collectonly:
            return
        ids = list(node_ids)
        processes = {int(match[1] or 0) for match in map(_NODE_ID.search, ids) if match}
        try:
            if processes:
                _session(self._config).select(_items_in(ids))
                _session(self._config).begin(processes)
                self._began = True
            elif _is_asked_for(self._config):
                raise UsageError("no opcheck suite was collected. Add: --pyargs opcheck.suites")
        except UsageError as error:
            _session(self._config).refusal = error
            pytest.exit(f"opcheck: {error}", pytest.ExitCode.USAGE_ERROR)


def _items_in(node_ids: Iterable[str]) -> list[tuple[str, str]]:
    return [(match[2], match[3]) for match in map(_NODE_ID.search, node_ids) if match and match[2]]


def _get_flags(config: pytest.Config) -> dict[str, Any]:
    return {name: config.getoption(f"opcheck_{name}") for name in _FLAGS}


def _is_asked_for(config: pytest.Config) -> bool:
    return any(value for name, value in _get_flags(config).items() if name not in _ADJUSTING)


def _session(config: pytest.Config) -> "Session":
    if SESSION not in config.stash:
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
            config.stash[SESSION] = Session(make_plan(options), Path(options.out).absolute())
        except UsageError as error:
            raise pytest.UsageError(f"opcheck: {error}") from None
        if worker := getattr(config, "workerinput", None):
            select_card(int(re.sub(r"\D", "", worker["workerid"]) or 0))
            if worker.get("opcheck_controller") == os.getppid():
                exit_with_parent(os.getppid())
    return config.stash[SESSION]
