"""What the user asked for, validated."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from random import Random
from typing import NamedTuple

from opcheck.backends.discovery import validate
from opcheck.blocks.block import Block
from opcheck.blocks.passes import parse_toggle
from opcheck.blocks.shipped import shipped_blocks
from opcheck.blocks.sources import users_blocks
from opcheck.checks import CHECKS
from opcheck.core import known
from opcheck.core.case import LEVELS, Case
from opcheck.core.coverage import Request
from opcheck.core.dtypes import TESTABLE_DTYPES
from opcheck.core.errors import UsageError, require, unknown_name
from opcheck.core.toggles import FOR_BLOCKS, Toggle, index_toggles
from opcheck.reference.definition import USERS_OPS, Op
from opcheck.reference.ops import OPS
from opcheck.runner.definitions import load_definitions
from opcheck.runner.process import TIMEOUT
from opcheck.runner.sanitizer import SLOWDOWN, TOOLS
from opcheck.runner.shards import Shard

MAX_TIMEOUT = 24 * 60 * 60


class Item(NamedTuple):
    """The unit of work: its cases' references and budgets serve every backend."""

    op: str
    dtype: str


class Saved(NamedTuple):
    """A find, with the seed that showed it."""

    check: str
    case: Case
    seed: int


def load_catalogue() -> dict[str, Op]:
    """With the user's ops and the shipped blocks."""
    return OPS | USERS_OPS | shipped_blocks()


def list_items(ops: Mapping[str, Op]) -> list[Item]:
    return [Item(name, dtype) for name, op in ops.items() for dtype in op.spec.dtypes]


