"""Runs a call's cases until each kind of failure is plain, and describes the failures."""

from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from opcheck.api.progress import report_progress
from opcheck.api.reporting import is_reported
from opcheck.api.schedule import Schedule
from opcheck.api.stock import StockKernels
from opcheck.api.triage import Triage, is_silently_wrong, list_kinds, rank_failure
from opcheck.causes import CauseGroup, Kind, group_by_cause
from opcheck.causes.text import format_groups, shorten_result
from opcheck.checks.explanations import find_multiples
from opcheck.checks.guards import list_overwritten
from opcheck.checks.trial import Trial
from opcheck.core.case import Case
from opcheck.core.contract import NO_CONTRACT, Contract
from opcheck.core.errors import UsageError
from opcheck.core.result import Result, Status
from opcheck.runner.ids import parse_id
from opcheck.runner.job import Job
from opcheck.runner.plan import Cases, Plan

# Of one kind. A failing case costs more than a passing one, and by now the verdict is in.
_ENOUGH_FAILURES = 24
# Of the groups of failures, each of which has a cause of its own.
_MOST_SHOWN = 6
_STEPS = (2, 4, 8, 16, 32, 64, 128)
_ADVICE = (
    "If the kernel is not meant for such a case, raise NotImplementedError in it or filter with "
    "where=. To accept a fault for now, list it in a file given as known=."
)
_TO_REPORT = (
    "For a report, make this call in a test and run `pytest --opcheck-out=reports`. "
    "`opcheck expect` can then write that file."
)


def run_until_decided(
    schedule: Schedule, stage: str, cases: Cases, plan: Plan, failures: list[tuple[Case, Result]]
) -> bool:
    """Run cases of one dtype, less those that would fail as others have. True ends the dtype.

    failures: gains those of these cases. The gravest one is kept first.
    """
    if not cases:
        return False
    results, dtype, strict = schedule.results, cases[0][1].dtype, plan.options.strict
    triage, waiting, done = Triage(_ENOUGH_FAILURES), deque(cases), 0
    for case, earlier in (pair for pair in failures if pair[0].dtype == dtype):
        triage.add(earlier.check, case, list_kinds(earlier), schedule.is_costly(case))
    # A baseline and `opcheck expect` need the result of every case.
    needs_all = is_reported()
    plan = plan if needs_all else replace(plan, is_familiar=triage.is_familiar)

    def is_wanted(check: str, case: Case) -> bool:
        return needs_all or not triage.is_redundant(check, case, schedule.is_costly(case))

    while waiting:
        # The schedule works ahead, so it starts anew when a case is to be left out.
        with closing(schedule.run(list(waiting), plan)) as running:
            while waiting and is_wanted(*waiting[0]):
                (check, case), done = waiting.popleft(), done + 1
                what = f"{check} {case.id.split(':', 2)[2]}"
                report_progress(f"case {done} of {done + len(waiting)}{stage} in {dtype}: {what}")
                if (result := next(running)) is None:
                    continue
                results.append(result)
                kinds = list_kinds(result) if result.fails(strict) else set()
                triage.add(check, case, kinds, schedule.is_costly(case))
                if kinds:
                    failures.append((case, result))
                    failures.sort(key=lambda pair: rank_failure(pair[1]))
                if schedule.handle.is_lost_by(result) or (
                    triage.has_enough_crashes and not needs_all
                ):
                    if stage or waiting:
                        left = "the other" if stage else len(waiting)
                        results.not_run[f"{left} {dtype} cases"] = "mend the failures first"
                    return True
        if waiting:
            waiting = deque(pair for pair in waiting if is_wanted(*pair))
            results.not_run[f"{dtype} cases like those that failed"] = "mend the failures first"
    return False


