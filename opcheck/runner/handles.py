"""The backends of a run: started, described and paired with their known issues."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from shlex import join
from typing import Protocol

from opcheck.backends.base import HOST, Backend
from opcheck.backends.discovery import SHIPPED
from opcheck.checks import CHECKS
from opcheck.checks.shares import PRIMARY_DTYPE
from opcheck.checks.trial import Trial
from opcheck.core import gpus
from opcheck.core.case import Case, Setting
from opcheck.core.coverage import lacks_dtype
from opcheck.core.errors import UsageError, require, unknown_name
from opcheck.core.known.entry import KnownIssue
from opcheck.core.known.file import load_issues
from opcheck.core.known.matching import IssueIndex
from opcheck.core.result import Result, Status
from opcheck.core.toggles import SHIPPED_TOGGLES, Toggle, format_toggle, index_toggles
from opcheck.reference.definition import ALL_OPS
from opcheck.runner.child import Description
from opcheck.runner.contracts import require_valid_contracts
from opcheck.runner.plan import Plan
from opcheck.runner.pool import Pool
from opcheck.runner.process import NoAnswer
from opcheck.runner.sanitizer import TOOLS
from opcheck.runner.second_opinion import LIBRARIES, SecondOpinion
from opcheck.runner.spelling import find_read_variables, require_spelling

_FOR_GPUS = ("torch-cuda", "cupy")


class Isolation(Protocol):
    """Tries the cases of a backend that runs in this process in a child process first."""

    def run_first(
        self, check: str, trial: Trial, run_on: Callable[[Backend], Result]
    ) -> Result | None:
        """Return the case's result if it must not be run in this process."""

    def has_contained(self, result: Result) -> bool: ...


@dataclass(frozen=True)
class BackendHandle:
    """A backend that is ready to run cases.

    runs_in: its child processes, or the backend itself if it runs in this process.
    format_rerun: from a result's id and its case, what to type to see that result again.
    second_opinion: asks the library about a new failure. Only PyTorch's and JAX's have one.
    declines_float32: by op, what the backend declares, or what a trial call of a function shows.
    """

    description: Description
    runs_in: Pool | Backend
    known_issues: list[KnownIssue]
    format_rerun: Callable[[str, Case], str]
    second_opinion: SecondOpinion | None = None
    isolation: Isolation | None = None
    declines_float32: dict[str, bool] = field(default_factory=dict)

    def is_lost_by(self, result: Result) -> bool:
        """True for a crash in this process, after which its device may be unusable."""
        is_contained = self.isolation and self.isolation.has_contained(result)
        return result.status is Status.CRASH and not (
            is_contained or isinstance(self.runs_in, Pool)
        )

    def with_kernel(self, op: str, kernel: str) -> "BackendHandle":
        """Return a handle that runs only this kernel of this op."""
        require(f"kernel of {op}", kernel, filter(None, self.description.kernels(op)))
        return replace(self, description=replace(self.description, ops={op: (kernel,)}))

    def with_toggles_from(self, setting: Setting) -> "BackendHandle":
        """Return a handle on which each undeclared variable of the setting is a toggle too."""
        toggles = index_toggles(Toggle(name, [value]) for name, value in setting)
        toggles |= self.description.toggles
        return replace(self, description=replace(self.description, toggles=toggles))


def _print_dropped(backend: str, reason: str) -> None:
    print(f"not run: {backend}: {reason}", file=sys.stderr)


@contextmanager
def start_backends(plan: Plan, echo: bool = False) -> Iterator[list[BackendHandle]]:
    """Start the plan's backends, give their handles once they have loaded, and stop them after."""
    with ExitStack() as cleanup:
        yield make_handles(launch_backends(plan, cleanup, echo), plan)


