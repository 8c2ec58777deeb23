"""The files of a report."""

from collections.abc import Sequence
from pathlib import Path

from opcheck.errors import UsageError
from opcheck.report.merging import joined
from opcheck.report.overall import Report
from opcheck.report.results import RESULTS_FILE, write_runs
from opcheck.report.timings import TIMINGS_FILE


def publish(report: Report, folder: Path) -> None:
    pass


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
