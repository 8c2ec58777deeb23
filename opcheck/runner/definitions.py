"""Loads the user's ops: from the files after `--define`, and from installed packages."""

import runpy
import sys
import traceback
from collections.abc import Iterable
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from opcheck.core.errors import UsageError
from opcheck.reference.definition import USERS_OPS


def load_definitions(paths: Iterable[str]) -> None:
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
    """Imports the modules in the group `opcheck.ops`. One that fails breaks no other."""
    errors = {}
    for point in entry_points(group="opcheck.ops"):
        try:
            point.load()
        except (Exception, SystemExit) as error:
            errors[point.name] = text = f"{type(error).__name__}: {error}"
            print(f"opcheck: the ops of {point.name} failed to load: {text}", file=sys.stderr)
    return errors
