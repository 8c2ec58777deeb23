"""The rows of the page's tables."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from statistics import median_high
from typing import NamedTuple

from opcheck.core.result_text import KNOWN
from opcheck.report.columns import Column
from opcheck.report.grid import Cell, Grid
from opcheck.report.overall import Report
from opcheck.report.summary import NOT_RUN


class Tile(NamedTuple):
    name: str
    number: int
    words: str
    link: str
    tone: str = ""


class Use(NamedTuple):
    """Of the budget."""

    median: float
    worst: float


class Accuracy(NamedTuple):
    op: str
    dtype: str
    cases: int
    uses: dict[Column, Use]

    @property
    def best(self) -> Use | None:
        return min(self.uses.values()) if len(set(self.uses.values())) > 1 else None


class BlockRow(NamedTuple):
    name: str
    labels: dict[Column, str]
    counts: dict[Column, Mapping[str, int]]


class Entry(NamedTuple):
    """A known issue. With no cases, it no longer occurs."""

    name: str
    backend: str
    cases: int
    reason: str


def tiles_of(report: Report) -> list[Tile]:
    counts = sum((Counter(column.counts) for column in report.columns), Counter[str]())
    ran, new = counts.total() - counts[NOT_RUN], len(report.new_failures)
    planned = f"of {report.planned:,} planned" + (
        ", and some files do not fit" if report.misfits else ""
    )
    known = known_entries(report)
    stale = sum(not entry.cases for entry in known)
    since = "since the baseline" if report.baseline else "that no known issue covers"
    fixed = Tile("Fixed", stale, "known issues that no longer occur", "view=known")
    if report.baseline:
        words = since + (f", and {stale:,} of the known issues" if stale else "")
        fixed = Tile("Fixed", len(report.fixes), words, "view=changes")
    unchecked = f"{counts['unsupported']:,} unsupported, {counts['inconclusive']:,} inconclusive"
    entries = f"cases, under {len(known) - stale:,} of the known issues"
    return [
        Tile("Ran", ran, planned, "view=cases", "bad" if report.gaps else ""),
        Tile("New failures", new, since, "view=failures", "bad" if new else ""),
        fixed._replace(tone="good" if fixed.number else ""),
        Tile("Known", counts[KNOWN], entries, "view=known"),
        Tile(
            "Imprecise",
            counts["imprecise"],
            "right, but less accurate",
            "view=failures&status=imprecise",
        ),
        Tile(
            "Not checked",
            counts["unsupported"] + counts["inconclusive"],
            unchecked,
            "view=cases&status=not+checked",
        ),
    ]


def known_entries(report: Report) -> list[Entry]:
    entries = []
    for column in report.columns:
        reasons = column.run.header.known
        cases = Counter(name for r in column.results if r.known for name in r.known.split())
        entries += [Entry(n, column.label, count, reasons.get(n, "")) for n, count in cases.items()]
    for run in report.runs:
        labels = ", ".join(column.label for column in report.columns if column.run is run)
        reasons = run.header.known
        stale = (*run.stale.own, *run.stale.shipped)
        entries += [Entry(name, labels, 0, reasons.get(name, "")) for name in stale]
    return sorted(entries, key=lambda entry: (entry.cases > 0, entry))


def accuracy_rows(grid: Grid) -> Iterator[Accuracy]:
    for op, cells in grid.ops.items():
        by_dtype: dict[str, dict[Column, dict[str, float]]] = defaultdict(dict)
        for (column, dtype), cell in cells.items():
            if shares := _shares_by_case(cell):
                by_dtype[dtype][column] = shares
        for dtype, by_column in by_dtype.items():
            if common := set.intersection(*map(set, by_column.values())):
                uses = {
                    column: Use(median_high(own), max(own))
                    for column, shares in by_column.items()
                    for own in [[shares[case] for case in common]]
                }
                yield Accuracy(op, dtype, len(common), uses)


def _shares_by_case(cell: Cell) -> dict[str, float]:
    shares: dict[str, float] = {}
    for result in cell.results:
        if result.check == "parity" and result.budget_used is not None:
            shares[result.settings] = max(result.budget_used, shares.get(result.settings, 0))
    return shares


def block_rows(grid: Grid, blocks: Mapping[str, object]) -> Iterator[BlockRow]:
    for op, cells in grid.ops.items():
        if op in blocks:
            whole: dict[Column, Cell] = defaultdict(Cell)
            for (column, _), cell in cells.items():
                whole[column].results += cell.results
                whole[column].planned += cell.planned
                whole[column].is_missing |= cell.is_missing
            counts = {
                column: max(counted, key=len)
                for column, cell in whole.items()
                if (
                    counted := [r.counts for r in cell.results if r.counts and r.check == "toggles"]
                )
            }
            yield BlockRow(op, {column: cell.label for column, cell in whole.items()}, counts)
