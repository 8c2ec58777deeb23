"""Which lines of the CUDA source a kernel may reach, by the names that each definition uses."""

import re
from functools import cache
from typing import NamedTuple

from opcheck.backends.cupy.compiler import FOLDER, Source

INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_NO_NAMES = (
    r"//.*|^#.*|template <[^>]*>|(?:KERNEL|__launch_bounds__|alignas)\((?:[^()]|\([^()]*\))*\)"
)


class Definition(NamedTuple):
    """A function, struct, alias or list of constants at the top of a file."""

    file: str
    lines: range
    names: frozenset[str]
    uses: frozenset[str]


@cache
def read_file(file: str) -> str:
    return (FOLDER / file).read_text()


@cache
def _list_definitions(file: str) -> frozenset[Definition]:
    """Those of the files that it includes too."""
    found = {d for other in INCLUDE.findall(read_file(file)) for d in _list_definitions(other)}
    text, first = "", 1
    for number, line in enumerate(read_file(file).splitlines(), start=1):
        text += re.sub(r"//.*|^#.*", "", line) + "\n"
        if text.count("{") == text.count("}") and text.rstrip().endswith((";", "}")):
            head = re.sub(_NO_NAMES, "", text).partition("{")[0]
            names = re.findall(r"(?:struct|union|enum|using) (\w+)", head)[:1]
            if not names:
                names = (
                    re.findall(r"(\w+) = ", head.partition("(")[0])
                    or re.findall(r"(\w+)\(", head)[:1]
                )
            uses = frozenset(re.findall(r"\w+", text))
            found.add(Definition(file, range(first, number + 1), frozenset(names), uses))
            text, first = "", number + 1
    return frozenset(found)


def find_reached(source: Source) -> frozenset[Definition]:
    return _close(source.file, frozenset(re.findall(r"\w+", f"{source.entry} {source.generated}")))


@cache
def _close(file: str, names: frozenset[str]) -> frozenset[Definition]:
    reached = frozenset(d for d in _list_definitions(file) if d.names & names)
    more = names.union(*(d.uses for d in reached))
    return reached if more == names else _close(file, more)
