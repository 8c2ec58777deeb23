"""Commands that run in the background, and the processes below them. Linux only."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

DEADLINE = 120


def wait_until(condition):
    end = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < end, "the deadline has passed"
        time.sleep(0.05)


def parent_of(pid):
    """None if the process has ended."""
    with suppress(OSError):
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
        return None if state == "Z" else int(parent)
    return None


def descendants_of(pid):
    parents = {int(name): parent_of(name) for name in os.listdir("/proc") if name.isdigit()}
    found = [pid]
    for each in found:
        found += [child for child, parent in parents.items() if parent == each]
    return found[1:]


def assert_all_end(pids):
    assert pids
    try:
        wait_until(lambda: all(parent_of(pid) is None for pid in pids))
    finally:
        for pid in pids:
            if parent_of(pid) is not None:
                os.kill(pid, signal.SIGKILL)


@contextmanager
def background(folder, module, *arguments):
    """Runs `python -m MODULE ...` in a process group of its own, with its output in `log`."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", module, *map(str, arguments)],
            cwd=folder,
            env=inherited | {"CUDA_VISIBLE_DEVICES": ""},
            stdout=log,
            stderr=log,
            process_group=0,
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()
