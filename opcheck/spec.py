"""What backends and reports may know of an op."""

import pickle
from dataclasses import dataclass
from functools import cache
from inspect import Signature
from typing import Any

from opcheck.dtypes import FLOATS


@dataclass(frozen=True, eq=False)
class OpSpec:
    name: str
    family: str
    signature: Signature
    dtypes: tuple[str, ...] = FLOATS
    outputs: tuple[str, ...] = ("output",)

    def __reduce__(self) -> tuple[Any, ...]:
        """Each call to a child process carries one, and a signature is slow to take apart."""
        return _unpacked, (_packed(self),)


@cache
def _packed(spec: OpSpec) -> bytes:
    return pickle.dumps(vars(spec))


@cache
def _unpacked(data: bytes) -> OpSpec:
    return OpSpec(**pickle.loads(data))
