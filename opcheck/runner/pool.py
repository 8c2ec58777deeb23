"""A backend's processes: its usual one, and a few that were started under some setting."""

from collections.abc import Callable
from functools import partial

from opcheck.core.case import Setting
from opcheck.runner.cards import is_crowded
from opcheck.runner.process import BackendProcess

# Enough for a failing setting, a pair of its toggles, and each of those alone.
_MOST_ALIVE = 4


class Pool:
    def __init__(self, source: str, echo: bool = False, tool: str | None = None) -> None:
        self._start: Callable[..., BackendProcess] = partial(
            BackendProcess, source, echo=echo, tool=tool
        )
        self.primary = self._start()
        self._others: dict[Setting, BackendProcess] = {}

    def other(self, setting: Setting) -> BackendProcess:
        """With an empty setting, a second process that is like the usual one."""
        process = self._others.pop(setting, None)
        if process is None and self._others and self._is_full():
            self._others.pop(next(iter(self._others))).close()
        self._others[setting] = process or self._start(setting)
        return self._others[setting]

    def renew(self) -> None:
        for process in (self.primary, *self._others.values()):
            process.renew()

    def close_others(self) -> None:
        while self._others:
            self._others.popitem()[1].close()

    def close(self) -> None:
        self.close_others()
        self.primary.close()

    def _is_full(self) -> bool:
        """The number of workers allows for one further process. More need a card with room."""
        return len(self._others) == _MOST_ALIVE or is_crowded(self.primary)
