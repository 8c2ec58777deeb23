"""`opcheck.check`: one function against the catalogue, in the caller's process."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from fnmatch import fnmatchcase
from os import PathLike
from pathlib import Path
from typing import Any

from opcheck.backends.base import HOST
from opcheck.blocks.block import Block, definition_of
from opcheck.case import Case
from opcheck.checks import CHECKS
from opcheck.dtypes import FLOATS
from opcheck.errors import CheckFailed, UsageError, require
from opcheck.precision import Precision
from opcheck.reference.ops import OPS
from opcheck.report.known import stale
from opcheck.report.summary import counts_text, examples, stale_text
from opcheck.result import Result, checked_something
from opcheck.runner.child import describe
from opcheck.runner.execution import run_cases
from opcheck.runner.plan import Item, Plan, items_of
from opcheck.runner.shares import USUAL, shared_cases, toggled_cases
from opcheck.runner.subjects import Subject
from opcheck.toggles import Toggle

# A failing case costs several times a passing one, and by now the verdict is in.
_ENOUGH_FAILURES = 12
_OF_GRADIENTS = ("modes", "second")
_ADVICE = (
    "If the kernel is not meant for such a case, raise NotImplementedError in it or filter with "
    "where=. To accept a fault for now, list it in a file given as known=."
)


class Results(list[Result]):
    """The results of `check`. `not_run` says what was left out, and how to get it."""

    def __init__(self, not_run: dict[str, str]) -> None:
        super().__init__()
        self.not_run = not_run

    def __repr__(self) -> str:
        left_out = f"; not run: {', '.join(self.not_run)}" if self.not_run else ""
        return f"<{counts_text(self)}{left_out}>"


def check(
    op: str | Block,
    kernel: Callable[..., Any] | None = None,
    *,
    device: Any = "cpu",
    dtypes: Iterable[Any] | str | None = None,
    level: str = "standard",
    seed: int = 0,
    precision: Precision | None = None,
    deterministic: bool = True,
    toggles: Iterable[Toggle] = (),
    known: str | PathLike[str] | None = None,
    where: Callable[[Case], object] | str | None = None,
    gradients: bool = True,
    checks: Iterable[str] | str | None = None,
    extensions: bool = False,
    strict: bool = False,
) -> Results:
    """Check a function on PyTorch tensors, called as `op` is, against the reference.

    A block takes no function: its nodes run on PyTorch's own.
    Raises CheckFailed if a case fails or nothing was checked, and UsageError on bad arguments.

    dtypes: names or torch dtypes. By default the four floating-point types.
    precision: the kernel's arithmetic. By default it is read from PyTorch's flags.
    deterministic: False for a kernel whose bits may vary outside PyTorch's deterministic mode.
    toggles: environment variables that the kernel reads on each call, so with fresh=False.
    known: a known-issues file.
    where: keeps the cases for which it is true, or whose id matches it as a glob.
    gradients: False for a kernel that has no backward pass.
    checks: by default those that are safe in the caller's process, which leaves out "invalid"
        and "large".
    extensions: also make the calls that go beyond PyTorch's signature.
    strict: `imprecise` results fail too.
    """
    __tracebackhide__ = True
    from opcheck.backends.torch.function import FunctionBackend

    blocks = [op] if isinstance(op, Block) and kernel is None else []
    if not (blocks or (isinstance(op, str) and callable(kernel))):
        raise UsageError(
            "give the op's name and then the function, as in check('relu', my_relu), or a block"
        )
    if not (where is None or isinstance(where, str) or callable(where)):
        raise UsageError(f"where= takes a function of a case, or a glob on its id, not {where!r}")
    if not isinstance(precision, Precision | None):
        raise UsageError("precision= takes one such as opcheck.Precision(matmul_input='tf32')")
    if not isinstance(deterministic, bool):
        raise UsageError(f"deterministic= takes True or False, not {deterministic!r}")
    safe_checks = [name for name, entry in CHECKS.items() if entry.in_process]
    usual_dtypes = definition_of(op).dtypes if isinstance(op, Block) else FLOATS
    plan = Plan.of(
        ops=[] if isinstance(op, Block) else [require("op", op, OPS)],
        blocks=blocks,
        dtypes=_names("dtypes", usual_dtypes if dtypes is None else dtypes),
        checks=_names("checks", safe_checks if checks is None else checks),
        level=level,
        seed=seed,
        strict=strict,
        known_files=[] if known is None else [Path(known)],
    )
    name = plan.items[0].op
    backend = FunctionBackend(name, kernel, str(device), precision, deterministic)
    backend.toggles = _own_toggles(toggles)
    if backend.toggles and "toggles" not in plan.checks:
        raise UsageError("toggles= is given, but would not be tried. Add 'toggles' to checks=")
    if reason := backend.missing():
        raise UsageError(f"cannot check on {device}: {reason}")

    settings = {"device": str(device), "level": level, "seed": seed, "precision": precision}
    settings |= {"gradients": gradients, "checks": checks and plan.checks, "extensions": extensions}
    settings |= {"deterministic": deterministic, "toggles": backend.toggles}
    call = _opening_of_call(op, kernel, settings)
    description = replace(describe(backend), extensions=extensions)
    subject = Subject(
        description,
        backend,
        [
            issue
            for issue in plan.known_issues
            if issue.applies_to(backend.name, description.environment)
        ],
        lambda _, case: f"{call}, dtypes={_dtypes_of(case)}, where={case.id!r})",
    )

    results = Results(
        {c: f"add it to checks=: {CHECKS[c].summary}" for c in CHECKS if c not in plan.checks}
    )
    if {"determinism", "toggles"} & set(plan.checks):
        results.not_run["fresh processes"] = "put the kernel in a backend, and use `opcheck run`"
    for item in plan.items:
        cases = _selected(plan, item, subject, where, gradients)
        if not extensions and any(case.extension for _, case in cases):
            results.not_run["extensions"] = "pass extensions=True"
            cases = [pair for pair in cases if not pair[1].extension]
        if description.card == HOST and any(case.needs_streams for _, case in cases):
            results.not_run["streams"] = "check on a GPU"
            cases = [pair for pair in cases if not pair[1].needs_streams]
        _run_until_decided(cases, subject, plan, results)
    _raise_unless_clean(name, plan, subject, results, saw_all=where is None and gradients)
    return results


def _opening_of_call(op: str | Block, kernel: object, settings: dict[str, Any]) -> str:
    """This call as source text, with its unusual settings and no closing bracket."""
    defaults, name = check.__kwdefaults__ or {}, getattr(kernel, "__name__", "")
    words = [repr(op), name if name.isidentifier() else "kernel"]
    words = [op.name] if isinstance(op, Block) else words
    for key, value in settings.items():
        if value != defaults[key]:
            words.append(re.sub(r"\b(?=(Precision|Toggle)\()", "opcheck.", f"{key}={value!r}"))
    return f"opcheck.check({', '.join(words)}"


def _dtypes_of(case: Case) -> list[str]:
    return [case.dtype, *filter(None, [case.other_dtype])]


def _own_toggles(given: object) -> tuple[Toggle, ...]:
    toggles = tuple(given) if isinstance(given, Iterable) else (given,)
    for toggle in toggles:
        if not isinstance(toggle, Toggle):
            raise UsageError("toggles= takes such as [opcheck.Toggle('FAST', ['1'], fresh=False)]")
        if toggle.fresh:
            raise UsageError(
                f"{toggle.name} needs a fresh process, which `check` does not start. If the kernel "
                "reads it on each call, give it fresh=False. If not, use `opcheck run --toggle`"
            )
    return toggles


def _names(argument: str, given: Any) -> list[str]:
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    names = [str(item).removeprefix("torch.") for item in items]
    if not names:
        raise UsageError(f"{argument}= is empty, so nothing would be checked. Name at least one")
    return names


def _selected(
    plan: Plan,
    item: Item,
    subject: Subject,
    where: Callable[[Case], object] | str | None,
    gradients: bool,
) -> list[tuple[str, Case]]:
    cases = shared_cases(plan, item, USUAL) + toggled_cases(plan, item, USUAL, subject)
    if not gradients:
        forward = ((name, case.forward_only()) for name, case in cases if name not in _OF_GRADIENTS)
        cases = list({(name, case.id): (name, case) for name, case in forward}.values())
    if isinstance(where, str):
        return [(name, case) for name, case in cases if fnmatchcase(case.id, where)]
    return [(name, case) for name, case in cases if where is None or where(case)]


def _run_until_decided(
    cases: Sequence[tuple[str, Case]], subject: Subject, plan: Plan, results: Results
) -> None:
    failures = 0
    with closing(run_cases(cases, [subject], plan)) as running:
        for done, result in enumerate(running, start=1):
            results.append(result)
            failures += result.fails(plan.strict)
            if (failures == _ENOUGH_FAILURES or result.status == "crash") and done < len(cases):
                left = f"{len(cases) - done} {result.dtype} cases"
                results.not_run[left] = "mend the failures first"
                return


def _raise_unless_clean(
    op: str, plan: Plan, subject: Subject, results: Results, saw_all: bool
) -> None:
    __tracebackhide__ = True
    if failures := [result for result in results if result.fails(plan.strict)]:
        raise CheckFailed(f"{op}: {results!r}\n\n{examples(failures, 4)}\n\n{_ADVICE}", results)
    if not checked_something(results):
        cause = next(
            (r.note for r in results if r.note), "no case with data passes the where= filter"
        )
        raise CheckFailed(f"{op}: nothing was checked: {results!r}\n{cause}", results)
    left_out = [item for item in items_of(plan.ops) if item not in plan.items]
    if saw_all and (
        unmatched := stale(subject.known_issues, results, plan.level, plan.checks, left_out)
    ):
        raise CheckFailed(f"{op}: " + "\n".join(map(stale_text, unmatched)), results)
