"""Says how much of opcheck a backend was put through, in the words that every output uses."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opcheck.checks import CHECKS
from opcheck.core.dtypes import DEFAULT_FLOATS
from opcheck.core.files.calls import StoredCall
from opcheck.core.files.header import StoredPlan
from opcheck.core.wording import abbreviate, format_count
from opcheck.report.columns import CallsColumn, Column

_MAX_NAMED = 3


class ScopeFact(NamedTuple):
    """A phrase about a plan. is_limit: it says that something was left out."""

    text: str
    is_limit: bool = False


def describe_scope(column: Column) -> list[ScopeFact]:
    if isinstance(column, CallsColumn):
        return list(_describe_calls([call.facts for call in column.run.calls]))
    facts = list(_describe_plan(column.run.plan))
    if ops := {result.op for result in column.results if result.contract}:
        facts.append(ScopeFact(f"{format_count(len(ops), 'op')} under a contract", True))
    return facts


def format_scope(column: Column) -> str:
    return ", ".join(fact.text for fact in describe_scope(column))


def summarise_partial(columns: Sequence[Column]) -> list[str]:
    """Return the sentences that keep a clean verdict on a sample from passing for a whole one."""
    labels = defaultdict(list)
    for column in columns:
        if not isinstance(column, CallsColumn):
            plan = column.run.plan
            limits = ["a sample" if plan.sample else None, _count_checks(plan)]
            labels[", ".join(filter(None, limits))].append(column.label)
    labels.pop("", None)
    if len(labels) > _MAX_NAMED:
        return [f"Partial on {abbreviate([label for own in labels.values() for label in own])}"]
    return [f"Partial on {abbreviate(own)}: {limits}" for limits, own in labels.items()]


def _describe_plan(plan: StoredPlan) -> Iterator[ScopeFact]:
    items = [item.rpartition(":") for item in plan.cases]
    ops, dtypes = (list(dict.fromkeys(item[index] for item in items)) for index in (0, 2))
    yield ScopeFact(f"level {plan.level}")
    yield ScopeFact(_count_and_name(ops, "op"), bool(plan.named.ops))
    lacks_dtypes = bool(plan.named.dtypes) or not set(DEFAULT_FLOATS) <= set(dtypes)
    yield ScopeFact(_count_and_name(dtypes, "dtype"), lacks_dtypes)
    if count := _count_checks(plan):
        absent = [check for check in CHECKS if check not in plan.checks]
        names = ", ".join(plan.checks) if len(plan.checks) <= len(absent) else None
        yield ScopeFact(f"{count} ({names or 'not ' + ', '.join(absent)})", True)
    else:
        yield ScopeFact("all checks of that level")
    if plan.sample:
        cases = format_count(plan.sample, "case")
        yield ScopeFact(f"a sample (at most {cases} per check, op and dtype)", True)
    if plan.shards:
        yield ScopeFact(f"{len(plan.shards.held)} of {plan.shards.of} shards", True)
    others = {f"seed {plan.seed}": plan.seed, "strict": plan.strict}
    others[f"under {plan.sanitizer}"] = bool(plan.sanitizer)
    yield from (ScopeFact(text) for text, applies in others.items() if applies)


def _describe_calls(calls: Sequence[StoredCall]) -> Iterator[ScopeFact]:
    yield ScopeFact(format_count(len(calls), "call"))
    if not (ran := [call for call in calls if call.cases]):
        return
    yield ScopeFact(f"level {' and '.join(sorted({call.level for call in ran}))}")
    if count := sum(bool(call.contract) for call in ran):
        yield ScopeFact(f"{count:,} under a contract", True)
    if count := sum(call.is_filtered for call in ran):
        yield ScopeFact(f"{count:,} with where= or gradients=False", True)
    if never := [what for what in ran[0].not_run if all(what in call.not_run for call in ran)]:
        yield ScopeFact(f"run by no call: {', '.join(never)}", True)


def _count_checks(plan: StoredPlan) -> str | None:
    """Return "2 of 14 checks", or None if the plan has all."""
    count = len(CHECKS.keys() & set(plan.checks))
    return f"{count} of {len(CHECKS)} checks" if count < len(CHECKS) else None


def _count_and_name(names: Sequence[str], noun: str) -> str:
    count = format_count(len(names), noun)
    return f"{count} ({', '.join(names)})" if 0 < len(names) <= _MAX_NAMED else count
