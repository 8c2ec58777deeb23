"""Pauses or slows Python's garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Python's own threshold is so low that collections take a sixth of a check.
GC_THRESHOLD = 50_000


@contextmanager
def gc_slowed() -> Iterator[None]:
    """Collect rarely for a while. The reference makes many objects, and no cycles among them."""
    before = gc.get_threshold()
    # Zero means never. In a nested use, or in a second thread, there is nothing to restore.
    if not 0 < before[0] < GC_THRESHOLD:
        yield
        return
    gc.set_threshold(GC_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextmanager
def gc_disabled() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def gc_frozen() -> Iterator[None]:
    """Disable the collector, and on exit exempt all live objects from later collections."""
    with gc_disabled():
        try:
            yield
        finally:
            gc.freeze()
