"""Edits a TOML file of `[[key]]` entries as text, so that what the user wrote stays as it is.

tomlkit knows where each table and comment lies, but is slow. Files are read with tomllib.
"""

from collections.abc import Collection, Mapping
from io import StringIO
from itertools import takewhile
from typing import Any

import tomlkit
from tomlkit.container import Container
from tomlkit.items import AoT, Table

from opcheck.core.collector import gc_disabled
from opcheck.core.errors import UsageError

_LINE_WIDTH = 100


def split_entries(text: str, key: str) -> tuple[list[str], list[str]]:
    """Split a valid file's text into its entries, and the gaps before, between and after them.

    An entry has the comments that touch it. A gap has those that stand apart, and the first gap
    has the file's other keys too. Joined in turn they give the text, with a final line end.
    """
    text = text.removesuffix("\n") + "\n"
    with gc_disabled():
        tables = tomlkit.parse(text).get(key, AoT([]))
    refusal = UsageError(f"it cannot be edited safely. Start each of its entries with [[{key}]]")
    if not isinstance(tables, AoT):
        raise refusal

    # The tables run to the end of the text, so their places follow from their lengths.
    entries, gaps, end = [], [], len(text)
    for table in reversed(tables.body):
        if not text.endswith(body := table.as_string(), 0, end):
            raise refusal
        heading = text.rfind("\n", 0, end - len(body) - 1) + 1
        gaps.append(_render_trailing_lines(table.value))
        entries.append(text[heading : end - len(gaps[-1])])
        end = heading
    entries, gaps = entries[::-1], [text[:end], *gaps[::-1]]

    # Comments that touch two entries belong to the second.
    for index in reversed(range(len(entries))):
        above = "".join(_take_comments(StringIO(gaps[index]).readlines()[::-1])[::-1])
        below = "".join(_take_comments(StringIO(gaps[index + 1]).readlines()))
        entries[index] = above + entries[index] + below
        gaps[index] = gaps[index].removesuffix(above)
        gaps[index + 1] = gaps[index + 1].removeprefix(below)
    return entries, gaps


def format_entry(key: str, fields: Mapping[str, Any]) -> str:
    """Return a new entry's text. A list that is too long for a line gets one for each item."""
    table = tomlkit.table()
    for name, value in fields.items():
        if isinstance(value, dict):
            table[name] = tomlkit.inline_table()
            table[name].update(value)
        elif isinstance(value, list):
            items = tomlkit.array()
            items.extend(value)
            table[name] = items.multiline(len(f"{name} = {items.as_string()}") > _LINE_WIDTH)
        else:
            table[name] = value
    return f"[[{key}]]\n{table.as_string()}"


def remove_items(entry: str, name: str, items: Collection[str]) -> str:
    """Remove items from one list in an entry's text. A list that holds a comment stays as it is."""
    document = tomlkit.parse(entry)
    [[table]] = document.values()
    if "#" not in table[name].as_string():
        for item in items:
            table[name].remove(item)
    return document.as_string()


def set_format(opening: str, version: int) -> str:
    """Set the `format` in the text before a file's first entry."""
    document = tomlkit.parse(opening)
    document["format"] = version
    return document.as_string()


def _render_trailing_lines(container: Container) -> str:
    """Return the comments and blank lines after the last value of a table or its last subtable."""
    if container.body and isinstance(last := container.body[-1][1], Table):
        return _render_trailing_lines(last.value)
    trailing = takewhile(lambda pair: pair[0] is None, reversed(container.body))
    return "".join([item.as_string() for _, item in trailing][::-1])


def _take_comments(lines: list[str]) -> list[str]:
    return list(takewhile(lambda line: line.lstrip().startswith("#"), lines))
