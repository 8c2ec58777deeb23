"""Tries a script by itself, and puts it and its data in place only if it shows the failure."""

import os
import signal
import subprocess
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
from opcheck.core.result import Finding, Result
from opcheck.runner.handles import BackendHandle
from opcheck.runner.plan import Plan
from opcheck.runner.pool import Pool
from opcheck.runner.process import HUNG
from opcheck.runner.supervisor import run_supervised
from opcheck.tools.faults import Fault
from opcheck.tools.repro.planning import staged
from opcheck.tools.repro.rendering import Draft, drafts
from opcheck.tools.repro.spec import MARK, NoScript, Scene

_MARK_IN_DATA = "written_by_opcheck"
_IMPORTED = (*sys.stdlib_module_names, "torch", "numpy", "jax", "cupy", "ml_dtypes", "triton")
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


def require_free(path: Path) -> None:
    """Only what an earlier `--script` wrote may be overwritten."""
    if path.suffix != ".py":
        raise UsageError(f"--script takes a Python file's name, such as bug.py, not {str(path)!r}")
    if path.stem in _IMPORTED:
        raise UsageError(f"{path} would hide the module {path.stem}. Choose another name")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise UsageError(f"cannot write {path}. Choose a folder that exists and can be written")
    for file in (path, path.with_suffix(".npz")):
        if os.path.lexists(file) and not _is_ours(file):
            raise UsageError(f"{file} exists, and opcheck did not write it. Choose another name")


def write_script(path: Path, case: Case, failure: Result, handle: BackendHandle, plan: Plan) -> str:
    """Gives what the script printed. Raises NoScript if none shows the failure."""
    assert isinstance(handle.runs_in, Pool)
    folder, output = path.resolve().parent, ""
    for stage in staged(case, failure, handle, plan):
        answer = handle.runs_in.primary.ask(partial(_drafts_or_refusal, stage.scene, folder))
        if isinstance(answer, str):
            raise NoScript(answer)
        for draft in answer:
            with _scratch(path) as script:
                script.write_text(draft.text, encoding="utf-8")
                data: dict[str, Any] = stage.data(draft.has_strides) | {_MARK_IN_DATA: np.array(1)}
                np.savez_compressed(script.with_suffix(".npz"), **data)
                status, printed, errors = _run(script, handle, plan)
                output = _evidence(stage.fault, status, printed, errors)
                if output:
                    script.with_suffix(".npz").replace(path.with_suffix(".npz"))
                    script.replace(path)
                    return output
                output = f"it exited with {status}: {(printed + errors).strip()[-_EXCERPT:]}"
    needs = "ordeal=" + case.ordeal if case.ordeal else "opcheck's earlier calls, or on chance"
    raise NoScript(
        f"a script was tried by itself and did not show it, so it may depend on {needs}. Report "
        f"the rerun command instead. When it was tried, {output}"
    )


def _drafts_or_refusal(scene: Scene, folder: Path, backend: Backend) -> list[Draft] | str:
    try:
        return drafts(scene, folder, backend)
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
def _scratch(path: Path) -> Iterator[Path]:
    """Beside the script, so that the same relative paths hold."""
    script = path.resolve().with_name(f".opcheck-{os.getpid()}.py")
    try:
        yield script
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        script.unlink(missing_ok=True)
        script.with_suffix(".npz").unlink(missing_ok=True)


def _run(script: Path, handle: BackendHandle, plan: Plan) -> tuple[int | None, str, str]:
    """With no toggle but those that it sets itself."""
    environment = {k: v for k, v in os.environ.items() if k not in handle.description.toggles}
    environment["OMP_WAIT_POLICY"] = "PASSIVE"
    with run_supervised(
        [sys.executable, "-P", "-c", _WITHOUT_OPCHECK, str(script)],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as process:
        try:
            printed, errors = process.communicate(timeout=_START_SECONDS + plan.case_timeout)
        except subprocess.TimeoutExpired:
            return None, "", "it did not end in time"
    return process.returncode, printed, errors


def _evidence(fault: Fault, status: int | None, printed: str, errors: str) -> str:
    """What shows that the script met this very fault, and did not just break. Empty if nothing."""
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
        cause = fault.cause.removeprefix("the device was lost: ").removeprefix(
            "it ran out of memory: "
        )
        lines = errors.splitlines()
        return next(
            (
                x
                for x in reversed(lines)
                if cause in Fault.from_finding(Finding("", "crash", x)).cause
            ),
            "",
        )
    lines = printed.splitlines()
    is_shown = any(line.startswith(f"{fault.tensor}: ") for line in lines)
    return printed.strip()[-_EXCERPT * 4 :] if is_shown else ""
