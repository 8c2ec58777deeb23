"""A case's data. It depends only on the case's id and the seed."""

import hashlib
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from opcheck.call import Buffer
from opcheck.case import UPSTREAM, Case, Operand
from opcheck.cases.values import Draw, drawn
from opcheck.cases.views import CONTIGUOUS, applies, laid_out
from opcheck.dtypes import FLOATS, Shape, narrowed


def _seeded(*key: object) -> Generator:
    digest = hashlib.blake2b(repr(key).encode(), digest_size=16).digest()
    return np.random.default_rng(int.from_bytes(digest))


def input_buffers(case: Case, seed: int) -> dict[str, Buffer]:
    rng, position, buffers = _seeded(case.id, seed), 0, {}
    for name, operand in case.operands.items():
        dtype = operand.dtype or case.dtype
        values = narrowed(drawn(Draw(operand, dtype, rng, position), case.values), dtype)
        position += operand.role == "data"
        learns = operand.role in ("data", "parameter") and dtype in FLOATS
        buffers[name] = replace(
            laid_out(values, case.layouts.get(name.partition(".")[0], CONTIGUOUS)),
            needs_gradient=case.gradients and learns,
            is_state=operand.role == "state",
            on_host=operand.on_host,
        )
    return buffers


def upstream_buffer(case: Case, seed: int, output: str, shape: Shape, dtype: str) -> Buffer:
    draw = Draw(Operand(shape, "parameter"), dtype, _seeded(case.id, seed, output))
    layout = case.layouts.get(UPSTREAM, CONTIGUOUS)
    if layout != CONTIGUOUS and not applies(layout, shape):
        layout = "offset"  # the one view that even a single number has
    return laid_out(narrowed(drawn(draw, case.values), dtype), layout)
