"""Kernels that are right, by other algorithms than the reference's. None may ever fail.

Each module has a table SOUND: by name, the op and the kernel.
"""

from collections.abc import Sequence
from importlib import import_module
from pkgutil import iter_modules

from benchmarks.kernels.parts import Kernel

# The modules of the 30 algorithms that were written last, and scored before any change for them.
NEWEST = (
    "chances",
    "clustered_norms",
    "intrinsics",
    "merged_attention",
    "networks",
    "tensor_cores",
)


def sound_kernels(names: Sequence[str] = ()) -> dict[str, tuple[str, Kernel]]:
    """names: those of the modules to read. By default all."""
    names = names or [module.name for module in iter_modules(__path__)]
    modules = (import_module(f"{__name__}.{name}") for name in names)
    return {name: entry for module in modules for name, entry in module.SOUND.items()}
