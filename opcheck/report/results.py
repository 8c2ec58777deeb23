"""The results file: a header line, then one line per result, written as results arrive."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from opcheck.errors import UsageError
from opcheck.result import Result

FORMAT = 1
RESULTS_FILE = "results.jsonl"
PAGE_FILE = "index.html"


class ResultsFile:
    def __init__(self, folder: Path, header: Mapping[str, Any]) -> None:
        self.path = folder / RESULTS_FILE
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # An earlier page must not pass for this run's, should this run be killed.
            (folder / PAGE_FILE).unlink(missing_ok=True)
            self.path.write_text(_line({"format": FORMAT, **header}), encoding="ascii")
        except OSError as error:
            message = f"cannot write results to {folder}: {error.strerror}. Choose another folder"
            raise UsageError(message) from None

    def append(self, results: Iterable[Result]) -> None:
        with self.path.open("a", encoding="ascii") as file:
            file.writelines(_line(result.to_json()) for result in results)


def _line(fields: Mapping[str, Any]) -> str:
    return json.dumps(fields, separators=(",", ":"), allow_nan=False) + "\n"
