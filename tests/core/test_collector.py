"""Pausing the garbage collector leaves it as it was, and working."""

import gc
import subprocess
import sys

import pytest

from opcheck.core.collector import GC_THRESHOLD, gc_slowed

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


@pytest.mark.parametrize(("own", "meanwhile"), [(700, GC_THRESHOLD), (0, 0), (10**6, 10**6)])
def test_the_callers_threshold_comes_back_even_if_two_uses_overlap(own, meanwhile, request):
    before = gc.get_threshold()
    request.addfinalizer(lambda: gc.set_threshold(*before))
    gc.set_threshold(own)
    first, second = gc_slowed(), gc_slowed()
    first.__enter__()
    second.__enter__()
    assert gc.get_threshold()[0] == meanwhile
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert gc.get_threshold() == (own, *before[1:])