@dataclass(frozen=True)
class Plan:
    """ops: all that have a name, selected or not. blocks: the files with the user's blocks.

    toggles: the user's own. timeout: as the user gave it. sanitizer: the tool to run under.
    definitions: the files with the user's ops. sample: the most cases of a check in an item.
    finds: the selected ones of `finds_file`. unknown_finds: the ops in it that have no name here.
    items: those of all shards. request: what was named, and so must be judged.
    """

    ops: Mapping[str, Op]
    blocks: tuple[str, ...]
    definitions: tuple[str, ...]
    backends: tuple[str, ...]
    items: tuple[Item, ...]
    checks: tuple[str, ...]
    level: str
    sample: int | None
    seed: int
    strict: bool
    known_issues: tuple[known.KnownIssue, ...]
    toggles: tuple[Toggle, ...]
    timeout: float | None
    sanitizer: str | None
    request: Request
    shard: Shard | None = None
    finds_file: Path | None = None
    finds: tuple[Saved, ...] = ()
    unknown_finds: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        *,
        backends: Sequence[str] = (),
        ops: Sequence[str] = (),
        blocks: Sequence[str | Block] = (),
        definitions: Sequence[str] = (),
        unlisted: Mapping[str, Op] = {},
        dtypes: Sequence[str] = (),
        checks: Sequence[str] = (),
        level: str = "quick",
        sample: int | None = None,
        seed: int = 0,
        strict: bool = False,
        known_files: Iterable[str | Path] = (),
        toggles: Iterable[Toggle] = (),
        timeout: float | None = None,
        sanitizer: str | bool = False,
        shard: str | None = None,
    ) -> "Plan":
        """An empty list selects everything, and for backends the default ones.

        With blocks or `unlisted` ops, which no catalogue holds, only those and `ops` are selected.
        """
        for source in backends:
            validate(source)
        for kind, given, valid in (("dtype", dtypes, TESTABLE_DTYPES), ("check", checks, CHECKS)):
            for name in given:
                require(kind, name, valid)
        if type(seed) is not int or seed < 0:
            raise UsageError(f"the seed must be a whole number from 0 up, not {seed!r}")
        if timeout is not None and not 0 < timeout <= MAX_TIMEOUT:
            raise UsageError(f"the timeout must be over 0 and at most {MAX_TIMEOUT:,} seconds")
        if sample is not None and sample < 1:
            raise UsageError(f"a sample must hold at least 1 case, not {sample}")
        tool = TOOLS[0] if sanitizer is True else sanitizer
        chosen = tuple(name for name in CHECKS if not checks or name in checks)
        declared = index_toggles(toggles)
        for name in declared.keys() & FOR_BLOCKS.keys():
            for value in declared[name].values:
                parse_toggle(name, str(value))
        load_definitions(definitions)
        own = users_blocks(blocks) | dict(unlisted)
        named, patterns = load_catalogue() | own, [*ops, *own] or ["*"]
        # An op that is made for one call has just the dtypes that the call asks for.
        named_dtypes = [*dtypes, *(dtype for op in unlisted.values() for dtype in op.spec.dtypes)]
        return cls(
            ops=named,
            blocks=tuple(source for source in blocks if isinstance(source, str)),
            definitions=tuple(definitions),
            backends=tuple(dict.fromkeys(backends)),
            items=_items(named, patterns, dtypes, chosen, require("level", level, LEVELS)),
            checks=chosen,
            level=level,
            sample=sample,
            seed=seed,
            strict=strict,
            known_issues=tuple(
                i for path in known_files for i in known.load(Path(path), named, CHECKS)
            ),
            toggles=tuple(declared.values()),
            timeout=timeout,
            sanitizer=require("sanitizer", tool, TOOLS) if tool else None,
            request=Request([*ops, *own], named_dtypes, tuple(checks), tuple(declared)),
            shard=None if shard is None else Shard.parse(shard),
        )

    @property
    def own_items(self) -> list[Item]:
        return [item for item in self.items if not self.shard or self.shard.holds(*item)]

    @property
    def case_timeout(self) -> float:
        return self.timeout or TIMEOUT * (SLOWDOWN if self.sanitizer else 1)

    def cases(self, item: Item, checks: Sequence[str]) -> list[tuple[str, Case]]:
        """Those that all backends share, each with the name of its check."""
        cases = [
            (check, case)
            for check in checks
            if check in self.checks and not CHECKS[check].by_backend
            for case in CHECKS[check].cases(self.ops[item.op], item.dtype, self.level)
        ]
        # A kernel is never called in a dtype that the user left out, and below full in one other.
        others = (case.other_dtype for _, case in cases if case.other_dtype)
        chosen = [dtype for dtype in others if (item.op, dtype) in self.items]
        wanted = (None, *chosen[: None if self.level == "full" else 1])
        return self.sampled([(check, case) for check, case in cases if case.other_dtype in wanted])

    def get_finds(self, item: Item) -> list[Saved]:
        return [find for find in self.finds if (find.case.op, find.case.dtype) == item]

    def without_finds(self, cases: list[tuple[str, Case]]) -> list[tuple[str, Case]]:
        """A find stands for the level's case with its id."""
        found = {(find.check, find.case.id) for find in self.finds}
        return [pair for pair in cases if (pair[0], pair[1].id) not in found] if found else cases

    def sampled(self, cases: list[tuple[str, Case]]) -> list[tuple[str, Case]]:
        """Of each check: its first case, which is the usual one, and others that the seed picks."""
        if self.sample is None:
            return cases
        kept = []
        for check in dict.fromkeys(check for check, _ in cases):
            first, *others = (index for index, pair in enumerate(cases) if pair[0] == check)
            Random(f"{self.seed} {check} {cases[first][1].id}").shuffle(others)
            kept += [first, *others[: self.sample - 1]]
        return [cases[index] for index in sorted(kept)]


def _items(
    ops: Mapping[str, Op],
    patterns: Sequence[str],
    dtypes: Sequence[str],
    checks: Sequence[str],
    level: str,
) -> tuple[Item, ...]:
    """Each pattern and each dtype must select something: a typo must not shrink the run."""
    chosen: set[Item] = set()
    for pattern in patterns:
        named = [item for item in list_items(ops) if fnmatchcase(item.op, pattern)]
        if not named:
            raise unknown_name("op", pattern, ops)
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
            or any(CHECKS[c].cases(ops[item.op], item.dtype, level) for c in checks)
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
    return tuple(item for item in list_items(ops) if item in chosen)
