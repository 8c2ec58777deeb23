"""Launches a fused group: one kernel forward, and one backward that computes the values again."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from opcheck.backends.cupy.autograd import record_joint_vjp, requires_grad
from opcheck.backends.cupy.compiler import Source
from opcheck.backends.cupy.device import THREADS, launch, pack
from opcheck.backends.cupy.formulas import assign
from opcheck.backends.cupy.fusion.program import Formula, lower_group
from opcheck.backends.cupy.fusion.writer import Index, Load, Table, Writer
from opcheck.backends.cupy.layout import next_power_of_two
from opcheck.backends.cupy.tensor import Tensor, empty
from opcheck.core.arrays import Shape
from opcheck.core.graph import Graph, Value

_TERMS_PER_LANE = 4
_GROUP = """struct Group {{
  using T = {compute};
  using Outputs = Types<{outputs}>;
  static constexpr int INPUTS = {inputs}, NUMBERS = {numbers}, SCALARS = {scalars};
  __device__ static T at(int part, int64 element, int lane, int lanes, void* const* data,
                         const int64* n, const double* s) {{
    {parts}
    return 0;
  }}
}};"""


class _Pass(NamedTuple):
    """A forward pass to `targets`, or with `seeds` a backward pass to their gradients.

    The seeds are the values whose gradient, or a first part of it, is given.
    """

    body: Graph
    targets: tuple[Value, ...]
    seeds: tuple[Value, ...] = ()

    @property
    def sources(self) -> tuple[Value, ...]:
        return (*self.body.inputs, *self.seeds)

    @property
    def is_map(self) -> bool:
        """True if the pass is elementwise, so that map.cu, which is faster, can run it."""
        steps = lower_group(self.body).steps.values()
        shapes = {value.shape for value in (*self.targets, *self.seeds)}
        return len(shapes) == 1 and all(isinstance(step, Formula) for step in steps)


def run_fused(body: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    outputs = _launch_pass(_Pass(body, body.outputs), inputs)
    requiring_grad = frozenset(
        v for v, x in zip(body.inputs, inputs, strict=True) if requires_grad(x)
    )
    live = _find_live_outputs(body, requiring_grad)

    def vjp(*upstream: Tensor | None, onto: Sequence[Tensor | None]) -> list[Tensor | None]:
        seeds = {value: g for value, g in zip(live, upstream, strict=True) if g}
        reached = lower_group(body).find_upstream(set(seeds)) & requiring_grad
        before = dict(zip(body.inputs, onto, strict=True))
        targets = tuple(value for value in body.inputs if value in reached)
        seeds |= {value: g for value in targets if (g := before[value])}
        found = _launch_pass(_Pass(body, targets, tuple(seeds)), [*inputs, *seeds.values()])
        return list((before | dict(zip(targets, found, strict=True))).values())

    by_value = dict(zip(body.outputs, outputs, strict=True))
    tracked = record_joint_vjp([by_value[value] for value in live], inputs, vjp, accumulates=True)
    return list((by_value | dict(zip(live, tracked, strict=True))).values())


@lru_cache(maxsize=256)
def _find_live_outputs(body: Graph, requiring_grad: frozenset[Value]) -> list[Value]:
    found = lower_group(body).find_downstream(set(requiring_grad))
    return [value for value in body.outputs if value in found]


def _launch_pass(task: _Pass, tensors: Sequence[Tensor]) -> list[Tensor]:
    if not task.targets:
        return []
    if not task.is_map:
        outputs = [empty(value.shape, value.dtype) for value in task.targets]
        source, blocks, packed = _generate_gather(task, tuple(x.strides for x in tensors))
        launch(source, blocks, *tensors, *outputs, packed)
        return outputs
    shape, (statements, scalars) = task.targets[0].shape, _generate_map(task)
    order = next((x.order for x in tensors if x.shape == shape and 0 not in x.strides), None)
    targets = {f"y{n}": empty(shape, value.dtype, order) for n, value in enumerate(task.targets)}
    operands = {f"t{n}": x for n, x in enumerate(tensors)}
    assign(statements, targets, lower_group(task.body).compute, **operands, **scalars)
    return list(targets.values())


def _build_writer(task: _Pass, load: Load, scalars: Table, numbers: Table | None) -> Writer:
    inputs = {value: n for n, value in enumerate(task.body.inputs)}
    seeds = {value: n for n, value in enumerate(task.seeds, len(inputs))}
    return Writer(lower_group(task.body), inputs, seeds, load, scalars, numbers)


@lru_cache(maxsize=256)
def _generate_map(task: _Pass) -> tuple[str, dict[str, float]]:
    scalars = Table("s{}")
    writer = _build_writer(task, lambda n, _: f"t{n}", scalars, None)
    write = writer.write_gradient if task.seeds else writer.write_value
    results = [f"y{n} = {write(value, ())};" for n, value in enumerate(task.targets)]
    return "\n    ".join(writer.lines + results), dict(scalars.values())


@lru_cache(maxsize=256)
def _generate_gather(task: _Pass, strides: tuple[Shape, ...]) -> tuple[Source, int, bytes]:
    """Return the source, the number of thread blocks, and the arguments after the tensors."""
    scalars, numbers = Table("T(s[{}])"), Table("n[{}]")

    def load(n: int, index: Index) -> str:
        offsets = [
            f"{place} * {numbers.name(('stride', n, axis), strides[n][axis])}"
            for axis, place in enumerate(index)
            if place != "0"
        ]
        pointer = f"(const {task.sources[n].dtype}*)data[{n}]"
        return f"T(widened(({pointer})[{' + '.join(offsets) or 0}]))"

    lines, parts = [], []
    for part, target in enumerate(task.targets):
        writer = _build_writer(task, load, scalars, numbers)
        write = writer.write_gradient if task.seeds else writer.write_value
        result = write(target, writer.unravel("element", target))
        lines += [f"if (part == {part}) {{", *writer.lines, f"return {result};", "}"]
        lanes = min(next_power_of_two(writer.terms // _TERMS_PER_LANE), THREADS)
        parts.append((-(-target.size * lanes // THREADS), target.size, lanes))
    code = _GROUP.format(
        compute=lower_group(task.body).compute,
        outputs=", ".join(value.dtype for value in task.targets),
        inputs=len(task.sources),
        numbers=len(numbers),
        scalars=len(scalars),
        parts="\n    ".join(lines),
    )
    whole, real = ([number for _, number in table.values()] for table in (numbers, scalars))
    packed = pack([parts, whole, 0, list(map(float, real)), 0])
    return Source("fused.cu", "fused<Group>", code), sum(part[0] for part in parts), packed
