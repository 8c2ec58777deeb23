"""Fails a call whose cases passed, if something went unjudged or a known issue is stale."""

from collections.abc import Sequence
from dataclasses import replace

from opcheck.api.options import CallOptions
from opcheck.api.schedule import Results, Schedule
from opcheck.cases.given_space import MANY_ROWS, list_hard_options
from opcheck.cases.space import Space
from opcheck.core.coverage import Lack, Shortfall, measure_coverage
from opcheck.core.errors import CheckFailed
from opcheck.core.known.matching import describe_stale, find_stale
from opcheck.core.result import Result, Status, Unjudged
from opcheck.reference.definition import Op
from opcheck.runner.handles import BackendHandle
from opcheck.runner.left_out import occurs_in_left_out
from opcheck.runner.plan import Plan

_EXCUSES = {
    Lack.DTYPE: "If that is meant, leave it out of dtypes=",
    Lack.CHECK: "If that is meant, leave it out of checks=",
    Lack.TOGGLE: "If that is meant, leave that value out of toggles=",
    Lack.BACKWARD: "If that is meant, pass gradients=False",
    Lack.TENSOR: "To go without, leave it out with a narrower dtypes= or where=, or with "
    "gradients=False",
    Lack.VALUES: "Give other values",
    Lack.TIME: "To go without, as under an interpreter, pass where=lambda case: not case.long",
}
_MEND_THE_REFERENCE = (
    "Give inputs and a reference with a finite, stable answer, such as one that masks a row before "
    "its softmax and not after. To go without, take requires_grad off that input, or narrow dtypes="
)


def require_coverage(schedule: Schedule, without_parity: list[str]) -> None:
    __tracebackhide__ = True
    plan, options, results = schedule.plan, schedule.options, schedule.results
    name, where = plan.items[0].op, options.where
    op = plan.ops[name]
    request = replace(
        plan.request,
        is_given=op.space.is_given,
        own_cases=_list_own_cases(plan, options) if op.space.is_given and where is None else (),
        # A case's id, as in a rerun, is itself a choice of dtype.
        is_filtered=bool(where) and not str(where).startswith(f"{name}:"),
        without_parity=without_parity,
    )
    coverage = measure_coverage(discount_hard_cases(results, op.space), request)
    unjudged = coverage.unjudged or schedule.find_other_shortfalls(request)
    results.not_run |= {each.name or each.subject: each.why for each in coverage.not_offered}
    if lines := [_describe_shortfall(each, op, options) for each in unjudged]:
        raise CheckFailed("\n".join([f"{name}: {results!r}", *lines]), results)


def discount_hard_cases(results: Sequence[Result], space: Space) -> list[Result]:
    """Keep hard inputs from making up for a tensor that the user's own values leave unjudged.

    They may be degenerate, so that a kernel passes there which is wrong on any ordinary input.
    """
    names = list_hard_options(space).keys()

    def is_hard(result: Result) -> bool:
        return any(word.partition("=")[0] in names for word in result.settings.split(","))

    open_ = {(r.dtype, name) for r in results if not is_hard(r) for name in r.unjudged or ()}
    return [
        replace(r, judged=tuple(name for name in r.judged if (r.dtype, name) not in open_))
        if open_ and is_hard(r)
        else r
        for r in results
    ]


def describe_declined(results: Sequence[Result], space: Space) -> dict[str, str]:
    """Name, for `not_run`, the hard inputs that the kernel declined, and the untried lengths."""
    names = list_hard_options(space).keys()
    tried, taken = dict[str, None](), set[str]()
    longest = dict.fromkeys(space.sizes, 0)
    for result in results:
        words = [word.partition("=") for word in result.settings.split(",")]
        hard = ["".join(word) for word in words if word[0] in names]
        tried |= dict.fromkeys(hard)
        if result.status is not Status.UNSUPPORTED:
            taken.update(hard)
            longest |= {n: max(longest[n], int(x)) for n, _, x in words if n in longest}
    found = {}
    if declined := [word for word in tried if word not in taken]:
        found["hard inputs that the kernel declines"] = ", ".join(declined)
    short = [
        f"{n} above {most:,}"
        for n, most in longest.items()
        if 0 < most < MANY_ROWS and not space.sizes[n].is_implicit
    ]
    if short:
        found["longer sizes"] = f"{', '.join(short)}. To check those, give inputs of such a size"
    return found


def _list_own_cases(plan: Plan, options: CallOptions) -> list[str]:
    """List the ids of the call as the user gave it, in each dtype: the space's usual case."""
    cases = filter(None, (plan.ops[item.op].space.make_case(*item, {}) for item in plan.items))
    return [(case if options.gradients else case.without_gradients()).id for case in cases]


def _describe_shortfall(shortfall: Shortfall, op: Op, options: CallOptions) -> str:
    is_the_references = shortfall.cause in (Unjudged.UNDEFINED, Unjudged.ZEROS_PASS)
    if is_the_references and op.has_torch_reference:
        return shortfall.describe({Lack.TENSOR: _MEND_THE_REFERENCE})
    filtered = {Lack.EVERYTHING: "Loosen the where= filter"} if options.where else {}
    return shortfall.describe(_EXCUSES | filtered)


def require_no_stale_issue(plan: Plan, handle: BackendHandle, results: Results) -> None:
    __tracebackhide__ = True
    scope = plan.make_scope({(result.op, result.dtype) for result in results})
    idle = find_stale(handle.known_issues, results, scope)
    if stale := [describe_stale(i.name) for i in idle if not occurs_in_left_out(i, plan, handle)]:
        raise CheckFailed(f"{plan.items[0].op}: " + "\n".join(stale), results)
