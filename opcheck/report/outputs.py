"""The files of a report."""

from collections.abc import Sequence
from pathlib import Path

from opcheck.errors import UsageError
from opcheck.report.failures import NEW, grouped_failures
from opcheck.report.grid import Grid
from opcheck.report.junit import junit_of
from opcheck.report.markdown import markdown_of
from opcheck.report.merging import joined
from opcheck.report.overall import Report
from opcheck.report.page import page_of
from opcheck.report.results import JUNIT_FILE, MARKDOWN_FILE, PAGE_FILE, RESULTS_FILE, write_runs
from opcheck.report.timings import TIMINGS_FILE
from opcheck.userfiles import replacing


def publish(report: Report, folder: Path) -> None:
    grid, failures = Grid(report), grouped_failures(report)
    texts = {
        PAGE_FILE: page_of(report, grid, failures),
        JUNIT_FILE: junit_of(report, grid),
        MARKDOWN_FILE: markdown_of(report, failures.get(NEW, [])),
    }
    for name, text in texts.items():
        with replacing(folder / name, "the report") as file:
            file.write(text.encode(errors="replace"))


def store(report: Report, folder: Path, sources: Sequence[Path]) -> None:
    """Writes its results as one file, unless that is the file which they all came from."""
    path = folder / RESULTS_FILE
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"cannot write to {folder}: {error.strerror}. Choose another --out"
        ) from None
    others = [source for source in sources if source.name != TIMINGS_FILE]
    if path.exists() and all(map(path.samefile, others)):
        return
    if report.baseline:
        report.baseline.keep_from(folder)
    overall = {
        "started": min(run.header["started"] for run in report.runs),
        "plan": {"backends": list(dict.fromkeys(column.backend for column in report.columns))},
        "environment": joined([run.header["environment"] for run in report.runs]),
    }
    write_runs(path, [(run.header, run.results) for run in report.runs], overall)
