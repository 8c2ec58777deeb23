"""Runs a kernel in a process that leaves nothing behind, however its parent ends.

The supervisor is a process of its own, so a kernel that hangs with the GIL cannot hold it up.
"""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_POLL_SECONDS = 0.2
_PR_SET_CHILD_SUBREAPER = 36


def fork_and_supervise(parent: int, on_start: Callable[[int], object]) -> int | None:
    """Fork. Return None in the fork, and here its exit status, once its descendants are dead too.

    The fork is killed on SIGTERM, or when this process is no longer the child of `parent`.
    `on_start` is given the fork's id.
    """
    fork, is_terminated = None, False

    def kill_if_unwanted(number: int, _: object) -> None:
        nonlocal is_terminated
        is_terminated |= number == signal.SIGTERM
        if fork and (is_terminated or os.getppid() != parent):
            kill_group(fork)

    if sys.platform == "linux":  # descendants that leave the group then become our children
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    signal.signal(signal.SIGTERM, kill_if_unwanted)
    if not (fork := os.fork()):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        os.setpgid(0, 0)
        return None
    signal.signal(signal.SIGALRM, kill_if_unwanted)
    signal.setitimer(signal.ITIMER_REAL, _POLL_SECONDS, _POLL_SECONDS)
    with suppress(ConnectionError):
        on_start(fork)
    while (ended := os.wait())[0] != fork:
        pass
    signal.setitimer(signal.ITIMER_REAL, 0)
    kill_group(fork)
    _kill_adopted_children()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return os.waitstatus_to_exitcode(ended[1])


def kill_group(leader: int) -> None:
    """Kill a process and its group, which it may not have founded yet."""
    for kill in (os.kill, os.killpg):
        with suppress(ProcessLookupError, PermissionError):
            kill(leader, signal.SIGKILL)


def exit_with_parent(parent: int) -> None:
    """Make this process exit soon after `parent` does. For workers, which run no kernel."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _kill_adopted_children() -> None:
    """Kill this process's children, and then theirs, which it adopts."""
    with suppress(ChildProcessError, PermissionError):
        os.waitpid(-1, os.WNOHANG)  # usually there is none, and this raises
        while children := _find_children():
            for child in children:
                os.kill(child, signal.SIGKILL)
            for child in children:
                os.waitpid(child, 0)


def _find_children() -> list[int]:
    children = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            # The state and the parent's id follow the command's name, which is in parentheses.
            if int((process / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(process.name))
    return children
