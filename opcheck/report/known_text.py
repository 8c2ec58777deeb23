"""Edits the text of a known-issues file, and leaves what the user wrote as it is."""

import json
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from opcheck.errors import UsageError
from opcheck.report.known import FORMAT

_OPENING = f"""\
format = {FORMAT}

# Failures that are accepted for now. One that no longer occurs fails the run, until
# `opcheck expect` removes it. Comments and edits in this file are kept.
"""
_HEADING = re.compile(r"""\s*\[\[\s*["']?issue["']?\s*\]\]""")


@dataclass(frozen=True)
class Entry:
    """text: with the comments that touch it. remarks: the comments that stand apart above it."""

    text: str
    remarks: str = ""

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Self:
        return cls("\n".join(["[[issue]]", *(f"{k} = {_toml(v)}" for k, v in fields.items())]))

    @property
    def fields(self) -> dict[str, Any]:
        return tomllib.loads(self.text)["issue"][0]

    def with_list(self, key: str, items: Sequence[str]) -> Self:
        """A list that holds a comment stays as it is."""
        pattern = rf"(?m)^(\s*{key}\s*=\s*)\[[^\]#]*\]"
        edited = replace(
            self, text=re.sub(pattern, lambda m: m[1] + _toml(items), self.text, count=1)
        )
        is_right = _parses(edited.text) and edited.fields == self.fields | {key: list(items)}
        return edited if is_right else self


@dataclass(frozen=True)
class Text:
    opening: str
    entries: Sequence[Entry]
    closing: str

    @classmethod
    def of(cls, text: str) -> Self:
        if not (document := tomllib.loads(text)):
            return cls(_OPENING + text, [], "")
        parts: list[list[str]] = [[]]
        for line in text.split("\n"):
            # What looks like a heading may be a line of someone's reason.
            if _HEADING.match(line) and _parses("\n".join(parts[-1])):
                parts.append(_taken_from_the_end(parts[-1]))
            parts[-1].append(line)
        entries, remarks = [], ""
        for lines in parts[1:]:
            own, apart = _split_at_the_remarks(lines)
            entries.append(Entry(own, remarks))
            remarks = apart
        if ([entry.fields for entry in entries] or None) != document.get("issue"):
            raise UsageError("it cannot be edited safely. Start each entry with [[issue]]")
        return cls("\n".join(parts[0]), entries, remarks)

    def with_entries(self, kept: Mapping[str, Entry], added: Iterable[Entry]) -> str:
        """kept: by name, what those of its entries that stay become. All are sorted by name."""
        entries, remarks = list(added), []
        for entry in self.entries:
            remarks.append(entry.remarks)
            if successor := kept.get(entry.fields["name"]):
                entries.append(replace(successor, remarks=_paragraphs(remarks)))
                remarks = []
        entries.sort(key=lambda entry: entry.fields["name"])
        middle = (part for entry in entries for part in (entry.remarks, entry.text))
        return _paragraphs([self.opening, *middle, *remarks, self.closing]) + "\n"


def _taken_from_the_end(lines: list[str]) -> list[str]:
    """The comments just above a heading."""
    start = len(lines)
    while (
        start
        and lines[start - 1].lstrip().startswith("#")
        and _parses("\n".join(lines[: start - 1]))
    ):
        start -= 1
    taken, lines[start:] = lines[start:], []
    return taken


def _split_at_the_remarks(lines: list[str]) -> tuple[str, str]:
    """At the first blank line after which there are only comments."""
    for end, line in enumerate(lines):
        is_last = not line.strip() and all(x.strip()[:1] in ("", "#") for x in lines[end:])
        if is_last and _parses("\n".join(lines[:end])):
            return "\n".join(lines[:end]), "\n".join(lines[end:])
    return "\n".join(lines), ""


def _paragraphs(parts: Iterable[str]) -> str:
    return "\n\n".join(part.strip("\n") for part in parts if part.strip())


def _parses(text: str) -> bool:
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return False
    return True


def _toml(value: object) -> str:
    """JSON's texts, numbers and lists are TOML's too, where all characters are printable."""
    if isinstance(value, str):
        value = "".join(c if c.isprintable() else "?" for c in value)
    elif isinstance(value, Sequence):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False)
