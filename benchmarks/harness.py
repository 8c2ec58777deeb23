"""The results of `opcheck.check` one by one, so that a benchmark can stop at a failure."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from opcheck.api.options import CallOptions
from opcheck.api.running import wrap_backend
from opcheck.api.schedule import Results, Schedule
from opcheck.backends.base import Backend
from opcheck.checks.reruns import Rerunner
from opcheck.core.case import Case
from opcheck.core.result import Result
from opcheck.runner.execution import run_cases
from opcheck.runner.handles import BackendHandle
from opcheck.runner.plan import Cases

# A Python kernel that loops along a long axis would hold up a score for minutes.
_TIMEOUT = 20


class Harness:
    """op: a name or a glob. options: as for `opcheck.check`."""

    def __init__(
        self, op: str, dtypes: Sequence[str], sample: int | None = None, **options: Any
    ) -> None:
        self._options = CallOptions.parse(**options)
        plan = self._options.make_plan(ops=[op], dtypes=dtypes, sample=sample, timeout=_TIMEOUT)
        # At `quick` a dtype gets just its share of a whole run, or a score would flatter that run.
        # No score needs a failure's cause.
        rerunner = Rerunner(lambda case: False)
        self.plan = replace(plan, has_shares=True, rerunner=rerunner, is_familiar=lambda _: True)
        self._handles: dict[int, BackendHandle] = {}

    def list_cases(self, backend: Backend, dtype: str | None = None) -> Cases:
        """Each case with the name of its check: in all of the dtypes, or in this one."""
        schedule = Schedule(self.plan, self._wrap(backend), self._options, Results({}))
        items = (item for item in self.plan.items if dtype in (None, item.dtype))
        stages = (stage for item in items for stage in schedule.list_stages(item))
        return [pair for _, cases in stages for pair in cases]

    def results(self, backend: Backend) -> Iterator[tuple[Case, Result]]:
        handle = self._wrap(backend)
        schedule = Schedule(self.plan, handle, self._options, Results({}))
        for item in self.plan.items:
            [(_, cases)] = schedule.list_stages(item)
            results = run_cases(cases, [handle], self.plan)
            yield from zip((case for _, case in cases), results, strict=True)

    def result(self, backend: Backend, check: str, case: Case) -> Result:
        [result] = run_cases([(check, case)], [self._wrap(backend)], self.plan)
        return result

    def _wrap(self, backend: Backend) -> BackendHandle:
        """Once for each backend, since it asks the device. The handle keeps its backend alive."""
        if id(backend) not in self._handles:
            handle = wrap_backend(backend, self.plan, lambda result_id, _: result_id)
            # No trial call is made while cases are listed, since a mutant may die of it.
            handle.declines_float32.update(dict.fromkeys(self.plan.ops, False))
            self._handles[id(backend)] = handle
        return self._handles[id(backend)]
