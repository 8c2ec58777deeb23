"""The limit on each tensor that a user's reference makes, of which replays keep many copies."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from opcheck.cases.space import MAX_ELEMENTS
from opcheck.core.errors import UsageError

# It admits 1,025 squared. The longer rungs of such an op would take minutes.
_WHEN_VARIED = MAX_ELEMENTS // 2
_limit = ContextVar("limit", default=MAX_ELEMENTS)


def check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > _limit.get():
        raise UsageError(
            f"the reference makes a tensor of shape {list(shape)}, over the limit of "
            f"{_limit.get():,} elements. Use smaller sizes"
        )


@contextmanager
def limit_sizes(has_grown: bool) -> Iterator[None]:
    """has_grown: some size is above the one that the user chose."""
    token = _limit.set(_WHEN_VARIED if has_grown else MAX_ELEMENTS)
    try:
        yield
    finally:
        _limit.reset(token)
