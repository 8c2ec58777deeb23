"""Draws a case's tensors. They depend only on the case's id and the seed."""

import hashlib

import numpy as np
from numpy.random import PCG64, Generator

from opcheck.cases.sparsity import draw_entries, make_entry_mask
from opcheck.cases.values import Draw, draw_values
from opcheck.cases.views import CONTIGUOUS, lay_out, layout_applies
from opcheck.core.arrays import Shape
from opcheck.core.call import Buffer
from opcheck.core.case import UPSTREAM, Case
from opcheck.core.dtypes import round_to
from opcheck.core.operand import Operand


def make_rng(*key: object) -> Generator:
    """Return a generator seeded by a hash of the key, the same in every process."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=16).digest()
    # The digest as 32-bit words, lowest first. NumPy is slow to split up one large integer.
    return Generator(PCG64(np.frombuffer(digest[::-1], "<u4").astype(np.uint32)))


def make_inputs(case: Case, seed: int) -> dict[str, Buffer]:
    rng, position, buffers = make_rng(case.data_id, seed), 0, {}
    for name, operand in case.operands.items():
        dtype = operand.dtype or case.dtype
        values, entries = draw_values(Draw(operand, dtype, rng, position), case.values), None
        position += operand.role == "data"
        layout = case.layouts.get(name.partition(".")[0], CONTIGUOUS)
        if operand.sparse:
            entries, layout = draw_entries(operand.sparse, operand.shape, rng), CONTIGUOUS
            values = np.where(make_entry_mask(entries, operand.shape), values, 0)
        buffers[name] = lay_out(
            round_to(values, dtype),
            (layout == CONTIGUOUS and operand.geometry) or layout,
            requires_grad=name in case.grad_operands,
            is_state=operand.is_state,
            on_host=operand.on_host,
            shard=operand.shard,
            entries=entries,
        )
    return buffers


def make_upstream(case: Case, seed: int, output: str, shape: Shape, dtype: str) -> Buffer:
    """Draw the upstream gradient of one output."""
    draw = Draw(Operand(shape, "parameter"), dtype, make_rng(case.data_id, seed, output))
    layout = case.layouts.get(UPSTREAM, CONTIGUOUS)
    if layout != CONTIGUOUS and not layout_applies(layout, shape):
        layout = "offset"  # the one view that even a single number has
    return lay_out(round_to(draw_values(draw, case.values), dtype), layout)


def make_initial_gradient(case: Case, seed: int, name: str) -> Buffer:
    """Draw ordinary values in the shape and dtype of an operand, for its gradient to start from."""
    operand = case.operands[name]
    values = make_rng(case.data_id, seed, "companion", name).standard_normal(operand.shape)
    values = round_to(values, operand.dtype or case.dtype)
    return lay_out(values, CONTIGUOUS, on_host=operand.on_host, shard=operand.shard)
