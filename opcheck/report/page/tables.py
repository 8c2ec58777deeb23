"""Builds the rows of the page's tables of known issues, contracts, accuracy and blocks."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median_high
from typing import NamedTuple

from opcheck.core.contract import Contract
from opcheck.core.files.calls import get_call_name
from opcheck.core.grades import Grade, find_lowest, sum_up_grades
from opcheck.core.result import OUTSIDE_CONTRACT, WRONG_STATUSES, Result
from opcheck.report.columns import Column
from opcheck.report.grid import Cell, Grid
from opcheck.report.overall import Report


class BudgetUse(NamedTuple):
    """The shares of their budgets that some cases used."""

    median: float
    worst: float


class LowestGrade(NamedTuple):
    """The lowest grade of some cases. tensors: those that have it, unless all do."""

    grade: Grade
    tensors: list[str]


class AccuracyRow(NamedTuple):
    op: str
    dtype: str
    cases: int
    uses: dict[Column, BudgetUse]
    grades: dict[Column, LowestGrade]  # of all of a backend's cases

    @property
    def best(self) -> BudgetUse | None:
        """The least use, or None if all backends are level."""
        return min(self.uses.values()) if len(set(self.uses.values())) > 1 else None


class BlockRow(NamedTuple):
    name: str
    labels: dict[Column, str]
    counts: dict[Column, Mapping[str, int]]  # from each backend's most optimised run


class KnownIssueRow(NamedTuple):
    """A known issue. With no cases, it no longer occurs."""

    name: str
    backend: str
    cases: int
    reason: str


class ContractRow(NamedTuple):
    """A contract on one backend. owners: its calls, or else its ops."""

    text: str
    losses: str
    backend: str
    owners: list[str]
    cases: int
    outside: int


def list_contracts(columns: Sequence[Column], field: str) -> Iterator[ContractRow]:
    """List the contracts in a field of the results: `contract` or `explained_by`."""
    for column in columns:
        members: dict[Contract, list[Result]] = defaultdict(list)
        for result in column.results:
            if contract := getattr(result, field):
                members[contract].append(result)
        for contract, results in members.items():
            owners = list(dict.fromkeys(get_call_name(r) or r.op for r in results))
            outside = sum((r.note or "").startswith(OUTSIDE_CONTRACT) for r in results)
            losses = contract.describe_losses()
            yield ContractRow(repr(contract), losses, column.label, owners, len(results), outside)


def list_known_issues(report: Report) -> list[KnownIssueRow]:
    entries = []
    for column in report.columns:
        reasons = column.reasons
        cases = Counter(name for r in column.results if r.known for name in r.known.split())
        entries += [
            KnownIssueRow(n, column.label, count, reasons.get(n, "")) for n, count in cases.items()
        ]
    for run in report.runs:
        labels = ", ".join(column.label for column in report.columns if column.run is run)
        reasons = run.header.known
        stale = (*run.stale.own, *run.stale.shipped)
        entries += [KnownIssueRow(name, labels, 0, reasons.get(name, "")) for name in stale]
    return sorted(entries, key=lambda entry: (entry.cases > 0, entry))


def list_accuracy_rows(grid: Grid) -> Iterator[AccuracyRow]:
    """Compare the backends, for each op and dtype, on the cases that all have measured."""
    for op, cells in grid.ops.items():
        by_dtype: dict[str, dict[Column, dict[str, float]]] = defaultdict(dict)
        for (column, dtype), cell in cells.items():
            if shares := _find_worst_by_case(cell):
                by_dtype[dtype][column] = shares
        for dtype, by_column in by_dtype.items():
            common = set.intersection(*map(set, by_column.values()))
            uses = {
                column: BudgetUse(median_high(own), max(own))
                for column, shares in by_column.items()
                if (own := [shares[case] for case in common])
            }
            grades = {c: low for c in by_column if (low := _find_lowest_grade(cells[c, dtype]))}
            if uses or grades:
                yield AccuracyRow(op, dtype, len(common), uses, grades)


def _find_lowest_grade(cell: Cell) -> LowestGrade | None:
    """A cell that fails has none: those of its passing cases would flatter it."""
    if cell.label in WRONG_STATUSES or not (grades := sum_up_grades(cell.results)):
        return None
    lowest = find_lowest(grades.values())
    tensors = [key.tensor for key, grade in grades.items() if grade is lowest]
    return LowestGrade(lowest, tensors if len(tensors) < len(grades) else [])


def _find_worst_by_case(cell: Cell) -> dict[str, float]:
    """Return the most budget that any of the op's kernels used in each parity case."""
    shares: dict[str, float] = {}
    for result in cell.results:
        if result.check == "parity" and result.budget_used is not None:
            shares[result.settings] = max(result.budget_used, shares.get(result.settings, 0))
    return shares


def list_block_rows(grid: Grid, blocks: Mapping[str, object]) -> Iterator[BlockRow]:
    for op, cells in grid.ops.items():
        if op in blocks:
            whole: dict[Column, Cell] = defaultdict(Cell)
            for (column, _), cell in cells.items():
                whole[column].results += cell.results
                whole[column].planned += cell.planned
                whole[column].is_shard_missing |= cell.is_shard_missing
            counts = {}
            for column, cell in whole.items():
                if seen := [r.counts for r in cell.results if r.counts and r.check == "toggles"]:
                    counts[column] = max(seen, key=len)
            yield BlockRow(op, {column: cell.label for column, cell in whole.items()}, counts)
