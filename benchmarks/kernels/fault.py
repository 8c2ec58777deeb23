"""A planted fault: a faulty kernel, a twin that lacks only the fault, and a witness."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch

from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.witness import Probe
from opcheck.backends.base import Backend
from opcheck.backends.torch import TorchBackend
from opcheck.backends.torch.function import FunctionBackend
from opcheck.backends.torch.kernels import KERNELS
from opcheck.core.dtypes import DEFAULT_FLOATS

ALL_BLOCKS = "block_*"
# From a probe of the kernel: how far one or more of its results are from the exact ones.
Witness = Callable[[Probe], float | Sequence[float]]
Maker = Callable[[bool], Kernel]


class Kind(Enum):
    FORMULA = "wrong formula, forward or backward"
    OPTION = "option ignored or misapplied"
    SIZE = "path chosen by size, tile tail or launch limit"
    OFFSETS = "32-bit offsets"
    STRIDES = "strides ignored, or a wrong channels-last variant"
    OTHER_LAYOUT = "upstream gradient or state in another layout"
    ACCUMULATOR = "narrow accumulator or arithmetic"
    RANGE = "intermediate overflow or underflow"
    CANCELLATION = "cancellation"
    NONFINITE = "NaN, infinity and masks"
    DTYPE = "operand dtype misread"
    RAGGED = "empty or ragged input"
    BOUNDS = "read or write out of bounds"
    UNINITIALISED = "uninitialised memory"
    LIVE_BUFFER = "a live buffer overwritten"
    OVERWRITE = "overwrite instead of accumulate"
    SECOND = "wrong second derivative"
    STALE = "stale cache, plan or graph"
    ESCAPE = "a graph's static buffer escapes"
    FUSION = "fusion changes the meaning"
    MASKS = "bad random masks"
    STREAM = "wrong stream"
    RACE = "race or order-dependent sum"


@dataclass(frozen=True)
class Fault:
    """make: from whether it is to be faulty, a new kernel that is called as the op is.

    With ALL_BLOCKS for the op it makes a compiler, as `Backend.compile` is.
    dtypes: those that the kernel is written for. The fault need not show in all of them.
    """

    op: str
    kind: Kind
    make: Maker
    witness: Witness
    dtypes: tuple[str, ...] = DEFAULT_FLOATS
    device: str = "cpu"

    def missing(self) -> str | None:
        """What this machine lacks to run it."""
        return "a GPU" if self.device == "cuda" and not torch.cuda.is_available() else None

    def kernel(self, faulty: bool) -> Kernel:
        return self.make(faulty)

    def backend(self, faulty: bool) -> Backend:
        if self.op == ALL_BLOCKS:
            return _Compiling(self.kernel(faulty), self.device)
        return FunctionBackend(self.op, self.kernel(faulty), self.device, None)


def fault(op: str, kind: Kind, witness: Witness, **details: Any) -> Callable[[Maker], Fault]:
    return lambda make: Fault(op, kind, make, witness, **details)


class _Compiling(TorchBackend):
    name, ops = "compiling", KERNELS

    def __init__(self, compiler: Kernel, device: str) -> None:
        self._compiler, self.device = compiler, device

    def compile(self, program: Kernel) -> Kernel:
        return self._compiler(program)
