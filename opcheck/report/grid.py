"""The report's grid: results by op, backend and dtype."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from opcheck.core.coverage import Shortfall
from opcheck.core.dtypes import TESTABLE_DTYPES
from opcheck.core.files.calls import Ending
from opcheck.core.result import UNCHECKED_STATUSES, WRONG_STATUSES, Result, checked_something
from opcheck.core.result_text import count_labels, format_label_counts, get_label
from opcheck.core.wording import abbreviate
from opcheck.report.columns import CallsColumn, Column, add_not_run
from opcheck.report.overall import Report
from opcheck.report.summary import NOT_RUN


class Row(NamedTuple):
    """An op, and perhaps only one of its kernels or one call of a test."""

    op: str
    kernel: str | None = None
    call: str | None = None

    @property
    def is_whole(self) -> bool:
        return not (self.kernel or self.call)


@dataclass
class Cell:
    """The results of one op, or one of its kernels, on one backend in one dtype."""

    results: list[Result] = field(default_factory=list)
    planned: int = 0
    is_shard_missing: bool = False  # then nobody has counted its cases
    unjudged: list[Shortfall] = field(default_factory=list)  # asked for, and not judged
    unchecked_calls: list[str] = field(default_factory=list)  # their cases are not all that was due

    @cached_property
    def counts(self) -> dict[str, int]:
        return add_not_run(count_labels(self.results), self.planned)

    @cached_property
    def label(self) -> str:
        worst = next(iter(self.counts), NOT_RUN)
        if worst in WRONG_STATUSES:
            return worst
        if NOT_RUN in self.counts or self.is_shard_missing:
            return NOT_RUN
        if not checked_something(self.results):
            return "inconclusive" if "inconclusive" in self.counts else "unsupported"
        return "inconclusive" if self.unjudged or self.unchecked_calls else worst

    @property
    def budget_used(self) -> float | None:
        """The largest share of a budget that a case with the cell's label used."""
        shares = (r.budget_used for r in self.results if get_label(r) == self.label)
        return max((share for share in shares if share is not None), default=None)

    @property
    def is_mostly_unchecked(self) -> bool:
        """True if the cell passes, although most of its cases checked nothing."""
        unchecked = sum(self.counts.get(label, 0) for label in UNCHECKED_STATUSES)
        return self.label == "pass" and 2 * unchecked > len(self.results)

    @property
    def shortfalls(self) -> list[str]:
        """What was due here, and went unjudged."""
        texts = [f"not checked: {each.subject}" for each in self.unjudged if each.subject]
        calls = abbreviate(self.unchecked_calls)
        return texts + [f"not fully checked: {calls}"] * bool(calls)

    @property
    def text(self) -> str:
        if self.is_shard_missing:
            return "not run: its shard is missing"
        return "; ".join([format_label_counts(self.counts), *self.shortfalls])


class Grid:
    """A report's cells.

    rows: each op, followed by its named kernels and its calls. dtypes: those that each column has.
    """

    def __init__(self, report: Report) -> None:
        self._cells: dict[Row, dict[tuple[Column, str], Cell]] = defaultdict(
            lambda: defaultdict(Cell)
        )
        for column in report.columns:
            if isinstance(column, CallsColumn):
                self._fill_calls(column)
            else:
                self._fill(column, shows_missing=bool(report.merge_errors))
        ops = {row.op: place for place, row in enumerate(self._cells) if row.is_whole}
        self.rows = {
            row: dict(self._cells[row])
            for row in sorted(self._cells, key=lambda row: (ops[row.op], not row.is_whole))
        }
        places = {place for cells in self.rows.values() for place in cells}
        dtypes = dict.fromkeys([*TESTABLE_DTYPES, *sorted(dtype for _, dtype in places)])
        self.dtypes = {
            column: own
            for column in report.columns
            if (own := [dtype for dtype in dtypes if (column, dtype) in places])
        }

    @property
    def ops(self) -> dict[str, dict[tuple[Column, str], Cell]]:
        return {row.op: cells for row, cells in self.rows.items() if row.is_whole}

    def _fill_calls(self, column: CallsColumn) -> None:
        for facts, results in column.run.calls:
            is_whole = facts.ending in (Ending.PASSED, Ending.FAILED, Ending.STALE)
            for result in results:
                for row in (Row(result.op), Row(result.op, call=facts.call)):
                    cell = self._cells[row][column, result.dtype]
                    cell.results.append(result)
                    if (facts.unjudged or not is_whole) and facts.call not in cell.unchecked_calls:
                        cell.unchecked_calls.append(facts.call)

    def _fill(self, column: Column, shows_missing: bool) -> None:
        def get_cells(op: str, kernel: str | None, dtype: str) -> list[Cell]:
            rows = dict.fromkeys((Row(op), Row(op, kernel)))
            return [self._cells[row][column, dtype] for row in rows]

        run = column.run
        for item in run.shards.items if run.shards and shows_missing else ():
            op, _, dtype = item.rpartition(":")
            self._cells[Row(op)][column, dtype].is_shard_missing = item not in run.plan.cases
        for (op, backend, kernel, dtype), count in run.planned.items():
            for cell in get_cells(op, kernel, dtype) if backend == column.backend and count else ():
                cell.planned += count
        for result in column.results:
            for cell in get_cells(result.op, result.kernel, result.dtype):
                cell.results.append(result)
        for (op, kernel, _), cells in self._cells.items() if column.coverage.unjudged else ():
            for (own, dtype), cell in cells.items():
                if own is column:
                    unjudged = column.coverage.unjudged
                    cell.unjudged = [each for each in unjudged if each.concerns(op, kernel, dtype)]
