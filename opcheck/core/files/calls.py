"""A test's call of `check`, `compare` or `check_model` in the results file. See docs/report.md.

A call is one line, and each of its results a further line that names it.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Literal, NamedTuple, Self

import msgspec

from opcheck.core.case import LEVELS
from opcheck.core.errors import require
from opcheck.core.files.header import Stored
from opcheck.core.result import Result
from opcheck.core.validation import Count, Finite, convert

_LONGEST_TEXT = 20_000


class Ending(StrEnum):
    """How a call ended."""

    PASSED = "passed"
    FAILED = "failed"  # a case did
    UNJUDGED = "unjudged"
    STALE = "stale"  # one of its known issues no longer occurs
    REFUSED = "refused"  # with a UsageError
    RAISED = "raised"
    INTERRUPTED = "interrupted"


class StoredCall(Stored, kw_only=True, omit_defaults=True):
    """One call, without its results.

    call: its name, which is its test's id with "#2" for the second call, and so on.
    expected: why a call that did not pass has not failed its test.
    message: the text of its exception.
    is_filtered: `where=` or `gradients=False` has left out cases.
    backends, known, known_in: as `environment.backends`, `known` and `known_in` of a header.
    due: the known issues that it had to show, if it ran their ops, dtypes and checks.
    function: "check", "compare" or "check_model".
    ending: "passed", "failed", "unjudged", "stale" if a known issue no longer occurs, "refused" for
        a UsageError, "raised" or "interrupted".
    rerun: the command that runs its test.
    cases, seconds: its number of results, and its time.
    unjudged: what was asked for and not judged.
    not_run: what it left out, and why.
    contract, checks, level, seed, strict, nondeterministic: its options.
    """

    call: str
    function: str
    ending: Ending
    rerun: str
    cases: Count
    seconds: Finite = 0
    expected: Literal["caught", "xfail", "skipped"] | None = None
    message: str | None = None
    unjudged: str | None = None
    not_run: Mapping[str, str] = {}
    contract: str | None = None
    checks: Sequence[str] = []
    level: str = "standard"
    seed: Count = 0
    strict: bool = False
    is_filtered: bool = False
    nondeterministic: Mapping[str, Sequence[str]] = {}
    backends: Mapping[str, Mapping[str, str]] = {}
    known: Mapping[str, str] = {}
    known_in: Mapping[str, str] = {}
    due: Sequence[str] = []

    def __post_init__(self) -> None:
        require("level", self.level, LEVELS)

    @property
    def fails(self) -> bool:
        """True if the call did not pass, and its test was not prepared for that."""
        return self.ending is not Ending.PASSED and not self.expected

    def to_json(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))


@dataclass(frozen=True, kw_only=True)
class CallResult(Result):
    """A result of a call. The call's name opens its id, in place of the backend's."""

    call: str

    @classmethod
    def adopt(cls, result: Result, call: str, rerun: str) -> Self:
        """Return a result as one of this call. rerun: the command that runs the call's test."""
        rerun += f"  # for this case alone: {result.rerun}" if result.rerun else ""
        own_id = call + result.id.removeprefix(result.backend)
        adopted = cls(**vars(result), call=call)
        return replace(adopted, id=own_id, rerun=rerun if result.findings else None)


def get_call_name(result: Result) -> str | None:
    return result.call if isinstance(result, CallResult) else None


class RecordedCall(NamedTuple):
    facts: StoredCall
    results: list[Result]

    @property
    def lines(self) -> list[StoredCall | Result]:
        return [self.facts, *self.results]


def decode_calls(lines: str) -> list[RecordedCall]:
    """Parse the encoded `lines` of some calls."""
    calls: list[RecordedCall] = []
    for fields in map(json.loads, lines.splitlines()):
        if "id" in fields:
            calls[-1].results.append(CallResult.from_json(fields))
        else:
            calls.append(RecordedCall(convert(fields, StoredCall, "the call"), []))
    return calls


def make_storable(text: object) -> str:
    """Cut a text to length, and escape lone surrogates, which a results file cannot hold."""
    return str(text)[:_LONGEST_TEXT].encode(errors="backslashreplace").decode()


def drop_repeats(calls: Iterable[RecordedCall]) -> list[RecordedCall]:
    """Sort calls by name. Of one that ran several times, keep the last that fails, or the last."""
    kept: dict[str, RecordedCall] = {}
    for call in calls:
        if call.facts.fails or not kept.setdefault(call.facts.call, call).facts.fails:
            kept[call.facts.call] = call
    return [kept[name] for name in sorted(kept)]
