"""`opcheck run`."""

from typing import Annotated

import typer
from typer import Option

from opcheck.cli.front import run_suites
from opcheck.cli.options import (
    Backends,
    BaselineFile,
    Blocks,
    Definitions,
    Dtypes,
    Finds,
    Known,
    Names,
    Ops,
    Out,
    Sanitize,
    Sanitizer,
    Timeout,
    Toggles,
)
from opcheck.runner.options import Options

commands = typer.Typer()


@commands.command()
def run(
    backend: Backends = None,
    op: Ops = None,
    block: Blocks = None,
    define: Definitions = None,
    dtype: Dtypes = None,
    check: Annotated[Names, Option(metavar="NAME", help="Only these checks. Repeatable.")] = None,
    workers: Annotated[
        str | None, Option("--workers", "-n", metavar="N", help="Parallel workers. Default: auto.")
    ] = None,
    level: Annotated[
        str | None, Option(metavar="NAME", help="quick (the default), standard or full.")
    ] = None,
    sample: Annotated[
        int | None, Option(metavar="N", help="At most N cases of each check, op and dtype.")
    ] = None,
    seed: Annotated[
        int | None, Option(metavar="N", help="Seeds the data, and not the cases. Default: 0.")
    ] = None,
    strict: Annotated[bool | None, Option(help="`imprecise` results fail too.")] = None,
    known: Known = None,
    finds: Finds = None,
    toggle: Toggles = None,
    timeout: Timeout = None,
    sanitize: Sanitize = False,
    sanitizer: Sanitizer = None,
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Only this machine's part of the plan, as in 2/4.")
    ] = None,
    baseline: BaselineFile = None,
    out: Out = None,
    allow_confirmed: Annotated[
        bool,
        Option(
            "--allow-confirmed",
            help="Exit with 0 if every failure is PyTorch's or JAX's, by its own second opinion.",
        ),
    ] = False,
) -> None:
    """Check backends, and write the results and a report. pyproject.toml may hold the options."""
    options = Options(
        backends=backend,
        ops=op,
        blocks=block,
        define=define,
        dtypes=dtype,
        checks=check,
        known=known,
        toggles=toggle,
        level=level,
        sample=sample,
        seed=seed,
        strict=strict,
        finds=finds,
        timeout=timeout,
        sanitizer=sanitizer or sanitize,
        shard=shard,
        workers=workers,
        out=out,
    )
    raise typer.Exit(run_suites(options.with_settings(), baseline, allow_confirmed))
