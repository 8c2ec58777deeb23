"""Runs a block's function on symbols, and records the ops that it calls."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, partialmethod
from typing import Any, NoReturn

import numpy as np

from opcheck.core.dtypes import FLOAT_DTYPES, TESTABLE_DTYPES, Shape
from opcheck.core.errors import UsageError, require
from opcheck.core.graph import HELPERS, Graph, Node, Value
from opcheck.core.operand import UNBOUNDED, Role
from opcheck.core.spec import OpSpec

MAX_NODES, MAX_TENSORS, MAX_RANK = 2000, 1000, 8
_MAX_NESTING = 3
_NAME = re.compile(r"(?!(output|upstream|grad)$)[A-Za-z][A-Za-z0-9_]{0,63}")

# From a node with no outputs yet and the nodes before it: its outputs' shapes and dtypes, in a
# list if the op returns several.
Inference = Callable[[Node, Sequence[Node]], Any]


class Symbol:
    """A tensor while its block is traced: it has a `shape`, a `dtype` and an `ndim`."""

    __array_ufunc__ = None

    def __init__(self, tracer: "Tracer", value: Value) -> None:
        self._tracer, self._value = tracer, value
        self.shape, self.dtype, self.ndim = value.shape, value.dtype, value.ndim

    def _apply(self, op: str, *others: Any) -> Any:
        return getattr(self._tracer, op)(self, *others)

    def _apply_right(self, op: str, other: Any) -> Any:
        return getattr(self._tracer, op)(other, self)

    __neg__, __abs__ = partialmethod(_apply, "neg"), partialmethod(_apply, "abs")
    __add__, __radd__ = partialmethod(_apply, "add"), partialmethod(_apply_right, "add")
    __sub__, __rsub__ = partialmethod(_apply, "sub"), partialmethod(_apply_right, "sub")
    __mul__, __rmul__ = partialmethod(_apply, "mul"), partialmethod(_apply_right, "mul")
    __truediv__, __rtruediv__ = partialmethod(_apply, "div"), partialmethod(_apply_right, "div")
    __pow__, __rpow__ = partialmethod(_apply, "pow"), partialmethod(_apply_right, "pow")
    __lt__, __le__ = partialmethod(_apply, "lt"), partialmethod(_apply, "le")
    __gt__, __ge__ = partialmethod(_apply, "gt"), partialmethod(_apply, "ge")
    __matmul__ = partialmethod(_apply, "matmul")

    def __eq__(self, other: object) -> Any:
        return self._apply("eq", other)

    def __ne__(self, other: object) -> Any:
        return self._apply("ne", other)

    def __hash__(self) -> int:
        return id(self)

    def __getitem__(self, index: Any) -> Any:
        parts = list(index) if isinstance(index, tuple) else [index]
        if not all(part is ... or isinstance(part, slice) for part in parts):
            raise UsageError("index a block's tensor with slices alone, as in x[:, 0:1]")
        if ... in parts:
            at = parts.index(...)
            parts[at : at + 1] = [slice(None)] * (self.ndim - len(parts) + 1)
        bounds = ([getattr(part, end) for part in parts] for end in ("start", "stop", "step"))
        return self._apply("slice", *bounds)

    def __bool__(self) -> NoReturn:
        raise UsageError("a block cannot branch on a tensor's values. Use the op `where`")

    def __repr__(self) -> str:
        return f"<{self._value.name}: {self._value.type_text}>"


class Tracer:
    """What a block's function gets first. Each op of the catalogue is one of its methods.

    dtype: the type under test. training: whether the block is in training.
    sizes: the block's sizes by name.
    """

    def __init__(
        self,
        specs: Mapping[str, OpSpec],
        infer: Inference,
        dtype: str,
        training: bool,
        sizes: Mapping[str, int],
    ) -> None:
        self.dtype, self.training, self._specs, self._infer = dtype, training, specs, infer
        self.sizes = dict(sizes)
        self._tensors: dict[str, Value] = {}
        self._nodes: dict[str, Node] = {}
        self._numbers: Counter[str] = Counter()

    def parameter(
        self,
        name: str,
        shape: Sequence[int],
        *,
        dtype: str | None = None,
        between: tuple[float, float] | None = None,
        scale: float | None = None,
    ) -> Symbol:
        """A tensor that gets a gradient. The same name gives the same one.

        Its values are uniform `between` two bounds, or else normal times `scale`, which by default
        keeps a product's result as large as its input.
        """
        sizes = require_shape(name, shape)
        usual = 1 / math.sqrt(max(math.prod(sizes[1:]), 1))
        return self._own(
            name, sizes, "parameter", dtype, between, usual if scale is None else scale
        )

    def state(
        self,
        name: str,
        shape: Sequence[int],
        *,
        dtype: str | None = None,
        between: tuple[float, float] = (0.5, 1.5),
    ) -> Symbol:
        """A running statistic, which its op updates."""
        return self._own(name, require_shape(name, shape), "state", dtype, between, 1.0)

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if op.startswith("_"):
            raise AttributeError(op)
        return partial(_traced, self, self._specs[require("op", op, self._specs)], None)

    def _own(
        self, name: str, shape: Shape, role: Role, dtype: str | None, between: Any, scale: float
    ) -> Symbol:
        dtype = require(f"dtype of {name}", dtype or self.dtype, FLOAT_DTYPES)
        domain = UNBOUNDED if between is None else between
        return declare(self, Value(shape, role, dtype, scale, domain, name=name))


# These are no methods, since the names of a tracer's methods are the user's.


def declare(tracer: Tracer, value: Value) -> Symbol:
    name = require_name(value.name)
    require(f"dtype of {name}", value.dtype, TESTABLE_DTYPES)
    value = replace(value, domain=_require_bounds(name, value.domain))
    if not (isinstance(value.scale, int | float) and 0 <= value.scale < math.inf):
        raise UsageError(f"the scale of {name} must be a finite number from 0 up")
    known = tracer._tensors.setdefault(name, value)
    if known != value or name in tracer._nodes:
        raise UsageError(f"{name!r} names two different tensors. Give each its own name")
    if len(tracer._tensors) > MAX_TENSORS:
        raise UsageError(f"a block may have {MAX_TENSORS:,} inputs and parameters. Split it")
    return Symbol(tracer, value)


def trace_named_call(tracer: Tracer, name: str, op: str, arguments: Mapping[str, Any]) -> Any:
    spec = tracer._specs[require("op", op, tracer._specs)]
    return _traced(tracer, spec, require_name(name), **arguments)


def finish_graph(tracer: Tracer, returned: Any) -> Graph:
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    if not results or not all(isinstance(y, Symbol) and y._tracer is tracer for y in results):
        raise UsageError("a block must return one of its tensors, or a tuple of them")
    outputs = tuple(y._value for y in results)
    if any(value.sparse or value.role == "state" for value in outputs):
        raise UsageError("a block cannot return its state or a sparse input. Leave that out")
    helpers = {name: tracer._specs[name] for name in HELPERS}
    return Graph(tuple(tracer._tensors.values()), tuple(tracer._nodes.values()), outputs, helpers)


def require_name(name: object) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise UsageError(
            f"{str(name)[:80]!r} cannot be a name. Use a letter and then up to 63 letters, digits "
            "and '_', other than output, upstream and grad"
        )
    return name


def require_shape(name: str, shape: Any) -> Shape:
    is_list = isinstance(shape, tuple | list) and len(shape) <= MAX_RANK
    if not (is_list and all(isinstance(n, int | np.integer) and n >= 0 for n in shape)):
        raise UsageError(f"the shape of {name} must be a tuple of up to {MAX_RANK} sizes from 0 up")
    return tuple(map(int, shape))


def _require_bounds(name: str, bounds: Any) -> tuple[float, float]:
    match bounds:
        case _ if bounds is UNBOUNDED:
            return UNBOUNDED
        case (int() | float() as low, int() | float() as high) if -1e18 < low <= high < 1e18:
            return low, high
    raise UsageError(f"`between` of {name} must be two finite numbers, the lower one first")


def _traced(tracer: Tracer, op: OpSpec, name: str | None, /, *args: Any, **kwargs: Any) -> Any:
    if len(tracer._nodes) == MAX_NODES:
        raise UsageError(f"a block may have {MAX_NODES:,} nodes. Split it")
    while name is None or name in tracer._nodes or name in tracer._tensors:
        tracer._numbers[op.name] += 1
        name = f"{op.name}_{tracer._numbers[op.name]}"
    try:
        given = op.signature.bind(*args, **kwargs).arguments
        node = Node(name, op, {key: _argument(tracer, value) for key, value in given.items()}, ())
        types = tracer._infer(node, list(tracer._nodes.values()))
    except (TypeError, UsageError) as error:
        raise UsageError(f"{name}: {error}. It is called as {op.name}{op.signature}") from None
    is_list = isinstance(types, list)
    named = (
        {f"{name}.{index}": own for index, own in enumerate(types)} if is_list else {name: types}
    )
    outputs = tuple(
        Value(shape, "result", dtype, name=key) for key, (shape, dtype) in named.items()
    )
    tracer._nodes[name] = replace(node, outputs=outputs)
    symbols = tuple(Symbol(tracer, value) for value in outputs)
    return symbols if is_list else symbols[0]


def _argument(tracer: Tracer, given: Any, depth: int = 0) -> Any:
    """Tensors come alone or in a list. All else is a constant that a file can hold."""
    if isinstance(given, Symbol) and depth == 0:
        if given._tracer is not tracer:
            raise UsageError("a tensor is from another trace. Keep none between calls")
        return given._value
    if isinstance(given, np.generic):
        given = given.item()
    if given is None or isinstance(given, bool | int | float | str):
        return given
    if isinstance(given, tuple | list) and depth < _MAX_NESTING:
        if given and depth == 0 and all(isinstance(item, Symbol) for item in given):
            return [_argument(tracer, item) for item in given]
        return tuple(_argument(tracer, item, depth + 1) for item in given)
    raise UsageError(f"it cannot take this {type(given).__name__}. Make data an input or parameter")
