"""Runs the plan of a `check` or `compare` call in this process, and reaches its verdict."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from opcheck.api.failures import describe_failures, run_until_decided
from opcheck.api.options import CallOptions
from opcheck.api.reporting import (
    note_results,
    note_unjudged,
    select_due_issues,
    select_known_issues,
)
from opcheck.api.schedule import Results, Schedule
from opcheck.api.shortfalls import require_coverage, require_no_stale_issue
from opcheck.api.stock import StockKernels
from opcheck.backends.base import Backend
from opcheck.checks import CHECKS
from opcheck.checks.reruns import Rerunner
from opcheck.checks.scenario import get_other_dtype
from opcheck.core.case import Case
from opcheck.core.errors import CheckFailed, UsageError
from opcheck.core.result import Result
from opcheck.runner.child import describe
from opcheck.runner.handles import BackendHandle
from opcheck.runner.plan import Plan
from opcheck.runner.spelling import find_read_variables, require_spelling


def run_checks(
    plan: Plan,
    backend: Backend,
    options: CallOptions,
    call: str,
    not_run: Mapping[str, str] = {},
    make_schedule: Callable[[Plan, BackendHandle, CallOptions, Results], Schedule] = Schedule,
    make_stock: Callable[[], Backend] | None = None,
) -> Results:
    """Run the plan on a backend in this process, and raise CheckFailed unless all is well.

    call: the user's call as source text, without the options and the closing bracket.
    not_run: what the caller has left out, and how to get it.
    make_stock: makes the backend of PyTorch's own kernels, to be tried on the failing cases.
    """
    __tracebackhide__ = True
    opening = ", ".join([call, *options.format_arguments()])

    def format_rerun(_: str, case: Case) -> str:
        dtypes = [case.dtype, *filter(None, [get_other_dtype(case)])]
        return f"{opening}, dtypes={dtypes}, where={case.id!r})"

    require_spelling(plan.request.toggles, find_read=find_read_variables)
    backend.toggles, backend.extensions = options.toggles, options.extensions
    handle = wrap_backend(backend, plan, format_rerun)
    left_out = {
        c: f"add it to checks=: {CHECKS[c].summary}" for c in CHECKS if c not in plan.checks
    }
    results = Results(left_out | dict(not_run))
    note_results(results, plan)
    if {"determinism", "toggles"} & set(plan.checks):
        results.not_run["fresh processes"] = "put the kernel in a backend, and use `opcheck run`"
    plan = replace(plan, rerunner=Rerunner(lambda c: plan.has_dtype_of(c) and options.keeps(c)))
    schedule = make_schedule(plan, handle, options, results)
    failures, without_parity = list[tuple[Case, Result]](), []
    with schedule.isolate():
        for item in plan.items:
            checks, own = dict[str, None](), plan
            for stage, cases in schedule.order_stages(item):
                checks |= dict.fromkeys(check for check, _ in cases)
                # If `where=` leaves parity no case, other checks must answer for the gradients.
                lacks_parity = options.where and "parity" in plan.checks and "parity" not in checks
                own = replace(plan, checks=tuple(checks)) if lacks_parity and checks else plan
                if run_until_decided(schedule, stage, cases, own, failures):
                    break
            if own is not plan:
                without_parity.append(item.dtype)
                results.not_run[f"parity in {item.dtype}"] = "loosen the where= filter"
            # Such a crash may have damaged the user's tensors, which large cases do not copy.
            if any(case.device and schedule.handle.is_lost_by(r) for case, r in failures):
                break
        note_unjudged(lambda: require_coverage(schedule, without_parity))
        if failures:
            stock = StockKernels(make_stock(), plan) if make_stock else None
            message = describe_failures(failures, schedule, stock)
            raise CheckFailed(message, results)
    require_coverage(schedule, without_parity)
    if options.where is None and options.gradients:
        due = select_due_issues(plan, handle.known_issues)
        require_no_stale_issue(plan, replace(handle, known_issues=due), results)
    return results


def wrap_backend(backend: Backend, plan: Plan, rerun: Callable[[str, Case], str]) -> BackendHandle:
    """Return a handle to a backend that runs in this process."""
    if reason := backend.missing():
        raise UsageError(f"cannot check on {getattr(backend, 'device', None) or 'it'}: {reason}")
    description = describe(backend)
    return BackendHandle(description, backend, select_known_issues(plan, description), rerun)


def get_source_name(function: object, otherwise: str) -> str:
    """Return the name by which source text would call a function."""
    name = getattr(function, "__name__", "")
    if not (isinstance(name, str) and name.isidentifier()):
        return otherwise
    # A method of a class, such as an autograd function's `apply`, is called through the class.
    owner = getattr(function, "__self__", None)
    return f"{owner.__name__}.{name}" if isinstance(owner, type) else name
