"""Shows on stderr what a long call is doing. A short call prints nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from threading import Event, Thread
from time import monotonic

from rich.console import Console
from rich.live import Live
from rich.text import Text

_QUIET_SECONDS = 4.0
# A terminal redraws one line. A log gets a new line each time, so it gets fewer.
_TERMINAL_SECONDS, _LOG_SECONDS = 0.25, 15.0


@dataclass
class _Status:
    title: str
    activity: str = "preparing"
    began: float = field(default_factory=monotonic)

    def format(self) -> str:
        minutes, seconds = divmod(int(monotonic() - self.began), 60)
        return f"{self.title} [{minutes}:{seconds:02}] {self.activity}"


_current: ContextVar[_Status | None] = ContextVar("progress", default=None)


@contextmanager
def show_progress(title: str) -> Iterator[None]:
    """Show what `report_progress` was last told. A thread prints it, so one long case shows too."""
    status, ended = _Status(title), Event()
    printer = Thread(target=_print_until, args=(ended, status), daemon=True)
    printer.start()
    token = _current.set(status)
    try:
        yield
    finally:
        _current.reset(token)
        ended.set()
        printer.join()


def report_progress(activity: str) -> None:
    """Say what the call does from now on, and how far it is."""
    if status := _current.get():
        status.activity = activity


def _print_until(ended: Event, status: _Status) -> None:
    if ended.wait(_QUIET_SECONDS):
        return
    console = Console(stderr=True)
    if not console.is_interactive:
        while not ended.is_set():
            console.out(status.format(), highlight=False)
            ended.wait(_LOG_SECONDS)
        return
    # Redirecting would swap `sys.stdout` under the caller's thread.
    with Live(
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as line:
        while not ended.is_set():
            line.update(Text(status.format(), no_wrap=True, overflow="ellipsis"), refresh=True)
            ended.wait(_TERMINAL_SECONDS)
