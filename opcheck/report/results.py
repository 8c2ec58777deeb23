"""The results file: a header line, then one line per result, written as results arrive."""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from opcheck.errors import UsageError
from opcheck.result import Result

FORMAT = 1
RESULTS_FILE = "results.jsonl"
PAGE_FILE = "index.html"
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


class ResultsFile:
    def __init__(self, folder: Path, header: Callable[[], Mapping[str, Any]]) -> None:
        """The header is asked for when the first results are appended."""
        self.path, self._header = folder / RESULTS_FILE, header
        self._has_header = False
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # An earlier page must not pass for this run's, should this run be killed.
            (folder / PAGE_FILE).unlink(missing_ok=True)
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


def lines_of(results: Iterable[Result]) -> str:
    return "".join(_line(result.to_json()) for result in results)


def results_in(lines: str) -> list[Result]:
    # One array is parsed much faster than its items one by one.
    return list(map(Result.from_json, json.loads(f"[{','.join(lines.splitlines())}]")))


def _line(fields: Mapping[str, Any]) -> str:
    return _ENCODER.encode(fields) + "\n"
