"""The plainest failing case that the reruns of one failure came to."""

import re
from functools import cached_property

from opcheck.core.clues import Form, Pattern, Reruns, Role
from opcheck.core.dtypes import HALF_DTYPES
from opcheck.core.result import Result

# In budgets. Other data changes an error by a smaller factor, so no rerun passes by chance.
_CLEAR = 4
# A normalised error that no rounding to 16 bits comes near.
_GROSS = 1 / 8
# With fewer wrong elements than this share, a large case fails only for having more of them.
_RARE = 1 / 100
VIEW = "@"
# These views change a tensor's values, so `compare` lists them among its hard inputs.
REPEATING_VIEW = re.compile(r"\binputs=(expanded\w*|overlapping)\.(\w+)")

Words = dict[str, str]


def parse_settings(settings: str) -> Words:
    """Parse the last part of an id. A layout's key is its argument's name and "@"."""
    settings = REPEATING_VIEW.sub(rf"\2{VIEW}\1", settings)
    pairs = (word.replace(VIEW, f"{VIEW}=").partition("=") for word in settings.split(",") if word)
    return {key: value for key, _, value in pairs}


class LeastCase:
    """A failure's reruns, with the questions that rules ask of them."""

    def __init__(self, result: Result, reruns: Reruns) -> None:
        self.reruns, self.dtype = reruns, result.dtype
        self.pattern = reruns.pattern or Pattern(share=0)
        self.is_clear = (result.budget_used or _CLEAR) >= _CLEAR
        self.budget_used = result.budget_used or 0
        self.words = dict(reruns.usual) | parse_settings(reruns.least or "")

    def list_needs(self, *roles: Role) -> list[str]:
        """List the words in these roles, without any one of which the case passed."""
        return [word for word, role in reversed([*self.reruns.needs.items()]) if role in roles]

    @property
    def is_plain(self) -> bool:
        """True if nothing is left in the case but the usual sizes and options."""
        return self.words == self.reruns.usual

    @property
    def is_gross(self) -> bool:
        return self.pattern.form is not Form.ONE_STEP and (self.pattern.error or 1) >= _GROSS

    @property
    def is_rare(self) -> bool:
        return self.pattern.share < _RARE and not self.pattern.tail

    @property
    def may_be_16_bit_rounding(self) -> bool:
        """True for small errors in 16 bits, unless the same case failed in float32 too."""
        is_wrong_wider = self.reruns.failed.get(f"float32:{self.reruns.least}")
        return self.dtype in HALF_DTYPES and not (self.is_gross or is_wrong_wider)

    @cached_property
    def passing_dtypes(self) -> list[str]:
        """The other dtypes in which the same case passed."""
        names = (name.partition(":") for name, failed in self.reruns.failed.items() if not failed)
        return [dtype for dtype, _, settings in names if settings == self.reruns.least]

    def list_lengths(self, size: str) -> dict[int, bool]:
        """Say whether the case failed, at each length of one size that it was tried at."""
        found = {}
        for name, failed in self.reruns.failed.items():
            dtype, _, settings = name.partition(":")
            words = dict(self.reruns.usual) | parse_settings(settings)
            if dtype == self.dtype and words | {size: self.words[size]} == self.words:
                found[int(words[size])] = failed
        return found

    def list_others(self, size: str) -> list[bool]:
        """Say whether the case failed, at each length of one size but its own."""
        return [x for n, x in self.list_lengths(size).items() if n != int(self.words[size])]

    def find_tile(self, size: str) -> int | None:
        """Return the tile at whose multiples the case passed, while it failed at longer tails."""
        lengths, own = self.list_lengths(size), int(self.words[size])
        longer = {n: failed for n, failed in lengths.items() if n > own}
        passing = [n for n in longer if not longer[n]]
        # A slight error is no chance of rounding if it lies in the tail alone.
        if not ((self.is_clear or self.pattern.tail) and passing and longer[max(longer)]):
            return None
        tile = min(n & -n for n in passing)
        return tile if all(n % tile for n in lengths if lengths[n]) else None
