"""Each op as JAX computes it, or composed where JAX lacks it. Each module has its `KERNELS`."""

from collections.abc import Mapping
from importlib import import_module
from pkgutil import iter_modules

from opcheck.backends import Kernel

KERNELS: dict[str, Kernel | Mapping[str, Kernel]] = {}
for _module in iter_modules(__path__, f"{__name__}."):
    KERNELS |= getattr(import_module(_module.name), "KERNELS", {})
