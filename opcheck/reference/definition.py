"""An op of the catalogue: its spec, its maths and its cases."""

import inspect
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from opcheck.cases.space import Option, Space
from opcheck.core.arrays import Array, Shape
from opcheck.core.case import Case
from opcheck.core.dtypes import DEFAULT_FLOATS
from opcheck.core.spec import OpSpec, Rules
from opcheck.reference.engine import Var

Maths = Callable[..., Any]
GradientProjection = Callable[[Var, Var], Var]


def always_bool(case: Case) -> str:
    return "bool"


@dataclass(frozen=True, eq=False)
class Op:
    """Everything that opcheck knows of an op. Checks ask these fields, and never the op's name.

    maths: takes a `Var` for each tensor, updates state in place, and returns the outputs: each
        a `Var` or a list of them. Its docstring gives the op's conventions in the manual.
    result_dtype: for a case, the dtype of all outputs, or of each.
    result_shapes: for a large case, the outputs' shapes by name, if they are known without a pass.
    samples_per_pass: for a large case, how many noise samples to draw side by side: 1, 2, 4 or 8.
    gradient_projections: by input, a function of (its gradient, the input) whose result is compared
        in place of that gradient.
    gradient_options: the arguments with which its gradient is, by convention, not its derivative.
    sparse_results: for a case, the storage of each tensor that must come back sparse.
    packed_results: for a case, the 4-bit format of each uint8 tensor that holds pairs of codes.
    random_space: the calls in which dropout is on, if the op has any.
    not_covered: PyTorch's arguments and forms that no case has.
    parts: how many workers share a dtype's cases, where one would keep the others waiting.
    shows_masks: in `random_space`, the output is zero just where the mask dropped a value. The
        option `rate` is the chance of that, and the argument `axes`, if any, share one mask.
    has_many_near_ties: the op is so deep that only exact ties can be followed one by one.
    has_torch_reference: the maths is a user's PyTorch function, which may itself be at fault.
    is_traced_per_dtype: more than the tensors changes with the dtype, so a call cannot be cast.
    """

    spec: OpSpec
    maths: Maths
    space: Space
    result_dtype: Callable[[Case], str | Sequence[str]] = lambda case: case.dtype
    gradient_projections: Mapping[str, GradientProjection] = field(default_factory=dict)
    sparse_results: Callable[[Case], Mapping[str, str]] = lambda case: {}
    packed_results: Callable[[Case], Mapping[str, str]] = lambda case: {}
    random_space: Space | None = None
    not_covered: tuple[str, ...] = ()
    parts: int = 1
    shows_masks: bool = True
    result_shapes: Callable[[Case], Mapping[str, Shape] | None] = lambda case: None
    samples_per_pass: Callable[[Case], int] = lambda case: 1
    has_many_near_ties: bool = False
    has_torch_reference: bool = False
    is_traced_per_dtype: bool = False
    gradient_options: tuple[str, ...] = ()

    @property
    def mask_probes(self) -> Space | None:
        """The random calls from whose output the mask can be read, if there are any."""
        return self.random_space if self.shows_masks else None


OPS: dict[str, Op] = {}
# The ops that `opcheck.op` has defined in this process.
USERS_OPS: dict[str, Op] = {}
ALL_OPS = ChainMap(USERS_OPS, OPS)
_ELEMENTWISE = Rules(layout="any", fuses="formula", promotes=True)
_SCALES = ("scale", "scale_a", "scale_b", "global_scale")
_FAMILY_RULES = {
    **dict.fromkeys(("pointwise", "activations", "binary"), _ELEMENTWISE),
    "reductions": Rules(amp="float32"),
    "losses": Rules(amp="float32", constants=("weight", "pos_weight")),
    "normalisation": Rules(amp="float32", state=("running_mean", "running_var")),
    "products": Rules(amp="narrow"),
    "convolution": Rules(layout="leads", amp="narrow"),
    "pooling": Rules(layout="follows"),
    # cuDNN keeps a generator of its own for the masks between layers.
    "recurrent": Rules(amp="narrow", rate="dropout", host_bound=("lengths", "dropout")),
    "attention": Rules(amp="narrow", rate="dropout_p"),
    "random": Rules(rate="p"),
    "lookup": Rules(host_bound=("sparse",), barred=("max_norm",)),
    "sparse": Rules(amp="traced", host_bound=("input",)),
    "quantisation": Rules(amp="traced", constants=("input", "low", "high")),
    "low-bit": Rules(amp="traced", constants=("input", "bias", "zero", *_SCALES), wide=_SCALES),
    "optimizers": Rules(barred=("params",)),
    "devices": Rules(barred=("grads", "shards")),
}


def op(
    family: str,
    space: Space,
    *,
    name: str | None = None,
    dtypes: tuple[str, ...] = DEFAULT_FLOATS,
    outputs: tuple[str, ...] = ("output",),
    probes: Space | None = None,
    rules: Mapping[str, Any] = {},
    **details: Any,
) -> Callable[[Maths], Maths]:
    """Add the decorated function to the catalogue. Its signature becomes the op's.

    probes: becomes `Op.random_space`. details: the other fields of `Op`.
    rules: the fields of `Rules` in which the op differs from its family.
    """
    if probes:  # so that a user's filter finds the same `params` in every case
        pinned = {key: Option(option.usual) for key, option in space.options.items()}
        probes = replace(probes, options=pinned | dict(probes.options))

    def register(maths: Maths) -> Maths:
        parameters = inspect.signature(maths).parameters.values()
        signature = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
        own = _FAMILY_RULES.get(family, Rules())._replace(**rules)
        spec = OpSpec(name or maths.__name__, family, signature, dtypes, outputs, own)
        OPS[spec.name] = Op(spec, maths, space, random_space=probes, **details)
        return maths

    return register


@dataclass(frozen=True)
class CallContext:
    """What an op's maths may need beside its arguments.

    dtypes: each operand's, since a `Var` has none.
    kept: the random mask that the kernel under test was seen to draw.
    has_tangents: the derivatives are those of forward mode.
    """

    dtypes: Mapping[str, str] = field(default_factory=dict)
    kept: Array | None = None
    has_tangents: bool = False


call_context = ContextVar("call_context", default=CallContext())  # noqa: B039


def update_state(state: Var, value: Var) -> None:
    state.samples = value.samples
