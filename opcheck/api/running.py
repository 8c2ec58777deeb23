"""What `check` and `compare` share: their options, a run in this process, and its verdict."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from os import fspath
from typing import Any, Self

from opcheck.api.progress import report_progress
from opcheck.backends.base import HOST, Backend
from opcheck.checks import CHECKS
from opcheck.checks.scenario import get_other_dtype, get_scenario
from opcheck.core.case import Case
from opcheck.core.coverage import GRADIENT_CHECKS, Lack, Request, Shortfall, measure_coverage
from opcheck.core.errors import CheckFailed, UsageError
from opcheck.core.known.matching import IssueIndex, describe_stale, find_stale
from opcheck.core.options import Options
from opcheck.core.precision import Precision
from opcheck.core.result import Result, Status, Unjudged
from opcheck.core.result_text import format_counts, format_failures
from opcheck.core.toggles import Toggle
from opcheck.reference.definition import Op
from opcheck.runner.child import describe
from opcheck.runner.execution import run_cases
from opcheck.runner.handles import BackendHandle
from opcheck.runner.ids import parse_id
from opcheck.runner.plan import Cases, Item, Plan, make_plan
from opcheck.runner.spelling import find_read_variables, require_spelling
from opcheck.runner.units import PRIMARY, list_shared_cases, list_toggled_cases
from opcheck.tools.shrinking import Shrunk, shrink

# A failing case costs several times a passing one, and by now the verdict is in.
_ENOUGH_FAILURES = 12
SAFE_CHECKS = [name for name, entry in CHECKS.items() if entry.in_process]
_IN_RERUNS = (
    *("level", "seed", "precision", "deterministic"),
    *("toggles", "gradients", "checks", "extensions"),
)
_ADVICE = (
    "If the kernel is not meant for such a case, raise NotImplementedError in it or filter with "
    "where=. To accept a fault for now, list it in a file given as known=."
)
_EXCUSES = {
    Lack.DTYPE: "If that is meant, leave it out of dtypes=",
    Lack.CHECK: "If that is meant, leave it out of checks=",
    Lack.TOGGLE: "If that is meant, leave that value out of toggles=",
    Lack.BACKWARD: "If that is meant, pass gradients=False",
    Lack.TENSOR: "To go without, leave it out with a narrower dtypes= or where=, or with "
    "gradients=False",
    Lack.VALUES: "Give other values",
}
_MEND_THE_REFERENCE = (
    "Give inputs and a reference with a finite, stable answer, such as one that masks a row before "
    "its softmax and not after. To go without, take requires_grad off that input, or narrow dtypes="
)


class Results(list[Result]):
    """The results of one call. `not_run` says what was left out, and how to get it."""

    def __init__(self, not_run: dict[str, str]) -> None:
        super().__init__()
        self.not_run = not_run

    def __repr__(self) -> str:
        left_out = f"; not run: {', '.join(self.not_run)}" if self.not_run else ""
        return f"<{format_counts(self)}{left_out}>"


@dataclass(frozen=True, kw_only=True)
class CallOptions(Options):
    """A run's options, and those that only a call from Python has. See `opcheck.check`."""

    level: str = "standard"
    precision: Precision | None = None
    deterministic: bool = True
    where: Callable[[Case], object] | str | None = None
    gradients: bool = True
    extensions: bool = False

    @classmethod
    def parse(
        cls, toggles: object = (), checks: Any = None, known: Any = None, **others: Any
    ) -> Self:
        """Validate a call's keyword arguments."""
        own = cls(
            toggles=_parse_toggles(toggles),
            checks=() if checks is None else tuple(parse_names("checks", checks)),
            known=() if known is None else (fspath(known),),
            **others,
        )
        if not (own.where is None or isinstance(own.where, str) or callable(own.where)):
            raise UsageError(
                f"where= takes a function of a case, or a glob on its id, not {own.where!r}"
            )
        if not isinstance(own.precision, Precision | None):
            raise UsageError("precision= takes one such as opcheck.Precision(matmul_input='tf32')")
        for name in ("deterministic", "gradients", "strict"):
            if not isinstance(value := getattr(own, name), bool):
                raise UsageError(f"{name}= takes True or False, not {value!r}")
        if own.toggles and own.checks and "toggles" not in own.checks:
            raise UsageError("toggles= is given, but would not be tried. Add 'toggles' to checks=")
        return own

    def make_plan(
        self,
        default_checks: Sequence[str] = SAFE_CHECKS,
        own_ops: Mapping[str, Op] = {},
        **selection: Any,
    ) -> Plan:
        """Plan the call. selection: further options, such as `ops` and `dtypes`."""
        return make_plan(replace(self, **selection), default_checks, own_ops)

    def keeps(self, case: Case) -> bool:
        """True if the case passes the `where=` filter."""
        if isinstance(self.where, str):
            return fnmatchcase(case.id, self.where)
        return self.where is None or bool(self.where(case))

    def format_arguments(self) -> list[str]:
        """Write, as source text, the arguments that a rerun needs and that are not defaults."""
        return [
            re.sub(r"\b(?=(Precision|Toggle)\()", "opcheck.", f"{name}={getattr(self, name)!r}")
            for name in _IN_RERUNS
            if getattr(self, name) != getattr(CallOptions, name)
        ]


