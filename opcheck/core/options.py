"""The options of a run, each declared once.

The command's flags, pytest's `--opcheck-*` flags and the keys of `[tool.opcheck]` are derived from
`Options`. Every pytest run on the machine imports this module, so it needs no third-party library.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Annotated, Any, get_args, get_origin

from opcheck.core.errors import UsageError
from opcheck.core.toggles import Toggle

MAX_TIMEOUT = 24 * 60 * 60


@dataclass(frozen=True)
class Flag:
    """How users give an option.

    name: what follows `--`, or `--opcheck-` under pytest.
    is_path: as a setting, it is relative to the folder of pyproject.toml.
    """

    name: str
    metavar: str | None
    help: str
    _: KW_ONLY
    short: str | None = None
    is_path: bool = False
    in_settings: bool = True
    in_pytest: bool = True


@dataclass(frozen=True, kw_only=True)
class Options:
    """What a run is asked for. A field's name is its key in `[tool.opcheck]`."""

    backends: Annotated[
        Sequence[str],
        Flag(
            "backend",
            "NAME",
            "A name or file.py:Class. Default: those for a GPU, or else torch-cpu.",
            short="-b",
        ),
    ] = ()
    ops: Annotated[Sequence[str], Flag("op", "GLOB", "Only these ops.")] = ()
    blocks: Annotated[
        Sequence[str],
        Flag("block", "FILE", "Your blocks: file.py, file.py:name or file.json.", is_path=True),
    ] = ()
    define: Annotated[
        Sequence[str], Flag("define", "FILE", "A file with ops of your own.", is_path=True)
    ] = ()
    dtypes: Annotated[Sequence[str], Flag("dtype", "NAME", "Only these dtypes.")] = ()
    checks: Annotated[Sequence[str], Flag("check", "NAME", "Only these checks.")] = ()
    workers: Annotated[
        int | str,
        Flag("workers", "N", "Parallel workers. Default: auto.", short="-n", in_pytest=False),
    ] = "auto"
    level: Annotated[str, Flag("level", "NAME", "quick (the default), standard or full.")] = "quick"
    sample: Annotated[
        int | None, Flag("sample", "N", "At most N cases of each check, op and dtype.")
    ] = None
    seed: Annotated[int, Flag("seed", "N", "Seeds the data and any search. Default: 0.")] = 0
    strict: Annotated[bool, Flag("strict", None, "`imprecise` results fail too.")] = False
    known: Annotated[
        Sequence[str],
        Flag("known", "FILE", "Known issues. Default: opcheck-known.toml.", is_path=True),
    ] = ()
    finds: Annotated[
        str | None, Flag("finds", "FILE", "Saved finds. Default: opcheck-finds.toml.", is_path=True)
    ] = None
    toggles: Annotated[
        Sequence[Toggle], Flag("toggle", "NAME=A,B", "A toggle of your own, and its values.")
    ] = ()
    timeout: Annotated[
        float | None, Flag("timeout", "SECONDS", "The most that one case may take. Default: 120.")
    ] = None
    sanitize: Annotated[
        bool, Flag("sanitize", None, "Run the backends under compute-sanitizer.", in_settings=False)
    ] = False
    sanitizer: Annotated[
        str | None,
        Flag(
            "sanitizer",
            "TOOL",
            "The same with memcheck, racecheck, initcheck or synccheck.",
            in_settings=False,
        ),
    ] = None
    shard: Annotated[
        str | None,
        Flag("shard", "I/N", "Only this machine's part of the plan, as in 2/4.", in_settings=False),
    ] = None
    out: Annotated[
        str, Flag("out", "DIR", "For results and the report. Default: reports.", is_path=True)
    ] = "reports"

    def __post_init__(self) -> None:
        if type(self.seed) is not int or self.seed < 0:
            raise UsageError(f"the seed must be a whole number from 0 up, not {self.seed!r}")
        if self.timeout is not None and not 0 < self.timeout <= MAX_TIMEOUT:
            raise UsageError(f"the timeout must be over 0 and at most {MAX_TIMEOUT:,} seconds")
        if self.sample is not None and self.sample < 1:
            raise UsageError(f"a sample must hold at least 1 case, not {self.sample}")


@dataclass(frozen=True)
class Declaration:
    """One field of `Options`, as the parsers of flags and settings see it."""

    annotation: Any
    flag: Flag

    @property
    def is_repeatable(self) -> bool:
        return get_origin(self.annotation) is Sequence

    @property
    def flag_type(self) -> type:
        """The type that one occurrence of the flag is parsed as."""
        members = {self.annotation, *get_args(self.annotation)}
        return next((kind for kind in (str, bool, int, float) if kind in members), str)

    @property
    def help(self) -> str:
        return f"{self.flag.help} Repeatable." if self.is_repeatable else self.flag.help


DECLARATIONS = {field.name: Declaration(*get_args(field.type)) for field in fields(Options)}
