"""A backend's processes: its primary one, and a few that were started under some setting."""

from functools import partial

from opcheck.core.case import Setting
from opcheck.runner.cards import is_crowded
from opcheck.runner.process import BackendProcess

# Enough for a failing setting, a pair of its toggles, and each of those alone.
_MAX_SECONDARY = 4


class Pool:
    """Starts secondary processes on demand, and closes the least recently used to make room."""

    def __init__(self, source: str, echo: bool = False, tool: str | None = None) -> None:
        self._start = partial(BackendProcess, source, echo=echo, tool=tool)
        self.primary = self._start()
        self._secondary: dict[Setting, BackendProcess] = {}

    def get_secondary(self, setting: Setting) -> BackendProcess:
        """Return the process for a setting. The empty setting gives a twin of the primary one."""
        process = self._secondary.pop(setting, None)
        if process is None and self._secondary and self._is_full():
            self._secondary.pop(next(iter(self._secondary))).close()
        self._secondary[setting] = process or self._start(setting)
        return self._secondary[setting]

    def renew(self) -> None:
        for process in (self.primary, *self._secondary.values()):
            process.renew()

    def close_secondary(self) -> None:
        while self._secondary:
            self._secondary.popitem()[1].close()

    def close(self) -> None:
        self.close_secondary()
        self.primary.close()

    def _is_full(self) -> bool:
        # The number of workers allows for one secondary process. More need a card with room.
        return len(self._secondary) == _MAX_SECONDARY or is_crowded(self.primary)
