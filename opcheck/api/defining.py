"""`opcheck.op`: a NumPy function and a description of its inputs become an op of the catalogue."""

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import zip_longest
from typing import Any, TypeVar

import numpy as np

from opcheck.blocks.definition import BLOCK_PREFIX, Input, parse_dtypes, parse_inputs
from opcheck.blocks.tracing import require_name
from opcheck.cases.data import make_inputs
from opcheck.cases.space import MAX_ELEMENTS, Option, Params, Size, Space, require_size_name
from opcheck.cases.values import PATTERNS
from opcheck.core.arrays import Array
from opcheck.core.case import ORDINARY, Arguments, Case, format_value, name_outputs, substitute
from opcheck.core.dtypes import (
    ALL_DTYPES,
    DEFAULT_FLOATS,
    FLOAT_DTYPES,
    NARROW_DTYPES,
    TESTABLE_DTYPES,
    ignore_float_errors,
    to_float64,
)
from opcheck.core.errors import Unmodelled, UsageError, require
from opcheck.core.low_bit import E8M0
from opcheck.core.operand import Operand
from opcheck.core.precision import Precision
from opcheck.core.quantising import NIBBLES
from opcheck.core.spec import COMPARED, OpSpec
from opcheck.reference.definition import USERS_OPS, Op, call_context
from opcheck.reference.engine import Var
from opcheck.reference.evaluation import Evaluation
from opcheck.reference.frontends.numpy import Traced, as_traced
from opcheck.reference.ops import OPS
from opcheck.reference.size_limit import limit_sizes

Function = TypeVar("Function", bound=Callable[..., Any])

FAMILY = "custom"
# A formula that was not written with care still holds on these.
_DEFAULT_VALUES = ("positive", "broad", "tiny", "ties")
_MAX_SIZE, _MAX_VALUES = 4097, 32
_LOW_BIT = (*NARROW_DTYPES, "int8", "uint8")
_LABEL = re.compile(r"[\w.+-]{1,64}", re.ASCII)


def op(
    inputs: Mapping[str, Sequence[int | str] | Input],
    *,
    sizes: Mapping[str, int] = {},
    options: Mapping[str, Sequence[Any]] = {},
    values: Sequence[str] = _DEFAULT_VALUES,
    dtypes: Sequence[str] = DEFAULT_FLOATS,
    output_dtypes: Sequence[str | None] = (),
) -> Callable[[Function], Function]:
    """Add a function on NumPy arrays to the catalogue, under its name, and return it unchanged.

    inputs: by the name of each tensor parameter, a shape or an `opcheck.Input`.
    sizes: the usual value of each name in those shapes. Cases vary them.
    options: the values to try of its other parameters, the usual one first.
    values: the patterns of hard values to try.
    output_dtypes: for each output, a dtype that it always has, as a float32 scale does, or None.
    dtypes: the floating-point types that it is checked in.
    """
    if not (inputs and all(isinstance(given, Mapping) for given in (inputs, sizes, options))):
        raise UsageError('name its inputs, as in @opcheck.op({"x": ("n", 8)}, sizes={"n": 2})')
    for name, n in sizes.items():
        require_size_name(name, also_taken=list(options))
        if type(n) is not int or not 0 < n <= _MAX_SIZE:
            raise UsageError(f"the size {name} must be a whole number from 1 to {_MAX_SIZE:,}")
    described = parse_inputs(inputs)
    patterns = tuple(require("values", name, PATTERNS) for name in _list_names(values))
    chosen = parse_dtypes(dtypes)
    if isinstance(output_dtypes, str):
        raise UsageError(f"output_dtypes= takes one for each output, as in [{output_dtypes!r}]")
    fixed = tuple(name and require("output dtype", name, ALL_DTYPES) for name in output_dtypes)

    def decorate(function: Function) -> Function:
        name = require_name(getattr(function, "__name__", ""))
        try:
            parsed = _make_options(function, described, options)
            user_op = _UserOp(function, described, dict(sizes), parsed, fixed)
            USERS_OPS[name] = user_op.make_op(name, patterns, chosen)
        except UsageError as error:
            raise UsageError(f"the op {name}: {error}") from error
        return function

    return decorate


