"""Sums up what is neither right nor wrong: which ops vary, and what each toggle changes."""

from collections import defaultdict
from collections.abc import Sequence

from opcheck.cases.settings import split_setting
from opcheck.core.case import format_setting
from opcheck.core.result import UNCHECKED_STATUSES, Result, Status
from opcheck.core.toggles import ANYWAY
from opcheck.core.wording import abbreviate

_MAX_NAMED = 40


class Repeatability:
    """Whether an op gives the same bits on every run, by its results of the check determinism."""

    def __init__(self, op: str, results: Sequence[Result]) -> None:
        by_default = _list_observed(results, "default")
        varying = [text.removeprefix("varies: ") for text in by_default if text != "repeats"]
        self.op = op
        self.cases = len(results)
        self.varies = len(varying)  # the cases that vary by default
        self.tensors = sorted({tensor for text in varying for tensor in text.split(", ")})
        # In deterministic mode: "repeats", "refuses" or "varies".
        self.modes = sorted({t.partition(":")[0] for t in _list_observed(results, "deterministic")})
        # "invariant" if a sample's bits are the same alone and in a batch.
        self.batch = max(_list_observed(results, "batch"), default=None)
        self.failed = sum(result.fails() for result in results)

    @property
    def is_notable(self) -> bool:
        is_steady = not self.varies and set(self.modes) <= {"repeats"}
        return not is_steady or self.batch == "not invariant" or self.failed > 0

    @property
    def heading(self) -> str:
        if "refuses" in self.modes:
            return "vary by default, and refuse some calls in deterministic mode"
        if self.modes == ["repeats"]:
            return "vary by default, and repeat in deterministic mode"
        return "vary"


class ToggleEffect:
    """What one value of a toggle changes, in the cases that set it alone or together with others.

    Changed bits and larger errors are credited to it only where it ran alone.
    """

    def __init__(
        self, toggle: tuple[str, str], alone: Sequence[Result], together: Sequence[Result]
    ) -> None:
        changed = [r.op for r in alone if r.observed and r.observed.get("bits") == "changed"]
        growths = (r.observed.get("error_growth") for r in alone if r.observed)
        # A kernel whose bits vary anyway says nothing about the toggle.
        own = [result for result in alone if result.observed != {"bits": ANYWAY}]
        self.name = toggle[0]
        self.setting = format_setting((toggle,))
        # What the backend says that it switched.
        self.state = next(iter(_list_observed(alone or together, self.name)), None)
        self.alone, self.together = len(alone), len(together)
        self.changed = len(changed)  # the cases whose bits changed
        self.ops = sorted(set(changed), key=lambda op: (op.startswith("block_"), op))
        # The largest factor by which an error grew.
        self.growth = max((each for each in growths if isinstance(each, int | float)), default=0)
        self.failed = sum(result.fails() for result in own)
        self.is_idle = {result.status for result in own} == {Status.INCONCLUSIVE}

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
    """Return the closing summary's lines on one backend's determinism and toggles."""
    rows, groups = summarise_determinism(results), defaultdict(list)
    for row in sorted((row for row in rows if row.varies), key=lambda r: r.heading):
        groups[row.heading].append(f"{row.op} ({', '.join(row.tensors)})")
    groups["not batch-invariant"] = [row.op for row in rows if row.batch == "not invariant"]
    lines = [
        f"{words}: {abbreviate(sorted(ops), _MAX_NAMED)}" for words, ops in groups.items() if ops
    ]
    return lines + [f"{effect.setting}: {effect.text}" for effect in summarise_toggles(results)]


def summarise_determinism(results: Sequence[Result]) -> list[Repeatability]:
    by_op = defaultdict(list)
    for result in results:
        if result.check == "determinism" and result.status not in UNCHECKED_STATUSES:
            by_op[result.op].append(result)
    return [Repeatability(op, by_op[op]) for op in sorted(by_op)]


def summarise_toggles(results: Sequence[Result]) -> list[ToggleEffect]:
    alone: dict[tuple[str, str], list[Result]] = defaultdict(list)
    together: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results:
        if result.check == "toggles" and result.status is not Status.UNSUPPORTED:
            setting = split_setting(result.settings)[1]
            for toggle in setting:
                (together if setting[1:] else alone)[toggle].append(result)
    return [ToggleEffect(each, alone[each], together[each]) for each in sorted({*alone, *together})]


def _list_observed(results: Sequence[Result], key: str) -> list[str]:
    return [str(r.observed[key]) for r in results if r.observed and key in r.observed]
