"""Some failures of one kernel, beside the cases that it passes."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from opcheck.core.clues import Pattern, Reruns, Role
from opcheck.core.result import Result, Status

# These checks hold every case to the reference. Others may pass a kernel that is always wrong.
_JUDGING = ("parity", "long", "large")
# In budgets. Other data changes an error by a smaller factor.
_CLEAR = 4
DTYPE, VIEW = "dtype", "@"

Words = dict[str, str]


class Sample(NamedTuple):
    """A case whose outcome is known. A layout's key is its argument's name and "@"."""

    words: Words
    is_rerun: bool = False


def parse_settings(settings: str) -> Words:
    """Parse the last part of an id."""
    pairs = (word.replace(VIEW, f"{VIEW}=").partition("=") for word in settings.split(",") if word)
    return {key: value for key, _, value in pairs}


class Failures:
    """failing: results of one op and kernel. others: its results that have not failed."""

    def __init__(self, failing: Sequence[Result], others: Sequence[Result]) -> None:
        self.results, self.others = failing, others

    def select(self, failing: Iterable[Result]) -> "Failures":
        return Failures(list(failing), self.others)

    @cached_property
    def rerun(self) -> list[tuple[Result, Reruns]]:
        """The failures that were run again, each with what that showed."""
        return [(r, r.reruns) for r in self.results if r.reruns and r.reruns.least is not None]

    @cached_property
    def patterns(self) -> list[Pattern]:
        """The pattern of each failure's first wrong tensor, whose errors may spoil the others."""
        firsts = (next((f for f in r.findings if f.pattern), None) for r in self.results)
        return [finding.pattern for finding in firsts if finding and finding.pattern]

    @cached_property
    def tensors(self) -> list[str]:
        return list(dict.fromkeys(f.tensor for result in self.results for f in result.findings))

    @cached_property
    def usual(self) -> Words:
        """The sizes and options that an id leaves out, if some failure has recorded them."""
        return next((dict(r.reruns.usual) for r in self.results if r.reruns), {})

    @cached_property
    def sizes(self) -> Sequence[str]:
        """The names of the sizes. Unless they are recorded, the numbers that every id has."""
        if recorded := next((r.reruns for r in self.results if r.reruns), None):
            return recorded.sizes
        every = [parse_settings(result.settings) for result in (*self.results, *self.others)]
        return [key for key in every[0] if all(words.get(key, "").isdecimal() for words in every)]

    @cached_property
    def failed(self) -> list[Sample]:
        return [*map(self._sample, self.results), *self._list_reruns(failed=True)]

    @cached_property
    def passed(self) -> list[Sample]:
        """The passes that would have shown these failures, had their cause been there."""
        checks = {*_JUDGING, *(result.check for result in self.results)}
        checks = {*_JUDGING} if any(r.check in _JUDGING for r in self.results) else checks
        wrong = {tensor.partition(".")[0] == "grad" for tensor in self.tensors}

        def is_telling(result: Result) -> bool:
            # A case may pass because its answer is all zeros, or has no gradients.
            judged = {tensor.partition(".")[0] == "grad" for tensor in result.judged}
            is_judged = result.check != "parity" or bool(judged & wrong)
            return result.status is Status.PASS and result.check in checks and is_judged

        passes = map(self._sample, filter(is_telling, self.others))
        return [*passes, *self._list_reruns(failed=False)]

    @cached_property
    def is_clear(self) -> bool:
        """True if some failure is so far out that no other data would pass by chance."""
        return any((result.budget_used or _CLEAR) >= _CLEAR for result in self.results)

    def list_needs(self, role: Role) -> list[str]:
        """List the first rerun's needs in this role, whose key every other rerun needs too."""
        each = [[w for w in reruns.needs if reruns.needs[w] is role] for _, reruns in self.rerun]
        keys = [parse_settings(",".join(words)).keys() for words in each]
        first = each[0] if each else []
        return [w for w in first if all(parse_settings(w).keys() <= own for own in keys)]

    def has_note(self, words: str) -> list[Result]:
        """Return the failures whose note has these words."""
        return [result for result in self.results if words in (result.note or "")]

    def _sample(self, result: Result) -> Sample:
        return Sample(self._complete(result.dtype, result.settings))

    def _list_reruns(self, failed: bool) -> Iterator[Sample]:
        outcomes = {name: x for _, reruns in self.rerun for name, x in reruns.failed.items()}
        for name in (name for name in outcomes if outcomes[name] == failed):
            dtype, _, settings = name.partition(":")
            yield Sample(self._complete(dtype, settings), is_rerun=True)

    def _complete(self, dtype: str, settings: str) -> Words:
        return self.usual | parse_settings(settings) | {DTYPE: dtype}