class Schedule:
    """Lists and runs the cases of one call. That of a large call differs in each step."""

    def __init__(
        self, plan: Plan, handle: BackendHandle, options: CallOptions, results: Results
    ) -> None:
        self.plan, self.handle, self.options, self.results = plan, handle, options, results

    def list_stages(self, item: Item) -> Iterator[tuple[str, Cases]]:
        """Yield the cases that the call asks for, in parts. Words after "case 3" name each part."""
        cases = self.filter_cases(self.list_cases(item))
        yield "", self.drop_unwanted(cases or parse_case(self.plan, item, self.options.where))

    def list_cases(self, item: Item) -> Cases:
        shared = list_shared_cases(self.plan, item, PRIMARY)
        return shared + list_toggled_cases(self.plan, item, PRIMARY, self.handle)

    def filter_cases(self, cases: Cases) -> Cases:
        """Apply `gradients=` and `where=`."""
        if not self.options.gradients:
            forward = [(c, x.without_gradients()) for c, x in cases if c not in GRADIENT_CHECKS]
            cases = list({(check, case.id): (check, case) for check, case in forward}.values())
        return [(check, case) for check, case in cases if self.options.keeps(case)]

    def drop_unwanted(self, cases: Cases) -> Cases:
        """Drop the cases that need an option or a GPU, and name them in `not_run`."""
        selected, not_run = [], self.results.not_run
        for check, case in cases:
            if case.extension and not self.options.extensions:
                not_run["extensions"] = "pass extensions=True"
            elif get_scenario(case.ordeal).needs_streams and self.handle.description.card == HOST:
                not_run["streams"] = "check on a GPU"
            else:
                selected.append((check, case))
        return selected

    def run(self, cases: Cases, plan: Plan) -> Generator[Result | None, None, None]:
        """Yield each case's result, or None for one that `not_run` has gained."""
        return run_cases(cases, [self.handle], plan)

    def is_costly(self, case: Case) -> bool:
        """True if a failure of this case is to end the run."""
        return False

    def shrink(self, case: Case, failure: Result) -> Shrunk:
        report_progress("shrinking the first failure")
        return shrink(case, failure, self.handle, self.plan, where=self.options.keeps)

    def explain(self, case: Case, failure: Result) -> list[str]:
        """Return further paragraphs on the first failure."""
        return []

    def find_other_shortfalls(self, request: Request) -> list[Shortfall]:
        """List what went unjudged, though the results as a whole cover the request."""
        return []


