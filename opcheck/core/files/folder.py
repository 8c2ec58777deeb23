"""The folder of `--out`: one command writes it at a time, and replaces only opcheck's files."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from opcheck.core.errors import UsageError

RESULTS_FILE, BASELINE_FILE, MERGED_FILE = "results.jsonl", "baseline.jsonl", "merged.jsonl"
PAGE_FILE, JUNIT_FILE, MARKDOWN_FILE = "index.html", "junit.xml", "summary.md"
REPORT_FILES = (PAGE_FILE, JUNIT_FILE, MARKDOWN_FILE)
TIMINGS_FILE = "bench.jsonl"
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
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise UsageError(
            f"another opcheck is writing to {folder}. Wait for it, or choose another --out"
        ) from None
    except OSError as error:
        raise UsageError(
            f"cannot write results to {folder}: {error.strerror}. Choose another --out"
        ) from None
    try:
        yield
    finally:
        lock.release()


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


def _begins_with(path: Path, pattern: bytes) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return bool(re.match(pattern, file.read(_OPENING_BYTES)))
    return False
