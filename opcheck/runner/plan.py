"""What the user asked for, validated."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from opcheck.backends.discovery import validate
from opcheck.case import LEVELS, Case, label
from opcheck.cases.further import mode_applies
from opcheck.checks import CHECKS, checks_for
from opcheck.dtypes import DTYPES
from opcheck.errors import UsageError, require, unknown
from opcheck.identities import IDENTITIES
from opcheck.reference.ops import OPS
from opcheck.report import known

_MANY_WORKERS = 4


class Item(NamedTuple):
    """The unit of work: its cases' references and budgets serve every backend."""

    op: str
    dtype: str


class Share(NamedTuple):
    """One pytest item: an item's cases, or every `parts`-th of them."""

    item: Item
    part: int = 0
    parts: int = 1

    def __str__(self) -> str:
        return "-".join([*self.item, *[f"{self.part + 1}of{self.parts}"] * (self.parts > 1)])


def catalogue() -> list[Item]:
    return [Item(name, dtype) for name, op in OPS.items() for dtype in op.spec.dtypes]


@dataclass(frozen=True)
class Plan:
    backends: tuple[str, ...]
    items: tuple[Item, ...]
    checks: tuple[str, ...]
    level: str
    seed: int
    strict: bool
    known_issues: tuple[known.KnownIssue, ...]

    @classmethod
    def of(
        cls,
        *,
        backends: Sequence[str] = (),
        ops: Sequence[str] = (),
        dtypes: Sequence[str] = (),
        checks: Sequence[str] = (),
        level: str = "quick",
        seed: int = 0,
        strict: bool = False,
        known_files: Iterable[str | Path] = (),
    ) -> "Plan":
        """An empty list selects everything, and for backends the default ones."""
        for source in backends:
            validate(source)
        for kind, given, valid in (("dtype", dtypes, DTYPES), ("check", checks, CHECKS)):
            for name in given:
                require(kind, name, valid)
        if type(seed) is not int or seed < 0:
            raise UsageError(f"the seed must be a whole number from 0 up, not {seed!r}")
        chosen = tuple(name for name in CHECKS if not checks or name in checks)
        return cls(
            backends=tuple(dict.fromkeys(backends)),
            items=_items(ops or ["*"], dtypes, chosen, require("level", level, LEVELS)),
            checks=chosen,
            level=level,
            seed=seed,
            strict=strict,
            known_issues=tuple(
                i for path in known_files for i in known.load(Path(path), OPS, CHECKS)
            ),
        )

    def dealt(self, workers: int) -> list[Share]:
        """The work in runs of equal length and cost, each with its costliest first.

        xdist gives each worker one such run, and lets idle workers take from the ends of others.
        """

        def cost(share: Share) -> tuple[int, int]:
            op = OPS[share.item.op]
            return op.parts, 2 * len(op.space.sizes) + len(op.space.options)

        splits = workers >= _MANY_WORKERS and self.level != "quick"
        shares = [
            Share(item, part, parts)
            for item in self.items
            for parts in [OPS[item.op].parts if splits else 1]
            for part in range(parts)
        ]
        ordered = sorted(shares, key=cost, reverse=True) if workers > 1 else shares
        return [share for hand in range(workers) for share in ordered[hand::workers]]

    def cases(self, item: Item) -> list[tuple[str, Case]]:
        """Each case, with the name of its check."""
        return [
            (check, case)
            for check in self.checks
            for case in CHECKS[check].cases(OPS[item.op], item.dtype, self.level)
        ]


def _items(
    patterns: Sequence[str], dtypes: Sequence[str], checks: Sequence[str], level: str
) -> tuple[Item, ...]:
    """Each pattern and each dtype must select something: a typo must not shrink the run."""
    chosen: set[Item] = set()
    for pattern in patterns:
        named = [item for item in catalogue() if fnmatchcase(item.op, pattern)]
        if not named:
            raise unknown("op", pattern, OPS)
        typed = [item for item in named if not dtypes or item.dtype in dtypes]
        if not typed:
            offered = ", ".join(dict.fromkeys(item.dtype for item in named))
            raise UsageError(
                f"{pattern} has no cases in {', '.join(dtypes)}. Choose from: {offered}"
            )
        checked = [
            item
            for item in typed
            if "parity" in checks
            or any(CHECKS[c].cases(OPS[item.op], item.dtype, level) for c in checks)
        ]
        if not checked:
            raise UsageError(
                f"{pattern} has no cases for {', '.join(checks)} at the level {level}. "
                "Add the check parity, or raise the level"
            )
        chosen.update(checked)
    for dtype in dtypes:
        if not any(item.dtype == dtype for item in chosen):
            raise UsageError(
                f"no selected op has cases in {dtype}. `opcheck list ops` shows dtypes"
            )
    return tuple(item for item in catalogue() if item in chosen)


class Named(NamedTuple):
    """What a result's id names."""

    backend: str
    kernel: str | None
    check: str
    case: Case


def parse_id(result_id: str) -> Named:
    parts = result_id.strip().split(":")
    if len(parts) != 5:
        raise UsageError(f"{result_id!r} is no id. An id reads backend:check:op:dtype:settings")
    subject, check, name, dtype, words = parts
    require("check", check, CHECKS)
    op = OPS[require("op", name, OPS)]
    space = op.probes if check == "random" else op.space
    if space is None:
        raise UsageError(f"{name} is not random. Use the check parity")
    case = space.parse(name, require(f"dtype of {name}", dtype, op.spec.dtypes), words)
    if checks_for(case) != ([] if check in ("parity", "random") else [check]):
        raise UsageError(
            f"these settings do not go with the check {check}. The checks modes and second need "
            "gradients=MODE, identities needs identity=NAME, invalid needs invalid=NAME, and large "
            "needs large=NAME, and no other check takes those"
        )
    if not mode_applies(case) or (check == "second" and op.lenses):
        raise UsageError(f"gradients={case.gradients} does not apply here. Copy an id from a run.")
    if case.identity:
        own = {key: identity for key, identity in IDENTITIES.items() if name in identity.ops}
        held = own[require("identity", case.identity, own)].held
        if any(case.params[option] != value for option, value in held.items()):
            needed = ",".join(f"{option}={label(value)}" for option, value in held.items())
            raise UsageError(f"identity={case.identity} needs {needed}")
    backend, _, kernel = subject.partition("/")
    return Named(backend, kernel or None, check, case)
