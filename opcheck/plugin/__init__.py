"""The pytest plugin. It imports nothing heavy until an opcheck suite or option is in play."""

import os
from collections.abc import Generator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from opcheck.core.call_log import CallLog
from opcheck.plugin.calls import TRACKER, CallTracker
from opcheck.plugin.controller import Controller
from opcheck.plugin.suites import (
    COUNTS,
    FLAGS,
    INTERIM,
    NODE_ID,
    SESSION,
    get_session,
    is_asked_for,
    parse_items,
)

if TYPE_CHECKING:
    from opcheck.runner.session import UnitRun


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opcheck")
    for name, option in FLAGS.items():
        parsing: dict[str, Any] = {"action": "store_true"}
        if option.flag_type is not bool:
            action = "append" if option.is_repeatable else "store"
            parsing = {"action": action, "type": option.flag_type, "metavar": option.flag.metavar}
        flag = f"--opcheck-{option.flag.name}"
        group.addoption(flag, dest=f"opcheck_{name}", default=None, help=option.help, **parsing)
    help_text = "Fail only on what is worse than in these results."
    group.addoption("--opcheck-baseline", metavar="RESULTS", help=help_text)


def pytest_configure(config: pytest.Config) -> None:
    option = config.option
    is_reported = option.opcheck_out is not None or option.opcheck_baseline is not None
    log = CallLog(config.invocation_params.dir, option.opcheck_known or (), is_reported)
    config.pluginmanager.register(CallTracker(log), TRACKER)
    if option.opcheck_baseline and hasattr(config, "workerinput"):
        option.maxfail = 0  # only the controller knows which failures are new, and it stops all
    if not any(isinstance(plugin, Controller) for plugin in config.pluginmanager.get_plugins()):
        config.pluginmanager.register(Controller(), "opcheck-controller")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config: pytest.Config) -> None:
    """Keep xdist from copying pytest into the folder of a remote worker, which has its own."""
    if is_asked_for(config) or "opcheck.suites" in config.args:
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
    if is_asked_for(session.config):
        get_session(session.config)  # a mistyped name is refused before any work starts


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "opcheck_item" in metafunc.fixturenames:
        workers = getattr(metafunc.config, "workerinput", {}).get("workercount", 1)
        units = get_session(metafunc.config).list_units(workers)
        metafunc.parametrize("opcheck_item", units, ids=str, indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, Any, Any]:
    """Hide the tests of secondary processes from `-k`, as they serve whichever ops it selects."""
    found = ((index, item, NODE_ID.search(item.nodeid)) for index, item in enumerate(items))
    hidden = {item: index for index, item, match in found if match and match["process"]}
    had_ops = bool(parse_items(item.nodeid for item in items))
    items[:] = [item for item in items if item not in hidden]
    result = yield
    selected = parse_items(item.nodeid for item in items)
    if selected or (hidden and not had_ops):
        get_session(config).select(selected)
        for item, index in hidden.items():
            items.insert(index, item)
    return result


@pytest.fixture
def opcheck_item(request: pytest.FixtureRequest) -> "UnitRun":
    """One work unit of the selection. For opcheck's own suites."""
    from opcheck.runner.session import UnitRun

    node, session, unit = request.node, get_session(request.config), request.param

    def send(**fields: Any) -> None:
        report = pytest.TestReport(
            node.nodeid, node.location, {}, "passed", None, INTERIM, **fields
        )
        node.ihook.pytest_runtest_logreport(report=report)

    if (worker := getattr(request.config, "workerinput", {})).pop(COUNTS, False):
        workers = worker["workercount"]
        send(**{COUNTS: session.count_stretch(session.list_units(workers), unit, workers)})
    return UnitRun(session, unit, lambda *payload: send(opcheck_payload=payload))


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report: pytest.TestReport) -> tuple[str, str, str] | None:
    return ("", "", "") if report.when == INTERIM else None
