"""What a backend's results show beside right and wrong: what varies, and what each toggle does."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from opcheck.cases.settings import split_setting
from opcheck.core.case import format_setting
from opcheck.core.result import UNTELLING_STATUSES, Result, Status
from opcheck.core.toggles import ANYWAY
from opcheck.core.wording import abbreviate

_MOST_NAMED = 40


class Habit(NamedTuple):
    """How an op repeats. varies: in so many cases by default. modes: in deterministic mode."""

    op: str
    cases: int
    varies: int
    tensors: list[str]
    modes: list[str]
    batch: str | None
    failed: int

    @property
    def is_notable(self) -> bool:
        is_steady = not self.varies and set(self.modes) <= {"repeats"}
        return not is_steady or self.batch == "not invariant" or self.failed > 0

    @property
    def words(self) -> str:
        if "refuses" in self.modes:
            return "vary by default, and refuse some calls in deterministic mode"
        if self.modes == ["repeats"]:
            return "vary by default, and repeat in deterministic mode"
        return "vary"


class Effect(NamedTuple):
    """Of one value of a toggle. alone, together: its cases by itself, and with other toggles.

    changed: the cases with other bits, and ops: their ops. growth: of the error.
    """

    name: str
    setting: str
    state: str | None
    alone: int
    together: int
    changed: int
    ops: list[str]
    growth: float
    failed: int
    is_idle: bool

    @property
    def text(self) -> str:
        words = [
            self.state,
            self.changed and f"other bits in {self.changed:,} of {self.alone:,} cases",
            self.growth and f"up to {self.growth:,g} times the error",
            self.failed and f"{self.failed:,} failed",
        ]
        nothing = "changed nothing" if self.is_idle else "no effect of its own was seen"
        return "; ".join(str(word) for word in words if word) or nothing


def list_observations(results: Sequence[Result]) -> list[str]:
    habits, groups = habits_in(results), defaultdict(list)
    for habit in sorted((habit for habit in habits if habit.varies), key=lambda h: h.words):
        groups[habit.words].append(f"{habit.op} ({', '.join(habit.tensors)})")
    groups["not batch-invariant"] = [habit.op for habit in habits if habit.batch == "not invariant"]
    lines = [
        f"{words}: {abbreviate(sorted(ops), _MOST_NAMED)}" for words, ops in groups.items() if ops
    ]
    return lines + [f"{effect.setting}: {effect.text}" for effect in effects_in(results)]


def habits_in(results: Sequence[Result]) -> list[Habit]:
    by_op = defaultdict(list)
    for result in results:
        if result.check == "determinism" and result.status not in UNTELLING_STATUSES:
            by_op[result.op].append(result)
    return [_habit(op, by_op[op]) for op in sorted(by_op)]


def effects_in(results: Sequence[Result]) -> list[Effect]:
    alone: dict[tuple[str, str], list[Result]] = defaultdict(list)
    together: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results:
        if result.check == "toggles" and result.status is not Status.UNSUPPORTED:
            setting = split_setting(result.settings)[1]
            for toggle in setting:
                (together if setting[1:] else alone)[toggle].append(result)
    return [_effect(each, alone[each], together[each]) for each in sorted({*alone, *together})]


def _habit(op: str, results: Sequence[Result]) -> Habit:
    def seen(key: str) -> list[str]:
        return [str(r.observed[key]) for r in results if r.observed and key in r.observed]

    varying = [text.removeprefix("varies: ") for text in seen("default") if text != "repeats"]
    return Habit(
        op,
        cases=len(results),
        varies=len(varying),
        tensors=sorted({tensor for text in varying for tensor in text.split(", ")}),
        modes=sorted({text.partition(":")[0] for text in seen("deterministic")}),
        batch=max(seen("batch"), default=None),
        failed=sum(result.fails() for result in results),
    )


def _effect(toggle: tuple[str, str], alone: Sequence[Result], together: Sequence[Result]) -> Effect:
    """Bits are credited to a toggle only where it ran alone."""
    name = toggle[0]
    states = (r.observed[name] for r in alone or together if r.observed and name in r.observed)
    changed = [r.op for r in alone if r.observed and r.observed.get("bits") == "changed"]
    growths = (r.observed.get("error_growth") for r in alone if r.observed)
    telling = [result for result in alone if result.observed != {"bits": ANYWAY}]
    return Effect(
        name,
        format_setting((toggle,)),
        state=next(map(str, states), None),
        alone=len(alone),
        together=len(together),
        changed=len(changed),
        ops=sorted(set(changed), key=lambda op: (op.startswith("block_"), op)),
        growth=max((growth for growth in growths if isinstance(growth, int | float)), default=0),
        failed=sum(result.fails() for result in telling),
        is_idle={result.status for result in telling} == {Status.INCONCLUSIVE},
    )
