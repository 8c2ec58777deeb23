"""Finds the results files in the folders that a user names."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from opcheck.core.errors import UsageError
from opcheck.core.files.folder import (
    BASELINE_FILE,
    MERGED_FILE,
    RESULTS_FILE,
    TIMINGS_FILE,
    is_merge,
)
from opcheck.report.lines import SUFFIXES


def find_files(paths: Iterable[Path], out: Path | None = None) -> list[Path]:
    """Replace each folder by its results.jsonl, or else by every JSONL file below it.

    out: the folder that the merge will go to. A search does not take the last merge from there.
    """
    files: dict[Path, Path] = {}
    for path in paths:
        own = [path]
        if is_searched(path):
            own = sorted(
                p for p in path.rglob("[!.]*") if p.name.endswith(SUFFIXES) and p.is_file()
            )
            own = [file for file in own if not _is_derived(file, own, out)]
            if not own:
                raise UsageError(f"{path} holds no {RESULTS_FILE}. Name a run's --out")
        elif path.is_dir():
            own = list(filter(Path.exists, (path / RESULTS_FILE, path / TIMINGS_FILE)))
        files |= {file.resolve(): file for file in own}
    return list(files.values())


def is_searched(path: Path) -> bool:
    """True for a folder that stands for all the results below it."""
    return path.is_dir() and not (path / RESULTS_FILE).is_file()


def _is_derived(file: Path, found: Sequence[Path], out: Path | None) -> bool:
    """True for a run's kept baseline, and for an earlier merge of the other files found."""
    if file.name == BASELINE_FILE:
        return file.with_name(RESULTS_FILE) in found
    if file.name != MERGED_FILE or not (found[1:] and is_merge(file)):
        return False
    is_above_others = any(other != file and other.is_relative_to(file.parent) for other in found)
    return is_above_others or (out is not None and file.parent.resolve() == out.resolve())
