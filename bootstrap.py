"""Sets up .venv for the Makefile, with the PyTorch and the CuPy that this machine's GPU needs.

With --suffix, it only prints what the Makefile adds to `.venv/ready` for this kind of machine.
"""

import re
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("opcheck needs Python 3.11 or newer. Name one, as in: make run PYTHON=python3.12")

from opcheck.core.installation import Choice, choose_packages

VENV, CONSTRAINTS = Path(".venv"), Path("constraints.txt")
# Every set-up writes it, since any will do where there is no GPU. It names the build of PyTorch.
STAMP = VENV / "ready"
_GPU_PACKAGES = re.compile(r"torch$|(pytorch.)?triton|cupy|nvidia[-_]|cuda[-_]")


def format_suffix(choice: Choice) -> str:
    return "".join(f"-{word}" for word in (choice.extra, choice.build) if word)


def set_up(choice: Choice) -> None:
    """Raises CalledProcessError if a step fails, which then has printed why."""
    subprocess.run([sys.executable, "-m", "venv", str(VENV)], check=True)
    build = " ".join(filter(None, (choice.torch, choice.build)))
    if STAMP.exists() and STAMP.read_text() != build:
        _remove_gpu_packages()
    lines = CONSTRAINTS.read_text()
    if choice.torch:
        lines = re.sub(r"(?m)^torch==.*", f"torch=={choice.torch}", lines)
    (constraints := VENV / CONSTRAINTS.name).write_text(lines)
    install = ["install", "--quiet", "--no-compile", "-c", str(constraints)]
    if choice.index:
        _run_pip(*install, "--index-url", choice.index, "torch")
    _run_pip(*install, "-e", f".[dev,{choice.extra or 'nvrtc'}]")
    _compile_packages()
    STAMP.write_text(build)
    Path(f"{STAMP}{format_suffix(choice)}").touch()


def _compile_packages() -> None:
    """pip would use one core, and compile the packages' own tests too."""
    command = [str(VENV / "bin" / "python"), "-m", "compileall", "-qq", "-j0", "-x", "/tests/"]
    # It fails on the few files that are for another version of Python, which pip skips too.
    subprocess.run([*command, str(VENV / "lib")], check=False)


def _remove_gpu_packages() -> None:
    """Builds for two kinds of GPU or driver overwrite each other's files, so none may be left."""
    folders = [str(folder) for folder in VENV.glob("lib/python*/site-packages")]
    names = sorted(filter(_GPU_PACKAGES.match, (d.name for d in distributions(path=folders))))
    for stamp in list(VENV.glob(f"{STAMP.name}*")):
        stamp.unlink()
    if names:
        print(f"opcheck: replacing the torch in {VENV} with one for this machine", flush=True)
        _run_pip("uninstall", "--quiet", "--yes", *names)


def _run_pip(*arguments: str) -> None:
    subprocess.run([str(VENV / "bin" / "python"), "-m", "pip", *arguments], check=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["--suffix"]:
        print(format_suffix(choose_packages()))
    else:
        try:
            set_up(choose_packages())
        except subprocess.CalledProcessError as error:
            sys.exit(error.returncode)