@dataclass(frozen=True, eq=False)
class _UserOp:
    """A user's NumPy function, with the inputs, sizes and options that were declared for it."""

    function: Callable[..., Any]
    inputs: Mapping[str, Input]
    sizes: Mapping[str, int]
    options: Mapping[str, Option]
    output_dtypes: Sequence[str | None]

    def make_op(self, name: str, values: tuple[str, ...], dtypes: tuple[str, ...]) -> Op:
        if name in OPS or name.startswith((BLOCK_PREFIX, COMPARED)):
            raise UsageError(
                f"the name is taken, as are all that begin {BLOCK_PREFIX} or {COMPARED}. "
                "Rename the function"
            )
        if any(given.between for given in self.inputs.values()):  # it would leave their ranges
            values = tuple(pattern for pattern in values if not PATTERNS[pattern].everywhere)
        parameters = inspect.signature(self.function).parameters.values()
        signature = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
        ranges = {key: Size(n) for key, n in self.sizes.items()}
        space = Space(self._try_arguments, ranges, self.options, values)
        spec = OpSpec(name, FAMILY, signature, dtypes)
        made = Op(
            spec,
            self._compute,
            space,
            self._find_result_dtypes,
            packed_results=self._find_packed_results,
        )
        self._require_traceable(made)
        return made

    def _require_traceable(self, made: Op) -> None:
        """Refuse a function whose traced answer differs from its answer on plain arrays."""
        usual = Params(dtype="float64", **made.space.usual)
        changes = [{name: x} for name, o in self.options.items() for x in o.crossed[1:]]
        for change in [{}, *changes]:
            arguments = self._make_arguments(Params(**vars(usual) | change))
            case = Case(made.spec.name, "float64", {}, (), arguments, ORDINARY)
            arrays = {name: buffer.view() for name, buffer in make_inputs(case, 0).items()}
            try:
                with np.errstate(all="ignore"):
                    wanted = _list_outputs(self._call(substitute(arguments, arrays)))
                reference = Evaluation(made, case, 0)
                got = [reference.exact(name) for name in reference.outputs]
                reference.draw_samples(Precision(), 1, 1, 2)  # some steps are refused only on noise
            except UsageError:
                raise
            except Exception as error:
                setting = f" with {change}" if change else ""
                raise UsageError(f"it fails{setting}: {type(error).__name__}: {error}") from error
            if not all(map(_agree, got, wanted)):
                raise Unmodelled("a write through `out=` or into a shared array", "Use new names")

    def _call(self, arguments: Arguments) -> Any:
        bound = inspect.BoundArguments(inspect.signature(self.function), arguments)
        bound.apply_defaults()
        return self.function(*bound.args, **bound.kwargs)

    def _trace(self, arguments: Arguments, dtypes: Mapping[str, str]) -> list[Traced]:
        kinds = {name: "f" if d in FLOAT_DTYPES else d[0] for name, d in dtypes.items()}
        given = {name: Traced(arguments[name], kinds[name]) for name in self.inputs}
        codes = (name for name in self.inputs if dtypes[name] in _LOW_BIT)
        given |= {name: Traced.from_codes(arguments[name], dtypes[name]) for name in codes}
        returned = _list_outputs(self._call(arguments | given))
        if not returned or any(y is None or isinstance(y, str | Mapping) for y in returned):
            raise UsageError("it must return an array, or a tuple of arrays")
        outputs = list(map(as_traced, returned))
        if self.output_dtypes and len(self.output_dtypes) != len(outputs):
            raise UsageError(f"output_dtypes= needs one item for each of {len(outputs)} outputs")
        if unknown := {y.stored for y in outputs} - {None, *ALL_DTYPES}:
            raise UsageError(
                f"it returns {unknown.pop()}. Return another type, or pack it in uint8"
            )
        return outputs

    def _compute(self, /, **arguments: Any) -> Var | list[Var]:
        outputs = [y.var for y in self._trace(arguments, call_context.get().dtypes)]
        return outputs if outputs[1:] else outputs[0]

    def _find_result_dtypes(self, case: Case) -> list[str]:
        named = {"f": case.dtype, "i": "int64", "b": "bool"}
        pairs = zip_longest(self.output_dtypes, self._describe_outputs(case))
        return [fixed or stored or named[kind] for fixed, (kind, stored, _) in pairs]

    def _find_packed_results(self, case: Case) -> dict[str, str]:
        outputs = self._describe_outputs(case)
        pairs = zip(name_outputs(len(outputs)), outputs, strict=True)
        return {
            name: NIBBLES
            for name, (_, stored, is_packed) in pairs
            if is_packed and stored != "int64"
        }

    def _describe_outputs(self, case: Case) -> list[tuple[str, str | None, bool]]:
        tensors = {name: case.arguments[name] for name in self.inputs}
        forms = tuple((name, x.shape, x.dtype or case.dtype) for name, x in tensors.items())
        others = tuple((k, v) for k, v in case.arguments.items() if k not in tensors)
        return _describe_outputs(self, forms, others)

    def _try_arguments(self, p: Params) -> Arguments | None:
        """Return None where the function refuses, as on an empty axis or by an assertion."""
        try:
            arguments = self._make_arguments(p)
            with limit_sizes(any(getattr(p, name) > n for name, n in self.sizes.items())):
                self._find_result_dtypes(Case("", p.dtype, {}, (), arguments))
        except Exception:
            return None
        return arguments

    def _make_arguments(self, p: Params) -> Arguments:
        """Return the arguments, without options at their default: the kernel's must be checked."""
        defaults = inspect.signature(self.function).parameters
        chosen = {name: getattr(p, name) for name in self.options}
        return {name: _make_operand(name, given, p) for name, given in self.inputs.items()} | {
            name: x for name, x in chosen.items() if repr(x) != repr(defaults[name].default)
        }


