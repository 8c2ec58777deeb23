"""The backends of a run: started, described and paired with their known issues."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from shlex import join

from opcheck.backends.base import HOST, Backend
from opcheck.backends.discovery import SHIPPED
from opcheck.backends.driver import cuda_version
from opcheck.case import Case, Setting
from opcheck.checks import CHECKS
from opcheck.errors import UsageError, require, unknown
from opcheck.reference.definition import ALL_OPS
from opcheck.report import known
from opcheck.runner.child import Description
from opcheck.runner.config import toggle_text
from opcheck.runner.plan import Plan
from opcheck.runner.pool import Pool
from opcheck.runner.sanitizer import TOOLS
from opcheck.toggles import Toggle, by_name

_FOR_GPUS = ("torch-cuda", "cupy")


@dataclass(frozen=True)
class Subject:
    """runs_in: its child processes, or the backend itself if it runs in this one.

    rerun: from a result's id and its case, what to type to see that result again.
    """

    description: Description
    runs_in: Pool | Backend
    known_issues: list[known.KnownIssue]
    rerun: Callable[[str, Case], str]

    def with_only(self, op: str, kernel: str) -> "Subject":
        require(f"kernel of {op}", kernel, filter(None, self.description.kernels(op)))
        return replace(self, description=replace(self.description, ops={op: (kernel,)}))

    def knowing(self, setting: Setting) -> "Subject":
        """With any variable of the setting that nobody declared as an ordinary toggle."""
        toggles = (
            by_name(Toggle(name, [value]) for name, value in setting) | self.description.toggles
        )
        return replace(self, description=replace(self.description, toggles=toggles))


def launch(
    plan: Plan,
    cleanup: ExitStack,
    echo: bool = False,
    on_drop: Callable[[str, str], None] = lambda name, reason: None,
) -> list[Pool]:
    """By default the GPU backends that can run here, or else the CPU one."""

    def start(source: str) -> Pool:
        pool = Pool(source, echo, plan.sanitizer)
        cleanup.callback(pool.close)
        return pool

    if not plan.backends and cuda_version():
        pools = list(map(start, _FOR_GPUS))
        if usable := [pool for pool in pools if pool.usual.is_usable()]:
            return usable
    return [start(source) for source in plan.backends or ["torch-cpu"]]


def subjects_of(pools: list[Pool], plan: Plan) -> list[Subject]:
    """Waits until each backend has loaded."""
    subjects = [_subject(pool, plan) for pool in pools]
    names = [subject.description.name for subject in subjects]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"two backends are named {twice!r}. Give each class its own `name`")
    return subjects


def _subject(pool: Pool, plan: Plan) -> Subject:
    source, description = pool.usual.source, pool.usual.description
    _validate(description, plan)
    path = description.known_issues
    issues = [
        *plan.known_issues,
        *(known.load(path, plan.ops, CHECKS, source in SHIPPED) if path else ()),
    ]
    return Subject(
        replace(description, toggles=by_name([*description.toggles.values(), *plan.toggles])),
        pool,
        [issue for issue in issues if issue.applies_to(description.name, description.environment)],
        partial(_rerun, plan, ["-b", source] if source != description.name else []),
    )


def _validate(description: Description, plan: Plan) -> None:
    backend = description.name
    for name in description.ops.keys() - ALL_OPS.keys():
        error = unknown(f"op in {backend}'s `ops`:", name, ALL_OPS)
        raise UsageError(f"{error}\nAn op of your own needs: --define FILE")
    for glob in description.nondeterministic:
        if not any(fnmatchcase(op, glob.partition("/")[0]) for op in ALL_OPS):
            raise unknown(f"op in {backend}'s `nondeterministic`:", glob, ALL_OPS)
    if plan.sanitizer and description.card == HOST:
        raise UsageError(
            f"--sanitize watches a GPU, and {backend} uses none. Choose another backend"
        )


def _rerun(plan: Plan, backend: list[str], result_id: str, case: Case) -> str:
    words = ["opcheck", "repro", result_id, *backend]
    words += [word for source in plan.blocks if case.graph for word in ("--block", source)]
    words += [word for path in plan.definitions for word in ("--define", path)]
    words += ["--seed", str(plan.seed)] if plan.seed else []
    words += ["--timeout", f"{plan.timeout:g}"] if plan.timeout else []
    words += ["--sanitize"] if plan.sanitizer else []
    words += ["--sanitizer", plan.sanitizer] if plan.sanitizer in TOOLS[1:] else []
    for toggle in plan.toggles:
        words += ["--toggle", toggle_text(toggle)] if toggle.name in dict(case.setting) else []
    return join(words)
