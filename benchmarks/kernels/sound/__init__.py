"""Kernels that are right, by other algorithms than the reference's. None may ever fail.

Each module has a table SOUND: by name, the op and the kernel.
"""

from importlib import import_module
from pkgutil import iter_modules

from benchmarks.kernels.parts import Kernel


def sound_kernels() -> dict[str, tuple[str, Kernel]]:
    modules = (import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__))
    return {name: entry for module in modules for name, entry in module.SOUND.items()}
