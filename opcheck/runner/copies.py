"""Ends the copies that a kernel makes with `fork`, before they can answer for the original."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"


def guard_against_copies() -> Callable[[], None]:
    """Make each copy of this process exit when it returns into opcheck's code.

    A fork in C runs no Python hook. Call the returned function before each message, to end those.
    """
    original = os.getpid()
    os.register_at_fork(after_in_child=_exit_on_return)

    def exit_if_copy() -> None:
        if os.getpid() != original:
            os._exit(0)

    return exit_if_copy


def _exit_on_return() -> None:
    """Trace the frame that called the kernel. A copy that ran on would fork in each later run."""
    frame: FrameType | None = sys._getframe().f_back
    while frame and not frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    if frame:
        frame.f_trace = _exit
        sys.settrace(lambda *_: None)


def _exit(_: FrameType, event: str, raised: Any) -> NoReturn:
    """Exit with the status that Python would give, since the kernel may be waiting for it."""
    if event != "exception":
        os._exit(0)
    code = raised[1].code if isinstance(raised[1], SystemExit) else 1
    os._exit(code if isinstance(code, int) else int(code is not None))
