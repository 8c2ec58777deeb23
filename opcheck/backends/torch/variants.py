"""One of several kernels that PyTorch has for an op, and the settings that select it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from opcheck.backends.base import Kernel


@dataclass(frozen=True)
class Variant:
    """A kernel with the flags that select it.

    settings: holds those flags. The backend holds them over the backward pass too.
    no_large: why the kernel cannot take large cases, if it cannot.
    """

    function: Kernel
    settings: Callable[[], AbstractContextManager[Any]] = nullcontext
    no_large: str | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.settings():
            return self.function(*args, **kwargs)


@contextmanager
def override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute for a while. PyTorch's own `flags()` raises once `fp32_precision` is set."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
