"""Runs a block's function on symbols, and records the ops that it calls."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, partialmethod
from typing import Any, NoReturn

import numpy as np

from opcheck.core.arrays import Shape
from opcheck.core.dtypes import FLOAT_DTYPES, TESTABLE_DTYPES
from opcheck.core.errors import UsageError, require
from opcheck.core.graph import HELPERS, Graph, Node, Value
from opcheck.core.operand import UNBOUNDED, Role
from opcheck.core.spec import OpSpec

MAX_NODES, MAX_TENSORS, MAX_RANK = 2000, 1000, 8
_MAX_NESTING = 3
_NAME = re.compile(r"(?!(output|upstream|grad)$)[A-Za-z][A-Za-z0-9_]{0,63}")

# Takes a node with no outputs yet, and the nodes before it. Returns its output's shape and dtype,
# or a list of those if the op has several outputs.
Inference = Callable[[Node, Sequence[Node]], Any]


class Symbol:
    """A tensor while its block is traced: it has a `shape`, a `dtype` and an `ndim`."""

    __array_ufunc__ = None

    def __init__(self, tracer: "Tracer", value: Value) -> None:
        self._tracer, self._value = tracer, value
        self.shape, self.dtype, self.ndim = value.shape, value.dtype, value.ndim

    def _apply(self, op: str, *others: Any) -> Any:
        return getattr(self._tracer, op)(self, *others)

    def _apply_reflected(self, op: str, other: Any) -> Any:
        return getattr(self._tracer, op)(other, self)

    __neg__, __abs__ = partialmethod(_apply, "neg"), partialmethod(_apply, "abs")
    __add__, __radd__ = partialmethod(_apply, "add"), partialmethod(_apply_reflected, "add")
    __sub__, __rsub__ = partialmethod(_apply, "sub"), partialmethod(_apply_reflected, "sub")
    __mul__, __rmul__ = partialmethod(_apply, "mul"), partialmethod(_apply_reflected, "mul")
    __truediv__, __rtruediv__ = partialmethod(_apply, "div"), partialmethod(_apply_reflected, "div")
    __pow__, __rpow__ = partialmethod(_apply, "pow"), partialmethod(_apply_reflected, "pow")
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
    """The first argument of a block's function. Each op of the catalogue is one of its methods.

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
        """Declare a tensor that gets a gradient. The same name gives the same one.

        Its values are uniform `between` two bounds, or else normal times `scale`, which by default
        keeps a product's result as large as its input.
        """
        if scale is None:
            scale = 1 / math.sqrt(max(math.prod(require_shape(name, shape)[1:]), 1))
        return declare_owned(self, name, shape, "parameter", dtype, between, scale)

    def state(
        self,
        name: str,
        shape: Sequence[int],
        *,
        dtype: str | None = None,
        between: tuple[float, float] = (0.5, 1.5),
    ) -> Symbol:
        """Declare a running statistic, which its op updates."""
        return declare_owned(self, name, shape, "state", dtype, between, 1.0)

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if op.startswith("_"):
            raise AttributeError(op)
        return partial(trace_call, self, require("op", op, self._specs), None)


# These are not methods, since every public name on a tracer may be the name of a user's op.


def declare_owned(
    tracer: Tracer, name: str, shape: Any, role: Role, dtype: str | None, between: Any, scale: float
) -> Symbol:
    """Add a parameter or state to the graph's inputs."""
    dtype = require(f"dtype of {name}", dtype or tracer.dtype, FLOAT_DTYPES)
    domain = UNBOUNDED if between is None else between
    return declare(tracer, Value(require_shape(name, shape), role, dtype, scale, domain, name=name))


def declare(tracer: Tracer, value: Value) -> Symbol:
    """Add a tensor to the graph's inputs. Declaring the same one again shares it."""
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


def finish_graph(tracer: Tracer, returned: Any) -> Graph:
    """Return the recorded graph, with what the block's function returned as its outputs."""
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


def trace_call(tracer: Tracer, op_name: str, name: str | None, /, *args: Any, **kwargs: Any) -> Any:
    """Record a call as a node, and return its results' symbols. Without a name, one is made."""
    op = tracer._specs[require("op", op_name, tracer._specs)]
    if len(tracer._nodes) == MAX_NODES:
        raise UsageError(f"a block may have {MAX_NODES:,} nodes. Split it")
    while name is None or name in tracer._nodes or name in tracer._tensors:
        tracer._numbers[op.name] += 1
        name = f"{op.name}_{tracer._numbers[op.name]}"
    try:
        given = op.signature.bind(*args, **kwargs).arguments
        node = Node(name, op, {key: _convert(tracer, value) for key, value in given.items()}, ())
        types = tracer._infer(node, list(tracer._nodes.values()))
    except (TypeError, UsageError) as error:
        raise UsageError(f"{name}: {error}. It is called as {op.name}{op.signature}") from None
    if isinstance(types, list):
        names = [f"{name}.{index}" for index in range(len(types))]
    else:
        names, types = [name], [types]
    outputs = tuple(Value(s, "result", d, name=n) for n, (s, d) in zip(names, types, strict=True))
    tracer._nodes[name] = replace(node, outputs=outputs)
    symbols = tuple(Symbol(tracer, value) for value in outputs)
    return symbols[0] if names == [name] else symbols


def _convert(tracer: Tracer, given: Any, depth: int = 0) -> Any:
    """Convert an argument for a node: a tensor, a list of them, or a constant that JSON holds."""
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
            return [_convert(tracer, item) for item in given]
        return tuple(_convert(tracer, item, depth + 1) for item in given)
    raise UsageError(f"it cannot take this {type(given).__name__}. Make data an input or parameter")
