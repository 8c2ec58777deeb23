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
from opcheck.core.toggles import KNOWN_VARIABLES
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


def _is_typo(one: str, other: str) -> bool:
    """True if the names differ by at most one added, changed or swapped character.

    Names that differ in a number or a one-letter word, as TILE_M and TILE_N do, are siblings.
    """
    start = len(commonprefix([one, other]))  # noqa: RUF071
    end = len(commonprefix([one[start:][::-1], other[start:][::-1]]))  # noqa: RUF071
    ours, theirs = one[start : len(one) - end], other[start : len(other) - end]
    if len(ours) == 2 and ours == theirs[::-1]:
        return True
    skeletons = {re.sub(r"\d+|(?<![A-Z])[A-Z](?![A-Z])", "", name) for name in (one, other)}
    return one == other or (max(len(ours), len(theirs)) == 1 and len(skeletons) == 2)


@cache
def _scan(file: str) -> list[str]:
    with suppress(OSError):
        source = Path(file).read_bytes()
        patterns = (_LOOKUP, _MEMBERSHIP) if b"environ" in source or b"getenv" in source else ()
        return [name.decode() for pattern in patterns for name in pattern.findall(source)]
    return []
