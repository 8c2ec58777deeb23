"""Edits the text of a known-issues file, and leaves what the user wrote as it is."""

import json
import re
import textwrap
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

from opcheck.core.errors import UsageError
from opcheck.core.files.editable import COMMENT_OR_STRING
from opcheck.core.known.file import FORMAT

_OPENING = f"""\
format = {FORMAT}

# Failures that are accepted for now. One that no longer occurs fails the run, until
# `opcheck expect` removes it. Comments and edits in this file are kept.
"""
_HEADING = re.compile(r"""\s*\[\[\s*["']?issue["']?\s*\]\]""")
_FORMAT_LINE = re.compile(r"""(?m)^([ \t]*["']?format["']?[ \t]*=[ \t]*)[\w+]+""")
_LINE_WIDTH = 100


@dataclass(frozen=True)
class Entry:
    """text: with the comments that touch it. remarks: the comments that stand apart above it."""

    text: str
    fields: Mapping[str, Any]
    remarks: str = ""

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Self:
        return cls("\n".join(["[[issue]]", *(_line(k, v) for k, v in fields.items())]), fields)

    def with_list(self, key: str, items: Sequence[str]) -> Self:
        """A list that holds a comment stays as it is."""
        pattern = rf"(?m)^([ \t]*{key}[ \t]*=[ \t]*)\[[^\]#]*\]"
        text = re.sub(pattern, lambda m: m[1] + _toml(items), self.text, count=1)
        fields = {**self.fields, key: list(items)}
        try:
            is_right = tomllib.loads(text) == {"issue": [fields]}
        except tomllib.TOMLDecodeError:
            is_right = False
        return replace(self, text=text, fields=fields) if is_right else self


@dataclass(frozen=True)
class Text:
    opening: str
    entries: Sequence[Entry]
    closing: str

    @classmethod
    def of(cls, text: str, document: Mapping[str, Any]) -> Self:
        """Split a file's text into its entries. `document` is the same text, parsed."""
        if not document:
            return cls(_OPENING + text, [], "")
        lines, tables = list(_lines_of(text)), document.get("issue", [])
        starts = [_with_comments(lines, i) for i, line in enumerate(lines) if _HEADING.match(line)]
        if len(starts) != len(tables) or document.get("issue") == []:
            raise UsageError("it cannot be edited safely. Start each entry with [[issue]]")
        entries, remarks = [], ""
        for (start, end), table in zip(pairwise([*starts, len(lines)]), tables, strict=True):
            own, apart = _split_at_the_remarks(lines[start:end])
            entries.append(Entry(own, table, remarks))
            remarks = apart
        return cls("\n".join(lines[: starts[0] if starts else None]), entries, remarks)

    def with_entries(self, kept: Mapping[str, Entry], added: Sequence[Entry]) -> str:
        """kept: by name, what those of its entries that stay become. All are sorted by name."""
        entries, remarks = list(added), []
        for entry in self.entries:
            remarks.append(entry.remarks)
            if successor := kept.get(entry.fields["name"]):
                entries.append(replace(successor, remarks=_paragraphs(remarks)))
                remarks = []
        entries.sort(key=lambda entry: entry.fields["name"])
        opening = _FORMAT_LINE.sub(rf"\g<1>{FORMAT}", self.opening) if added else self.opening
        middle = (part for entry in entries for part in (entry.remarks, entry.text))
        return _paragraphs([opening, *middle, *remarks, self.closing]) + "\n"


def _lines_of(text: str) -> Iterator[str]:
    """Split at the line ends outside quotes, since a line of a reason may look like anything."""
    bare = COMMENT_OR_STRING.sub(lambda match: "s" * len(match[0]), text)
    start = 0
    for line in bare.split("\n"):
        yield text[start : start + len(line)]
        start += len(line) + 1


def _with_comments(lines: list[str], heading: int) -> int:
    """Return the number of the first of the comments just above a heading, or else its own."""
    while heading and lines[heading - 1].lstrip().startswith("#"):
        heading -= 1
    return heading


def _split_at_the_remarks(lines: list[str]) -> tuple[str, str]:
    """Split at the first blank line after which there are only comments."""
    end = len(lines)
    for index in reversed(range(len(lines))):
        if not lines[index].strip():
            end = index
        elif not lines[index].lstrip().startswith("#"):
            break
    return "\n".join(lines[:end]), "\n".join(lines[end:])


def _paragraphs(parts: Iterable[str]) -> str:
    return "\n\n".join(part.strip("\n") for part in parts if part.strip())


def _line(key: str, value: object) -> str:
    """A list that is too long for a line gets one for each item."""
    line = f"{key} = {_toml(value)}"
    if len(line) > _LINE_WIDTH and isinstance(value, list):
        items = "".join(f"{_toml(item)},\n" for item in value)
        return f"{key} = [\n{textwrap.indent(items, '    ')}]"
    return line


def _toml(value: object) -> str:
    """JSON's texts, numbers and lists are TOML's too, where all characters are printable."""
    if isinstance(value, str):
        value = "".join(c if c.isprintable() else "?" for c in value)
    elif isinstance(value, Sequence):
        return f"[{', '.join(map(_toml, value))}]"
    elif isinstance(value, Mapping):
        return f"{{ {', '.join(f'{key} = {_toml(item)}' for key, item in value.items())} }}"
    return json.dumps(value, ensure_ascii=False)