@lru_cache(maxsize=1024, typed=True)
@ignore_float_errors
def _describe_outputs(
    made: _UserOp, forms: tuple[Any, ...], others: tuple[Any, ...]
) -> list[tuple[str, str | None, bool]]:
    """Return each output's kind, its own dtype and whether it is packed, from a run on zeros."""
    zeros = {name: Var(np.zeros((1, *shape))) for name, shape, _ in forms}
    if sum(x.exact.size for x in zeros.values()) > MAX_ELEMENTS:
        raise UsageError(f"a case may hold at most {MAX_ELEMENTS:,} elements. Use smaller sizes")
    dtypes = {name: dtype for name, _, dtype in forms}
    return [(y.kind, y.stored, y.is_packed) for y in made._trace(zeros | dict(others), dtypes)]


def _make_operand(name: str, given: Input, p: Params) -> Operand:
    value = given.bind(name, p.dtype, {k: v for k, v in vars(p).items() if type(v) is int})
    require(f"dtype of {name}", value.dtype, (*TESTABLE_DTYPES, *_LOW_BIT))
    if value.sparse:
        raise UsageError(f"{name} cannot be sparse: the function takes NumPy arrays")
    if given.between is None:
        is_drawn = value.dtype in (E8M0, "int8", "uint8")
        return replace(value, prepare=partial(_draw_codes, value.dtype)) if is_drawn else value
    bounds = value.domain
    is_pair = isinstance(bounds, tuple) and all(isinstance(n, int | float) for n in bounds)
    if not (is_pair and -math.inf < bounds[0] <= bounds[1]):
        raise UsageError(f"`between` of {name} must be a finite number and then a greater one")
    # As a parameter it keeps to its range, which hard values do not.
    return replace(value, role="parameter") if value.is_float else value


def _draw_codes(dtype: str, like: Array, rng: np.random.Generator) -> Array:
    """Draw any byte, or for scales a power of two near 1."""
    if dtype == E8M0:
        return np.exp2(rng.integers(-6, 3, like.shape))
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, like.shape)


def _make_options(
    function: Callable[..., Any], inputs: Mapping[str, Input], given: Mapping[str, Sequence[Any]]
) -> dict[str, Option]:
    """Validate `options=`, and add each parameter's default to the values to try."""
    parameters = inspect.signature(function).parameters
    for name in (*inputs, *given):
        require("parameter", name, parameters)
    for name, p in parameters.items():
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            raise UsageError(f"give each parameter a name of its own, in place of *{name}")
        if (name in inputs) + (name in given) != 1 and (name in given or p.default is p.empty):
            raise UsageError(f"describe the parameter {name} once, in its inputs or in options=")
    options = {}
    for name, values in given.items():
        require_size_name(name)
        default = parameters[name].default
        if not (isinstance(values, list | tuple) and 0 < len(values) <= _MAX_VALUES):
            raise UsageError(f"the option {name} needs a list of 1 to {_MAX_VALUES} values")
        is_covered = default is inspect.Parameter.empty or default in values
        tried = values if is_covered else [*values, default]
        labels = [format_value(value) for value in tried if _is_simple(value)]
        if len(set(filter(_LABEL.fullmatch, labels))) != len(tried):
            raise UsageError(
                f"the values of {name} must differ, and be numbers, None, words or tuples of those"
            )
        options[name] = Option(*tried)
    return options


def _is_simple(value: object) -> bool:
    parts = value if isinstance(value, tuple) else [value]
    return all(isinstance(part, int | float | str | None) for part in parts)


def _list_names(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def _list_outputs(returned: Any) -> list[Any]:
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def _agree(got: Any, wanted: Any) -> bool:
    """True if both agree loosely. This looks for another formula, and not for rounding errors."""
    wanted = to_float64(np.asarray(wanted))
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
    return got.shape == wanted.shape and np.allclose(got, wanted, 0, 1e-4 * scale, equal_nan=True)
