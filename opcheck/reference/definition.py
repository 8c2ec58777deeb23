"""An op of the catalogue: its spec, its maths and its cases."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from opcheck.case import Case
from opcheck.cases.space import Option, Space
from opcheck.dtypes import FLOATS, Array
from opcheck.reference.engine import Var
from opcheck.spec import OpSpec

Maths = Callable[..., Any]
Lens = Callable[[Var, Var], Var]


def as_tested(case: Case) -> str:
    return case.dtype


def always_bool(case: Case) -> str:
    return "bool"


@dataclass(frozen=True, eq=False)
class Op:
    """maths: takes a `Var` for each tensor, updates state in place, and returns the outputs: each
        a `Var` or a list of them. Its docstring gives the op's conventions in the manual.

    result_dtype: the outputs' dtype for a case, or each output's.
    lenses: for an input, a map of (its gradient, itself) through which that gradient is compared.
    sparse_results: for a case, the storage of each tensor that must come back sparse.
    probes: random calls whose output is zero just where the mask dropped a value. Their option
        `rate` is the chance of that, and their argument `axes`, if any, those that share a mask.
    not_covered: PyTorch's arguments and forms that no case has.
    parts: how many workers share a dtype's cases, where one would keep the others waiting.
    """

    spec: OpSpec
    maths: Maths
    space: Space
    result_dtype: Callable[[Case], str | Sequence[str]] = as_tested
    lenses: Mapping[str, Lens] = field(default_factory=dict)
    sparse_results: Callable[[Case], Mapping[str, str]] = lambda case: {}
    probes: Space | None = None
    not_covered: tuple[str, ...] = ()
    parts: int = 1


OPS: dict[str, Op] = {}


def op(
    family: str,
    space: Space,
    *,
    name: str | None = None,
    dtypes: tuple[str, ...] = FLOATS,
    outputs: tuple[str, ...] = ("output",),
    probes: Space | None = None,
    **details: Any,
) -> Callable[[Maths], Maths]:
    """Add the decorated function to the catalogue. Its signature becomes the op's."""
    if probes:  # so that a user's filter finds the same `params` in every case
        pinned = {key: Option(option.usual) for key, option in space.options.items()}
        probes = replace(probes, options=pinned | dict(probes.options))

    def register(maths: Maths) -> Maths:
        parameters = inspect.signature(maths).parameters.values()
        signature = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
        spec = OpSpec(name or maths.__name__, family, signature, dtypes, outputs)
        OPS[spec.name] = Op(spec, maths, space, probes=probes, **details)
        return maths

    return register


@dataclass(frozen=True)
class Circumstances:
    """What an op's maths may need beside its arguments.

    dtypes: each operand's, since a `Var` has none.
    kept: the random mask that the kernel under test was seen to draw.
    """

    dtypes: Mapping[str, str] = field(default_factory=dict)
    kept: Array | None = None


circumstances = ContextVar("circumstances", default=Circumstances())  # noqa: B039


def update(state: Var, value: Var) -> None:
    state.lanes = value.lanes
