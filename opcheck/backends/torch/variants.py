"""One of several kernels that PyTorch has for an op, and the settings that select it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from opcheck.backends.base import Kernel


@dataclass(frozen=True)
class Variant:
    """settings: the backend holds them over the backward pass too.

    no_large: why large cases are beyond it, if they are.
    """

    function: Kernel
    settings: Callable[[], AbstractContextManager[Any]] = nullcontext
    no_large: str | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.settings():
            return self.function(*args, **kwargs)


@contextmanager
def override_attribute(owner: object, flag: str, value: bool) -> Iterator[None]:
    """PyTorch's own `flags()` raises once `fp32_precision` has been set."""
    before = getattr(owner, flag)
    setattr(owner, flag, value)
    try:
        yield
    finally:
        setattr(owner, flag, before)
