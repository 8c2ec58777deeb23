"""Kernels made from C++ expressions: element by element, or summed along axes.

An expression names its operands, which are tensors or numbers and broadcast together. They all
have the type `T`: the widest of the tensors', and at least 32 bits wide.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from opcheck.backends.cupy.compiler import Source
from opcheck.backends.cupy.device import THREADS, launch, launch_each, pack
from opcheck.backends.cupy.layout import VECTOR_BYTES, Layout, next_power_of_two
from opcheck.backends.cupy.tensor import (
    ITEMSIZES,
    Tensor,
    broadcast_strides,
    dense_strides,
    empty,
    get_compute_dtype,
    sort_axes,
)
from opcheck.core.arrays import Shape
from opcheck.core.dtypes import FLOAT_DTYPES, promote_dtypes

Value = Tensor | float

# A reduction is split until it has about this many blocks. The number is not the card's own, so
# that every card adds in the same order.
_TARGET_BLOCKS = 2048
_MIN_TERMS = 16
_FORMULA = """struct Formula {{
  using T = {compute};
  using Inputs = Types<{inputs}>;
  using Outputs = Types<{outputs}>;
  static constexpr int SCALARS = {scalars};
  __device__ static void apply(const T* inputs_, const T* scalars_, T* outputs_) {{
    {names}
    {statements};
  }}
}};"""


class _Operand(NamedTuple):
    """The description of a tensor that launch plans are cached by."""

    name: str
    dtype: str
    shape: Shape
    strides: Shape
    misalignment: int


class _Formula(NamedTuple):
    statements: str
    compute: str
    inputs: tuple[_Operand, ...]
    scalars: tuple[str, ...]

    def write_code(self, outputs: Mapping[str, str], repeated: Sequence[bool]) -> str:
        inputs = zip(self.inputs, repeated, strict=False)
        names = [f"const T {operand.name} = inputs_[{n}];" for n, operand in enumerate(self.inputs)]
        names += [f"const T {name} = scalars_[{n}];" for n, name in enumerate(self.scalars)]
        names += [f"T& {name} = outputs_[{n}];" for n, name in enumerate(outputs)]
        return _FORMULA.format(
            compute=self.compute,
            inputs=", ".join(f"Repeated<{f.dtype}>" if same else f.dtype for f, same in inputs),
            outputs=", ".join(outputs.values()),
            scalars=len(self.scalars),
            names="\n    ".join(names),
            statements=self.statements,
        )


def evaluate(expression: str, dtype: str, /, **operands: Value) -> Tensor:
    """Evaluate an expression into a new tensor, laid out as the first operand of its shape."""
    result = allocate_result(dtype, *operands.values())
    assign(f"result = {expression}", {"result": result}, **operands)
    return result


def allocate_result(dtype: str, *operands: Value) -> Tensor:
    tensors = [x for x in operands if isinstance(x, Tensor)]
    shape = _broadcast_shapes(*[x.shape for x in tensors])
    model = next((x for x in tensors if x.shape == shape and 0 not in x.strides), None)
    return empty(shape, dtype, model.order if model else None)


def assign(
    statements: str, targets: Mapping[str, Tensor], compute: str = "bool", /, **operands: Value
) -> None:
    """Run statements that write `targets`, in a type `T` that is at least as wide as `compute`.

    The targets have one shape, and may be operands too.
    """
    outputs = tuple(_describe_operand(*pair) for pair in targets.items())
    dtypes = [compute, *(operand.dtype for operand in outputs)]
    formula, tensors, scalars = _build_formula(statements, operands, dtypes)
    source, layout, vectors, threads = _plan_map(formula, outputs)
    launch_each(source, threads, *tensors, *targets.values(), layout, vectors, *scalars, 0)


def reduce_sum(term: str, axes: Sequence[int], /, **operands: Value) -> Tensor:
    return reduce_terms([term], axes, **operands)[0]


def reduce_terms(
    terms: Sequence[str],
    axes: Sequence[int],
    combine: str = "Sum",
    compute: str = "bool",
    /,
    **operands: Value,
) -> list[Tensor]:
    """Take the "Sum" or "Max" of each term, in a type that is at least as wide as `compute`.

    The axes are kept, with size 1. Memory is read in the order of the first operand, which should
    be the largest.
    """
    statements = "; ".join(f"term{n} = {term}" for n, term in enumerate(terms))
    formula, tensors, scalars = _build_formula(statements, operands, [compute])
    shape = _broadcast_shapes(*[x.shape for x in operands.values() if isinstance(x, Tensor)])
    plan = _plan_reduction(formula, len(terms), shape, tuple(axes), combine)
    totals = empty((plan.parts, len(terms), plan.kept), formula.compute)
    launch(plan.source, plan.blocks, totals, *tensors, plan.loops, *scalars, 0, parts=plan.parts)
    if plan.parts > 1:
        [totals] = reduce_terms(["x"], [0], combine, x=totals)
    return [totals.strided(plan.shape, plan.strides, n * plan.kept) for n in range(len(terms))]


def _describe_operand(name: str, x: Tensor) -> _Operand:
    return _Operand(name, x.dtype, x.shape, x.strides, x.address % VECTOR_BYTES)


def _build_formula(
    statements: str, operands: Mapping[str, Value], dtypes: list[str]
) -> tuple[_Formula, list[Tensor], list[float]]:
    """Return the formula, and the tensors and scalars that its statements use."""
    words = _find_names(statements)
    tensors = {k: x for k, x in operands.items() if k in words and isinstance(x, Tensor)}
    numbers = {k: x for k, x in operands.items() if k in words and not isinstance(x, Tensor)}
    given = dtypes + [x.dtype for x in tensors.values()]
    compute = promote_dtypes(map(get_compute_dtype, given))
    if compute not in FLOAT_DTYPES and any(isinstance(x, float) for x in numbers.values()):
        compute = "float64"
    inputs = tuple(_describe_operand(*pair) for pair in tensors.items())
    scalars: list[float] = [
        float(x) if compute in FLOAT_DTYPES else int(x) for x in numbers.values()
    ]
    return _Formula(statements, compute, inputs, tuple(numbers)), list(tensors.values()), scalars


@cache
def _find_names(statements: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", statements))


@lru_cache(maxsize=1024)
def _broadcast_shapes(*shapes: Shape) -> Shape:
    return np.broadcast_shapes(*shapes)


def _choose_vector_width(operands: Sequence[_Operand]) -> int:
    sizes = {ITEMSIZES[operand.dtype] for operand in operands}
    return 2 if 8 in sizes else 8 if 2 in sizes else 4


def _find_repeated(
    xs: Sequence[_Operand], width: int, along: Layout, *others: Layout
) -> list[bool]:
    """Flag the tensors with stride 0 along the vectors, or return [] if vectors do not fit."""
    for n, operand in enumerate(xs):
        size, step = ITEMSIZES[operand.dtype], along.strides[0][n]
        elements = min(width, VECTOR_BYTES // size)
        aligned = along.is_aligned(n, elements, 1) and all(
            o.is_aligned(n, elements) for o in others
        )
        if step and not (step == 1 and aligned and operand.misalignment % (elements * size) == 0):
            return []
    return [step == 0 for step in along.strides[0]]


@lru_cache(maxsize=1024)
def _plan_map(formula: _Formula, outputs: tuple[_Operand, ...]) -> tuple[Source, bytes, int, int]:
    operands, shape = formula.inputs + outputs, outputs[0].shape
    strides = [broadcast_strides(operand.shape, operand.strides, shape) for operand in operands]
    layout = Layout.merge_axes(shape, strides, sort_axes(outputs[0].strides))
    width = _choose_vector_width(operands)
    fits = layout.sizes[0] >= width and (len(layout.sizes) == 1 or layout.sizes[0] % width == 0)
    repeated = _find_repeated(operands, width, layout) if fits else []
    vectors = layout.length // width if repeated else 0
    code = formula.write_code(
        {f.name: f.dtype for f in outputs}, repeated or [False] * len(operands)
    )
    source = Source("map.cu", f"map<Formula, {width}>", code)
    return source, layout.packed, vectors, layout.length - vectors * (width - 1)


class _ReductionPlan(NamedTuple):
    source: Source
    loops: bytes
    kept: int
    blocks: int
    parts: int
    shape: Shape
    strides: Shape


@lru_cache(maxsize=1024)
def _plan_reduction(
    formula: _Formula, terms: int, shape: Shape, axes: Shape, combine: str
) -> _ReductionPlan:
    operands = formula.inputs
    strides = [broadcast_strides(operand.shape, operand.strides, shape) for operand in operands]
    order = sort_axes(strides[0])
    kept = Layout.merge_axes(shape, strides, [axis for axis in order if axis not in axes])
    reduced = Layout.merge_axes(shape, strides, [axis for axis in order if axis in axes])
    along_kept = kept.get_fastest_stride(0) < reduced.get_fastest_stride(0)
    along, other = (kept, reduced) if along_kept else (reduced, kept)
    width = _choose_vector_width(operands)
    repeated = _find_repeated(operands, width, along, other) if along.sizes[0] % width == 0 else []
    width = width if repeated else 1

    kept_steps = kept.length // (width if along_kept else 1)
    steps = reduced.length // (1 if along_kept else width)
    lanes = min(next_power_of_two(steps // 4), 8 if along_kept else THREADS)
    lanes = max(lanes, THREADS // next_power_of_two(kept_steps))
    blocks = -(-kept_steps * lanes // THREADS)
    parts = max(min(_TARGET_BLOCKS // max(blocks, 1), steps // (lanes * _MIN_TERMS)), 1)

    outputs = {f"term{n}": formula.compute for n in range(terms)}
    code = formula.write_code(outputs, repeated or [False] * len(operands))
    source = Source("reduce.cu", f"reduce<Formula, {combine}, {width}>", code)
    left = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    loops = pack([kept.packed, reduced.packed, along_kept, lanes])
    left_strides = dense_strides(left, order)
    return _ReductionPlan(source, loops, kept.length, blocks, parts, left, left_strides)
