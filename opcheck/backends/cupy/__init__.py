"""`CupyBackend`, for kernels on CuPy's arrays. The rest is the shipped backend `cupy`: internal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opcheck.backends.cupy.ndarrays import CupyBackend

__all__ = ["CupyBackend"]


def __getattr__(name: str) -> Any:
    """Import `CupyBackend` on demand: CuPy is slow to import, and our compiler does without."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.ndarrays"), name)
