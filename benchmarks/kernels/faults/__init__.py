"""Every planted fault, by batch. None is ever removed.

A fault's name is that of its variable, and its batch that of its package.
"""

from importlib import import_module
from pkgutil import iter_modules

from benchmarks.kernels.fault import Fault
from benchmarks.kernels.mutation import Mutation

Planted = Fault | Mutation


def faults_in(module: str) -> dict[str, Planted]:
    """module: as in "batch1.pooling", or a whole batch."""
    found = import_module(f"{__name__}.{module}")
    faults = {name: x for name, x in vars(found).items() if isinstance(x, Planted)}
    for part in iter_modules(getattr(found, "__path__", [])):
        own = faults_in(f"{module}.{part.name}")
        if twice := own.keys() & faults.keys():
            raise ValueError(f"{module} has two faults named {twice.pop()}. Rename one")
        faults |= own
    return faults


def batches() -> list[str]:
    return [batch.name for batch in iter_modules(__path__)]
