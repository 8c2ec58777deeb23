"""The first line of a results file: the plan and the environment. See docs/report.md.

An item is an op in one dtype, written as "op:dtype". A field that older files lack has a default.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from opcheck.core.case import LEVELS
from opcheck.core.errors import UsageError, require
from opcheck.core.validation import Count

MAX_SHARDS = 1000
_SEPARATOR = " | "

# An op, a backend, a kernel and a dtype.
ResultKey = tuple[str, str, str | None, str]


class Stored(Struct, forbid_unknown_fields=True):
    """A table in a stored file. Reading refuses a key that it does not declare."""


class Shards(Stored):
    """The shards that a file holds, and the parts of the whole plan that all must agree on."""

    of: Count
    held: Sequence[Count]
    items: Sequence[str]
    toggles: Sequence[str]
    finds: str  # a hash

    def __post_init__(self) -> None:
        if not (self.held and 1 <= min(self.held) <= max(self.held) <= self.of <= MAX_SHARDS):
            raise UsageError(f"there is no shard {self.held} of {self.of}")


class FindsSummary(Stored):
    """How many saved finds a run holds, and the ops of those that it could not load."""

    file: str | None = None
    cases: Count = 0
    unknown: Sequence[str] = []


class StoredToggle(Stored):
    name: str
    values: Sequence[str]
    may_change: str
    fresh: bool


class Named(Stored):
    """What the user asked for by name, and so must be judged."""

    ops: Sequence[str] = []
    dtypes: Sequence[str] = []
    checks: Sequence[str] = []
    toggles: Sequence[str] = []


class StoredPlan(Stored, kw_only=True):
    """What a run set out to do. From `toggled` on, all but `named` are by backend.

    backends, checks, level, sample, seed, strict, sanitizer: the options of the run.
    shares: a hash of how the dtypes divide the cases of `quick`.
    shards: unless the run is whole, which shards the file holds, and of how many.
    cases: by op and dtype, the number of cases that all backends share.
    finds: the file of saved finds, and how many of them the run holds.
    toggled: by op and dtype, the number of each backend's further cases.
    toggles, nondeterministic, missing_dtypes, kernels: what each backend declares.
    named: the ops, dtypes, checks and toggles that were asked for by name.
    rerun_options: by backend, the words that follow an id in `opcheck repro`.
    """

    backends: Sequence[str]
    checks: Sequence[str]
    level: str
    sample: Count | None = None
    shares: str | None = None
    seed: Count
    strict: bool
    sanitizer: str | None = None
    shards: Shards | None = None
    cases: Mapping[str, Count]
    finds: FindsSummary = msgspec.field(default_factory=FindsSummary)
    toggled: Mapping[str, Mapping[str, Count]] = {}
    toggles: Mapping[str, Sequence[StoredToggle]] = {}
    nondeterministic: Mapping[str, Sequence[str]] = {}
    named: Named = msgspec.field(default_factory=Named)
    missing_dtypes: Mapping[str, Mapping[str, Sequence[str]]] = {}
    kernels: Mapping[str, Mapping[str, Sequence[str]]] = {}
    rerun_options: Mapping[str, Sequence[str]] = {}

    def __post_init__(self) -> None:
        require("level", self.level, LEVELS)

    def count_results(self) -> dict[ResultKey, int]:
        """Return how many results a complete run has for each op, backend, kernel and dtype."""
        return {
            (op, backend, kernel, dtype): count + self.toggled.get(backend, {}).get(item, 0)
            for item, count in self.cases.items()
            for op, _, dtype in [item.rpartition(":")]
            for backend in self.backends
            for kernel in self.kernels.get(backend, {}).get(op, [None])
        }


class Environment(Stored, kw_only=True):
    """The versions that a run used, each backend's facts, and the variables set in the shell."""

    opcheck: str | None = None
    numpy: str | None = None
    scipy: str | None = None
    python: str | None = None
    platform: str | None = None
    backends: Mapping[str, Mapping[str, str]]
    inherited: Mapping[str, str] = {}


class Unmatched(Stored):
    """The user's and the shipped known issues that matched no result."""

    own: Sequence[str] = []
    shipped: Sequence[str] = []


class Tests(Stored):
    """What pytest made of the tests that are not the shipped suites'.

    failed: by its id, the message of each that failed for another reason than a call of opcheck.
    """

    is_finished: bool = False
    selected: Count = 0
    ran: Count = 0
    skipped: Count = 0
    failed: Mapping[str, str] = {}


class Header(Stored):
    """What a run was asked for, and where it ran.

    started: the time, in UTC.
    plan: the selection, and how many cases it has.
    environment: versions, each backend's device, and the known variables that the shell had set.
    dropped: why each default backend is not in the run.
    known, known_in: by name, each known issue's reason, and its file unless it is a shipped one.
    graphs: by block and by setting, the graph's text.
    errors: what kept cases from running. It is added when the run ends.
    unmatched: the `own` and the `shipped` known issues that matched nothing. It is added then too.
    tests: under pytest, how many other tests were selected, ran, were skipped or failed.
    """

    started: str
    plan: StoredPlan
    environment: Environment
    dropped: Mapping[str, str] = {}
    known: Mapping[str, str] = {}
    known_in: Mapping[str, str] = {}
    graphs: Mapping[str, Mapping[str, str]] = {}
    errors: Sequence[str] | None = None
    unmatched: Unmatched | None = None
    tests: Tests | None = None

    def __post_init__(self) -> None:
        if not (self.plan.backends or self.tests):
            raise UsageError("the plan has no backend")


class MergedPlan(Stored):
    backends: Sequence[str]


class MergedHeader(Stored, kw_only=True):
    """The header of a file with several runs side by side. Only `runs` is ever read back."""

    started: str | None = None
    plan: MergedPlan | None = None
    environment: Environment | None = None
    runs: Sequence[Header]


def join_environments(environments: Sequence[Environment]) -> Environment:
    return msgspec.convert(join_facts(msgspec.to_builtins(environments)), Environment)


def join_facts(tables: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Merge nested tables of texts. Where they differ, the result lists all the values."""
    joined: dict[str, Any] = {}
    for key in dict.fromkeys(key for table in tables for key in table):
        values = [table[key] for table in tables if table.get(key) is not None]
        if all(value == values[0] for value in values):
            joined[key] = next(iter(values), None)
        elif isinstance(values[0], Mapping):
            joined[key] = join_facts(values)
        else:
            texts = {text for value in values for text in str(value).split(_SEPARATOR)}
            joined[key] = _SEPARATOR.join(sorted(texts))
    return joined
