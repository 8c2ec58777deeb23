"""The adapter for the shipped backend's own tensors."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial

import numpy as np

from opcheck.backends.adapter import Adapter, Gradients, Tape, Upload, Upstream
from opcheck.backends.arena import Arena
from opcheck.backends.base import Backend
from opcheck.backends.blocks import BlockRunner
from opcheck.backends.cupy import device, generator
from opcheck.backends.cupy.arrays import concat, convert, copy, fill, view_or_copy
from opcheck.backends.cupy.autograd import backpropagate, make_leaf
from opcheck.backends.cupy.formulas import evaluate, reduce_terms
from opcheck.backends.cupy.ops.products import matmul
from opcheck.backends.cupy.sparse import SparseTensor, densify
from opcheck.backends.cupy.staging import as_device_tensor, staging
from opcheck.backends.cupy.streams import CupyStreams
from opcheck.backends.cupy.tensor import Tensor, empty
from opcheck.backends.repeats import CHUNK, RepeatLayout
from opcheck.core.arrays import Array, Shape
from opcheck.core.call import Buffer, Call, Entries, Returned, Sparse
from opcheck.core.dtypes import FLOAT_DTYPES, NARROW_DTYPES, get_dtype_name
from opcheck.core.operand import ROWS

# A product of this size fills a large card for about a millisecond.
LOAD_SIZE = 2048


class _Tape(Tape):
    """A sparse tensor is differentiated through its stored values."""

    _outputs: list[Tensor | SparseTensor]

    def forward(self) -> list[Tensor | SparseTensor]:
        before = device.launches
        self._outputs = self.call_kernel(self.tensors)
        self._count_launches(before)
        return self._outputs

    def vjp(self, upstream: Upstream, keep_graph: bool = False) -> Gradients:
        return self.accumulate(upstream, {}, keep_graph)

    def accumulate(self, upstream: Upstream, totals: Gradients, keep_graph: bool) -> Gradients:
        before, seeds = device.launches, []
        for index, g in upstream.items():
            y = self._outputs[index]
            g = convert(g, y.dtype)  # among mixed dtypes, the output may be the wider one
            seeds.append((y, g) if isinstance(y, Tensor) else (y.values, y.gather_stored(g)))
        onto = [
            (x, total) if isinstance(x := self.inputs[name], Tensor) else (x.values, total.values)
            for name, total in totals.items()
        ]
        leaves = [x if isinstance(x, Tensor) else x.values for x in self.inputs.values()]
        found = zip(self.inputs.items(), backpropagate(seeds, leaves, onto), strict=True)
        totals = {
            name: g if isinstance(x, Tensor) else x.with_values(densify(g))
            for (name, x), g in found
            if g
        }
        self._count_launches(before)
        return totals

    def _count_launches(self, before: int) -> None:
        if self.call.graph and self.adapter.block_runner:
            self.adapter.block_runner.counts["kernels"] += device.launches - before


class _Streams(CupyStreams):
    def launch_load(self) -> None:
        x = fill(empty((LOAD_SIZE, LOAD_SIZE), "float64"), 1)
        matmul(x, x)

    def blank(self, memory: Tensor) -> Callable[[], object]:
        values = copy(empty(memory.shape, memory.dtype), memory)
        fill(memory, math.nan if memory.dtype in FLOAT_DTYPES + NARROW_DTYPES else 0)
        return partial(copy, memory, values)


class CupyAdapter(Adapter):
    tape_type = _Tape
    streams = _Streams()
    seed = staticmethod(generator.seed)
    measure_free_memory = staticmethod(device.measure_free_memory)
    limit_memory = staticmethod(device.limit_memory)
    measure_seconds = staticmethod(device.measure_seconds)

    def __init__(self, backend: Backend, block_runner: BlockRunner) -> None:
        super().__init__(backend)
        self.device, self.block_runner = "the GPU", block_runner

    def find_obstacle(self, call: Call) -> str | None:
        if call.is_multi_device:
            return "it keeps all shards on one GPU"
        return None if call.dtype in call.op.dtypes else f"it has no kernel for {call.dtype}"

    def synchronize(self, after_exception: bool) -> None:
        try:
            device.finish()
        finally:
            staging.deliver()
        staging.release()

    def upload(self, buffer: Buffer, slot: Tensor | None = None) -> Upload:
        track = make_leaf if buffer.requires_grad else Tensor.alias
        place = _place_on_host if buffer.on_host else staging.upload
        if buffer.entries is None:
            base = buffer.base
            if slot and not buffer.on_host:
                target = Tensor(slot.address, slot, get_dtype_name(base.dtype), base.shape, (1,))
                memory = staging.upload(base, target)
            else:
                memory = place(base)
            view = memory.strided(buffer.shape, buffer.strides, buffer.offset)
            return Upload(buffer, memory, track(view))
        indices = buffer.entries.indices
        values = place(buffer.view()[indices])
        if buffer.entries.storage != ROWS:
            indices += (np.searchsorted(indices[0], np.arange(buffer.shape[0] + 1)),)
        places = (place(index.astype(np.int64)) for index in indices)
        return Upload(buffer, values, SparseTensor(buffer.shape, track(values), *places))

    def upload_view(self, owner: Upload, buffer: Buffer) -> Upload:
        view = owner.memory.strided(buffer.shape, buffer.strides, buffer.offset)
        return Upload(buffer, owner.memory, make_leaf(view) if buffer.requires_grad else view)

    def reserve(self, buffer: Buffer, size: int) -> Tensor:
        return empty((size,), "uint8")

    def download(self, tensor: Tensor | SparseTensor) -> Returned:
        if isinstance(tensor, Tensor):
            return staging.download(tensor)
        indices = tuple(staging.download(index) for index in (tensor.rows, tensor.columns) if index)
        return Sparse(
            tensor.shape, Entries(tensor.storage, indices), staging.download(tensor.values)
        )

    def download_memory(self, upload: Upload) -> Array:
        if not (upload.buffer.entries and upload.buffer.is_state):
            return staging.download(upload.memory)
        values, rows = map(as_device_tensor, (upload.tensor.values, upload.tensor.rows))
        dense = SparseTensor(upload.tensor.shape, values, rows).to_dense()
        return staging.download(dense).reshape(-1)

    def poison_allocations(self, arena: Arena, resizable: bool) -> AbstractContextManager[object]:
        def allocate_poisoned(size: int) -> Tensor:
            block = Tensor(*device.allocate_from_pool(size), "uint8", (size,), (1,))
            return fill(block, arena.poison)

        def allocate(size: int) -> tuple[int, object]:
            block = arena.allocate(size, allocate_poisoned)
            return block.address, block

        return device.use_allocator(allocate)

    def count_unequal(self, bands: Sequence[Tensor], poison: int) -> Array:
        return (staging.read(concat(bands)).reshape(len(bands), -1) != poison).sum(1)

    def upload_tiled(self, buffer: Buffer, layout: RepeatLayout) -> Upload:
        small = view_or_copy(self.upload(buffer).tensor, layout.single)
        memory = empty((layout.size,), small.dtype)
        if layout.has_gaps:
            fill(memory, 0)
        for chunk in _split_chunks(memory.strided(*layout.places), layout.axis):
            copy(chunk, small)
        large = memory.strided(*layout.large)
        return Upload(buffer, memory, make_leaf(large) if buffer.requires_grad else large)

    def download_extremes(self, large: Tensor, split: Shape, axes: Shape) -> Sequence[Array]:
        x = view_or_copy(densify(large), split)
        if x.dtype not in NARROW_DTYPES:
            return [staging.download(end) for end in _find_extremes(x, axes)]
        # Codes are compared, since a conversion back to float8 would saturate an infinity.
        codes = x.reinterpret("uint8" if x.dtype == "float8_e8m0fnu" else "int8")
        ends = _find_extremes(codes, axes, key="(x < 0 ? x ^ 127 : x)")
        return [staging.download(end.reinterpret(x.dtype)) for end in ends]


def _find_extremes(x: Tensor, axes: Shape, key: str = "x") -> list[Tensor]:
    """Return the least and greatest values. key: orders them, and is its own inverse."""
    # The minimum is the mirror image of the mirrored values' maximum. Integers are not
    # mirrored by -x, since CUDA 13.0 drops a negation from their maximum of three.
    mirror = "-" if x.dtype in FLOAT_DTYPES else "~"
    chunks = _split_chunks(x, axes[0])
    peaks = zip(*(reduce_terms([mirror + key, key], axes, "Max", x=c) for c in chunks), strict=True)
    low, high = (reduce_terms(["x"], axes, "Max", x=concat(parts, axes[0]))[0] for parts in peaks)
    low = evaluate(f"{mirror}x", low.dtype, x=low)
    return [evaluate(key, x.dtype, x=end) for end in (low, high)]


def _place_on_host(array: Array) -> Tensor:
    host, mapped = staging.reserve(array.shape, get_dtype_name(array.dtype))
    host[...], mapped.on_host = array, True
    return mapped


def _split_chunks(x: Tensor, axis: int) -> Iterator[Tensor]:
    step = math.ceil(x.shape[axis] / (x.size // CHUNK + 1))
    return (x.along(axis, slice(start, start + step)) for start in range(0, x.shape[axis], step))
