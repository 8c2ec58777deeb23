"""How accurate a passing tensor is, and the grades of many cases summed up."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple, Protocol

from opcheck.core.wording import abbreviate


class Grade(StrEnum):
    """The finest arithmetic that explains a tensor's errors. The members go from best to worst."""

    CORRECT = "correctly rounded"
    FLOAT64 = "float64 inside"
    FLOAT32 = "float32 inside"
    TEXTBOOK = "textbook formula"
    REDUCED = "reduced precision"
    CHAIN = "16-bit chain"

    @property
    def rank(self) -> int:
        """0 for the best grade."""
        return _RANKS[self]

    @property
    def meaning(self) -> str:
        return _MEANINGS[self]


_RANKS = {grade: rank for rank, grade in enumerate(Grade)}
_MEANINGS = {
    Grade.CORRECT: "each element is the nearest number of its type",
    Grade.FLOAT64: "it errs as float64 arithmetic does",
    Grade.FLOAT32: "it errs as float32 arithmetic does, whose result is rounded once",
    Grade.TEXTBOOK: "its formula cancels or overflows where a stable one does not",
    Grade.REDUCED: "it errs more than its type's arithmetic, as under TF32 or in a float8 product",
    Grade.CHAIN: "it errs as if a value on the way had been rounded to 16 bits",
}


class Graded(Protocol):
    """What is read of a result."""

    @property
    def op(self) -> str: ...

    @property
    def dtype(self) -> str: ...

    @property
    def grades(self) -> Mapping[str, Grade] | None: ...


class GradeKey(NamedTuple):
    op: str
    dtype: str
    tensor: str


def find_lowest(grades: Iterable[Grade]) -> Grade:
    return max(grades, key=_RANKS.__getitem__)


def count_grades(results: Iterable[Graded]) -> dict[GradeKey, Counter[Grade]]:
    """Count, for each op, dtype and tensor, the cases that got each grade."""
    counts: dict[GradeKey, Counter[Grade]] = defaultdict(Counter)
    for result in results:
        for tensor, grade in (result.grades or {}).items():
            counts[GradeKey(result.op, result.dtype, tensor)][grade] += 1
    return dict(counts)


def sum_up_grades(results: Iterable[Graded]) -> dict[GradeKey, Grade]:
    """Grade each op, dtype and tensor by its lowest case, since an easy case flatters a kernel."""
    return {key: find_lowest(counts) for key, counts in count_grades(results).items()}


def format_grade_counts(results: Iterable[Graded]) -> str:
    """Count the tensors by grade, as in "correctly rounded 12, 16-bit chain 3". May be empty."""
    counts = Counter(sum_up_grades(results).values())
    return ", ".join(f"{grade} {counts[grade]:,}" for grade in Grade if counts[grade])


def describe_grades(results: Iterable[Graded]) -> list[str]:
    """Write a line for each dtype of one op, as in "float16: correctly rounded (output)"."""
    tensors: dict[str, dict[Grade, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key, grade in sum_up_grades(results).items():
        tensors[key.dtype][grade].append(key.tensor)
    return [
        f"{dtype}: " + ", ".join(f"{g} ({abbreviate(own[g])})" for g in Grade if g in own)
        for dtype, own in tensors.items()
    ]
