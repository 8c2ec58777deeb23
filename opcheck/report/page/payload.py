"""Compresses the cases for the page: each op's apart, to be unpacked only when they are shown."""

import gzip
import json
from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from opcheck.core.result import Result
from opcheck.core.result_text import get_label, sort_worst_first
from opcheck.core.wording import format_count
from opcheck.report.columns import Column
from opcheck.report.failures import FailureGroup
from opcheck.report.grid import Grid, Row
from opcheck.report.overall import Report
from opcheck.report.summary import NOT_RUN

# For each op, backend and dtype, so many of the worst cases keep their pictures, beside examples.
_MAX_PICTURES = 20
_DETAILS = ("grades", "note", "known", "rerun", "observed", "counts", "find_seed", "call")


def compress(value: object) -> str:
    text = json.dumps(value, separators=(",", ":"), check_circular=False)
    return b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()


def compress_cases(report: Report, grid: Grid) -> dict[str, str]:
    """Return each op's rows, in the form that `loadCases` in scripts/data.js reads."""
    indices = {column: place for place, column in enumerate(report.columns)}
    groups = {id(result): group for group in report.groups for result in group.results}
    changes = {id(change.new): change.kind for change in report.changes if change.new}
    gaps = defaultdict(list)
    for row, column, dtype, status, details in _list_gaps(grid):
        name = f"{row.call or column.label}{f'/{row.kernel}' * bool(row.kernel)}:*:{row.op}:{dtype}"
        place = [indices[column], name, dtype, None, row.kernel]
        gaps[row.op].append([*place, status, None, None, details])
    compressed = {}
    for op, cells in grid.ops.items():
        rows: list[Any] = gaps[op]
        for (column, _), cell in cells.items():
            rows += _list_rows(cell.results, indices[column], groups, changes)
        compressed[op] = compress(rows)
    return compressed


def _list_gaps(grid: Grid) -> Iterator[tuple[Row, Column, str, str, dict[str, Any]]]:
    """Yield what a cell lacks, so that a search or a filter finds it as it would a case."""
    parts = ((row.op, cells) for row, cells in grid.rows.items() if not row.is_whole)
    divided = {(op, place) for op, cells in parts for place in cells}
    for row, cells in grid.rows.items():
        for place, cell in cells.items():
            if row.is_whole and (row.op, place) in divided:
                continue
            shared = {"is_gap": True, "call": row.call}
            if (count := cell.counts.get(NOT_RUN, 0)) or cell.is_shard_missing:
                note = f"{format_count(count, 'case')} did not run" if count else cell.text
                yield row, *place, NOT_RUN, shared | {"count": count, "note": note}
            if note := "; ".join(cell.shortfalls):
                yield row, *place, "inconclusive", shared | {"count": 0, "note": note}


def _list_rows(
    results: list[Result],
    column: int,
    groups: Mapping[int, FailureGroup],
    changes: Mapping[int, str],
) -> Iterator[list[Any]]:
    pictured = set(map(id, sort_worst_first(r for r in results if r.findings)[:_MAX_PICTURES]))
    for result in results:
        fields = vars(result)
        details = {key: fields[key] for key in _DETAILS if fields.get(key) is not None}
        if result.contract:
            details["contract"] = repr(result.contract)
        if result.explained_by:
            details |= {"explained": repr(result.explained_by), "explanation": result.explanation}
        if kind := changes.get(id(result)):
            details["change"] = kind
        if (group := groups.get(id(result))) and group.results[0] is result:
            details["is_example"] = True
        if id(result) in pictured or "is_example" in details:
            details["findings"] = [finding.to_json() for finding in result.findings]
        elif result.findings:
            details["findings"] = [
                {"tensor": f.tensor, "symptom": f.symptom, "text": f.text} for f in result.findings
            ]
            details["is_abridged"] = any(finding.picture for finding in result.findings)
        place = [column, result.id, result.dtype, result.check, result.kernel]
        yield [*place, get_label(result), result.budget_used, group and group.number, details]
