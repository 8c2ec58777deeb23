"""`CupyBackend`, for kernels on CuPy's arrays. The rest is the shipped backend `cupy`: internal.

No shipped kernel uses an atomic, and the order of every sum follows from shapes, strides and
alignment alone, so results repeat bit for bit. Offsets have 64 bits, and kernels go on the current
stream. Each file in `cuda/` says how its kernels work.
"""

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