def launch_backends(
    plan: Plan,
    cleanup: ExitStack,
    echo: bool = False,
    on_drop: Callable[[str, str], None] = _print_dropped,
) -> list[Pool]:
    """Start the plan's backends: by default those for the GPU, or the CPU's if there is none.

    on_drop: is told the name of each default backend that is left out, and the reason.
    """

    def start(source: str) -> Pool:
        pool = Pool(source, echo, plan.sanitizer)
        cleanup.callback(pool.close)
        return pool

    if plan.options.backends:
        return list(map(start, plan.options.backends))
    if not (vendor := gpus.find_gpu()):
        for source in _FOR_GPUS:
            on_drop(source, "no GPU is visible on this machine")
        return [start("torch-cpu")]
    pools = {source: start(source) for source in _FOR_GPUS}
    dropped = {name: why.reason for name, pool in pools.items() if (why := pool.primary.refusal)}
    if len(dropped) == len(pools):
        reasons = "".join(f"\n  {source}: {why}" for source, why in dropped.items())
        raise UsageError(
            f"this machine has an {vendor} GPU, and no GPU backend can run on it:{reasons}\n"
            "To check the CPU instead, give -b torch-cpu"
        )
    for source, reason in dropped.items():
        pools.pop(source).close()
        on_drop(source, reason)
    return list(pools.values())


def make_handles(pools: list[Pool], plan: Plan) -> list[BackendHandle]:
    """Wait until each backend has loaded, and add the plan's toggles and known issues to it."""
    handles = [_make_handle(pool, plan) for pool in pools]
    names = [handle.description.name for handle in handles]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"two backends are named {twice!r}. Give each class its own `name`")
    return handles


def _make_handle(pool: Pool, plan: Plan) -> BackendHandle:
    source, description = pool.primary.source, pool.primary.description
    _validate(description, plan)
    with suppress(NoAnswer):  # if the process cannot be revived, its cases will say so
        find_read = partial(pool.primary.ask, find_read_variables)
        require_spelling(description.toggles.keys() - SHIPPED_TOGGLES.keys(), (), find_read)
        require_spelling(plan.request.toggles, description.toggles, find_read)
    path = description.known_issues
    issues = [
        *plan.known_issues,
        *(load_issues(path, plan.ops, CHECKS, source in SHIPPED) if path else ()),
    ]
    toggles = index_toggles([*description.toggles.values(), *plan.options.toggles])
    return BackendHandle(
        replace(description, toggles=toggles),
        pool,
        IssueIndex(i for i in issues if i.applies_to(description.name, description.environment)),
        partial(_format_rerun, plan, pool),
        SecondOpinion(LIBRARIES[source], plan.case_timeout) if source in LIBRARIES else None,
        declines_float32={
            op: lacks_dtype(description.missing_dtypes, op, PRIMARY_DTYPE) for op in plan.ops
        },
    )


def _validate(description: Description, plan: Plan) -> None:
    backend = description.name
    for name in description.ops.keys() - ALL_OPS.keys():
        error = unknown_name(f"op in {backend}'s `ops`:", name, ALL_OPS)
        raise UsageError(f"{error}\nAn op of your own needs: --define FILE")
    for member in ("nondeterministic", "missing_dtypes"):
        for glob in getattr(description, member):
            if not any(fnmatchcase(op, glob.partition("/")[0]) for op in plan.ops):
                raise unknown_name(f"op in {backend}'s `{member}`:", glob, ALL_OPS)
    listed = {name: op for name, op in plan.ops.items() if name in description.ops}
    require_valid_contracts(backend, description.contracts, listed)
    if plan.sanitizer and description.card == HOST:
        raise UsageError(
            f"--sanitize watches a GPU, and {backend} uses none. Choose another backend"
        )


def _format_rerun(plan: Plan, pool: Pool, result_id: str, case: Case) -> str:
    return join(["opcheck", "repro", result_id, *list_rerun_options(plan, pool, case)])


def list_rerun_options(plan: Plan, pool: Pool, case: Case | None = None) -> list[str]:
    """List the options that `opcheck repro` needs for a case, or else for any case of the plan."""
    options, source = plan.options, pool.primary.source
    words = ["-b", source] if source != pool.primary.description.name else []
    blocks = options.blocks if case is None or case.graph else ()
    words += [word for block in blocks for word in ("--block", block)]
    words += [word for path in options.define for word in ("--define", path)]
    words += ["--seed", str(options.seed)] if options.seed else []
    words += ["--timeout", f"{options.timeout:g}"] if options.timeout else []
    words += ["--sanitize"] if plan.sanitizer else []
    words += ["--sanitizer", plan.sanitizer] if plan.sanitizer in TOOLS[1:] else []
    for toggle in options.toggles:
        if case is None or toggle.name in dict(case.setting):
            words += ["--toggle", format_toggle(toggle)]
    return words
