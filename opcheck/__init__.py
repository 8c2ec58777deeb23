"""Check operators against a float64 reference, with derived error budgets."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from opcheck.errors import CheckFailed, UsageError

if TYPE_CHECKING:
    from opcheck.api import check
    from opcheck.precision import Precision
    from opcheck.toggles import Toggle

__all__ = ["CheckFailed", "Precision", "Toggle", "UsageError", "check"]

# Every pytest run on the machine imports this package, so even NumPy waits until it is needed.
_LAZY = {"check": "opcheck.api", "Precision": "opcheck.precision", "Toggle": "opcheck.toggles"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'opcheck' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
