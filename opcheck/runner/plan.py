"""The plan of a run: the options, resolved into the ops, dtypes, checks and cases to run."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any, NamedTuple, Self

from opcheck.backends.discovery import validate
from opcheck.blocks.passes import parse_block_toggle
from opcheck.checks import CHECKS, shares
from opcheck.checks.contracts import find_breach
from opcheck.checks.reruns import Rerunner
from opcheck.checks.scenario import get_other_dtype
from opcheck.core.case import LEVELS, Case
from opcheck.core.contract import Contract
from opcheck.core.coverage import Request
from opcheck.core.dtypes import DEFAULT_FLOATS, TESTABLE_DTYPES
from opcheck.core.errors import UsageError, require, unknown_name
from opcheck.core.files import finds
from opcheck.core.known.entry import KnownIssue
from opcheck.core.known.file import load_issues
from opcheck.core.known.matching import Scope
from opcheck.core.options import DECLARATIONS, Options
from opcheck.core.result import Verdict
from opcheck.core.toggles import FOR_BLOCKS
from opcheck.core.validation import errors_at
from opcheck.reference.definition import Op
from opcheck.reference.frontends.blocks import load_user_blocks
from opcheck.runner.catalogue import load_catalogue, load_definitions
from opcheck.runner.contracts import narrow_op
from opcheck.runner.ids import parse_id
from opcheck.runner.process import TIMEOUT
from opcheck.runner.sanitizer import SLOWDOWN, TOOLS
from opcheck.runner.shards import Shard

# Each case with the name of its check.
Cases = list[tuple[str, Case]]
# These are not declared with the options, since listing them imports NumPy.
_CHOICES: dict[str, Collection[str]] = {
    "dtypes": TESTABLE_DTYPES,
    "checks": CHECKS,
    "level": LEVELS,
    "sanitizer": TOOLS,
}


class Item(NamedTuple):
    """One op in one dtype. The references and budgets of its cases serve every backend."""

    op: str
    dtype: str


class SavedCase(NamedTuple):
    """A failure that `opcheck explore` found, with the seed that showed it."""

    check: str
    case: Case
    seed: int


@dataclass(frozen=True)
class Plan:
    """What a run will check.

    ops: every op that has a name, selected or not.
    items: the selected ops and dtypes, those of other shards included.
    request: what the user named, and so must be judged.
    finds: the selected saved cases. unknown_finds: the ops in their file that have no name here.
    is_familiar: true for a failure of a kind whose cause has been sought often enough.
    rerunner: reruns the first failures. By default each sequence of cases has its own.
    has_shares: whether dtypes divide the cases of `quick`. By default, the selected ones decide.
    """

    options: Options
    ops: Mapping[str, Op]
    items: tuple[Item, ...]
    checks: tuple[str, ...]
    request: Request
    known_issues: tuple[KnownIssue, ...]
    shard: Shard | None
    finds: tuple[SavedCase, ...] = ()
    unknown_finds: tuple[str, ...] = ()
    is_familiar: Callable[[Verdict], bool] | None = None
    rerunner: Rerunner | None = None
    has_shares: bool | None = None

    def with_options(self, **changes: Any) -> Self:
        """Return the same selection under other options, such as another seed or backend."""
        return replace(self, options=replace(self.options, **changes))

    def with_contract(self, op: str, contract: Contract) -> Self:
        """Return the plan with only those cases of an op that the contract allows."""
        return replace(self, ops={**self.ops, op: narrow_op(self.ops[op], contract)})

    def has_dtype_of(self, case: Case) -> bool:
        """True if the case's op is to be checked in its dtype."""
        return (case.op, case.dtype) in self._item_set

    @cached_property
    def _item_set(self) -> frozenset[Item]:
        return frozenset(self.items)

    @property
    def shard_items(self) -> list[Item]:
        return [item for item in self.items if not self.shard or self.shard.holds(*item)]

    @property
    def sanitizer(self) -> str | None:
        """The tool of compute-sanitizer that the backends run under, if any."""
        return self.options.sanitizer or (TOOLS[0] if self.options.sanitize else None)

    @property
    def case_timeout(self) -> float:
        return self.options.timeout or TIMEOUT * (SLOWDOWN if self.sanitizer else 1)

    def list_cases(self, item: Item, checks: Sequence[str]) -> Cases:
        """List an item's cases for those of the checks that are the same on every backend."""
        op, level = self.ops[item.op], self.options.level
        cases = [
            (check, case)
            for check in checks
            if check in self.checks and not CHECKS[check].by_backend
            for case in CHECKS[check].select_cases(op, item.dtype, level, self.checks)
            if not find_breach(op.space.contract, case)
        ]
        # A kernel is never called in a dtype that the user left out, and below full in one other.
        others = filter(None, (get_other_dtype(case) for _, case in cases))
        chosen = [dtype for dtype in others if (item.op, dtype) in self._item_set]
        wanted = (None, *chosen[: None if level == "full" else 1])
        cases = [pair for pair in cases if get_other_dtype(pair[1]) in wanted]
        return self.sample_cases(self.take_shares(item, cases))

    def take_shares(self, item: Item, cases: Cases) -> Cases:
        """Keep an item's share of its cases at `quick`, if the op's dtypes divide the work."""
        if not self.takes_shares(item.op):
            return cases
        return shares.take_shares(self.ops[item.op], item.dtype, cases)

    def takes_shares(self, name: str) -> bool:
        """True if the op's dtypes divide its cases. For that the run needs all of its floats."""
        op = self.ops[name]
        floats = [dtype for dtype in DEFAULT_FLOATS if dtype in op.spec.dtypes]
        if self.options.level != "quick" or "parity" not in self.checks or op.space.is_given:
            return False
        if len(floats) < 2 or shares.PRIMARY_DTYPE not in floats:
            return False
        if self.has_shares is None:
            return all((name, dtype) in self._item_set for dtype in floats)
        return self.has_shares

    def make_scope(self, ran: Collection[tuple[str, str]]) -> Scope:
        """Return the scope of a run of these items, which decides the known issues it can test."""
        left_out = [item for item in list_items(self.ops) if item not in ran]
        return Scope(self.options.level, self.checks, ran, left_out)

    def get_finds(self, item: Item) -> list[SavedCase]:
        return [find for find in self.finds if (find.case.op, find.case.dtype) == item]

    def without_finds(self, cases: Cases) -> Cases:
        """Drop each case that has the id of a find, since the find runs in its place."""
        found = {(find.check, find.case.id) for find in self.finds}
        return [pair for pair in cases if (pair[0], pair[1].id) not in found] if found else cases

    def sample_cases(self, cases: Cases) -> Cases:
        """Apply `--sample`: keep each check's first, usual case, and others that the seed picks."""
        if self.options.sample is None:
            return cases
        kept = []
        for check in dict.fromkeys(check for check, _ in cases):
            first, *others = (index for index, pair in enumerate(cases) if pair[0] == check)
            Random(f"{self.options.seed} {check} {cases[first][1].id}").shuffle(others)
            kept += [first, *others[: self.options.sample - 1]]
        return [cases[index] for index in sorted(kept)]


