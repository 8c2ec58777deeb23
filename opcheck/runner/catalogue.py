"""The ops that have a name: the shipped ones, installed packages' and those of `--define`."""

import runpy
import sys
import traceback
from collections.abc import Iterable
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from opcheck.core.errors import UsageError
from opcheck.reference.definition import USERS_OPS, Op
from opcheck.reference.frontends.blocks import load_shipped_blocks
from opcheck.reference.ops import OPS


def load_catalogue() -> dict[str, Op]:
    """Return the shipped ops, the user's that are loaded so far, and the shipped blocks."""
    return OPS | USERS_OPS | load_shipped_blocks()


def load_definitions(paths: Iterable[str]) -> None:
    """Register the ops of installed packages, and then those that these files define."""
    load_op_packages()
    for path in dict.fromkeys(paths):
        if not (path.endswith(".py") and Path(path).is_file()):
            raise UsageError(f"{path!r} is not a Python file. Give one that uses @opcheck.op")
        before = dict(USERS_OPS)
        sys.path.insert(0, str(Path(path).resolve().parent))  # as for a script
        try:
            runpy.run_path(path)
        except UsageError:
            raise
        except Exception:
            raise UsageError(f"{path} failed:\n{traceback.format_exc(-2)}") from None
        if before == USERS_OPS:
            raise UsageError(f"{path} defines no op. Put @opcheck.op(...) on a function")


@cache
def load_op_packages() -> dict[str, str]:
    """Import the entry points of the group `opcheck.ops`. Return the errors of those that fail."""
    errors = {}
    for point in entry_points(group="opcheck.ops"):
        try:
            point.load()
        except (Exception, SystemExit) as error:
            errors[point.name] = text = f"{type(error).__name__}: {error}"
            print(f"opcheck: the ops of {point.name} failed to load: {text}", file=sys.stderr)
    return errors
