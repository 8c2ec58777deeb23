"""Pausing the garbage collector leaves it as it was, and working."""

import subprocess
import sys

import pytest

# In a process of its own, since what is frozen is never collected.
PROGRAM = """
import contextlib, gc, weakref
from opcheck.core.collector import gc_frozen
class Cycle:
    def __init__(self): self.me = self
{before}
with contextlib.suppress(ZeroDivisionError), gc_frozen():
    inside, old = gc.isenabled(), weakref.ref(Cycle())
    1 / 0
new = weakref.ref(Cycle())
gc.collect()
print(inside, gc.isenabled(), old() is None, new() is None)
"""


@pytest.mark.parametrize(("before", "enabled"), [("gc.enable()", True), ("gc.disable()", False)])
def test_only_what_came_before_the_end_lasts(before, enabled):
    said = subprocess.check_output([sys.executable, "-c", PROGRAM.format(before=before)], text=True)
    assert said.split() == ["False", str(enabled), "False", "True"]
