"""The results file: a header line, then one line per result, written as results arrive."""

import json
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from opcheck.errors import UsageError
from opcheck.result import Result
from opcheck.userfiles import replacing

FORMAT = 2
MAX_SHARDS = 1000
RESULTS_FILE = "results.jsonl"
PAGE_FILE, JUNIT_FILE, MARKDOWN_FILE = "index.html", "junit.xml", "summary.md"
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


class ResultsFile:
    def __init__(self, folder: Path, header: Callable[[], Mapping[str, Any]]) -> None:
        """The header is asked for when the first results are appended."""
        self.path, self._header = folder / RESULTS_FILE, header
        self._has_header = False
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # An earlier report must not pass for this run's, should this run be killed.
            for name in (PAGE_FILE, JUNIT_FILE, MARKDOWN_FILE):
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


def write_runs(
    path: Path,
    runs: Sequence[tuple[Mapping[str, Any], Sequence[Result]]],
    overall: Mapping[str, Any],
) -> None:
    """Several runs stand under the `overall` header, and each result then names its run."""
    headers = [header for header, _ in runs]
    with replacing(path, "results") as file:
        first = {**overall, "runs": headers} if runs[1:] else headers[0]
        file.write(_line({"format": FORMAT, **first}).encode())
        for index, (_, results) in enumerate(runs):
            place = {"run": index} if runs[1:] else {}
            file.writelines(_line(result.to_json() | place).encode() for result in results)


def lines_of(results: Iterable[Result]) -> str:
    return "".join(_line(result.to_json()) for result in results)


def results_in(lines: str) -> list[Result]:
    # One array is parsed much faster than its items one by one.
    return list(map(Result.from_json, json.loads(f"[{','.join(lines.splitlines())}]")))


def _line(fields: Mapping[str, Any]) -> str:
    return _ENCODER.encode(fields) + "\n"
