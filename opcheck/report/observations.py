"""What a backend's results show beside right and wrong: what varies, and what each toggle does."""

from collections import defaultdict
from collections.abc import Sequence

from opcheck.case import setting_text
from opcheck.cases.settings import split_setting
from opcheck.result import Result, Status
from opcheck.toggles import ANYWAY

_MOST_NAMED = 40


def observations(results: Sequence[Result]) -> list[str]:
    determinism = [result for result in results if result.check == "determinism"]
    return _of_determinism(determinism) + _of_toggles([r for r in results if r.check == "toggles"])


def _of_determinism(results: Sequence[Result]) -> list[str]:
    def ops_with(key: str, opening: str) -> set[str]:
        return {r.op for r in results if str((r.observed or {}).get(key)).startswith(opening)}

    varying, refusing = ops_with("default", "varies"), ops_with("deterministic", "refuses")
    mended = varying & ops_with("deterministic", "repeats") - ops_with("deterministic", "varies")
    groups = {
        "vary by default, and repeat in deterministic mode": mended - refusing,
        "vary by default, and refuse some calls in deterministic mode": varying & refusing,
        "vary": varying - mended - refusing,
    }
    tensors: dict[str, set[str]] = defaultdict(set)
    for result in results:
        seen = str((result.observed or {}).get("default"))
        tensors[result.op].update(filter(None, seen.partition("varies: ")[2].split(", ")))
    lines = {
        words: [f"{op} ({', '.join(sorted(tensors[op]))})" for op in ops]
        for words, ops in groups.items()
    }
    lines["not batch-invariant"] = list(ops_with("batch", "not"))
    return [f"{words}: {_listed(ops)}" for words, ops in lines.items() if ops]


def _of_toggles(results: Sequence[Result]) -> list[str]:
    alone: dict[tuple[str, str], list[Result]] = defaultdict(list)
    together: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results:
        if result.status is not Status.UNSUPPORTED:
            setting = split_setting(result.settings)[1]
            for toggle in setting:
                (together if setting[1:] else alone)[toggle].append(result)
    return [
        f"{setting_text((toggle,))}: {_effect(toggle[0], alone[toggle], together[toggle])}"
        for toggle in sorted({*alone, *together})
    ]


def _effect(name: str, alone: Sequence[Result], together: Sequence[Result]) -> str:
    """Bits are credited to a toggle only where it ran alone."""
    seen = [result.observed or {} for result in alone]
    states = (r.observed[name] for r in alone or together if r.observed and name in r.observed)
    words = [str(state) for state in dict.fromkeys(states)][:1]
    if changed := sum(observed.get("bits") == "changed" for observed in seen):
        words.append(f"other bits in {changed:,} of {len(alone):,} cases")
    if growth := max((float(observed.get("error_growth", 0)) for observed in seen), default=0):
        words.append(f"up to {growth:,g} times the error")
    telling = [result for result in alone if result.observed != {"bits": ANYWAY}]
    if failed := sum(result.fails() for result in telling):
        words.append(f"{failed:,} failed")
    is_idle = {result.status for result in telling} == {Status.INCONCLUSIVE}
    return "; ".join(words) or ("changed nothing" if is_idle else "no effect of its own was seen")


def _listed(ops: Sequence[str]) -> str:
    more = f" and {len(ops) - _MOST_NAMED} more" if len(ops) > _MOST_NAMED else ""
    return ", ".join(sorted(ops)[:_MOST_NAMED]) + more
