"""`opcheck compare`."""

import ast
import json
import signal
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from typer import Argument, Option

from opcheck.api.progress import show_progress
from opcheck.api.submissions import judge_submission
from opcheck.cli.options import Names
from opcheck.cli.printing import print_verdict
from opcheck.core import gpus
from opcheck.core.contract import Contract
from opcheck.core.dtypes import TESTABLE_FLOATS
from opcheck.core.errors import UsageError, require
from opcheck.core.grades import describe_grades
from opcheck.core.options import Options
from opcheck.core.precision import Precision
from opcheck.core.result_text import format_counts
from opcheck.core.submission import BENCHMARK_CONTRACT, Ending, Submission, SubmissionVerdict
from opcheck.report.summary import BAD_USAGE, CLEAN, INCOMPLETE, WRONG
from opcheck.runner.plan import require_choices

T = TypeVar("T", Contract, Precision)

commands = typer.Typer()

_ENDINGS = {
    Ending.PASS: (CLEAN, "the solution agrees with the task"),
    Ending.FAIL: (WRONG, "the solution is wrong"),
    Ending.CRASH: (WRONG, "the solution crashed"),
    Ending.TIMEOUT: (WRONG, "the solution did not finish"),
    Ending.LOAD_ERROR: (WRONG, "the solution does not load"),
    Ending.UNJUDGED: (WRONG, "the solution cannot be judged in full, though the task can"),
    Ending.TASK_ERROR: (BAD_USAGE, "no solution can be judged against this task"),
    Ending.USAGE_ERROR: (BAD_USAGE, "the solution was not judged"),
    Ending.INTERRUPTED: (INCOMPLETE, "the solution was not judged"),
}


@commands.command()
def compare(
    task: Annotated[Path, Argument(help="Defines Model, get_inputs and get_init_inputs.")],
    solution: Annotated[Path, Argument(help="Defines ModelNew.")],
    as_json: Annotated[bool, Option("--json", help="Print the verdict as JSON.")] = False,
    device: Annotated[
        str | None, Option(metavar="NAME", help="Default: the GPU if there is one, or else cpu.")
    ] = None,
    dtype: Annotated[
        str | None, Option(metavar="NAME", help="Convert both models and the inputs to it.")
    ] = None,
    contract: Annotated[
        Names, Option(metavar="FIELD=VALUE", help="Such as overwrites=[x]. Repeatable.")
    ] = None,
    precision: Annotated[
        Names, Option(metavar="FIELD=VALUE", help="Such as matmul_input=tf32. Repeatable.")
    ] = None,
    gradients: Annotated[bool, Option("--gradients", help="Judge the backward pass too.")] = False,
    in_eval: Annotated[bool, Option("--eval", help="Put both models in eval mode.")] = False,
    running_stats: Annotated[bool, Option(help="Judge batch norms' running statistics.")] = True,
    seed: Annotated[int, Option(metavar="N", help="The first seed of weights and inputs.")] = 0,
    seeds: Annotated[int, Option(metavar="N", help="How many seeds to try.")] = 3,
    level: Annotated[str, Option(metavar="NAME", help="quick, standard or full.")] = "standard",
    strict: Annotated[bool, Option("--strict", help="`imprecise` results fail too.")] = False,
    timeout: Annotated[
        float, Option(metavar="SECONDS", help="For loading each file, and for each seed.")
    ] = 300,
) -> None:
    """Judge a generated kernel against a task in KernelBench's form, in a child process."""
    asked: dict[str, Any] = {"task": str(task), "solution": str(solution), "options": None}
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        Options(seed=seed, timeout=timeout)  # which validates them
        require_choices("level", [level])
        if seeds < 1:
            raise UsageError(f"--seeds must be at least 1, not {seeds}")
        submission = Submission(
            task=_require_file(task),
            solution=_require_file(solution),
            device=device or {None: "cpu", gpus.INTEL: "xpu"}.get(gpus.find_gpu(), "cuda"),
            dtype=None if dtype is None else require("dtype", dtype, TESTABLE_FLOATS),
            contract=_set_fields(BENCHMARK_CONTRACT, contract or []),
            precision=_set_fields(Precision(), precision) if precision else None,
            seeds=range(seed, seed + seeds),
            level=level,
            training=not in_eval,
            running_stats=running_stats,
            gradients=gradients,
            strict=strict,
        )
        shown = ("device", "dtype", "level", "training", "running_stats", "gradients", "strict")
        asked["options"] = {name: getattr(submission, name) for name in shown}
        with show_progress("opcheck compare"):
            verdict = judge_submission(submission, timeout)
    except UsageError as error:
        if not as_json:
            raise
        verdict = SubmissionVerdict(Ending.USAGE_ERROR, str(error))
    except KeyboardInterrupt:
        verdict = SubmissionVerdict(Ending.INTERRUPTED)
    finally:
        signal.signal(signal.SIGTERM, handler)
    if as_json:
        print(json.dumps(verdict.to_json() | asked, default=_convert_collection))
    else:
        _print_for_people(verdict)
    raise typer.Exit(_ENDINGS[verdict.ending][0])


def _require_file(path: Path) -> Path:
    if not path.is_file():
        raise UsageError(f"{path} is no file. Give the task's Python file, and then the solution's")
    return path


def _set_fields(start: T, settings: list[str]) -> T:
    """Apply settings that are written as Python's keyword arguments. A word needs no quotes."""
    values: dict[Any, Any] = {}
    for text in settings:
        try:
            call = _QuoteWords().visit(ast.parse(f"f({text})", mode="eval")).body
            if call.args or not call.keywords:
                raise ValueError
            values |= {each.arg: ast.literal_eval(each.value) for each in call.keywords}
        except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError):
            raise UsageError(
                f"{text!r:.80} must be FIELD=VALUE, such as contiguous=False, overwrites=[x] or "
                "matmul_input=tf32"
            ) from None
    for name in values:
        require(f"{type(start).__name__.lower()} field", name, (f.name for f in fields(start)))
    return replace(start, **values)


class _QuoteWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant({"true": True, "false": False}.get(node.id, node.id))


def _convert_collection(value: Any) -> Any:
    return dict(value) if hasattr(value, "keys") else sorted(value)


def _print_for_people(verdict: SubmissionVerdict) -> None:
    status, meaning = _ENDINGS[verdict.ending]
    output = verdict.output.strip()
    if output and verdict.ending in (Ending.LOAD_ERROR, Ending.TASK_ERROR, Ending.USAGE_ERROR):
        print(f"the end of what was printed:\n{output}\n")
    if verdict.message:
        print(f"{verdict.message}\n")
    if verdict.environment:
        print(", ".join(f"{key} {value}" for key, value in verdict.environment.items()))
    if verdict.results:
        seeds = ", ".join(map(str, verdict.seeds))
        print(f"{format_counts(verdict.results)}; seeds: {seeds}")
        for line in describe_grades(verdict.results):
            print(f"grades in {line}")
        print(f"not run: {', '.join(verdict.not_run)}")
    print_verdict(f"{verdict.ending.upper()}: {meaning}", status != CLEAN)
