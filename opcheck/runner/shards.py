"""One machine's part of a plan.

An op and a dtype go to a shard by a hash of their names alone, so a changed plan moves no others.
"""

import hashlib
import re
from typing import NamedTuple

from opcheck.core.errors import UsageError
from opcheck.core.files.header import MAX_SHARDS


class Shard(NamedTuple):
    """Part `number` of `of`, counted from 1."""

    number: int
    of: int

    @classmethod
    def parse(cls, text: str) -> "Shard":
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
        if not (match and 1 <= int(match[1]) <= int(match[2]) <= MAX_SHARDS):
            raise UsageError(
                f"a shard reads I/N, as in 2/4, not {text!r}. I counts from 1 to N, and N is at "
                f"most {MAX_SHARDS:,}"
            )
        return cls(int(match[1]), int(match[2]))

    def holds(self, op: str, dtype: str) -> bool:
        """True if the item is this shard's. Only its name decides, so a new op moves no other."""
        return int(hash_text(f"{op}:{dtype}"), 16) % self.of == self.number - 1


def hash_text(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()
