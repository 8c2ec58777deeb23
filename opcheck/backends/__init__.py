"""Implementations under test. docs/backends.md says which class to derive from.

A call goes from `execution` through `steps` or `tiles` to `run`, which drives the library's
`adapter`. The adapters are in `torch/`, `arrays/` and `cupy/`.
"""

from opcheck.backends.arrays.backend import ArrayBackend, NumpyBackend
from opcheck.backends.base import Backend, Kernel
from opcheck.core.gpus import find_gpu
from opcheck.core.spec import OpSpec

__all__ = ["ArrayBackend", "Backend", "Kernel", "NumpyBackend", "OpSpec", "find_gpu"]
