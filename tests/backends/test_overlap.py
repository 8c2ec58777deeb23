"""Calls that share one wait still get their own verdicts."""

from contextlib import closing

import pytest

from opcheck.runner.process import BackendProcess

# `sin` loses the device, which shows only at the next wait or as an error in `cos`.
BACKEND = """
import os, numpy as np
from opcheck.backends import Backend
from opcheck.backends.overlap import Overlapping
from opcheck.core.call import Outcome, ExecutionError

class Queue(Backend, Overlapping):
    name, lost, launched, waits = "queue", False, 0, 0
    def execute(self, call):
        outcome = self.launch(call)
        return Outcome(error=lost) if (lost := self.settle()) else outcome
    def launch(self, call):
        self.lost |= call.op.name == "sin"
        self.launched += 1
        if call.op.name == "tan" or (call.op.name == "exp" and self.launched > 1):
            os.abort()
        error = ExecutionError("exception", "no") if call.op.name == "cos" else None
        return Outcome(error=error, toggle_states={"waits": self.waits})
    def mark(self):
        return np.array([not self.lost])
    def settle(self):
        self.launched, self.waits = 0, self.waits + 1
        return ExecutionError("crash", "lost") if self.lost else None
"""


@pytest.fixture
def outcomes_of(tmp_path, call_of):
    (tmp_path / "queued.py").write_text(BACKEND)
    with closing(BackendProcess(f"{tmp_path / 'queued.py'}:Queue")) as process:
        yield lambda ops: process.submit([call_of(op) for op in ops.split()])()


def error_kinds(outcomes):
    return [outcome.error and outcome.error.kind for outcome in outcomes]


def test_they_wait_once_and_after_each_error(outcomes_of):
    outcomes = outcomes_of("abs abs cos abs abs")
    assert error_kinds(outcomes) == [None, None, "exception", None, None]
    assert [outcome.toggle_states["waits"] for outcome in outcomes] == [0, 0, 0, 1, 1]


@pytest.mark.parametrize("ops", ["abs sin", "abs sin abs abs", "abs sin cos abs", "abs tan abs"])
def test_a_crash_is_put_down_to_its_own_call(outcomes_of, ops):
    assert error_kinds(outcomes_of(ops)) == [None, "crash"]
    assert error_kinds(outcomes_of("abs abs")) == [None, None]


def test_a_crash_that_does_not_come_again_is_still_reported(outcomes_of):
    outcomes = outcomes_of("abs exp abs")
    assert error_kinds(outcomes) == [None, None, "crash"]
    assert "in one of the 3 calls" in outcomes[-1].error.message
