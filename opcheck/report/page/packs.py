"""The cases within the page. Each op's are packed apart, and unpacked only when they are shown."""

import gzip
import json
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from opcheck.core.result import Result
from opcheck.core.result_text import get_label, sort_worst_first
from opcheck.report.columns import Column
from opcheck.report.failures import Group
from opcheck.report.grid import Grid

# Of each op, backend and dtype.
_MOST_PICTURED = 20
_DETAILS = ("note", "known", "rerun", "observed", "counts", "find_seed")


def packed(value: object) -> str:
    text = json.dumps(value, separators=(",", ":"))
    return b64encode(gzip.compress(text.encode(), compresslevel=4, mtime=0)).decode()


def packs_of(grid: Grid, columns: Iterable[Column], groups: Iterable[Group]) -> dict[str, str]:
    places = {column: place for place, column in enumerate(columns)}
    numbers = {id(result): group.number for group in groups for result in group.results}
    return {
        op: packed(
            [
                row
                for (column, _), cell in cells.items()
                for row in _rows(cell.results, places[column], numbers)
            ]
        )
        for op, cells in grid.ops.items()
    }


def _rows(results: list[Result], column: int, groups: Mapping[int, int]) -> Iterator[list[Any]]:
    """As `casesOf` in data.js reads them."""
    pictured = set(map(id, sort_worst_first(r for r in results if r.findings)[:_MOST_PICTURED]))
    for result in results:
        details = {key: value for key in _DETAILS if (value := getattr(result, key)) is not None}
        if id(result) in pictured:
            details["findings"] = [finding.to_json() for finding in result.findings]
        elif result.findings:
            details["findings"] = [
                {"tensor": f.tensor, "symptom": f.symptom, "text": f.text} for f in result.findings
            ]
            details["is_abridged"] = any(finding.picture for finding in result.findings)
        place = [column, result.id, result.dtype, result.check, result.kernel]
        yield [*place, get_label(result), result.budget_used, groups.get(id(result)), details]
