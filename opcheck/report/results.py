"""The results file: a header line, then one line per result, written as results arrive."""

import json
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from opcheck.core.errors import UsageError
from opcheck.core.result import Result
from opcheck.core.userfiles import replacing
from opcheck.report.merging import joined
from opcheck.report.summary import Summary

FORMAT = 2
MAX_SHARDS = 1000
RESULTS_FILE, BASELINE_FILE, MERGED_FILE = "results.jsonl", "baseline.jsonl", "merged.jsonl"
PAGE_FILE, JUNIT_FILE, MARKDOWN_FILE = "index.html", "junit.xml", "summary.md"
REPORT_FILES = (PAGE_FILE, JUNIT_FILE, MARKDOWN_FILE)
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


class ResultsFile:
    def __init__(self, folder: Path, header: Callable[[], Mapping[str, Any]]) -> None:
        """The header is asked for when the first results are appended."""
        self.path, self._header = folder / RESULTS_FILE, header
        self._has_header = False
        try:
            # An earlier report must not pass for this run's, should this run be killed.
            for name in REPORT_FILES:
                (folder / name).unlink(missing_ok=True)
            self.path.write_text("")
        except OSError as error:
            message = f"cannot write results to {folder}: {error.strerror}. Choose another folder"
            raise UsageError(message) from None

    def append(self, lines: str) -> None:
        """lines: as `lines_of` gives them."""
        with self.path.open("a", encoding="ascii") as file:
            if not self._has_header:
                file.write(_line({"format": FORMAT, **self._header()}))
                self._has_header = True
            file.write(lines)

    def replace_header(self, header: Mapping[str, Any]) -> None:
        with replacing(self.path, "results") as new, self.path.open("rb") as old:
            old.readline()
            new.write(_line({"format": FORMAT, **header}).encode())
            shutil.copyfileobj(old, new)


def write_merge(path: Path, runs: Sequence[Summary]) -> None:
    """Write runs as one file. Several stand under one header, and each result names its run."""
    headers = [run.header for run in runs]
    overall = {
        "started": min(header["started"] for header in headers),
        "plan": {"backends": list(dict.fromkeys(name for run in runs for name in run.by_backend))},
        "environment": joined([header["environment"] for header in headers]),
        "runs": headers,
    }
    first = overall if runs[1:] else headers[0]
    # By these first keys a later command knows the file for one that it may replace.
    opening = {"format": FORMAT, "merged": True, "started": None, "plan": None}
    with replacing(path, "results") as file:
        file.write(_line({**opening, **first}).encode())
        for index, run in enumerate(runs):
            place = {"run": index} if runs[1:] else {}
            file.writelines(_line(result.to_json() | place).encode() for result in run.results)


def lines_of(results: Iterable[Result]) -> str:
    return "".join(_line(result.to_json()) for result in results)


def results_in(lines: str) -> list[Result]:
    # One array is parsed much faster than its items one by one.
    return list(map(Result.from_json, json.loads(f"[{','.join(lines.splitlines())}]")))


def _line(fields: Mapping[str, Any]) -> str:
    return _ENCODER.encode(fields) + "\n"
