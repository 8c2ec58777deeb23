"""`opcheck list`, and the tables and calls that other commands print."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Annotated

import typer
from typer import Argument, Option

from opcheck.backends.discovery import validate
from opcheck.blocks.passes import Optimisations, optimise
from opcheck.blocks.shipped import SUMMARIES
from opcheck.cases.data import make_inputs
from opcheck.checks import CHECKS
from opcheck.cli.options import Names
from opcheck.core.call import Buffer
from opcheck.core.case import GRAPH, Case, substitute
from opcheck.core.errors import UsageError, require
from opcheck.core.toggles import SHIPPED_TOGGLES, index_toggles
from opcheck.reference.definition import USERS_OPS
from opcheck.reference.frontends.blocks import load_shipped_blocks
from opcheck.reference.ops import OPS
from opcheck.runner.catalogue import load_op_packages
from opcheck.runner.process import BackendProcess
from opcheck.runner.settings import resolve_options
from opcheck.tools.doctor import probe_backends

Rows = Sequence[tuple[str, ...]]

commands = typer.Typer()


@commands.command("list")
def list_names(
    what: Annotated[str, Argument(metavar="ops|blocks|backends|checks|toggles")],
    backend: Annotated[
        Names, Option("--backend", "-b", metavar="NAME", help="For toggles: only this backend's.")
    ] = None,
) -> None:
    """Print what there is, one per line, name first."""
    if backend and what != "toggles":
        raise UsageError("-b goes with `list toggles` only")
    print_rows(_list_toggles(backend) if backend else _LISTS[require("list", what, _LISTS)]())


def print_rows(rows: Rows) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _list_ops() -> Rows:
    load_op_packages()
    specs = [op.spec for op in (OPS | USERS_OPS).values()]
    return [(spec.name, spec.family, ",".join(spec.dtypes), str(spec.signature)) for spec in specs]


def _list_blocks() -> Rows:
    ops = load_shipped_blocks()
    return [(name, ",".join(op.spec.dtypes), SUMMARIES[name]) for name, op in ops.items()]


def _list_checks() -> Rows:
    return [(name, check.summary) for name, check in CHECKS.items()]


def _list_toggles(backends: Sequence[str] = ()) -> Rows:
    """List the backends' toggles, or by default all shipped ones, and then the user's own."""
    toggles = [] if backends else list(SHIPPED_TOGGLES.values())
    for source in backends:
        validate(source)
        with closing(BackendProcess(source)) as process:
            toggles += process.description.toggles.values()
    return [
        (
            toggle.name,
            ",".join(map(str, toggle.values)),
            f"may change {toggle.may_change}",
            "in a fresh process" if toggle.fresh else "",
        )
        for toggle in index_toggles([*toggles, *resolve_options({}, ["toggles"]).toggles]).values()
    ]


_LISTS: dict[str, Callable[[], Rows]] = {
    "ops": _list_ops,
    "blocks": _list_blocks,
    "backends": probe_backends,
    "checks": _list_checks,
    "toggles": _list_toggles,
}


@dataclass
class _ShownTensor:
    """Stands for a tensor in the repr of an argument."""

    buffer: Buffer

    def __repr__(self) -> str:
        b = self.buffer
        offset = f" offset {b.offset}" if b.offset else ""
        if b.entries:
            stored = f"{b.entries.storage}, {len(b.entries.indices[0])} stored"
            return f"<{b.base.dtype.name} {list(b.shape)} {stored}>"
        return f"<{b.base.dtype.name} {list(b.shape)} strides {list(b.strides)}{offset}>"


def format_call(case: Case, seed: int) -> str:
    """Format a case's call and, for a block, its graph as the case's setting optimises it."""
    tensors = {name: _ShownTensor(buffer) for name, buffer in make_inputs(case.bare, seed).items()}
    arguments = {k: v for k, v in substitute(case.arguments, tensors).items() if k != GRAPH}
    lines = [f"{case.op}(", *(f"    {k}={v!r}," for k, v in arguments.items()), ")"]
    if case.graph:
        lines.append(optimise(case.graph, Optimisations.from_variables(dict(case.setting))).text)
    return "\n".join(lines)
