"""The file of saved finds, which users commit and edit. docs/failures.md gives its format."""

import hashlib
import json
import os
import re
import tempfile
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opcheck.core.errors import UsageError, require
from opcheck.core.files.editable import (
    MAX_BYTES,
    read_text,
    read_toml,
    require_entries,
    rewrite_text,
)

FORMAT = 1
FILE_NAME = "opcheck-finds.toml"
MAX_FINDS = 1000
_OPENING = f"""\
format = {FORMAT}

# Failures that `opcheck explore` found. `opcheck run` checks each of them on every backend.
"""
_EXAMPLE = '"parity:softmax:float32:rows=3,length=257"'
# With the comments just above it, which belong to it. Other comments match too, with no group,
# so that a long block of them is passed over once and not again from each of its lines.
_HEADING = re.compile(
    r"^(?:[ \t]*#.*\n)*+([ \t]*\[\[[ \t]*find[ \t]*\]\])|^(?:[ \t]*#.*\n)++", re.MULTILINE
)
_LONGEST_NOTE = 200


@dataclass(frozen=True, order=True)
class Find:
    """case: a result's id without its backend."""

    case: str
    seed: int = 0
    note: str = field(default="", compare=False)

    @property
    def op(self) -> str:
        return self.case.split(":")[1]

    @property
    def text(self) -> str:
        note = "".join(c if c.isprintable() else " " for c in self.note[:_LONGEST_NOTE])
        fields = {"case": self.case, "seed": self.seed} | ({"note": note} if note else {})
        lines = (f"{key} = {json.dumps(v, ensure_ascii=False)}\n" for key, v in fields.items())
        return "[[find]]\n" + "".join(lines)


def load(path: Path) -> list[Find]:
    return _finds_in(read_toml(path, "finds"), path)


def save(path: Path, find: Find) -> None:
    """Adds it in its sorted place, and leaves every other byte as it is."""
    from filelock import FileLock  # it is slow to import

    name = hashlib.blake2b(os.fsencode(path.resolve()), digest_size=8).hexdigest()
    with FileLock(Path(tempfile.gettempdir()) / f"opcheck-{os.getuid()}-{name}.lock"):
        saved = load(path) if path.exists() else []
        if find not in saved:
            text = read_text(path, "finds") if path.exists() else ""
            rewrite_text(path, "finds", _with(find, text, saved, path))


def require_writable(path: Path) -> None:
    target = path.resolve()
    is_file = target.is_file() and os.access(target, os.W_OK)
    if not ((is_file or not target.exists()) and os.access(target.parent / ".", os.W_OK)):
        raise UsageError(f"cannot save finds in {path}. Give --finds a file that can be written")


def _with(find: Find, text: str, saved: list[Find], path: Path) -> str:
    for longer in _insertions(find, text if tomllib.loads(text) else _OPENING + text, saved):
        if len(saved) >= MAX_FINDS or len(longer.encode("utf-16")) > MAX_BYTES:
            raise UsageError(f"{path} is full. Remove some finds, or give --finds another file")
        try:
            found = _finds_in(tomllib.loads(longer), path)
        except ValueError:
            continue
        # What looks like a heading may be a line of someone's note.
        if find in found and [vars(f) for f in found if f != find] == list(map(vars, saved)):
            return longer
    raise UsageError(f"cannot add to {path}. Start each of its entries with [[find]]")


def _insertions(find: Find, text: str, saved: list[Find]) -> Iterator[str]:
    headings = (match for match in _HEADING.finditer(text) if match[1])
    for heading, other in zip(headings, saved, strict=False):
        if find < other:
            yield f"{text[: heading.start()]}{find.text}\n{text[heading.start() :]}"
            break
    yield text.removesuffix("\n") + f"\n\n{find.text}"


def _finds_in(document: dict[str, Any], path: Path) -> list[Find]:
    """An empty file has none."""
    place = str(path)
    try:
        entries = require_entries(document, "find", FORMAT) if document else []
        if len(entries) > MAX_FINDS:
            raise UsageError(f"it has over {MAX_FINDS:,} finds. Remove some")
        finds = []
        for number, entry in enumerate(entries, start=1):
            place = f"{path}, find {number}"
            finds.append(_find(entry))
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None
    return finds


def _find(entry: dict[str, Any]) -> Find:
    for key in entry:
        require("key", key, ("case", "seed", "note"))
    case, seed, note = entry.get("case"), entry.get("seed", 0), entry.get("note", "")
    parts = case.strip().split(":") if isinstance(case, str) else []
    if len(parts) not in (4, 5):
        raise UsageError(f"give its id, as in: case = {_EXAMPLE}")
    if type(seed) is not int or seed < 0:
        raise UsageError(f"seed must be a whole number from 0 up, without quotes: {seed!r}")
    if not isinstance(note, str):
        raise UsageError("note must be a quoted text")
    return Find(":".join(parts[-4:]), seed, note)
