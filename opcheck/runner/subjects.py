"""The backends of a run: started, described and paired with their known issues."""

import ctypes
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from shlex import quote

from opcheck.backends.discovery import SHIPPED
from opcheck.call import Executor
from opcheck.case import Case
from opcheck.checks import CHECKS
from opcheck.errors import UsageError, require, unknown
from opcheck.reference.ops import OPS
from opcheck.report import known
from opcheck.runner.child import Description
from opcheck.runner.plan import Plan
from opcheck.runner.process import BackendProcess


@dataclass(frozen=True)
class Subject:
    """rerun: from a result's id and its case, what to type to see that result again."""

    source: str
    description: Description
    executor: Executor
    known_issues: list[known.KnownIssue]
    rerun: Callable[[str, Case], str]

    def with_only(self, op: str, kernel: str) -> "Subject":
        require(f"kernel of {op}", kernel, filter(None, self.description.kernels(op)))
        return replace(self, description=replace(self.description, ops={op: (kernel,)}))


def launch(plan: Plan, cleanup: ExitStack, echo: bool = False) -> list[BackendProcess]:
    """By default the GPU backend, or the CPU one where there is no GPU that it can use."""

    def start(source: str) -> BackendProcess:
        process = BackendProcess(source, echo=echo)
        cleanup.callback(process.close)
        return process

    if not plan.backends and _has_gpu_driver() and (gpu := start("torch-cuda")).is_usable():
        return [gpu]
    return [start(source) for source in plan.backends or ["torch-cpu"]]


def subjects_of(processes: list[BackendProcess], plan: Plan) -> list[Subject]:
    """Waits until each backend has loaded."""
    subjects = [_subject(process, plan) for process in processes]
    names = [subject.description.name for subject in subjects]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"two backends are named {twice!r}. Give each class its own `name`")
    return subjects


def _subject(process: BackendProcess, plan: Plan) -> Subject:
    source, description = process.source, process.description
    for name in description.ops.keys() - OPS.keys():
        raise unknown(f"op in {description.name}'s `ops`:", name, OPS)
    path = description.known_issues
    issues = [
        *plan.known_issues,
        *(known.load(path, OPS, CHECKS, source in SHIPPED) if path else ()),
    ]
    options = f" -b {quote(source)}" if source != description.name else ""
    options += f" --seed {plan.seed}" if plan.seed else ""
    return Subject(
        source,
        description,
        process,
        [issue for issue in issues if issue.applies_to(description.name, description.environment)],
        lambda result_id, case: f"opcheck repro {quote(result_id)}{options}",
    )


def _has_gpu_driver() -> bool:
    """Spares a machine without one the seconds that asking PyTorch takes."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
