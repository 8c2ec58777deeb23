"""The report as JUnit XML. A test is an op and dtype on a backend: CI viewers choke on more."""

import re
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from opcheck.report.grid import Cell, Grid
from opcheck.report.overall import Report
from opcheck.report.summary import NOT_RUN, examples
from opcheck.result import UNTELLING_STATUSES

_NOT_IN_XML = re.compile("[^\t\n\r -\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_TOTALS = {"failure": "failures", "error": "errors", "skipped": "skipped"}
_EXAMPLES, _LONGEST = 3, 10_000


def junit_of(report: Report, grid: Grid) -> str:
    root = Element("testsuites", name="opcheck")
    # It fails on all that no single test shows, such as a missing shard or lost coverage.
    whole = SubElement(root, "testsuite", name="opcheck")
    verdict = SubElement(whole, "testcase", classname="opcheck", name="verdict")
    tag = "error" if report.gaps else "failure" if report.problems else "system-out"
    SubElement(
        verdict, tag, {"message": report.verdict} if report.problems else {}
    ).text = report.verdict
    suites = {c: SubElement(root, "testsuite", name=c.label) for c in report.columns}
    for op, cells in grid.ops.items():
        for (column, dtype), cell in cells.items():
            # Viewers take the dots of a class's name for those of packages.
            names = {
                "classname": f"{column.label.replace('.', '_')}.{op}",
                "name": f"{op}[{dtype}]",
            }
            SubElement(suites[column], "testcase", names).append(
                _outcome(cell, report, column.strict)
            )
    for parent in (root, *root):
        parent.set("tests", str(len(parent.findall(".//testcase"))))
        parent.attrib |= {name: str(len(parent.findall(f".//{t}"))) for t, name in _TOTALS.items()}
    indent(root)
    text = tostring(root, "unicode")
    return '<?xml version="1.0" encoding="utf-8"?>\n' + _NOT_IN_XML.sub("\ufffd", text) + "\n"


def _outcome(cell: Cell, report: Report, strict: bool) -> Element:
    if new := [result for result in cell.results if id(result) in report.new_ones]:
        outcome = Element("failure", message=cell.text)
        outcome.text = examples(new, _EXAMPLES)[:_LONGEST]
    elif NOT_RUN in (cell.label, *cell.counts):
        outcome = Element("error", message=cell.text)
    elif any(result.fails(strict) for result in cell.results):
        outcome = Element("skipped", message=f"it fails in the baseline too: {cell.text}")
    elif cell.label in UNTELLING_STATUSES:
        outcome = Element("skipped", message=f"nothing was checked: {cell.text}")
    elif not cell.counts.keys() & {"pass", "imprecise"}:
        outcome = Element("skipped", message=f"known issues cover all of it: {cell.text}")
    else:
        outcome = Element("system-out")
        outcome.text = cell.text
    return outcome
