"""Derives a command's flags from the declarations in `core.options`."""

from collections.abc import Callable, Collection
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from opcheck.core.options import DECLARATIONS
from opcheck.runner.settings import resolve_options

Command = Callable[..., None]
Names = list[str] | None
BaselineFile = Annotated[
    Path | None,
    Option("--baseline", metavar="RESULTS", help="Fail only on what is worse than in these."),
]


def with_options(*names: str, settings: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command the flags of these options. It receives them as one argument, `options`.

    settings: the options that it takes from pyproject.toml where no flag is given.
    """

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**arguments: Any) -> None:
            flags = {name: arguments.pop(name) for name in names}
            command(options=resolve_options(flags, settings), **arguments)

        own = [p for p in signature(command).parameters.values() if p.name != "options"]
        flags = [_make_parameter(name, name in settings) for name in names]
        run.__signature__ = Signature([*own, *flags])  # type: ignore[attr-defined]
        return run

    return decorate


def _make_parameter(name: str, has_setting: bool) -> Parameter:
    """Make the parameter from which typer builds an option's flag. None means it was not given."""
    option = DECLARATIONS[name]
    flag, kind = option.flag, Names if option.is_repeatable else option.flag_type | None
    negation = f"/--no-{flag.name}" if has_setting and option.flag_type is bool else ""
    spellings = filter(None, [f"--{flag.name}{negation}", flag.short])
    annotation = Annotated[kind, Option(*spellings, metavar=flag.metavar, help=option.help)]  # type: ignore[valid-type]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
