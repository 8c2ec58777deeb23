"""The size limit on each tensor that a user's reference makes, since noise samples multiply it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from opcheck.cases.space import MAX_ELEMENTS
from opcheck.core.errors import UsageError

# This admits 1,025 squared. Larger sizes of such an op would take minutes.
_WHEN_GROWN = MAX_ELEMENTS // 2
_limit = ContextVar("limit", default=MAX_ELEMENTS)


def check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > _limit.get():
        raise UsageError(
            f"the reference makes a tensor of shape {list(shape)}, over the limit of "
            f"{_limit.get():,} elements. Use smaller sizes"
        )


@contextmanager
def limit_sizes(has_grown: bool) -> Iterator[None]:
    """Tighten the limit if some size has grown beyond the one that the user chose."""
    token = _limit.set(_WHEN_GROWN if has_grown else MAX_ELEMENTS)
    try:
        yield
    finally:
        _limit.reset(token)
