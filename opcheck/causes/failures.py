"""Some failures of one kernel, beside the cases that it passes."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from opcheck.causes.conditions import DTYPE, Sample, Shared, Test, find_shared
from opcheck.causes.least import VIEW, LeastCase, Words, parse_settings
from opcheck.core.clues import Pattern, Role
from opcheck.core.result import Finding, Result, Status

# These checks hold every case to the reference. Others may pass a kernel that is always wrong.
_JUDGING = ("parity", "long", "large")
_ENOUGH = 32


class Failures:
    """failing: results of one op and kernel. others: its results that have not failed."""

    def __init__(self, failing: Sequence[Result], others: Sequence[Result]) -> None:
        self.results, self.others = failing, others

    def select(self, failing: Iterable[Result]) -> "Failures":
        return Failures(list(failing), self.others)

    @cached_property
    def least(self) -> list[LeastCase]:
        """The plainest failing case of each failure that was run again."""
        rerun = ((result, result.reruns) for result in self.results if result.reruns)
        return [LeastCase(result, reruns) for result, reruns in rerun if reruns.least is not None]

    @cached_property
    def shared(self) -> Shared:
        """What sets the failing cases apart from those that pass."""
        return find_shared(self.failed, self.passed, self.usual, self.sizes, self._list_shown())

    @cached_property
    def patterns(self) -> list[Pattern]:
        """The pattern of each failure's main tensor."""
        return [f.pattern for f in map(_find_main, self.results) if f and f.pattern]

    @cached_property
    def main_tensor(self) -> str:
        return next(filter(None, map(_find_main, self.results))).tensor

    @cached_property
    def symptoms(self) -> set[str]:
        return {finding.kind[1] for result in self.results for finding in result.findings}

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
        some = (*self.results[:_ENOUGH], *self.others[:_ENOUGH])
        every = [parse_settings(result.settings) for result in some]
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

    def has_note(self, words: str) -> list[Result]:
        """Return the failures whose note has these words."""
        return [result for result in self.results if words in (result.note or "")]

    def _list_shown(self) -> set[tuple[str, Test]]:
        """List what every rerun has shown to matter. A rerun differs in one thing alone."""
        each = [set(_list_what_matters(least)) for least in self.least]
        for contract in filter(None, (result.explained_by for result in self.results)):
            named = contract.list_tensors()
            if views := [*named.get("contiguous", ()), *named.get("aligned", ())]:
                each.append({(x + VIEW, test) for x in views for test in (Test.IS, Test.VIEW)})
        return set.intersection(*each) if each else set()

    def _sample(self, result: Result) -> Sample:
        return Sample(self._complete(result.dtype, result.settings))

    def _list_reruns(self, failed: bool) -> Iterator[Sample]:
        outcomes = {name: x for each in self.least for name, x in each.reruns.failed.items()}
        for name in (name for name in outcomes if outcomes[name] == failed):
            dtype, _, settings = name.partition(":")
            yield Sample(self._complete(dtype, settings), is_rerun=True)

    def _complete(self, dtype: str, settings: str) -> Words:
        return self.usual | parse_settings(settings) | {DTYPE: dtype}


def _list_what_matters(least: LeastCase) -> Iterator[tuple[str, Test]]:
    for word, role in least.reruns.needs.items():
        [(key, value)] = parse_settings(word).items()
        if role is not Role.SIZE:
            yield from ((key, Test.IS), (key, Test.VIEW))
        elif least.is_clear and not least.is_rare:
            yield key, Test.AT_LEAST if int(value) > int(least.reruns.usual[key]) else Test.AT_MOST
    yield from ((size, Test.TAIL) for size in least.reruns.sizes if least.find_tile(size))
    if least.passing_dtypes:
        yield DTYPE, Test.IS


def _find_main(result: Result) -> Finding | None:
    """Return the first wrong tensor, which may spoil the others. A scalar shows no pattern."""
    findings = [finding for finding in result.findings if finding.pattern]
    return min(findings, key=lambda f: bool(f.picture and not f.picture.shape), default=None)