def describe_failures(
    failures: Sequence[tuple[Case, Result]], schedule: Schedule, stock: StockKernels | None = None
) -> str:
    """Describe a call's failures: each cause, with one of its cases."""
    results, cases = schedule.results, {result.id: case for case, result in failures}
    is_lost = any(map(schedule.handle.is_lost_by, results))

    def list_groups() -> list[CauseGroup]:
        failing = [result for result in results if result.fails(schedule.options.strict)]
        return group_by_cause(failing, results)

    def review(chosen: Iterable[Result]) -> None:
        ids = {result.id for result in chosen if result.id in cases}
        for index, result in enumerate(results):
            if stock and not is_lost and result.id in ids:
                results[index] = stock.review(cases[result.id], result)

    if stock:
        review(result for _, result in failures if stock.may_share(result))
        review(group.results[0] for group in list_groups()[:_MOST_SHOWN])
    groups = list_groups()
    failing = [result for group in groups for result in group.results]
    case, first = next((cases[result.id], result) for result in failing if result.id in cases)
    parts = [format_groups(groups, _MOST_SHOWN)]
    # The user can do nothing with a smaller case of PyTorch's own fault.
    if not (is_lost or (groups[0].cause and groups[0].cause.kind is Kind.INHERITED)):
        small = schedule.shrink(case, first)
        if small.case is not case or small.boundary:
            brief = replace(small, result=shorten_result(small.result, most=1))
            parts.append(f"The first of these, shrunk:\n{brief.message}")
        failing = _explain_by_sizes(failing, schedule)
    parts += [*schedule.explain(case, first), *suggest_contract(failing, case.contract)]
    closing = [f"{case.op}: {results!r}", _ADVICE, *[_TO_REPORT] * (not is_reported())]
    return "\n\n".join([*parts, "\n".join(closing)])


def suggest_contract(failures: Sequence[Result], given: Contract) -> list[str]:
    """Say which contract would explain all but silently wrong values, and what it gives up."""
    unexplained = {k.fault for r in failures for k in list_kinds(r) if not k.fields}
    rest, hiding, count = NO_CONTRACT, NO_CONTRACT, 0
    for result in failures:
        names = [name.partition(".")[0] for name in list_overwritten(result.findings)]
        rest |= Contract(overwrites=names)
        if not result.explained_by:
            continue
        # No rerun confirms these, so they explain nothing that goes wrong in other cases too.
        is_guess = result.explained_by.to_json().keys() & {"empty", "finite", "aliasing"}
        if is_guess and {kind.fault for kind in list_kinds(result)} <= unexplained:
            continue
        if is_silently_wrong(result):
            hiding |= result.explained_by
        else:
            rest, count = rest | result.explained_by, count + 1
    lines = []
    if rest:
        share = "all" if count == len(failures) else f"{count} of the" if count else "part of the"
        lines.append(
            f"contract=opcheck.{given | rest!r} would explain {share} {len(failures)} failures. "
            f"It gives up checking {rest.describe_losses()}, so give it only if no caller needs "
            "that."
        )
    if hiding:
        fields = repr(hiding).removeprefix("Contract(").removesuffix(")")
        lines.append(
            f"Values are silently wrong for {hiding.describe_losses()}. {fields} would only hide "
            "that: mend the kernel, or have it refuse such a call first."
        )
    return ["\n".join(lines)] if lines else []


def _explain_by_sizes(failures: Sequence[Result], schedule: Schedule) -> list[Result]:
    """Put unexplained failures down to `multiple_of`, if that would remove every one of a kind."""
    plan, handle = schedule.plan, schedule.handle
    plain = [r for r in failures if r.check == "parity" and not r.explained_by]
    has_passed = any(r.status is Status.PASS and r.check == "parity" for r in schedule.results)
    if not (plain and has_passed):
        return list(failures)
    # An error is more often meant as a demand than a wrong value is.
    chosen = min(plain, key=is_silently_wrong)
    alike = [r for r in failures if not r.explained_by and list_kinds(r) & list_kinds(chosen)]

    def rerun(trial: Trial) -> Result:
        return Job("parity", trial, handle, None, plan.case_timeout).run_undiagnosed()

    with suppress(UsageError):  # as when the memory does not suffice
        cases = [parse_id(r.id, plan.ops).case for r in alike if r.check == "parity"]
        sizes = plan.ops[chosen.op].space.sizes
        steps = [n for n in _STEPS if all(any(c.params[k] % n for k in sizes) for c in cases)]
        least = min(cases, key=lambda c: (len(c.layouts), sum(x.size for x in c.operands.values())))
        trial = Trial(plan.ops[least.op], least, plan.options.seed)
        found = not schedule.is_costly(least) and find_multiples(trial, steps, rerun)
        if found and all(any(c.params[k] % n for k, n in found.multiple_of.items()) for c in cases):
            return [replace(r, explained_by=found) if r in alike else r for r in failures]
    return list(failures)
