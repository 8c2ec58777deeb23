"""NVIDIA's compute-sanitizer: how a backend is run under it, and what it reported."""

import os
import re
import shutil
from pathlib import Path

from opcheck.backends.base import POOL_VARIABLE
from opcheck.backends.driver import SANITIZER_VARIABLE
from opcheck.core.errors import UsageError

TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
# The default timeout is this many times as long under the sanitizer.
SLOWDOWN = 5
_PROGRAM = "compute-sanitizer"
_LINE = re.compile(r"^={9} ?(.*)$", re.MULTILINE)
_CHATTER = ("COMPUTE-SANITIZER", "ERROR SUMMARY", "RACECHECK SUMMARY", "Saved host", "Host Frame")
_SHOWN_LINES = 8
ENVIRONMENT = {
    SANITIZER_VARIABLE: "1",
    # With a caching allocator, a tensor is part of a larger block, in which every access is legal.
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
    "XLA_PYTHON_CLIENT_ALLOCATOR": "platform",
    POOL_VARIABLE: "0",
}


def make_command(tool: str) -> list[str]:
    """Return the words that go before a program's command, to run it under the tool."""
    homes = filter(None, (os.environ.get("CUDA_HOME"), "/usr/local/cuda"))
    folders = [os.environ.get("PATH", ""), *(str(Path(home) / "bin") for home in homes)]
    program = shutil.which(_PROGRAM, path=os.pathsep.join(folders))
    if program is None:
        raise UsageError(
            f"--sanitize needs {_PROGRAM}, from the CUDA toolkit. "
            "Put it on the PATH, or set CUDA_HOME"
        )
    options = ["--report-api-errors", "no", "--destroy-on-device-error", "kernel"]
    # With a launch timeout, a backend that is slow to import would run unwatched.
    return [program, "--tool", tool, "--print-limit", "0", "--launch-timeout", "0", *options]


def extract_alarms(output: str) -> str:
    """Return the first report in a process's output. One bad launch gives one for each thread."""
    lines = (line.rstrip() for line in _LINE.findall(output))
    text = "\n".join(line for line in lines if not line.strip().startswith(_CHATTER))
    first, *more = re.split(r"\n\n+", text.strip())
    rest = [f"and {len(more):,} more reports"] if more else []
    return "\n".join(first.splitlines()[:_SHOWN_LINES] + rest)
