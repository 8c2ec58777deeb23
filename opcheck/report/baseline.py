"""The results that a run is compared with."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from opcheck.errors import UsageError
from opcheck.report.results import RESULTS_FILE
from opcheck.report.summary import Summary

_KEPT_BASELINE = "baseline.jsonl"


@dataclass(frozen=True)
class Baseline:
    """files: those that it was read from."""

    name: str
    runs: Sequence[Summary]
    files: Sequence[Path]

    def keep_from(self, folder: Path) -> None:
        """Moves it out of the way, if new results in that folder would take its place."""
        target = folder / RESULTS_FILE
        if target.exists() and any(map(target.samefile, self.files)):
            try:
                target.replace(folder / _KEPT_BASELINE)
            except OSError as error:
                raise UsageError(f"cannot keep {target}: {error.strerror}") from None
