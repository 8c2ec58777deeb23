"""One Chromium and one tab for all the page's tests, and two reports that most of them read."""

import json
from contextlib import chdir

import pytest

from tests.support.page import GRAPHS, LARGER, RESULTS, Tab
from tests.support.results import result


@pytest.fixture(scope="package")
def browser():
    pytest.importorskip("playwright")
    from benchmarks.browser import CHROMIUM, chromium

    if not CHROMIUM:
        pytest.skip("it needs Chromium on PATH")
    with chromium() as started:
        yield started


@pytest.fixture(scope="package")
def shared_tab(browser):
    context = browser.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"])
    return Tab(context.new_page())


@pytest.fixture
def tab(shared_tab):
    """Offline, and with no error, prompt or request for anything else."""
    shared_tab.reset()
    yield shared_tab
    assert shared_tab.troubles == []


@pytest.fixture(scope="package")
def report_on(write_results, cli, tmp_path_factory):
    """Write a report with timings and, if `old` is given, a baseline. Return its address."""

    def run(results, old=None, name="acme", **header):
        folder = tmp_path_factory.mktemp("page")
        bench = {"format": 1, "started": name, "seed": 0, "size": 512}
        bench["backends"] = {name: {"device": name}}
        timing = dict.fromkeys(("op", "workload", "dtype", "backend", "case"), name)
        timing |= {"status": "pass", "seconds": {"forward": 0.00125}}
        (folder / "bench").write_text(f"{json.dumps(bench)}\n{json.dumps(timing)}\n")
        write_results(folder / "run", results, **header)
        baseline = [] if old is None else ["--baseline", write_results(folder / "old", old)]
        with chdir(folder):
            cli("report", "run", "bench", *baseline)
        return (folder / "reports" / "index.html").as_uri()

    return run


@pytest.fixture(scope="package")
def small(report_on):
    """A run that is cut off, against a baseline, with something in every view."""
    cases = dict.fromkeys((f"{r['op']}:{r['dtype']}" for r in RESULTS), 0) | {"cos:float32": 1}
    header = {"known": {"slow-tanh": "It is a table."}, "graphs": GRAPHS}
    return report_on(RESULTS, [result("fail"), RESULTS[7]], plan={"cases": cases}, **header)


@pytest.fixture(scope="package")
def larger(report_on):
    """A whole run whose names and values are parts of each other."""
    known = {"sums": "It adds in 16 bits.", "sums-wide": "It overflows.", "mended": "It is gone."}
    plan = {"checks": ["parity", "toggles", "determinism"], "sample": 3}
    plan["rerun_options"] = {"acme": ["-b", "my kernels.py:Acme", "--seed", "3"]}
    return report_on(LARGER, plan=plan, known=known, unmatched={"shipped": ["mended"]})


@pytest.fixture
def open_views(tab):
    """Show each view of a report in turn, with all of its rows opened."""

    def run(report):
        tab.open(report)
        for view in tab.page.eval_on_selector_all("section", "all => all.map(one => one.id)"):
            tab.go(report, f"view={view}")
            tab.page.eval_on_selector_all(f"#{view} details", "all => all.map(d => d.open = true)")
            tab.settle()
            yield view

    return run
