"""Tries a script by itself, and puts it and its data in place only if it shows the failure."""

import os
import signal
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from opcheck.backends.base import Backend
from opcheck.core.case import Case
from opcheck.core.errors import UsageError
from opcheck.core.result import Result
from opcheck.runner.handles import BackendHandle
from opcheck.runner.plan import Plan
from opcheck.runner.pool import Pool
from opcheck.runner.process import HUNG, NoAnswer, run_supervised
from opcheck.tools.faults import Fault, mask_numbers
from opcheck.tools.repro.planning import plan_attempts
from opcheck.tools.repro.rendering import render_drafts
from opcheck.tools.repro.spec import MARK, REPORT_INSTEAD, NoScript, ReproSpec

_MARK_IN_DATA = "written_by_opcheck"
# A script of one of these names would hide a module that it imports.
_MODULES = (*sys.stdlib_module_names, "torch", "numpy", "jax", "cupy", "ml_dtypes", "triton")
_START_SECONDS = 120
_EXCERPT = 600
_WITHOUT_OPCHECK = """
import os, runpy, sys

class Barrier:
    def find_spec(self, name, *_):
        if name.partition(".")[0] == "opcheck":
            raise ModuleNotFoundError("the script imports opcheck")

sys.meta_path.insert(0, Barrier())
sys.path.insert(0, os.path.dirname(sys.argv[1]))
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def require_writable(path: Path) -> None:
    """Refuse a bad name for a script, or one that would overwrite files that are not opcheck's."""
    if path.suffix != ".py":
        raise UsageError(f"--script takes a Python file's name, such as bug.py, not {str(path)!r}")
    if path.stem in _MODULES:
        raise UsageError(f"{path} would hide the module {path.stem}. Choose another name")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise UsageError(f"cannot write {path}. Choose a folder that exists and can be written")
    for file in (path, path.with_suffix(".npz")):
        if os.path.lexists(file) and not _is_ours(file):
            raise UsageError(f"{file} exists, and opcheck did not write it. Choose another name")


def write_script(path: Path, case: Case, failure: Result, handle: BackendHandle, plan: Plan) -> str:
    """Save a script that shows the failure, and return what it printed. Or raise NoScript."""
    assert isinstance(handle.runs_in, Pool)
    last_try = ""
    for attempt in plan_attempts(case, failure, handle, plan):
        render = partial(_render, attempt.spec, path.resolve().parent)
        try:
            drafts = handle.runs_in.primary.ask(render)
        except NoAnswer as error:
            raise NoScript(str(error)) from None
        if isinstance(drafts, str):
            raise NoScript(drafts)
        data: dict[str, Any] = {_MARK_IN_DATA: 1, **attempt.collect_data()}
        for draft in drafts:
            with _make_scratch_file(path) as script:
                script.write_text(draft, encoding="utf-8")
                np.savez_compressed(script.with_suffix(".npz"), **data)
                status, printed, errors = _run_alone(script, handle, plan)
                if evidence := _find_evidence(attempt.fault, status, printed, errors):
                    script.with_suffix(".npz").replace(path.with_suffix(".npz"))
                    script.replace(path)
                    return evidence
                last_try = f"it exited with {status}: {(printed + errors).strip()[-_EXCERPT:]}"
    needs = f"ordeal={case.ordeal}" if case.ordeal else "opcheck's earlier calls, or on chance"
    raise NoScript(
        f"a script was tried by itself and did not show it, so it may depend on {needs}. "
        f"{REPORT_INSTEAD}. When it was tried, {last_try}"
    )


def _render(spec: ReproSpec, folder: Path, backend: Backend) -> list[str] | str:
    """Return the drafts, or the reason why there are none. This runs in the backend's process."""
    try:
        return render_drafts(spec, folder, backend)
    except NoScript as refusal:
        return str(refusal)


def _is_ours(file: Path) -> bool:
    if not file.is_file():
        return False
    with suppress(OSError, zipfile.BadZipFile), file.open("rb") as stream:
        if file.suffix == ".py":
            return stream.read(len(MARK)) == MARK.encode()
        return f"{_MARK_IN_DATA}.npy" in zipfile.ZipFile(stream).namelist()
    return False


@contextmanager
def _make_scratch_file(path: Path) -> Iterator[Path]:
    """Name a temporary script beside the real one, so that the same relative paths hold."""
    script = path.resolve().with_name(f".opcheck-{os.getpid()}.py")
    try:
        yield script
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        script.unlink(missing_ok=True)
        script.with_suffix(".npz").unlink(missing_ok=True)


def _run_alone(script: Path, handle: BackendHandle, plan: Plan) -> tuple[int | None, str, str]:
    """Run a script without opcheck or inherited toggles. Return its status, stdout and stderr."""
    environment = {k: v for k, v in os.environ.items() if k not in handle.description.toggles}
    environment["OMP_WAIT_POLICY"] = "PASSIVE"
    command = [sys.executable, "-P", "-c", _WITHOUT_OPCHECK, str(script)]
    try:
        return run_supervised(command, environment, _START_SECONDS + plan.case_timeout)
    except NoAnswer:
        return None, "", "it did not end in time"


def _find_evidence(fault: Fault, status: int | None, printed: str, errors: str) -> str:
    """Return any text that shows that a script met this very fault, and did not just break."""
    if not status:
        return ""
    if fault.cause == HUNG:
        return "it hangs" if "Timeout (" in errors else ""
    if fault.symptom == "crash" and status < 0:
        death = f"the process died: {signal.strsignal(-status)}"
        return death if fault.cause.startswith("the process") else ""
    if fault.cause.startswith("the process exited"):
        return "" if "Traceback" in errors else f"it exits with {status}"
    if fault.cause:
        # A traceback names an error's module too, and a crash's cause has words before it.
        cause = fault.cause.removeprefix("the device was lost: ")
        cause = cause.removeprefix("it ran out of memory: ")
        return next((x for x in reversed(errors.splitlines()) if cause in mask_numbers(x)), "")
    lines = printed.splitlines()
    is_shown = any(line.startswith(f"{fault.tensor}: ") for line in lines)
    return printed.strip()[-_EXCERPT * 4 :] if is_shown else ""
