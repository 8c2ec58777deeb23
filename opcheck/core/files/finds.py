"""The file of failures that `opcheck explore` found. docs/failures.md gives its format."""

import hashlib
import os
import tempfile
import tomllib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from opcheck.core.errors import UsageError
from opcheck.core.files.editable import (
    fits_limit,
    read_text,
    read_toml,
    require_entries,
    rewrite_text,
)
from opcheck.core.validation import Count, convert, errors_at

FORMAT = 1
FILE_NAME = "opcheck-finds.toml"
MAX_FINDS = 1000
_MAX_NOTE_LENGTH = 200
_OPENING = f"""\
format = {FORMAT}

# Failures that `opcheck explore` found. `opcheck run` checks each of them on every backend.
"""
_EXAMPLE = '"parity:softmax:float32:rows=3,length=257"'


@dataclass(frozen=True, order=True)
class Find:
    """A case that has failed, and that every later run checks."""

    case: str = ""  # a result's id without its backend
    seed: Count = 0
    note: str = field(default="", compare=False)


def load(path: Path) -> list[Find]:
    """Read the finds in a file. An empty file has none."""
    document = read_toml(path, "finds")
    with errors_at(path):
        tables = require_entries(document, "find", FORMAT) if document else []
        if len(tables) > MAX_FINDS:
            raise UsageError(f"it has over {MAX_FINDS:,} finds. Remove some")
    finds = []
    for number, table in enumerate(tables, start=1):
        with errors_at(f"{path}, find {number}"):
            finds.append(_parse_find(table))
    return finds


def save(path: Path, find: Find) -> None:
    """Add a find in its sorted place, and leave every other byte of the file as it is."""
    # These are slow to import, and most runs only load finds.
    from filelock import FileLock

    from opcheck.core.files.toml_entries import format_entry, split_entries

    name = hashlib.blake2b(os.fsencode(path.resolve()), digest_size=8).hexdigest()
    with FileLock(Path(tempfile.gettempdir()) / f"opcheck-{os.getuid()}-{name}.lock"):
        saved, text = (load(path), read_text(path, "finds")) if path.exists() else ([], "")
        if find in saved:
            return
        with errors_at(path):
            entries, gaps = split_entries(text if tomllib.loads(text) else _OPENING + text, "find")
        note = "".join(c if c.isprintable() else " " for c in find.note[:_MAX_NOTE_LENGTH])
        fields = {"case": find.case, "seed": find.seed} | ({"note": note} if note else {})
        index = next((i for i, other in enumerate(saved) if find < other), len(saved))
        entry = format_entry("find", fields)
        gaps[index] += f"{entry}\n" if index < len(saved) else f"\n{entry}"
        text = "".join(gap + entry for gap, entry in zip(gaps, [*entries, ""], strict=True))
        if len(saved) >= MAX_FINDS or not fits_limit(text):
            raise UsageError(f"{path} is full. Remove some finds, or give --finds another file")
        rewrite_text(path, "finds", text)


def require_writable(path: Path) -> None:
    target = path.resolve()
    is_file = target.is_file() and os.access(target, os.W_OK)
    if not ((is_file or not target.exists()) and os.access(target.parent / ".", os.W_OK)):
        raise UsageError(f"cannot save finds in {path}. Give --finds a file that can be written")


def _parse_find(table: dict[str, Any]) -> Find:
    find = convert(table, Find)
    parts = find.case.strip().split(":")
    if len(parts) not in (4, 5):
        raise UsageError(f"give its id, as in: case = {_EXAMPLE}")
    return replace(find, case=":".join(parts[-4:]))
