"""Draws a case's tensors. They depend only on the case's id and the seed."""

import hashlib
import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import PCG64, Generator

from opcheck.cases.exact_sums import Part, draw_cancelling, has_exact_sums
from opcheck.cases.sparsity import draw_entries, make_entry_mask
from opcheck.cases.values import Draw, draw_values
from opcheck.cases.views import CONTIGUOUS, keeps_contract, lay_out, layout_applies
from opcheck.core.arrays import Array, Device, DeviceArray, Shape, move_to
from opcheck.core.call import Buffer
from opcheck.core.case import ORDINARY, UPSTREAM, Case
from opcheck.core.dtypes import (
    get_dtype_name,
    ignore_float_errors,
    numpy_dtype,
    promote_dtypes,
    round_to,
    to_float64,
)
from opcheck.core.operand import Operand


def make_rng(*key: object) -> Generator:
    """Return a generator seeded by a hash of the key, the same in every process."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=16).digest()
    # The digest as 32-bit words, lowest first. NumPy is slow to split up one large integer.
    return Generator(PCG64(np.frombuffer(digest[::-1], "<u4").astype(np.uint32)))


def make_inputs(case: Case, seed: int) -> dict[str, Buffer]:
    rng, position, buffers = make_rng(case.data_id, seed), 0, {}
    for name, operand in case.operands.items():
        dtype, argument = operand.dtype or case.dtype, name.partition(".")[0]
        prepare: Any = operand.prepare
        draw, entries = Draw(operand, dtype, rng, position), None
        values = prepare() if case.is_given else draw_values(draw, case.values, argument)
        position += operand.role == "data"
        layout = case.layouts.get(argument, CONTIGUOUS)
        if operand.sparse:
            entries, layout = draw_entries(operand.sparse, operand.shape, rng), CONTIGUOUS
            values = np.where(make_entry_mask(entries, operand.shape), values, 0)
        buffers[name] = lay_out(
            _place(values, dtype, None if operand.on_host else case.device),
            (layout == CONTIGUOUS and operand.geometry) or layout,
            requires_grad=name in case.grad_operands,
            is_state=operand.is_state,
            on_host=operand.on_host,
            shard=operand.shard,
            entries=entries,
            is_captured=getattr(operand, "is_captured", False),
        )
        if operand.memory_of:
            buffers[name] = replace(buffers[name], base=buffers[operand.memory_of].base)
    return buffers


def make_upstream(case: Case, seed: int, output: str, shape: Shape, dtype: str) -> Buffer:
    """Draw the upstream gradient of one output."""
    rng = make_rng(case.data_id, seed, output)
    if case.is_given and has_exact_sums(case):
        values: Array = draw_cancelling(shape, Part.UPSTREAM, dtype, rng, case.device)
    elif case.is_given and math.prod(shape) == 1:
        # A loss's upstream gradient scales every gradient, and so does its rounding error. That is
        # least just below a power of two, where it hides no wrong scale.
        size = rng.uniform(1.875, 1.98) * rng.choice([-1, -0.25, 0.25, 1])
        values = np.full(shape, size)
    elif case.device and case.values == ORDINARY:
        values = _draw_on_device(case.device, shape, dtype, rng)
    else:
        values = draw_values(Draw(Operand(shape, "parameter"), dtype, rng), case.values, UPSTREAM)
    layout = case.layouts.get(UPSTREAM, CONTIGUOUS)
    if layout != CONTIGUOUS and not layout_applies(layout, shape):
        # This is the one view that even a single number has.
        layout = "offset" if keeps_contract(case.contract, UPSTREAM, "offset") else CONTIGUOUS
    return lay_out(_place(values, dtype, case.device), layout)


def make_initial_gradient(case: Case, seed: int, name: str) -> Buffer:
    """Draw ordinary values in the shape and dtype of an operand, for its gradient to start from."""
    operand, rng = case.operands[name], make_rng(case.data_id, seed, "companion", name)
    dtype = operand.dtype or case.dtype
    if case.device and not operand.on_host:
        values = _draw_on_device(case.device, operand.shape, dtype, rng)
    else:
        values = round_to(rng.standard_normal(operand.shape), dtype)
    return lay_out(values, CONTIGUOUS, on_host=operand.on_host, shard=operand.shard)


@ignore_float_errors
def scale_to(values: Array, dtype: str, factor: float = 1) -> Array:
    """Multiply values and round them to `dtype`. If that changes nothing, they are not copied."""
    if factor == 1:
        return values if values.dtype == numpy_dtype(dtype) else round_to(values, dtype)
    if not isinstance(values, DeviceArray):
        return round_to(to_float64(values) * factor, dtype)
    wider = promote_dtypes([get_dtype_name(values.dtype), dtype])
    return scale_to(scale_to(values, wider) * factor, dtype)


def _place(values: Array, dtype: str, device: Device | None) -> Array:
    return move_to(device, scale_to(values, dtype))


def _draw_on_device(device: Device, shape: Shape, dtype: str, rng: Generator) -> Array:
    """Draw standard normal values. Generators are coarse in 16 bits, so those are rounded."""
    drawn = numpy_dtype(promote_dtypes([dtype, "float32"]))
    return scale_to(device.draw_normal(shape, drawn, int(rng.integers(2**63))), dtype)
