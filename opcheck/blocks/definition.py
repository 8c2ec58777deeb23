"""What defines a block: a function over catalogue ops, and the inputs that it takes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from opcheck.blocks.tracing import require_name, require_shape
from opcheck.cases.space import Size
from opcheck.core.arrays import Array
from opcheck.core.dtypes import FLOAT_DTYPES, TESTABLE_FLOATS
from opcheck.core.errors import UsageError, require
from opcheck.core.graph import Value
from opcheck.core.operand import CSR, ROWS, UNBOUNDED, Role, Sparsity

BLOCK_PREFIX = "block_"
TRAINING, INFERENCE = MODES = ("training", "inference")


@dataclass(frozen=True)
class Input:
    """An input of a block or of a user's op, whose shape may name sizes that cases vary.

    shape: numbers, and names of sizes.
    dtype: by default the one under test.
    between: the least and the greatest value, or for indices 0 and the name of a size. By default
        floats are drawn from a normal distribution.
    sparse: "csr" or "rows".
    """

    shape: Sequence[int | str]
    _: KW_ONLY
    dtype: str | None = None
    between: tuple[float, float | str] | None = None
    sparse: str | None = None

    def bind(self, name: str, dtype: str, sizes: Mapping[str, int]) -> Value:
        """Return the tensor that this input is at the given sizes and dtype under test."""

        def look_up(n: Any, less: int = 0) -> Any:
            return sizes[require("size", n, sizes)] - less if isinstance(n, str) else n

        shape = require_shape(name, list(map(look_up, self.shape)))
        bounds: Any = self.between
        if isinstance(bounds, tuple | list) and len(bounds) == 2:
            bounds = bounds[0], look_up(bounds[1], less=1)
        domain = UNBOUNDED if bounds is None else bounds
        storage = self.sparse and require(f"storage of {name}", self.sparse, (CSR, ROWS))
        sparse, dtype = Sparsity(storage) if storage else None, self.dtype or dtype
        role: Role = "data" if dtype in FLOAT_DTYPES else "constant"
        return Value(shape, role, dtype, domain=domain, sparse=sparse, name=name)


def parse_inputs(described: Mapping[str, Sequence[int | str] | Input]) -> dict[str, Input]:
    """Validate the names of a user's inputs, and turn each bare shape into an `Input`."""
    inputs = {
        require_name(name): given if isinstance(given, Input) else Input(given)
        for name, given in described.items()
    }
    for name, given in inputs.items():
        if not isinstance(given.shape, tuple | list):
            raise UsageError(f"the shape of {name} must be a tuple, such as (2, 8)")
    return inputs


def parse_dtypes(dtypes: Sequence[str]) -> tuple[str, ...]:
    """Validate the dtypes that a user's block or op is to be tested in."""
    names = [dtypes] if isinstance(dtypes, str) else list(dict.fromkeys(dtypes)) or [""]
    return tuple(require("dtype", name, TESTABLE_FLOATS) for name in names)


@dataclass(eq=False, repr=False)
class BlockDefinition:
    """A block before it is traced.

    function: takes a tracer and then the inputs.
    parameters: the values of parameters and state by name. Cases use those whose shape and dtype
        fit, and draw the rest.
    """

    name: str
    function: Callable[..., Any]
    inputs: Mapping[str, Input]
    sizes: Mapping[str, Size]
    dtypes: tuple[str, ...]
    parameters: dict[str, Array] = field(default_factory=dict)

    @property
    def usual_sizes(self) -> dict[str, int]:
        return {name: size.usual for name, size in self.sizes.items()}

    @property
    def usual_dtype(self) -> str:
        return "float32" if "float32" in self.dtypes else self.dtypes[0]

    def bind_inputs(self, dtype: str, sizes: Mapping[str, int]) -> list[Value]:
        return [given.bind(name, dtype, sizes) for name, given in self.inputs.items()]

    def find_parameter(self, value: Value) -> Array | None:
        """Return the array that is set for this tensor, if it has the tensor's shape and dtype."""
        x = self.parameters.get(value.name)
        fits = x is not None and (x.shape, x.dtype.name) == (value.shape, value.dtype)
        return x if fits else None
