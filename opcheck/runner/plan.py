"""What the user asked for, validated."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from opcheck.backends.discovery import validate
from opcheck.case import LEVELS, Case
from opcheck.checks import CHECKS
from opcheck.dtypes import DTYPES
from opcheck.errors import UsageError, require, unknown
from opcheck.reference.ops import OPS
from opcheck.report import known


class Item(NamedTuple):
    """The unit of work: its cases' references and budgets serve every backend."""

    op: str
    dtype: str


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
            items=_items(ops or ["*"], dtypes, chosen),
            checks=chosen,
            level=require("level", level, LEVELS),
            seed=seed,
            strict=strict,
            known_issues=tuple(i for path in known_files for i in known.load(Path(path), OPS)),
        )

    def cases(self, item: Item) -> list[tuple[str, Case]]:
        """Each case, with the name of its check."""
        return [
            (check, case)
            for check in self.checks
            for case in CHECKS[check].cases(OPS[item.op], item.dtype, self.level)
        ]


def _items(
    patterns: Sequence[str], dtypes: Sequence[str], checks: Sequence[str]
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
            or any(CHECKS[c].cases(OPS[item.op], item.dtype, "quick") for c in checks)
        ]
        if not checked:
            raise UsageError(
                f"{pattern} has no cases for {', '.join(checks)}. Add the check parity"
            )
        chosen.update(checked)
    for dtype in dtypes:
        if not any(item.dtype == dtype for item in chosen):
            raise UsageError(
                f"no selected op has cases in {dtype}. `opcheck list ops` shows dtypes"
            )
    return tuple(item for item in catalogue() if item in chosen)


def parse_id(result_id: str) -> tuple[str, str, Case]:
    """The backend's name, the check and the case."""
    parts = result_id.strip().split(":")
    if len(parts) != 5:
        raise UsageError(f"{result_id!r} is no id. An id reads backend:check:op:dtype:settings")
    backend, check, name, dtype, words = parts
    require("check", check, CHECKS)
    op = OPS[require("op", name, OPS)]
    case = op.space.parse(name, require(f"dtype of {name}", dtype, op.spec.dtypes), words)
    if bool(case.invalid) != (check == "invalid"):
        raise UsageError("invalid=NAME goes with the check `invalid`, and only with it")
    return backend, check, case
