"""Sums up what is neither right nor wrong: which ops vary, and what each toggle changes."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from opcheck.cases.settings import split_setting
from opcheck.core.case import Setting, format_setting
from opcheck.core.result import UNCHECKED_STATUSES, Result, Status
from opcheck.core.toggles import ANYWAY
from opcheck.core.wording import abbreviate

_MAX_NAMED = 4
# These scenarios do not compare runs under the default settings.
_OTHER_QUESTIONS = ("ordeal=deterministic", "ordeal=batch")


class Repeatability:
    """Whether an op gives the same bits on every run, by its results of the check determinism.

    compared: the cases whose runs were compared by default. varies: those of them that differed.
    broken: the cases that went wrong in another way, as by raising, and so say nothing of bits.
    """

    def __init__(self, op: str, results: Sequence[Result]) -> None:
        seen = [tensors for tensors in map(_list_varying, results) if tensors is not None]
        self.op = op
        self.compared, self.varies = len(seen), sum(map(bool, seen))
        self.tensors = sorted({tensor for tensors in seen for tensor in tensors})
        self.broken = sum(any(f.symptom != "varies" for f in r.findings) for r in results)
        # In deterministic mode: "repeats", "refuses" or "varies".
        self.modes = sorted({t.partition(":")[0] for t in _list_observed(results, "deterministic")})
        # "invariant" if a sample's bits are the same alone and in a batch.
        self.batch = max(_list_observed(results, "batch"), default=None)
        self.failed = sum(result.fails() for result in results)

    @property
    def outcome(self) -> str:
        """What is known of the op's bits under the default settings."""
        return "varies" if self.varies else "repeats" if self.compared else "not tested"

    @property
    def is_notable(self) -> bool:
        is_steady = not self.varies and set(self.modes) <= {"repeats"}
        return not is_steady or self.batch == "not invariant" or self.failed + self.broken > 0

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
        self.unsupported = sum(r.status is Status.UNSUPPORTED for r in (*alone, *together))
        alone, together = (
            [r for r in some if r.status is not Status.UNSUPPORTED] for some in (alone, together)
        )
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
    """Return a row for each op that has any result, of whatever check."""
    by_op: dict[str, list[Result]] = {result.op: [] for result in results}
    for result in results:
        if result.check == "determinism" and result.status not in UNCHECKED_STATUSES:
            by_op[result.op].append(result)
    return [Repeatability(op, by_op[op]) for op in sorted(by_op)]


def summarise_toggles(results: Sequence[Result]) -> list[ToggleEffect]:
    alone: dict[tuple[str, str], list[Result]] = defaultdict(list)
    together: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results:
        if result.check == "toggles":
            setting = _parse_setting("".join(f",{result.settings}".partition(",+")[1:]))
            for toggle in setting:
                (together if setting[1:] else alone)[toggle].append(result)
    effects = (ToggleEffect(key, alone[key], together[key]) for key in sorted({*alone, *together}))
    return [effect for effect in effects if effect.alone or effect.together]


@cache
def _parse_setting(words: str) -> Setting:
    """Cached, since a run has few settings and many cases under each."""
    return split_setting(words)[1]


def _list_varying(result: Result) -> list[str] | None:
    """List the tensors that vary by default. None if the case did not get to compare them."""
    if default := (result.observed or {}).get("default"):
        return [] if default == "repeats" else str(default).removeprefix("varies: ").split(", ")
    if any(scenario in result.settings.split(",") for scenario in _OTHER_QUESTIONS):
        return None
    varying = [finding.tensor for finding in result.findings if finding.symptom == "varies"]
    return None if result.findings and not varying else varying


def _list_observed(results: Sequence[Result], key: str) -> list[str]:
    return [str(r.observed[key]) for r in results if r.observed and key in r.observed]
