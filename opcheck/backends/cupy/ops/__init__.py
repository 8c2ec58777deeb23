"""The ops of the backend `cupy`, with their gradients. Each module lists its own in `KERNELS`."""

from importlib import import_module
from pkgutil import iter_modules

from opcheck.backends.base import Kernel

KERNELS: dict[str, Kernel] = {}
for _module in iter_modules(__path__, f"{__name__}."):
    KERNELS |= getattr(import_module(_module.name), "KERNELS", {})
