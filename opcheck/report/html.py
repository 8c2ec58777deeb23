"""The report: one HTML file that needs nothing else."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from opcheck.dtypes import DTYPES
from opcheck.report.results import PAGE_FILE
from opcheck.report.summary import KNOWN, LABELS, Summary, counted, counts_text, label_of, planned
from opcheck.result import Result, Status, checked_something

_EXAMPLES = 3
NOT_RUN = "not run"
SIGNS = dict(zip((*LABELS, NOT_RUN), "!✗◆≈✓?∅…", strict=True))


@dataclass(frozen=True)
class Cell:
    """One op (or one of its kernels), backend and dtype."""

    anchor: str
    title: str
    results: list[Result]
    planned: int

    @cached_property
    def _counted(self) -> dict[str, int]:
        return counted(self.results)

    @cached_property
    def label(self) -> str:
        labels = list(self._counted)
        if labels and labels[0] in ("crash", "fail"):
            return labels[0]
        if len(self.results) < self.planned:
            return NOT_RUN
        if not checked_something(self.results):
            return "inconclusive" if "inconclusive" in labels else "unsupported"
        return labels[0]

    @property
    def figure(self) -> str:
        """The most budget that a passing case used, or else how many cases have the label."""
        if self.label != "pass":
            return str(self._counted.get(self.label, ""))
        used = [r.budget_used for r in self.results if r.status is Status.PASS]
        return f"{max(filter(None, used), default=0):.0%}"

    @cached_property
    def counts(self) -> str:
        return counts_text(self.results)

    @property
    def examples(self) -> list[Result]:
        """The worst few results of each kind that needs explaining."""
        worst_first = sorted(self.results, key=lambda result: -(result.budget_used or 0))
        return [
            result
            for label in self._counted
            if label != "pass"
            for result in [r for r in worst_first if label_of(r) == label][
                : _EXAMPLES if label in ("crash", "fail", KNOWN) else 1
            ]
        ]


def write_page(summary: Summary, folder: Path) -> Path:
    grouped = defaultdict(list)
    for result in summary.results:
        grouped[result.op, result.backend, result.kernel, result.dtype].append(result)
    cells = {}
    for (op, backend, kernel, dtype), count in planned(summary.header["plan"]).items():
        key = (f"{op}/{kernel}" if kernel else op, backend, dtype)
        results = grouped[op, backend, kernel, dtype]
        cells[key] = Cell("-".join(key), " · ".join(key), results, count)
    environment = Environment(
        loader=PackageLoader("opcheck.report", "."), autoescape=True, undefined=StrictUndefined
    )
    page = environment.get_template("page.html.jinja").render(
        summary=summary,
        header=summary.header,
        cells=cells,
        ops=list(dict.fromkeys(op for op, _, _ in cells)),
        dtypes=[dtype for dtype in DTYPES if any(key[2] == dtype for key in cells)],
        explained=sorted(
            (cell for cell in cells.values() if cell.label not in ("pass", NOT_RUN)),
            key=lambda cell: LABELS.index(cell.label),
        ),
        signs=SIGNS,
        counts_text=counts_text,
    )
    path = folder / PAGE_FILE
    path.write_text(page, encoding="utf-8", errors="replace")
    return path
