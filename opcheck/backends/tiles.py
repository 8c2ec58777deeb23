"""Large cases: a small call is repeated on the device, and its repeats are compared and timed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from opcheck.backends.adapter import Adapter, Tensor, Upload
from opcheck.backends.base import HOST, classify_exception, is_out_of_memory
from opcheck.backends.binding import Function
from opcheck.backends.driver import GIB, HEADROOM
from opcheck.backends.host_memory import measure_host_memory
from opcheck.backends.repeats import lay_out_repeats
from opcheck.backends.run import Run
from opcheck.core.arrays import Array
from opcheck.core.call import BOTH, FORWARD, Buffer, Call, Outcome
from opcheck.core.case import UPSTREAM
from opcheck.core.dtypes import numpy_dtype
from opcheck.core.steps import name_extremes
from opcheck.core.tiling import Tile, Tiling

# For a device whose free memory is unknown, as a CPU's is. With two threads, anything much larger
# would outlast the time that a call is given.
_DEFAULT_LIMIT = 2 * GIB


def run_tiled(adapter: Adapter, function: Function, call: Call, tiling: Tiling) -> Outcome:
    """Return two runs for each count: every element's least and greatest value over the repeats.

    Raise NotImplementedError if memory is short.
    """

    def run_each_count() -> Outcome:
        ends: dict[str, Outcome] = {}
        try:
            for count in tiling.counts:
                both = _run(adapter, function, call, tiling, count)
                ends.update(zip(name_extremes(count), both, strict=True))
        except Exception as error:  # caught here, since its frames hold the large tensors
            return Outcome(error=classify_exception(error, in_backward=False))
        outcome = Outcome.combine(ends)
        outcome.timings = outcome.all_runs[0].timings
        return outcome

    if not tiling.is_large:
        return run_each_count()
    limit = _measure_limit(adapter)
    short = f"memory is short: {max(limit, 0) / GIB:.0f} GiB may be used on {adapter.device}"
    if (needed := _estimate_bytes(call, tiling)) > limit:
        raise NotImplementedError(f"{short}, and the tensors take {needed / GIB:.0f} GiB")
    with adapter.limit_memory(limit, tiling):
        outcome = run_each_count()
    if is_out_of_memory(outcome.error):
        raise NotImplementedError(f"{short}, and the kernel wants more")
    return outcome


def _measure_limit(adapter: Adapter) -> int:
    """Return the bytes that a large case's tensors may take."""
    free = adapter.measure_free_memory()
    limit = _DEFAULT_LIMIT if free is None else free - HEADROOM
    uses_host = free is None or adapter.tiles_on_host
    if not uses_host or (available := measure_host_memory()) is None:
        return limit
    # The host holds up to two copies of a tensor in transit, and a third if it is the device too.
    copies = 3 if adapter.backend.card() == HOST else 2
    return min(limit, available // copies)


def _run(
    adapter: Adapter, function: Function, call: Call, tiling: Tiling, count: int
) -> list[Outcome]:
    def upload(name: str, buffer: Buffer) -> Upload:
        if not (tile := _find_tile(tiling, name)):
            return adapter.upload(buffer)
        if tile.step:
            return adapter.upload(_repeat_indices(buffer, tile.step, count))
        return adapter.upload_tiled(buffer, lay_out_repeats(buffer, tile, count))

    scaled = {name: call.arguments[name] * count for name in tiling.scaled}
    run = Run(adapter, function, replace(call, arguments=call.arguments | scaled), upload)
    run.forward().backward()
    least, greatest = Outcome(error=run.error), Outcome(error=run.error)
    if is_out_of_memory(run.error):
        return [least, greatest]
    for output in run.outputs or ():
        low, high = _download_extremes(adapter, output, tiling.output, count)
        least.outputs.append(low)
        greatest.outputs.append(high)
    for name, gradient in run.gradients.items():
        if tile := tiling.find_tile(name):
            ends = _download_extremes(adapter, gradient, tile, count)
            least.gradients[name], greatest.gradients[name] = ends
    for name, buffer in call.buffers.items():
        if buffer.is_state and (tile := tiling.find_tile(name)):
            ends = _download_extremes(adapter, run.uploads[name].tensor, tile, count)
            least.state[name], greatest.state[name] = (end.reshape(-1) for end in ends)
    if call.timed and not run.error:
        least.timings = _time_passes(adapter, run)
    return [least, greatest]


def _repeat_indices(small: Buffer, step: int, count: int) -> Buffer:
    """Repeat along the first axis, adding `step` each time. A negative index stands for none."""
    indices = small.view()
    large = np.concatenate(
        [np.where(indices < 0, indices, indices + n * step) for n in range(count)]
    )
    strides = tuple(math.prod(large.shape[axis + 1 :]) for axis in range(large.ndim))
    return replace(small, base=large.reshape(-1), shape=large.shape, strides=strides, offset=0)


def _find_tile(tiling: Tiling, name: str) -> Tile | None:
    return tiling.output if name.startswith(f"{UPSTREAM}.") else tiling.find_tile(name)


def _download_extremes(adapter: Adapter, large: Tensor, tile: Tile, count: int) -> Sequence[Array]:
    if not large.shape:  # one for all repeats, such as a whole tensor's scale
        return [np.asarray(adapter.download(large))] * 2
    growth = tile.grow_shape((1,) * len(large.shape), count)
    shape = tuple(n // factor for n, factor in zip(large.shape, growth, strict=True))
    ends = adapter.download_extremes(large, *tile.split(shape, count))
    return [end.reshape(shape) for end in ends]


def _time_passes(adapter: Adapter, run: Run) -> dict[str, float]:
    def run_both() -> None:
        run.tape.forward()
        run.tape.vjp(run.upstream)

    passes: dict[str, Callable[[], object]] = {FORWARD: run.tape.forward}
    if run.gradients:
        passes[BOTH] = run_both
    measured = {name: adapter.measure_seconds(work) for name, work in passes.items()}
    return {name: seconds for name, seconds in measured.items() if seconds is not None}


def _estimate_bytes(call: Call, tiling: Tiling) -> int:
    """Add up the tiled inputs and outputs, each with its gradient."""
    total = 0
    for name, buffer in call.all_buffers.items():
        if tile := _find_tile(tiling, name):
            copies = 2 if buffer.requires_grad or name not in call.buffers else 1
            elements = math.prod(tile.grow_shape(buffer.shape, max(tiling.counts)))
            total += copies * elements * buffer.base.itemsize
    return max(total, max(tiling.elements, default=0) * numpy_dtype(call.dtype).itemsize)