def run_checks(
    plan: Plan,
    backend: Backend,
    options: CallOptions,
    call: str,
    not_run: Mapping[str, str] = {},
    make_schedule: Callable[[Plan, BackendHandle, CallOptions, Results], Schedule] = Schedule,
) -> Results:
    """Run the plan on a backend in this process, and raise CheckFailed unless all is well.

    call: the user's call as source text, without the options and the closing bracket.
    not_run: what the caller has left out, and how to get it.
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
    if {"determinism", "toggles"} & set(plan.checks):
        results.not_run["fresh processes"] = "put the kernel in a backend, and use `opcheck run`"
    schedule = make_schedule(plan, handle, options, results)
    failures, without_parity = list[tuple[Case, Result]](), []
    for item in plan.items:
        checks, own = dict[str, None](), plan
        for stage, cases in schedule.list_stages(item):
            checks |= dict.fromkeys(check for check, _ in cases)
            # If `where=` leaves parity no case, other checks must answer for the gradients.
            lacks_parity = options.where and "parity" in plan.checks and "parity" not in checks
            own = replace(plan, checks=tuple(checks)) if lacks_parity and checks else plan
            if _run_until_decided(schedule, stage, cases, own, failures):
                break
        if own is not plan:
            without_parity.append(item.dtype)
            results.not_run[f"parity in {item.dtype}"] = "loosen the where= filter"
        # Such a crash may have damaged the user's tensors, which large cases do not copy.
        if any(case.device and result.status is Status.CRASH for case, result in failures):
            break
    if failures:
        raise CheckFailed(_describe_failures(*failures[0], schedule), results)
    _require_coverage(schedule, without_parity)
    if options.where is None and options.gradients:
        _require_no_stale_issue(plan, handle, results)
    return results


def wrap_backend(backend: Backend, plan: Plan, rerun: Callable[[str, Case], str]) -> BackendHandle:
    """Return a handle to a backend that runs in this process."""
    if reason := backend.missing():
        raise UsageError(f"cannot check on {getattr(backend, 'device', None) or 'it'}: {reason}")
    description = describe(backend)
    issues = [i for i in plan.known_issues if i.applies_to(backend.name, description.environment)]
    return BackendHandle(description, backend, IssueIndex(issues), rerun)


def get_source_name(function: object, otherwise: str) -> str:
    """Return the name by which source text would call a function."""
    name = getattr(function, "__name__", "")
    return name if isinstance(name, str) and name.isidentifier() else otherwise


def _parse_toggles(given: object) -> tuple[Toggle, ...]:
    toggles = tuple(given) if isinstance(given, Iterable) else (given,)
    for toggle in toggles:
        if not isinstance(toggle, Toggle):
            raise UsageError("toggles= takes such as [opcheck.Toggle('FAST', ['1'], fresh=False)]")
        if toggle.fresh:
            raise UsageError(
                f"{toggle.name} needs a fresh process, which is not started here. If the kernel "
                "reads it on each call, give it fresh=False. If not, use `opcheck run --toggle`"
            )
    return toggles


def parse_names(argument: str, given: Any) -> list[str]:
    """Return the names in an argument that takes one or several, such as `dtypes=`."""
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    # NumPy's and JAX's scalar types are classes.
    names = [str(getattr(item, "__name__", item)).removeprefix("torch.") for item in items]
    if not names:
        raise UsageError(f"{argument}= is empty, so nothing would be checked. Name at least one")
    return names


def parse_case(plan: Plan, item: Item, where: object) -> Cases:
    """Return the case whose id `where` is, such as a shrunk one, which no level need hold."""
    if not (isinstance(where, str) and where.startswith(f"{item.op}:{item.dtype}:")):
        return []
    for check in plan.checks:
        with suppress(UsageError):
            return [(check, parse_id(f":{check}:{where}", plan.ops).case)]
    return []


def _run_until_decided(
    schedule: Schedule, stage: str, cases: Cases, plan: Plan, failures: list[tuple[Case, Result]]
) -> bool:
    """Run cases of one dtype and add to `failures`. Return True once enough have failed."""
    results, before = schedule.results, len(failures)
    with closing(schedule.run(cases, plan)) as running:
        for done, (check, case) in enumerate(cases, start=1):
            what = f"{check} {case.id.split(':', 2)[2]}"
            report_progress(f"case {done} of {len(cases)}{stage} in {case.dtype}: {what}")
            if (result := next(running)) is None:
                continue
            results.append(result)
            has_failed = result.fails(plan.options.strict)
            failures += [(case, result)] * has_failed
            is_enough = len(failures) - before == _ENOUGH_FAILURES or schedule.is_costly(case)
            if (has_failed and is_enough) or result.status is Status.CRASH:
                if stage or done < len(cases):
                    left = "the other" if stage else len(cases) - done
                    results.not_run[f"{left} {result.dtype} cases"] = "mend the failures first"
                return True
    return False


def _describe_failures(case: Case, first: Result, schedule: Schedule) -> str:
    results = schedule.results
    failures = [result for result in results if result.fails(schedule.options.strict)]
    parts = [f"{case.op}: {results!r}", format_failures(failures, 4)]
    if all(result.status is not Status.CRASH for result in results):
        small = schedule.shrink(case, first)
        if small.case is not case or small.boundary:
            parts.append(f"The first of these, shrunk:\n{small.message}")
    return "\n\n".join([*parts, *schedule.explain(case, first), _ADVICE])


def _require_coverage(schedule: Schedule, without_parity: list[str]) -> None:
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
    coverage = measure_coverage(results, request)
    unjudged = coverage.unjudged or schedule.find_other_shortfalls(request)
    results.not_run |= {each.name or each.subject: each.why for each in coverage.not_offered}
    if lines := [_describe_shortfall(each, op, options) for each in unjudged]:
        raise CheckFailed("\n".join([f"{name}: {results!r}", *lines]), results)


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


def _require_no_stale_issue(plan: Plan, handle: BackendHandle, results: Results) -> None:
    __tracebackhide__ = True
    scope = plan.make_scope({(result.op, result.dtype) for result in results})
    if stale := [describe_stale(i.name) for i in find_stale(handle.known_issues, results, scope)]:
        raise CheckFailed(f"{plan.items[0].op}: " + "\n".join(stale), results)
