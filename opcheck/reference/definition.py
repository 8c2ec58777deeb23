"""An op of the catalogue: its spec, its maths and its cases."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from opcheck.case import Case
from opcheck.cases.space import Space
from opcheck.dtypes import FLOATS
from opcheck.reference.engine import Var
from opcheck.spec import OpSpec

Maths = Callable[..., Any]
Lens = Callable[[Var, Var], Var]


@dataclass(frozen=True, eq=False)
class Op:
    """maths: takes a `Var` for each tensor and returns the outputs. It updates state in place.

    result_dtype: the outputs' dtype for a case.
    lenses: for an input, a map of (its gradient, itself) through which that gradient is compared.
    """

    spec: OpSpec
    maths: Maths
    space: Space
    result_dtype: Callable[[Case], str]
    lenses: Mapping[str, Lens]


OPS: dict[str, Op] = {}


def op(
    family: str,
    space: Space,
    *,
    name: str | None = None,
    dtypes: tuple[str, ...] = FLOATS,
    outputs: tuple[str, ...] = ("output",),
    result_dtype: Callable[[Case], str] = lambda case: case.dtype,
    lenses: Mapping[str, Lens] | None = None,
) -> Callable[[Maths], Maths]:
    """Add the decorated function to the catalogue. Its signature becomes the op's."""

    def register(maths: Maths) -> Maths:
        parameters = inspect.signature(maths).parameters.values()
        signature = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
        spec = OpSpec(name or maths.__name__, family, signature, dtypes, outputs)
        OPS[spec.name] = Op(spec, maths, space, result_dtype, lenses or {})
        return maths

    return register


def update(state: Var, value: Var) -> None:
    state.lanes = value.lanes


def always_bool(case: Case) -> str:
    return "bool"
