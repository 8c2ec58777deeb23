"""Renders the report as JUnit XML.

A test is an op in one dtype on one backend, since CI viewers choke on a test for each case.
A call that one of the user's own tests made is a test too.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from opcheck.causes import CauseGroup
from opcheck.causes.text import format_groups
from opcheck.core.files.calls import Ending, get_call_name
from opcheck.core.result import UNCHECKED_STATUSES
from opcheck.core.result_text import (
    count_labels,
    format_counts,
    format_label_counts,
)
from opcheck.report.calls import CallRow, find_fault
from opcheck.report.changes import Change
from opcheck.report.columns import CallsColumn
from opcheck.report.grid import Cell, Grid
from opcheck.report.omissions import ADVICE
from opcheck.report.overall import Report
from opcheck.report.summary import NOT_RUN

_NOT_IN_XML = re.compile("[^\t\n\r -\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_TOTALS = {"failure": "failures", "error": "errors", "skipped": "skipped"}
_MAX_FAILURES, _MAX_LENGTH = 3, 10_000


def render_junit(report: Report, grid: Grid) -> str:
    root = Element("testsuites", name="opcheck")
    # This test fails on all that no other shows, such as a missing shard or lost coverage.
    whole = SubElement(root, "testsuite", name="opcheck")
    verdict = SubElement(whole, "testcase", classname="opcheck", name="verdict")
    verdict.set("time", "0.000")
    tag = "error" if report.gaps else "failure" if report.problems else "system-out"
    outcome = SubElement(verdict, tag, {"message": report.verdict} if report.problems else {})
    outcome.text = "\n".join(
        [report.verdict, *report.omissions, *map(": ".join, report.failed_tests)]
    )
    suites = {c: SubElement(root, "testsuite", name=c.label) for c in report.columns}
    regressions = defaultdict(list)
    for change in report.regressions:
        call, item = get_call_name(change.result), (change.result.op, change.result.dtype)
        regressions[change.column, call or item].append(change)
    for row in report.calls:
        file, _, test = row.facts.call.partition("::")
        module = file.removesuffix(".py").replace("/", ".")
        names = {"classname": module, "name": test or file, "time": f"{row.facts.seconds:.3f}"}
        SubElement(suites[row.column], "testcase", names).append(
            _build_call_outcome(row, regressions[row.column.label, row.facts.call])
        )
    causes = _divide_groups(report)
    for op, cells in grid.ops.items():
        for (column, dtype), cell in cells.items():
            if isinstance(column, CallsColumn):
                continue
            # Viewers take the dots of a class's name for those of packages.
            names = {
                "classname": f"{column.label.replace('.', '_')}.{op}",
                "name": f"{op}[{dtype}]",
                "time": _format_total_time(result.seconds or 0 for result in cell.results),
            }
            place = column.label, (op, dtype)
            SubElement(suites[column], "testcase", names).append(
                _build_outcome(cell, causes[place], regressions[place], column.strict)
            )
    for parent in (root, *root):
        tests = parent.findall(".//testcase")
        parent.set("tests", str(len(tests)))
        parent.set("time", _format_total_time(float(test.attrib["time"]) for test in tests))
        parent.attrib |= {name: str(len(parent.findall(f".//{t}"))) for t, name in _TOTALS.items()}
    del root.attrib["skipped"]  # the schema of Jenkins' xUnit allows it only on a suite
    indent(root)
    text = tostring(root, "unicode")
    return '<?xml version="1.0" encoding="utf-8"?>\n' + _NOT_IN_XML.sub("\ufffd", text) + "\n"


def _divide_groups(report: Report) -> dict[object, list[CauseGroup]]:
    """Give each test the groups of new failures that it has a part in, with only its own cases."""
    groups: dict[object, list[CauseGroup]] = defaultdict(list)
    for group in report.new_groups:
        for dtype in group.dtypes:
            own = [result for result in group.results if result.dtype == dtype]
            groups[group.column.label, (group.op, dtype)].append(replace(group.found, results=own))
    return groups


def _format_total_time(seconds: Iterable[float]) -> str:
    """Add up seconds, to the three decimals that Jenkins' xUnit schema allows."""
    return f"{sum(seconds):.3f}"


def _build_call_outcome(row: CallRow, regressions: Sequence[Change]) -> Element:
    text = f"{row.text}: {format_counts(row.results)}"
    if (
        not row.is_problem
        and row.facts.ending is Ending.PASSED
        and "pass" in count_labels(row.results)
    ):
        outcome = Element("system-out")
        outcome.text = text
        return outcome
    is_error = find_fault(row.facts) in (Ending.RAISED, Ending.INTERRUPTED)
    tag = "error" if is_error else "failure" if row.is_problem else "skipped"
    changes = "\n".join(f"{change.result.id}: {change.text}" for change in regressions)
    outcome = Element(tag, message=text)
    parts = [f"rerun: {row.facts.rerun}", row.message, changes]
    outcome.text = "\n\n".join(filter(None, parts))[:_MAX_LENGTH]
    return outcome


def _build_outcome(
    cell: Cell, new: Sequence[CauseGroup], regressions: Sequence[Change], strict: bool
) -> Element:
    """Return the element that says whether a cell's test failed, was skipped or passed."""
    if new:
        outcome = Element("failure", message=cell.text)
        outcome.text = format_groups(new, _MAX_FAILURES)[:_MAX_LENGTH]
    elif NOT_RUN in (cell.label, *cell.counts):
        outcome = Element("error", message=cell.text)
    elif cell.unjudged:
        outcome = Element("failure", message=f"not checked: {format_label_counts(cell.counts)}")
        outcome.text = "\n".join(each.describe(ADVICE) for each in cell.unjudged)[:_MAX_LENGTH]
    elif regressions:
        outcome = Element("failure", message=f"worse than the baseline: {cell.text}")
        outcome.text = "\n".join(f"{c.result.id}: {c.text}" for c in regressions)[:_MAX_LENGTH]
    elif any(result.fails(strict) for result in cell.results):
        outcome = Element("skipped", message=f"it fails in the baseline too: {cell.text}")
    elif cell.label in UNCHECKED_STATUSES:
        outcome = Element("skipped", message=f"nothing was checked: {cell.text}")
    elif not cell.counts.keys() & {"pass", "imprecise"}:
        outcome = Element("skipped", message=f"known issues cover all of it: {cell.text}")
    else:
        outcome = Element("system-out")
        outcome.text = cell.text
    return outcome
