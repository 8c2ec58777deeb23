"""Finds what the failing cases of a kernel share, and those that pass do not."""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from opcheck.causes.failures import DTYPE, VIEW, Failures, Sample, Words, parse_settings

# A condition is named only if so many cases would share it by chance less often than this.
_COINCIDENCE = 0.02
_MAX_CONDITIONS, _MAX_VALUES = 3, 3
# The usual sizes are no longer than this, and no kernel changes its path below it.
_SHORT = 32
_TILES = [2**k for k in range(1, 13)]


class Test(Enum):
    IS = auto()
    VIEW = auto()
    AT_LEAST = auto()
    AT_MOST = auto()
    TAIL = auto()
    MULTIPLE = auto()


class Condition(NamedTuple):
    """Something that every failing case has. number: the limit or the tile of a size."""

    key: str
    test: Test
    text: str
    holds: Callable[[Words], bool]
    number: int = 0


class Shared(NamedTuple):
    """Conditions that all failing cases meet, and how many cases that meet them fail and pass."""

    conditions: list[Condition]
    failing: int
    passing: int

    def __str__(self) -> str:
        if not self.conditions:
            return ""
        text = " and ".join(condition.text for condition in self.conditions)
        if self.failing == 1:
            return f"the failing case has {text}"
        some = f"{self.failing:,} of the {self.failing + self.passing:,} such cases fail"
        rest = some if self.passing else "every such case fails"
        return f"every failing case has {text}, and {rest}"


def find_shared(failures: Failures) -> Shared:
    """Choose, one by one, the condition that sets the failures apart from the most passes."""
    failed, chosen = failures.failed, list[Condition]()
    count = len({_name_call(sample) for sample in failed if not sample.is_rerun})
    needed = _list_needed_keys(failures)

    def count_left(condition: Condition, passed: list[Sample]) -> int:
        return sum(condition.holds(sample.words) for sample in passed)

    def is_telling(condition: Condition, passed: list[Sample]) -> bool:
        if (left := count_left(condition, passed)) == len(passed):
            return False
        # A rerun differs in one thing alone, so its pass is no coincidence.
        is_shown = any(sample.is_rerun and not condition.holds(sample.words) for sample in passed)
        if condition.test in (Test.IS, Test.VIEW) and condition.key in needed:
            return True
        if is_shown and (condition.key == DTYPE or _is_shown_by_reruns(condition, failures)):
            return True
        return ((count + left) / (count + len(passed))) ** count < _COINCIDENCE

    # A dtype whose cases all pass may only be too coarse to show the fault, so it comes last.
    dtype = _has_value(DTYPE, sorted({sample.words[DTYPE] for sample in failed}), "dtype ")
    passed, candidates = failures.passed, list(_list_conditions(failures))
    while len(chosen) < _MAX_CONDITIONS:
        alike = [sample for sample in passed if dtype.holds(sample.words)]
        if not (telling := [each for each in candidates if is_telling(each, alike)]):
            break
        chosen.append(best := min(telling, key=partial(count_left, passed=alike)))
        passed = [sample for sample in passed if best.holds(sample.words)]
    if is_telling(dtype, passed):
        chosen.append(dtype)
        passed = [sample for sample in passed if dtype.holds(sample.words)]
    passing = sum(not sample.is_rerun for sample in passed)
    return Shared(chosen, len(failures.results), passing)


def _list_needed_keys(failures: Failures) -> set[str]:
    """List the keys of the words that every failure which was rerun needs."""
    each = [set(parse_settings(",".join(reruns.needs))) for _, reruns in failures.rerun]
    for contract in filter(None, (result.explained_by for result in failures.results)):
        named = contract.list_tensors()
        if views := [*named.get("contiguous", ()), *named.get("aligned", ())]:
            each.append({name + VIEW for name in views})
    return set.intersection(*each) if each else set()


def _is_shown_by_reruns(condition: Condition, failures: Failures) -> bool:
    """True if a case that failed clearly was seen to pass with just this size changed."""
    key = condition.key
    for _, reruns in failures.rerun if key in failures.sizes and failures.is_clear else ():
        least = failures.usual | parse_settings(reruns.least or "")
        for name in (name for name, has_failed in reruns.failed.items() if not has_failed):
            other = failures.usual | parse_settings(name.partition(":")[2])
            if other | {key: least[key]} == least and not condition.holds(other):
                # A short case may pass for want of elements, so a tile needs a long one's pass.
                is_longer = int(other[key]) > int(least[key])
                if is_longer if condition.test is Test.TAIL else _is_bound(condition, is_longer):
                    return True
    return False


def _is_bound(condition: Condition, is_longer: bool) -> bool:
    if condition.test is Test.AT_MOST:
        return is_longer and condition.number <= 1
    return condition.test is Test.AT_LEAST and condition.number > _SHORT


def _name_call(sample: Sample) -> frozenset[tuple[str, str]]:
    """Name a case, whatever its dtype and scenario: those repeat one call, and prove no more."""
    pairs = sample.words.items()
    return frozenset((k, v) for k, v in pairs if k not in (DTYPE, "ordeal") and k[0] != "+")


def _list_conditions(failures: Failures) -> Iterator[Condition]:
    """Yield what every failing case has. Of two that say as much, the first is chosen."""
    every = [sample.words for sample in failures.failed]
    for key in (key for key in every[0] if all(key in words for words in every)):
        values = sorted({words[key] for words in every})
        if key in failures.sizes:
            yield from _list_size_conditions(key, sorted(map(int, values)))
        elif key != DTYPE:
            yield from _list_option_conditions(key, values, failures.usual.get(key))
    if all(any(key.endswith(VIEW) for key in words) for words in every):
        yield Condition(VIEW, Test.VIEW, "a view", lambda w: any(k.endswith(VIEW) for k in w))


def _list_option_conditions(key: str, values: list[str], usual: str | None) -> Iterator[Condition]:
    if len(values) <= _MAX_VALUES:
        yield _has_value(key, values, key if key.endswith(VIEW) else f"{key}=")
    elif key.endswith(VIEW):
        yield Condition(key, Test.VIEW, f"a view as {key[:-1]}", lambda words: key in words)
    elif usual not in values:
        text = f"{key} != {usual}" if usual else f"{key}={', '.join(values[:2])} or the like"
        yield Condition(key, Test.IS, text, lambda words: words.get(key, usual) != usual)


def _has_value(key: str, values: Sequence[str], opening: str) -> Condition:
    text = opening + " or ".join(values)
    return Condition(key, Test.IS, text, lambda words: words.get(key) in values)


def _list_size_conditions(key: str, lengths: list[int]) -> Iterator[Condition]:
    def make(test: Test, text: str, number: int, holds: Callable[[int], object]) -> Condition:
        return Condition(
            key, test, text, lambda w: key not in w or bool(holds(int(w[key]))), number
        )

    least, most = lengths[0], lengths[-1]
    text = f"{key}={most}" if most <= 1 and least == most else f"{key} <= {most}"
    yield make(Test.AT_MOST, text, most, lambda n: n <= most)
    yield make(Test.AT_LEAST, f"{key} >= {least}", least, lambda n: n >= least)
    if tile := next((m for m in _TILES if all(n % m for n in lengths)), 0):
        yield make(Test.TAIL, f"{key} % {tile} != 0", tile, lambda n: n % tile)
    if step := next((m for m in reversed(_TILES) if not any(n % m for n in lengths)), 0):
        yield make(Test.MULTIPLE, f"{key} % {step} == 0", step, lambda n: not n % step)
