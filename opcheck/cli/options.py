"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

Names = list[str] | None
Seed = Annotated[int, Option(metavar="N", help="Seeds the data. The cases stay the same.")]
Strict = Annotated[bool, Option("--strict", help="`imprecise` results fail too.")]
Known = Annotated[
    Names, Option(metavar="FILE", help="Known issues. Repeatable. Default: opcheck-known.toml.")
]
Blocks = Annotated[
    Names,
    Option(metavar="FILE", help="Your blocks: file.py, file.py:name or file.json. Repeatable."),
]
Toggles = Annotated[
    Names,
    Option("--toggle", metavar="NAME=A,B", help="A further toggle and its values. Repeatable."),
]
Timeout = Annotated[
    float | None, Option(metavar="SECONDS", help="The most that one case may take. Default: 120.")
]
Sanitize = Annotated[bool, Option("--sanitize", help="Run the backends under compute-sanitizer.")]
Sanitizer = Annotated[
    str | None,
    Option(metavar="TOOL", help="The same with memcheck, racecheck, initcheck or synccheck."),
]
Definitions = Annotated[
    Names, Option("--define", metavar="FILE", help="A file with ops of your own. Repeatable.")
]
Finds = Annotated[
    Path | None, Option(metavar="FILE", help="The saved finds. Default: opcheck-finds.toml.")
]
Workers = Annotated[str, Option("--workers", "-n", metavar="N", help="Parallel workers, or auto.")]
Ops = Annotated[Names, Option(metavar="GLOB", help="Only these ops. Repeatable.")]
Dtypes = Annotated[Names, Option(metavar="NAME", help="Only these dtypes. Repeatable.")]
_BACKEND_HELP = "A name or file.py:Class. Repeatable. Default: those for a GPU, or else torch-cpu."
Backends = Annotated[Names, Option("--backend", "-b", metavar="NAME", help=_BACKEND_HELP)]
Out = Annotated[
    Path | None, Option(metavar="DIR", help="For results and the report. Default: reports.")
]
BaselineFile = Annotated[
    Path | None,
    Option("--baseline", metavar="RESULTS", help="Fail only on what is worse than in these."),
]
