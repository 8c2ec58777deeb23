"""A long call says on stderr what it is doing, also in the middle of a case."""

import io
import re
import threading

import pytest
import torch

import opcheck
from tests.support.tensors import normal


class _Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.is_terminal, self.shows_a_case = is_terminal, threading.Event()

    def isatty(self):
        return self.is_terminal

    def write(self, text):
        count = super().write(text)
        if "case 1 of" in text:
            self.shows_a_case.set()
        return count


@pytest.mark.parametrize("is_terminal", [False, True])
@pytest.mark.parametrize("way", ["check", "compare"])
def test_a_case_is_shown_while_it_runs(way, is_terminal, monkeypatch):
    for name in ("_QUIET_SECONDS", "_TERMINAL_SECONDS", "_LOG_SECONDS"):
        monkeypatch.setattr(f"opcheck.api.progress.{name}", 0.01)
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", stream := _Stream(is_terminal))
    threads, listed = threading.active_count(), []

    def kernel(x):
        assert not listed or stream.shows_a_case.wait(60)
        return x.exp()

    options = {"checks": "parity", "level": "quick", "where": lambda case: not listed.append(case)}
    if way == "check":
        opcheck.check("exp", kernel, dtypes="float16", **options)
    else:
        opcheck.compare(kernel, torch.exp, normal(3), **options)
    text = stream.getvalue()
    assert re.search(rf"opcheck\.{way} \[\d+:\d\d\] case 1 of \d+ in float\d\d: parity", text)
    assert ("\x1b" in text) == is_terminal
    assert threading.active_count() == threads


def test_a_short_call_is_quiet(monkeypatch, capsys):
    monkeypatch.setattr("opcheck.api.progress._QUIET_SECONDS", 3600)
    opcheck.compare(torch.exp, torch.exp, normal(3), level="quick")
    assert capsys.readouterr() == ("", "")
