"""How an op's dtypes divide the cases of `quick` among them, so that a whole run stays short.

Most faults show in every dtype, so float32 does most of the work, and each other dtype takes what
is particular to it. `standard` runs all of these cases in every dtype, and so does `quick` in a run
that has only some of an op's floating-point dtypes, or on a kernel that lacks float32.

`python -m benchmarks.yields` shows what each kind of case costs and catches. A kind with no row in
`SHARES` runs in full.
"""

from collections import Counter
from collections.abc import Sequence
from random import Random
from typing import NamedTuple

from opcheck.cases.generate import group_by_technique
from opcheck.checks.scenario import get_scenario
from opcheck.core.case import Case
from opcheck.core.toggles import PRECISION, SHIPPED_TOGGLES
from opcheck.reference.definition import Op

PRIMARY_DTYPE = "float32"
# Many kernels take only 16 bits, and must meet every check too.
_WITH_EVERY_CHECK = (PRIMARY_DTYPE, "bfloat16")
# A check's name, and the technique or the scenario within it, if it has several.
Kind = tuple[str, str]
Cases = Sequence[tuple[str, Case]]


class Shares(NamedTuple):
    """The share of one kind's cases that runs in each dtype.

    other: for integers and bool. costly: a further factor for the ops that declare several `parts`.
    """

    float32: float
    float16: float = 0
    bfloat16: float = 0
    float64: float = 0
    other: float = 0
    costly: float = 1


SHARES: dict[Kind, Shares] = {
    ("parity", "small"): Shares(1, other=1),
    ("parity", "edge sizes"): Shares(2 / 3, other=1 / 3, costly=3 / 4),
    ("parity", "long"): Shares(1, 1 / 2, 1 / 2, 1 / 4, 1, costly=1 / 2),
    ("parity", "options and views"): Shares(1),
    ("parity", "patterns"): Shares(1, 1, 1, 1 / 4, 1),
    ("parity", "isolated options"): Shares(1),
    ("parity", "bulk"): Shares(1, 1 / 2, 1 / 2, 0, 1),
    ("parity", "stacked"): Shares(2 / 3, 1 / 3, 1 / 3, 0, 1, costly=3 / 8),
    ("parity", "long patterns"): Shares(1 / 8),
    ("modes", ""): Shares(1, 1 / 4, 1 / 4, costly=1 / 2),
    ("second", ""): Shares(1, 1 / 4, 0, 2 / 3, costly=1 / 2),
    ("jvp", ""): Shares(1 / 2),
    ("out", "out"): Shares(1),
    ("inplace", "inplace"): Shares(1),
    ("identities", ""): Shares(1),
    ("random", ""): Shares(1, 1, costly=1 / 8),
    ("determinism", "repeats"): Shares(3 / 4, costly=1 / 3),
    ("determinism", "deterministic"): Shares(1 / 2),
    ("determinism", "fresh"): Shares(1),
    ("determinism", "seeded"): Shares(1),
    ("memory", "guards"): Shares(1, 1 / 6, 1 / 6, 0, 1 / 6, costly=1 / 2),
    ("memory", "held"): Shares(1),
    ("memory", "after_data"): Shares(1),
    ("memory", "after_option"): Shares(1, costly=1 / 2),
    ("memory", "side_stream"): Shares(1),
    ("toggles", "precision"): Shares(1, 1),
    ("toggles", "in process"): Shares(1),
    ("toggles", "own process"): Shares(1),
    ("toggles", "block"): Shares(1 / 2, 1 / 4),
    ("replay", "block"): Shares(1),
    ("invalid", ""): Shares(1),
}
# These cases have ordinary values and all gradients, so they judge the tensors of their options.
_PLAIN = (("parity", "usual"), ("parity", "options and views"), ("parity", "isolated options"))
# A kernel may decline the views of one such case, or its budget may be too wide to judge a tensor.
_TRIES = 3
# Where in a kind's cases each dtype's share begins, so that the dtypes take different ones.
_STARTS = Shares(0, 0, 1 / 2, 1 / 4, 0)


def take_shares(op: Op, dtype: str, cases: Cases) -> list[tuple[str, Case]]:
    """Keep a dtype's share of each kind of case.

    Whatever the shares, every option value stays in every dtype, and every check in two.
    """
    kinds = group_by_kind(op, dtype, cases)
    kept = {
        (kind[0], case.id)
        for kind, own in kinds.items()
        for case in _take_share(op, dtype, kind, own)
    }
    plain = [case for kind in _PLAIN for case in kinds.get(kind, ())]
    plain.sort(key=lambda case: ("parity", case.id) not in kept)
    kept |= {("parity", case.id) for case in _cover_options(plain)}
    if dtype in _WITH_EVERY_CHECK:
        cheap = (pair for pair in reversed(cases) if _name_kind(pair[1]) != "own process")
        first = {check: case.id for check, case in cheap}
        kept |= {(check, first[check]) for check in first.keys() - {check for check, _ in kept}}
    return [(check, case) for check, case in cases if (check, case.id) in kept]


def group_by_kind(op: Op, dtype: str, cases: Cases) -> dict[Kind, list[Case]]:
    """Group cases of `quick`. One that several techniques give counts for the first of them."""
    techniques: dict[str, str] = {}
    if not op.spec.is_block and any(check == "parity" for check, _ in cases):
        for name, own in reversed(group_by_technique(op.space, op.spec.name, dtype).items()):
            techniques |= {case.id: name for case in own}
    kinds: dict[Kind, list[Case]] = {}
    for check, case in cases:
        name = techniques.get(case.id, "") if check == "parity" else _name_kind(case)
        kinds.setdefault((check, "block" if op.spec.is_block else name), []).append(case)
    return kinds


def _name_kind(case: Case) -> str:
    if not case.setting:
        return get_scenario(case.ordeal).name
    toggles = [SHIPPED_TOGGLES[name] for name, _ in case.setting if name in SHIPPED_TOGGLES]
    if len(toggles) < len(case.setting):
        return "user's"
    if any(toggle.fresh for toggle in toggles):
        return "own process"
    return "precision" if any(t.may_change == PRECISION for t in toggles) else "in process"


def _take_share(op: Op, dtype: str, kind: Kind, cases: Sequence[Case]) -> Sequence[Case]:
    """Take a stretch of the cases. Its place differs by op, and never with the run's seed."""
    if kind not in SHARES:
        return cases
    column = dtype if dtype in Shares._fields else "other"
    share = getattr(SHARES[kind], column) * (SHARES[kind].costly if op.parts > 1 else 1)
    start = Random(f"{op.spec.name} {kind}").random() + getattr(_STARTS, column)
    return [case for at, case in enumerate(cases) if (at / len(cases) - start) % 1 < share]


def _cover_options(cases: Sequence[Case]) -> list[Case]:
    """Return the first case with each option value, and the first few with each optional tensor."""
    seen, found = Counter[object](), []
    always = set.intersection(*(set(case.operands) for case in cases)) if cases else set()
    for case in cases:
        values = {(name, repr(x)) for name, x in case.params.items() if name not in case.sizes}
        tensors = {name.partition(".")[0] for name in case.operands.keys() - always}
        tensors -= {name.partition(".")[0] for name in always}
        if any(not seen[x] for x in values) or any(seen[x] < _TRIES for x in tensors):
            seen.update([*values, *tensors])
            found.append(case)
    return found
