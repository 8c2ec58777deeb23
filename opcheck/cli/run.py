"""`opcheck run`: pytest on the shipped suite, behind a progress bar and a closing summary."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib.resources import files
from io import StringIO
from pathlib import Path
from threading import Timer
from time import monotonic
from typing import Annotated

import pytest
import typer
from rich import progress
from rich.console import Console

from opcheck.cli.options import BaselineFile, with_options
from opcheck.cli.printing import print_report
from opcheck.core.files.folder import PAGE_FILE
from opcheck.core.options import DECLARATIONS, Options
from opcheck.plugin.controller import Controller
from opcheck.report.reading import read_baseline
from opcheck.report.summary import INCOMPLETE
from opcheck.runner import bytecode
from opcheck.runner.plan import Plan, make_plan
from opcheck.runner.record import Recorder
from opcheck.runner.session import Session
from opcheck.runner.settings import SETTINGS
from opcheck.runner.workers import count_cores, count_workers, fit_workers

_LOG_EVERY_SECONDS = 30
# After a first signal, further ones are ignored for this long, while the report is written.
_GRACE_SECONDS = 10
_REPEAT_SECONDS = 0.01


commands = typer.Typer()


@commands.command()
@with_options(*DECLARATIONS, settings=SETTINGS)
def run(
    options: Options,
    baseline: BaselineFile = None,
    allow_confirmed: Annotated[
        bool,
        typer.Option(
            "--allow-confirmed",
            help="Exit with 0 if every failure is PyTorch's or JAX's, by its own second opinion.",
        ),
    ] = False,
) -> None:
    """Check backends, and write the results and a report. pyproject.toml may hold the options."""
    raise typer.Exit(_run_suites(make_plan(options), baseline, allow_confirmed))


def _run_suites(plan: Plan, baseline: Path | None, allow_confirmed: bool) -> int:
    workers = str(plan.options.workers)
    count = count_workers(workers, len(plan.shard_items))
    earlier = read_baseline(baseline) if baseline else None
    session = Session(plan)
    controller = Controller(session, earlier)
    stop_cleanly_on_signals()
    cleanup = ExitStack()
    try:
        count = fit_workers(count, workers, plan, session.pools)
        if count > 1 and bytecode.is_missing():
            cleanup.enter_context(bytecode.share(min(count, count_cores())))
        # The workers take these backends without choosing again. They load while the workers start.
        session.plan = plan.with_options(backends=[pool.primary.source for pool in session.pools])
        arguments = ["-p", "xdist.plugin", f"-n{count}", "--dist=worksteal"] if count > 1 else []
        with _show_progress(controller, plan.options.strict):
            status, output = _run_pytest(controller, arguments)
        if controller.refusal:
            raise controller.refusal
        if status > pytest.ExitCode.INTERRUPTED:  # pytest itself went wrong
            print(output, file=sys.stderr)
    except KeyboardInterrupt:
        pass  # outside pytest, which catches its own
    finally:
        with cleanup:
            controller.finish()
    if controller.report is None:
        print("opcheck: the run ended before its first case", file=sys.stderr)
        return INCOMPLETE
    return print_report(controller.report, Path(plan.options.out, PAGE_FILE), allow_confirmed)


def stop_cleanly_on_signals() -> None:
    """Treat SIGTERM, with which CI cancels a job, like Ctrl-C: the results so far are kept."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    sys.unraisablehook = _repeat_lost_interrupt


def _repeat_lost_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python drops an exception that is raised within a finaliser or a collector's callback."""
    if unraisable.exc_type is not KeyboardInterrupt:
        return sys.__unraisablehook__(unraisable)
    stop_cleanly_on_signals()
    Timer(_REPEAT_SECONDS, os.kill, (os.getpid(), signal.SIGINT)).start()


def _interrupt(*_: object) -> None:
    """Stop the run, and let a later signal end the process if the report takes too long.

    `timeout` and CI runners signal twice in a row, and the report has yet to be written.
    """
    first = monotonic()

    def end_unless_repeated(number: int, _: object) -> None:
        if monotonic() - first > _GRACE_SECONDS:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, end_unless_repeated)
    raise KeyboardInterrupt


def _run_pytest(controller: Controller, arguments: list[str]) -> tuple[int, str]:
    """Run the suites untouched by the folder's or the shell's pytest settings and plugins."""
    for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(name, None)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    # By default glibc returns each freed array to the system, and the next faults its pages in.
    for name in ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TOP_PAD_"):
        os.environ.setdefault(name, str(2**25))
    os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(2**28))
    # Workers use one BLAS thread, but its import would start a spinning one for each core.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    suites = Path(str(files("opcheck.suites") / "test_ops.py"))
    isolation = ["-c", os.devnull, f"--rootdir={suites.parent}", "--noconftest", "--assert=plain"]
    isolation += ["-p", "no:cacheprovider", "-p", "opcheck.plugin", "--import-mode=importlib"]
    isolation += ["-p", "no:unraisableexception"]  # it ends each process with full collections
    with redirect_stdout(StringIO()) as output:
        status = pytest.main([str(suites), *isolation, "--tb=native", *arguments], [controller])
    return status, output.getvalue()


@contextmanager
def _show_progress(controller: Controller, strict: bool) -> Iterator[None]:
    # pytest redirects the process's own stderr while tests run.
    with open(os.dup(sys.stderr.fileno()), "w", errors="replace") as stream:
        console, last_logged = Console(file=stream), monotonic()
        bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}"),
            console=console,
            transient=True,
            disable=not console.is_terminal,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        task, done, failed = bar.add_task("", total=None), 0, 0

        def advance(recorder: Recorder) -> None:
            nonlocal done, failed, last_logged
            failed += sum(result.fails(strict) for result in recorder.results[done:])
            done = len(recorder.results)
            text = f"{failed} failed" if failed else ""
            bar.update(task, total=recorder.planned, completed=done, description=text)
            if not console.is_terminal and monotonic() - last_logged > _LOG_EVERY_SECONDS:
                last_logged = monotonic()
                console.print(f"{done:,} of {recorder.planned:,} cases, {failed:,} failed")

        controller.on_progress = advance
        with bar:
            yield
