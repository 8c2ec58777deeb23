"""`opcheck run`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from opcheck.cli.front import run_suites
from opcheck.cli.options import (
    Backends,
    Blocks,
    Definitions,
    Dtypes,
    Finds,
    Known,
    Names,
    Ops,
    Sanitize,
    Sanitizer,
    Seed,
    Strict,
    Timeout,
    Toggles,
    Workers,
)
from opcheck.runner.config import users_toggles
from opcheck.runner.plan import Plan
from opcheck.runner.saved import with_finds

commands = typer.Typer()


@commands.command()
def run(
    backend: Backends = None,
    op: Ops = None,
    block: Blocks = None,
    define: Definitions = None,
    dtype: Dtypes = None,
    check: Annotated[Names, Option(metavar="NAME", help="Only these checks. Repeatable.")] = None,
    workers: Workers = "auto",
    level: Annotated[str, Option(metavar="NAME", help="quick, standard or full.")] = "quick",
    sample: Annotated[
        int | None, Option(metavar="N", help="At most N cases of each check, op and dtype.")
    ] = None,
    seed: Seed = 0,
    strict: Strict = False,
    known: Known = None,
    finds: Finds = None,
    toggle: Toggles = None,
    timeout: Timeout = None,
    sanitize: Sanitize = False,
    sanitizer: Sanitizer = None,
    out: Annotated[Path, Option(metavar="DIR", help="For results and the report.")] = Path(
        "reports"
    ),
) -> None:
    """Check backends, and write results.jsonl and index.html."""
    plan = Plan.of(
        backends=backend or (),
        ops=op or (),
        blocks=block or (),
        definitions=define or (),
        dtypes=dtype or (),
        checks=check or (),
        level=level,
        sample=sample,
        seed=seed,
        strict=strict,
        known_files=known or (),
        toggles=users_toggles(toggle or (), check or ()),
        timeout=timeout,
        sanitizer=sanitizer or sanitize,
    )
    selection = {"op": op, "dtype": dtype, "check": check, "known": known, "toggle": toggle}
    selection |= {"block": block, "define": define}
    raise typer.Exit(run_suites(with_finds(plan, finds), selection, workers, out))
