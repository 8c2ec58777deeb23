"""Looks for a known issue in the cases that the dtypes' shares leave out of `quick`.

An entry may have been written from a run of one dtype, which has all of those cases. It is stale
only if they no longer fail either.
"""

from contextlib import closing
from dataclasses import replace

from opcheck.core.known.entry import KnownIssue
from opcheck.core.known.matching import find_matches
from opcheck.runner.execution import run_cases
from opcheck.runner.handles import BackendHandle
from opcheck.runner.plan import Cases, Item, Plan
from opcheck.runner.units import PRIMARY, list_shared_cases, list_toggled_cases


def list_left_out(plan: Plan, item: Item, handle: BackendHandle) -> Cases:
    """List the cases of an item's primary process that only the shares keep out of the plan."""

    def list_cases(own: Plan) -> Cases:
        shared = list_shared_cases(own, item, PRIMARY)
        return shared + list_toggled_cases(own, item, PRIMARY, handle)

    planned = {(check, case.id) for check, case in list_cases(plan)}
    every = list_cases(replace(plan, has_shares=False))
    return [(check, case) for check, case in every if (check, case.id) not in planned]


def occurs_in_left_out(issue: KnownIssue, plan: Plan, handle: BackendHandle) -> bool:
    """Run the left-out cases that an entry names, up to the first that fails as it says."""
    cases = (
        (check, case)
        for item in plan.shard_items
        if issue.matches_op(*item) and plan.takes_shares(item.op)
        for check, case in list_left_out(plan, item, handle)
        if check in (issue.checks or [check])
        and issue.globs["cases"].match(case.id.rpartition(":")[2])
    )
    with closing(run_cases(cases, [replace(handle, second_opinion=None)], plan)) as results:
        return any(find_matches([issue], results))
