"""Lists and runs the cases of one call from Python."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from opcheck.api.isolation import Isolation, is_risky, wants_isolation
from opcheck.api.options import CallOptions
from opcheck.api.progress import report_progress
from opcheck.backends.base import HOST
from opcheck.checks.scenario import get_scenario
from opcheck.core.case import FORMS, JVP, Case
from opcheck.core.coverage import GRADIENT_CHECKS, Request, Shortfall
from opcheck.core.errors import UsageError
from opcheck.core.grades import Grade, describe_grades, sum_up_grades
from opcheck.core.result import Result
from opcheck.core.result_text import format_counts
from opcheck.runner.execution import run_cases
from opcheck.runner.handles import BackendHandle
from opcheck.runner.ids import parse_id
from opcheck.runner.plan import Cases, Item, Plan
from opcheck.runner.units import PRIMARY, list_shared_cases, list_toggled_cases
from opcheck.tools.shrinking import Shrunk, shrink


class Results(list[Result]):
    """The results of one call. `not_run` says what was left out, and how to get it."""

    def __init__(self, not_run: dict[str, str]) -> None:
        super().__init__()
        self.not_run = not_run

    @property
    def grades(self) -> dict[str, dict[str, Grade]]:
        """By dtype and tensor, the lowest grade of any case."""
        grades: dict[str, dict[str, Grade]] = {}
        for key, grade in sum_up_grades(self).items():
            grades.setdefault(key.dtype, {})[key.tensor] = grade
        return grades

    def __repr__(self) -> str:
        # Beside a failure, the grades of the cases that passed would flatter the kernel.
        lines = [] if any(result.fails() for result in self) else describe_grades(self)
        grades = "".join(f"; {line}" for line in lines)
        left_out = f"; not run: {', '.join(self.not_run)}" if self.not_run else ""
        return f"<{format_counts(self)}{grades}{left_out}>"


class Schedule:
    """Lists and runs the cases of one call. That of a large call differs in each step."""

    def __init__(
        self, plan: Plan, handle: BackendHandle, options: CallOptions, results: Results
    ) -> None:
        self.plan, self.handle, self.options, self.results = plan, handle, options, results
        self._isolation: Isolation | None = None

    @contextmanager
    def isolate(self) -> Iterator[None]:
        """Meanwhile, try cases in a child process first, if the kernel could lose its device."""
        if not wants_isolation(handle := self.handle):
            yield
            return
        with closing(Isolation(self.plan, handle, self.results.not_run)) as self._isolation:
            self.handle = replace(handle, isolation=self._isolation)
            yield

    def order_stages(self, item: Item) -> Iterator[tuple[str, Cases]]:
        """Yield the stages. Risky cases that no child process can take are put off to the end."""
        last: Cases = []
        for stage, cases in self.list_stages(item):
            if self._isolation and not self._isolation.prepare(cases):
                last += [pair for pair in cases if is_risky(pair[1], self.plan)]
                cases = [pair for pair in cases if not is_risky(pair[1], self.plan)]
            yield stage, cases
        if last:
            yield " that may lose the device", last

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
            dropped = (*GRADIENT_CHECKS, JVP)
            forward = [(c, x.without_gradients()) for c, x in cases if c not in dropped]
            cases = list({(check, case.id): (check, case) for check, case in forward}.values())
        return [(check, case) for check, case in cases if self.options.keeps(case)]

    def drop_unwanted(self, cases: Cases) -> Cases:
        """Drop the cases that need an option or a GPU, and name them in `not_run`."""
        selected, not_run = [], self.results.not_run
        for check, case in cases:
            if case.extension and not self.options.extensions:
                not_run["extensions"] = "pass extensions=True"
            elif check in FORMS and case.op not in self.handle.description.forms[check]:
                not_run[check] = f"pass that form of the kernel as {check}="
            elif get_scenario(case.ordeal).needs_streams and self.handle.description.card == HOST:
                not_run["streams"] = "check on a GPU"
            else:
                selected.append((check, case))
        return selected

    def run(self, cases: Cases, plan: Plan) -> Generator[Result | None, None, None]:
        """Yield each case's result, or None for one that `not_run` has gained."""
        with closing(run_cases(cases, [self.handle], plan)) as running:
            for result in running:
                if self._isolation and self.handle.is_lost_by(result):
                    result = self._isolation.explain_loss(result)
                yield result

    def is_costly(self, case: Case) -> bool:
        """True if the case is so slow that few of its kind may fail."""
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


def parse_case(plan: Plan, item: Item, where: object) -> Cases:
    """Return the case whose id `where` is, such as a shrunk one, which no level need hold."""
    if not (isinstance(where, str) and where.startswith(f"{item.op}:{item.dtype}:")):
        return []
    for check in plan.checks:
        with suppress(UsageError):
            return [(check, parse_id(f":{check}:{where}", plan.ops).case)]
    return []
