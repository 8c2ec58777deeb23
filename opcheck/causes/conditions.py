"""Finds what the failing cases of a kernel share, and those that pass do not."""

from collections.abc import Callable, Collection, Iterator, Sequence
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from opcheck.causes.least import VIEW, Words

# A condition is named only if so many cases would share it by chance less often than this.
_COINCIDENCE = 0.02
_MANY = 16
_MAX_CONDITIONS, _MAX_VALUES = 3, 3
DTYPE = "dtype"
_TILES = [2**k for k in range(1, 13)]


class Sample(NamedTuple):
    """A case whose outcome is known, with its dtype among its words."""

    words: Words
    is_rerun: bool = False


class Test(Enum):
    IS = auto()
    VIEW = auto()
    AT_LEAST = auto()
    AT_MOST = auto()
    TAIL = auto()
    PADDED = auto()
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


def find_shared(
    failed: Sequence[Sample],
    passed: Sequence[Sample],
    usual: Words,
    sizes: Collection[str],
    shown: Collection[tuple[str, Test]],
) -> Shared:
    """Choose, one by one, the condition that sets the failures apart from the most passes.

    shown: the keys and tests that reruns have shown to matter. Others must be no coincidence.
    """
    chosen = list[Condition]()
    count = len({_name_call(sample) for sample in failed if not sample.is_rerun})

    def count_left(condition: Condition, passed: Sequence[Sample]) -> int:
        return sum(condition.holds(sample.words) for sample in passed)

    def is_telling(condition: Condition, passed: Sequence[Sample]) -> bool:
        left = count_left(condition, passed)
        if condition.test is Test.AT_LEAST and not left and len(passed) >= _MANY:
            return True  # as when a large call fails, and all its smaller versions pass
        chance = ((count + left) / (count + len(passed))) ** count
        return left < len(passed) and (condition[:2] in shown or chance < _COINCIDENCE)

    # A dtype whose cases all pass may only be too coarse to show the fault, so it comes last.
    dtype = _has_value(DTYPE, sorted({sample.words[DTYPE] for sample in failed}), "dtype ")
    candidates = list(_list_conditions([sample.words for sample in failed], usual, sizes))
    while len(chosen) < _MAX_CONDITIONS:
        alike = [sample for sample in passed if dtype.holds(sample.words)]
        if not (telling := [each for each in candidates if is_telling(each, alike)]):
            break
        # Reruns at whole tiles cannot tell a tail from a block that is padded to a power of two.
        if proven := [each for each in telling if each[:2] in shown]:
            telling = proven + [each for each in telling if each.test is Test.PADDED]
        chosen.append(best := min(telling, key=partial(count_left, passed=alike)))
        passed = [sample for sample in passed if best.holds(sample.words)]
    if is_telling(dtype, passed):
        chosen.append(dtype)
        passed = [sample for sample in passed if dtype.holds(sample.words)]
    return Shared(chosen, *(sum(not s.is_rerun for s in each) for each in (failed, passed)))


def _name_call(sample: Sample) -> frozenset[tuple[str, str]]:
    """Name a case, whatever its dtype and scenario: those repeat one call, and prove no more."""
    pairs = sample.words.items()
    return frozenset((k, v) for k, v in pairs if k not in (DTYPE, "ordeal") and k[0] != "+")


def _list_conditions(
    every: list[Words], usual: Words, sizes: Collection[str]
) -> Iterator[Condition]:
    """Yield what every failing case has. Of two that say as much, the first is chosen."""
    for key in (key for key in every[0] if all(key in words for words in every)):
        values = sorted({words[key] for words in every})
        if key in sizes:
            yield from _list_size_conditions(key, sorted(map(int, values)))
        elif key != DTYPE:
            yield from _list_option_conditions(key, values, usual.get(key))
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
    if all(n & (n - 1) for n in lengths):
        yield make(Test.PADDED, f"{key} != 2^k", 0, lambda n: n & (n - 1))
    if step := next((m for m in reversed(_TILES) if not any(n % m for n in lengths)), 0):
        yield make(Test.MULTIPLE, f"{key} % {step} == 0", step, lambda n: not n % step)
