"""What backends and reports may know of an op."""

from dataclasses import dataclass
from inspect import Signature

from opcheck.dtypes import FLOATS


@dataclass(frozen=True)
class OpSpec:
    name: str
    family: str
    signature: Signature
    dtypes: tuple[str, ...] = FLOATS
    outputs: tuple[str, ...] = ("output",)