def make_plan(
    options: Options, default_checks: Collection[str] = CHECKS, own_ops: Mapping[str, Op] = {}
) -> Plan:
    """Load the files that the options name, and select what they ask for.

    own_ops: ops that no catalogue holds. Like the user's blocks, they are selected, and then no
        other op is unless the options name it.
    """
    _validate(options)
    load_definitions(options.define)
    own = load_user_blocks(options.blocks) | dict(own_ops)
    ops, named = load_catalogue() | own, [*options.ops, *own]
    checks = tuple(name for name in CHECKS if name in (options.checks or default_checks))
    plan = Plan(
        options,
        ops,
        _select_items(ops, named or ["*"], options.dtypes, checks, options.level),
        checks,
        Request(named, options.dtypes, options.checks, [each.name for each in options.toggles]),
        tuple(issue for path in options.known for issue in load_issues(Path(path), ops, CHECKS)),
        None if options.shard is None else Shard.parse(options.shard),
    )
    return plan if options.finds is None else _add_finds(plan, Path(options.finds))


def require_choices(option: str, values: Iterable[str]) -> None:
    """Refuse a value that is not among the option's choices, if it has any."""
    for value in values if option in _CHOICES else ():
        require(DECLARATIONS[option].flag.name, value, _CHOICES[option])


def list_items(ops: Mapping[str, Op]) -> list[Item]:
    return [Item(name, dtype) for name, op in ops.items() for dtype in op.spec.dtypes]


def _validate(options: Options) -> None:
    for source in options.backends:
        validate(source)
    require_choices("dtypes", options.dtypes)
    require_choices("checks", options.checks)
    require_choices("level", [options.level])
    require_choices("sanitizer", filter(None, [options.sanitizer]))
    for toggle in options.toggles:
        for value in toggle.values if toggle.name in FOR_BLOCKS else ():
            parse_block_toggle(toggle.name, str(value))


def _select_items(
    ops: Mapping[str, Op],
    patterns: Sequence[str],
    dtypes: Sequence[str],
    checks: Sequence[str],
    level: str,
) -> tuple[Item, ...]:
    """Select items, and refuse a pattern or dtype that selects none: it may be a typo."""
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
            or any(CHECKS[c].list_cases(ops[item.op], item.dtype, level) for c in checks)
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


def _add_finds(plan: Plan, path: Path) -> Plan:
    """Return the plan with those of a file's finds that it selects."""
    saved, unknown = {}, dict[str, None]()
    for number, find in enumerate(finds.load(path), start=1):
        check, op, dtype, _ = find.case.split(":")
        with errors_at(f"{path}, find {number}"):
            require("check", check, CHECKS)
            if op not in plan.ops:
                unknown[op] = None
                continue
            require("dtype", dtype, TESTABLE_DTYPES)
            require(f"dtype of {op}", dtype, plan.ops[op].spec.dtypes)
            if check in plan.checks and (op, dtype) in plan.items:
                case = parse_id(f":{find.case}", plan.ops).case
                saved[check, case.id, find.seed] = SavedCase(check, case, find.seed)
    return replace(plan, finds=tuple(saved.values()), unknown_finds=tuple(unknown))
