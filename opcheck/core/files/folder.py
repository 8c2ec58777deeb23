"""A folder of results: which of its files are read, and which may be replaced.

One command writes it at a time, and replaces only opcheck's own files.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from opcheck.core.errors import UsageError

RESULTS_FILE, BASELINE_FILE, MERGED_FILE = "results.jsonl", "baseline.jsonl", "merged.jsonl"
PAGE_FILE, JUNIT_FILE, MARKDOWN_FILE = "index.html", "junit.xml", "summary.md"
REPORT_FILES = (PAGE_FILE, JUNIT_FILE, MARKDOWN_FILE)
TIMINGS_FILE = "bench.jsonl"
JSONL_SUFFIXES = (".jsonl", ".jsonl.xz", ".jsonl.gz", ".jsonl.bz2")
_LOCK_FILE = ".opcheck.lock"
_OPENING_BYTES = 2048
# A run that is killed before its first result leaves an empty file.
_RESULTS = rb'\Z|\{"format": ?\d+, ?("merged":true,)?"started": ?"[^"]*", ?"plan": ?\{'
_MERGE = rb'\{"format":\d+,"merged":true,'
# How each file begins, in every release.
_OPENINGS = {
    PAGE_FILE: rb"(?s)<!doctype html>\s*<html lang=.*<title>opcheck: (OK|FAILED): ",
    JUNIT_FILE: rb'<\?xml [^>]*>\s*<testsuites name="opcheck" ',
    MARKDOWN_FILE: rb"## opcheck: (OK|FAILED)\s+```+text\s",
    RESULTS_FILE: _RESULTS,
    BASELINE_FILE: _RESULTS,
    MERGED_FILE: _MERGE,
    TIMINGS_FILE: rb'\Z|\{"format": \d+, "started": "[^"]*", "seed": ',
}


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Create the folder, and keep other commands out. The system unlocks it if its holder dies."""
    from filelock import FileLock, Timeout  # slow to import, and workers never lock

    lock = FileLock(folder / _LOCK_FILE)
    with writing_to(folder, "results"):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise UsageError(
                f"another opcheck is writing to {folder}. Wait for it, or choose another --out"
            ) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def writing_to(folder: Path, content: str) -> Iterator[None]:
    """Turn an OSError into a UsageError that names the folder, and what was to be written there."""
    try:
        yield
    except OSError as error:
        message = f"cannot write {content} to {folder}: {error.strerror}. Choose another --out"
        raise UsageError(message) from None


def require_replaceable(folder: Path, names: Iterable[str]) -> None:
    """Refuse if any of these files exists and was not written by opcheck."""
    for name in names:
        path = folder / name
        if os.path.exists(path) and not _begins_with(path, _OPENINGS[name]):
            raise UsageError(
                f"{path} exists, and opcheck did not write it. Move it, or choose another --out"
            )


def is_merge(path: Path) -> bool:
    """True if `opcheck report` wrote these results, from other files."""
    return _begins_with(path, _MERGE)


def find_files(paths: Iterable[Path], out: Path | None = None) -> list[Path]:
    """Replace each folder by its results.jsonl, or else by every JSONL file below it.

    out: the folder that the merge will go to. A search does not take the last merge from there.
    """
    files: dict[Path, Path] = {}
    for path in paths:
        own = [path]
        if is_searched(path):
            own = sorted(
                p for p in path.rglob("[!.]*") if p.name.endswith(JSONL_SUFFIXES) and p.is_file()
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


def _begins_with(path: Path, pattern: bytes) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return bool(re.match(pattern, file.read(_OPENING_BYTES)))
    return False
