"""Makes large tensors from small ones, and compares their repeats and times them."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from opcheck.backends.binding import Function
from opcheck.backends.cupy import device
from opcheck.backends.cupy.arrays import converted, copy, fill, joined, reshaped
from opcheck.backends.cupy.autograd import make_leaf, requires_grad
from opcheck.backends.cupy.formulas import computed, reduced
from opcheck.backends.cupy.invocation import Run
from opcheck.backends.cupy.sparse import densely
from opcheck.backends.cupy.staging import staging
from opcheck.backends.cupy.tensor import Tensor, empty
from opcheck.backends.cupy.transfers import Uploaded, upload
from opcheck.backends.room import HEADROOM, require_room
from opcheck.backends.timing import measure_median_seconds
from opcheck.core.call import BOTH, FORWARD, Call, Outcome
from opcheck.core.case import UPSTREAM
from opcheck.core.dtypes import FLOAT_DTYPES, Array
from opcheck.core.tiling import Tile, Tiling

# Neither the making nor the comparison must itself rely on 64-bit offsets.
_CHUNK = 2**30


def tiled_run(function: Function, call: Call, tiling: Tiling, count: int) -> Run:
    uploads = {}
    for name, buffer in call.all_buffers.items():
        uploads[name] = small = upload(buffer)
        if tile := tiling.output if name.startswith(f"{UPSTREAM}.") else tiling.find_tile(name):
            large = _tiled(small.values, tile, count)
            uploads[name] = Uploaded(
                large, make_leaf(large) if requires_grad(small.values) else large
            )
    scaled = {name: call.arguments[name] * count for name in tiling.scaled}
    return Run(function, replace(call, arguments=call.arguments | scaled), uploads)


def extremes_of(run: Run, tiling: Tiling, count: int) -> list[Outcome]:
    """Each element's least value among the repeats, and its greatest."""
    ends = [Outcome(error=run.error), Outcome(error=run.error)]
    for output in run.outputs or ():
        for end, values in zip(ends, _extremes(densely(output), tiling.output, count), strict=True):
            end.outputs.append(values)
    for name, gradient in run.gradients.items():
        if tile := tiling.find_tile(name):
            for end, values in zip(ends, _extremes(densely(gradient), tile, count), strict=True):
                end.gradients[name] = values
    return ends


def timings_of(run: Run) -> dict[str, float]:
    def between(start: Any, end: Any) -> float:
        end.synchronize()
        return device.cupy.cuda.get_elapsed_time(start, end) / 1000

    passes: dict[str, Callable[[], object]] = {FORWARD: run.forward}
    passes |= {BOTH: lambda: run.forward().backward()} if run.gradients else {}
    return {
        name: measure_median_seconds(own, device.record_event, between)
        for name, own in passes.items()
    }


@contextmanager
def room_for(call: Call, tiling: Tiling) -> Iterator[NotImplementedError]:
    """Gives the error for a kernel that runs out of memory, and gives all of it back afterwards."""
    pool = device.cupy.get_default_memory_pool()
    pool.free_all_blocks()
    room = device.cupy.cuda.runtime.memGetInfo()[0] - HEADROOM
    shortage, limit = require_room(call, tiling, room, "the GPU"), pool.get_limit()
    pool.set_limit(size=room + pool.total_bytes())
    try:
        yield shortage
    except MemoryError:
        raise shortage from None
    finally:
        pool.set_limit(size=limit)
        pool.free_all_blocks()


def _chunks(x: Tensor, axis: int) -> Iterator[Tensor]:
    step = math.ceil(x.shape[axis] / (x.size // _CHUNK + 1))
    return (x.along(axis, slice(start, start + step)) for start in range(0, x.shape[axis], step))


def _tiled(small: Tensor, tile: Tile, count: int) -> Tensor:
    split, repeats = tile.split(small.shape, count)
    shape = tuple(1 if axis in repeats else n for axis, n in enumerate(split))
    is_batched = tile == Tile() and small.ndim > 2 and small.strides[1] == 1
    order = (0, 1, *range(3, len(split)), 2) if is_batched else None  # channels stay last
    large = places = empty(split, small.dtype, order)
    if len(repeats) == 2:
        first, second = repeats
        sizes, strides = list(split), list(fill(large, 0).strides)
        sizes[second], strides[first] = 1, strides[first] + strides[second]
        places = large.strided(tuple(sizes), tuple(strides))
    for chunk in _chunks(places, repeats[0]):
        copy(chunk, reshaped(small, shape))
    return reshaped(large, tile.grow_shape(small.shape, count))


def _extremes(large: Tensor, tile: Tile, count: int) -> list[Array]:
    """A NaN wins both."""
    growth = tile.grow_shape((1,) * large.ndim, count)
    shape = tuple(n // factor for n, factor in zip(large.shape, growth, strict=True))
    split, repeats = tile.split(shape, count)
    # Not -x for integers: CUDA 13.0 drops a negation from their maximum of three.
    mirrored = "-x" if large.dtype in FLOAT_DTYPES else "~x"
    chunks = _chunks(reshaped(large, split), repeats[0])
    peaks = zip(*(reduced([mirrored, "x"], repeats, "Max", x=own) for own in chunks), strict=True)
    depth, height = (reduced(["x"], repeats, "Max", x=joined(own, repeats[0]))[0] for own in peaks)
    ends = (computed(mirrored, large.dtype, x=depth), converted(height, large.dtype))
    return [staging.download(reshaped(end, shape)) for end in ends]
