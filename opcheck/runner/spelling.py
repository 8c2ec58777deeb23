"""Refuses a toggle whose name is a typo for another variable's.

Such a toggle would change nothing, and so pass. Whether compiled code reads a variable cannot be
seen, so a name that is like no known one is let through.
"""

import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cache
from os.path import commonprefix
from pathlib import Path

from opcheck.core.errors import UsageError
from opcheck.core.toggles import KNOWN_VARIABLES, SHIPPED_TOGGLES
from opcheck.runner.bytecode import list_loaded_sources

# Shorter names are alike by chance, as MATH and PATH are.
_MIN_LENGTH = 5
_LOOKUP = re.compile(rb"""(?:getenv\(|environ\[|environ\.get\()\s*["'](\w+)["']""")
_MEMBERSHIP = re.compile(rb"""["'](\w+)["'] (?:not )?in (?:os\.)?environ""")


def find_read_variables(_backend: object = None) -> set[str]:
    """Return the environment variables that the source of this process's modules reads by name."""
    return {name for file in list_loaded_sources() for name in _scan(file)}


def require_spelling(
    names: Collection[str], declared: Iterable[str] = (), find_read: Callable[[], set[str]] = set
) -> None:
    """Refuse a name that is not known, and is one slip of the keyboard from a known one.

    names: toggles that are given in one place. They may be as alike as they please.
    declared: those given elsewhere. find_read: is called only if some name is not known yet.
    """
    known = {*KNOWN_VARIABLES, *declared}
    if not known.issuperset(names):
        known |= find_read()
    for name in sorted(set(names) - known):
        for other in sorted(known.difference(names)):
            if len(other) >= _MIN_LENGTH and _is_typo(name.upper(), other.upper()):
                raise UsageError(
                    f"unknown toggle {name!r}. Nearest: {other}. "
                    f"If both variables exist, give {other} as a toggle beside it"
                )


def _is_typo(name: str, known: str) -> bool:
    """True if the names are one slip apart, and are unlikely to be two variables.

    Real siblings differ in a number, in one changed letter (FWD and BWD), in a letter at the edge
    of a word (MMA and WMMA), or in the order of an abbreviation's letters (BSHD and BHSD).
    """
    start = len(commonprefix([name, known]))  # noqa: RUF071
    end = len(commonprefix([name[start:][::-1], known[start:][::-1]]))  # noqa: RUF071
    before, after = known[:start], known[len(known) - end :]
    typed, meant = name[start : len(name) - end], known[start : len(known) - end]
    if typed + meant in ("", "_"):
        return True
    is_swapped = len(typed) == 2 and typed == meant[::-1]
    is_added_or_dropped = len(typed + meant) == 1
    if known in SHIPPED_TOGGLES and "_" in before:  # these have no siblings under their prefix
        return is_swapped or is_added_or_dropped or len(typed) == len(meant) == 1
    is_inside_word = (before[-1:] + typed + meant + after[:1]).isalpha() and bool(before and after)
    word = before.rpartition("_")[2] + meant + after.partition("_")[0]
    is_abbreviation = not set(word) & set("AEIOU")
    return (is_swapped or is_added_or_dropped) and is_inside_word and not is_abbreviation


@cache
def _scan(file: str) -> list[str]:
    with suppress(OSError):
        source = Path(file).read_bytes()
        patterns = (_LOOKUP, _MEMBERSHIP) if b"environ" in source or b"getenv" in source else ()
        return [name.decode() for pattern in patterns for name in pattern.findall(source)]
    return []
