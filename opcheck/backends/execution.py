"""The path of a call through a backend, whatever its library."""

import math
from dataclasses import replace

from opcheck.backends.adapter import Adapter
from opcheck.backends.base import classify_exception, get_form_kernels, list_general_kernels
from opcheck.backends.binding import Function, bind_kernel
from opcheck.backends.blocks import merge_precisions
from opcheck.backends.programs import has_compiler
from opcheck.backends.steps import play
from opcheck.backends.tiles import run_tiled
from opcheck.core.call import Buffer, Call, ExecutionError, Outcome
from opcheck.core.errors import UsageError
from opcheck.core.precision import Precision

_VECTOR_BYTES = 16


def execute(adapter: Adapter, call: Call) -> Outcome:
    """Make a call's runs and wait for their results."""
    outcome = launch(adapter, call)
    has_raised = any(run.error and run.error.kind == "exception" for run in outcome.all_runs)
    lost = settle(adapter, after_exception=has_raised)
    return Outcome(error=lost) if lost else outcome


def launch(adapter: Adapter, call: Call) -> Outcome:
    """Make a call's runs without waiting. On a GPU, the outcome's arrays are filled by `settle`."""
    if obstacle := adapter.find_obstacle(call):
        return Outcome(error=ExecutionError("unsupported", obstacle))
    precision = Precision()
    try:
        with adapter.scope(call):
            precision = _read_precision(adapter, call)
            outcome = _run_block(adapter, call, precision) if call.graph else _run_op(adapter, call)
    except UsageError:  # such as a toggle's bad value, which is no fault of the kernel
        raise
    except Exception as error:
        outcome = Outcome(error=classify_exception(error, in_backward=False))
    outcome.set_precision(precision)
    return outcome


def settle(adapter: Adapter, after_exception: bool = False) -> ExecutionError | None:
    """Wait for the device. Return a crash if it was lost, as after an illegal access."""
    try:
        adapter.synchronize(after_exception)
    except Exception as error:
        return ExecutionError("crash", f"the device was lost: {error}".splitlines()[0])
    return None


def _read_precision(adapter: Adapter, call: Call) -> Precision:
    if not call.graph:
        precision = adapter.backend.precision(call.op, call.dtype)
        # cuBLAS may split a product of misaligned views at any size.
        buffers = call.all_buffers.values() if precision.split_to_fill and call.device else ()
        is_misaligned = any(map(_is_misaligned_view, buffers))
        return replace(precision, split_to_fill=False) if is_misaligned else precision
    if adapter.block_runner:
        return adapter.block_runner.read_precision(call.graph)
    return merge_precisions(adapter.backend, call.graph)


def _is_misaligned_view(buffer: Buffer) -> bool:
    axes = [(n, step) for n, step in zip(buffer.shape, buffer.strides, strict=True) if n > 1]
    has_gaps = sum((n - 1) * step for n, step in axes) >= math.prod(buffer.shape)
    starts = [buffer.offset, *(step for _, step in axes if has_gaps and step > 1)]
    return any(start * buffer.base.itemsize % _VECTOR_BYTES for start in starts)


def _run_op(adapter: Adapter, call: Call) -> Outcome:
    backend = adapter.backend
    if not (kernels := backend.kernels(call.op.name)):
        raise NotImplementedError(f"the backend has no kernel for {call.op.name}")
    kernel = kernels[call.kernel] if call.kernel else next(iter(kernels.values()))
    if call.form:
        kernel = get_form_kernels(backend, call.form)[call.op.name]
    invoker = adapter.programs.invoke if has_compiler(backend) else None
    function = bind_kernel(backend, call, kernel, adapter.stand_ins, invoker)
    with adapter.select_kernel(kernel, call):
        return _run(adapter, function, call)


def _run_block(adapter: Adapter, call: Call, precision: Precision) -> Outcome:
    backend, runner = adapter.backend, adapter.block_runner
    if runner is None or has_compiler(backend):
        kernels = runner.kernels if runner else list_general_kernels(backend)
        return _run(adapter, adapter.programs.bind_block(call.op.name, kernels), call)
    outcome = _run(adapter, runner.begin_call(call, precision), call)
    outcome.counts = dict(+runner.counts)
    return outcome


def _run(adapter: Adapter, function: Function, call: Call) -> Outcome:
    if call.tiling:
        return run_tiled(adapter, function, call, call.tiling)
    return play(adapter, function, call)
