"""Matches a text against many globs quickly."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase

_WILDCARD = re.compile(r"[*?[]")


class Globs:
    """A list of globs. Those with no wildcard are looked up, so a long list of ids is cheap."""

    def __init__(self, patterns: Collection[str]) -> None:
        self.wildcards = [pattern for pattern in patterns if _WILDCARD.search(pattern)]
        self.literals = set(patterns).difference(self.wildcards)
        # Most texts lack a glob's longest literal part, and then it need not be compiled.
        self._parts = [
            (max(_WILDCARD.split(glob.partition("[")[0]), key=len), glob) for glob in self.wildcards
        ]

    def match(self, text: str) -> bool:
        return text in self.literals or any(
            part in text and fnmatchcase(text, glob) for part, glob in self._parts
        )

    def find(self, text: str) -> list[str]:
        """Return the globs that match a text."""
        found = [glob for part, glob in self._parts if part in text and fnmatchcase(text, glob)]
        return [text, *found] if text in self.literals else found
