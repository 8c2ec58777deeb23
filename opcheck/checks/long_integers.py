"""Judges int64 values past 2**53, which the float64 reference cannot hold.

Each value is high * B + low, with small parts. Where an op only moves, compares, adds or scales its
operands, the parts of its results do not depend on B. So the reference works with B = 2**30 and the
kernel with B = 2**54, and the kernel's results are brought back to the smaller B.
"""

from dataclasses import replace

import numpy as np

from opcheck.cases.values import HIGH_BIT
from opcheck.core.arrays import Array
from opcheck.core.call import Buffer, Call, Outcome, Sparse
from opcheck.reference.evaluation import Evaluation

_KERNELS_BIT = 54
CAUSE = f"the kernel got 2**{_KERNELS_BIT} wherever these numbers have 2**{HIGH_BIT}"


def is_independent_of_base(reference: Evaluation) -> bool:
    """True if the parts of the exact results stay as they are with twice the B."""
    if any(reference.dtype(name) not in ("int64", "bool") for name in reference.outputs):
        return False
    doubled = _move_inputs(reference, HIGH_BIT + 1)
    other = Evaluation(reference.op, reference.case, reference.seed, given=doubled)
    results = [(reference.exact(name), other.exact(name)) for name in reference.outputs]
    # The high parts must also fit beside the kernel's B.
    limit = 2.0 ** (62 - _KERNELS_BIT + HIGH_BIT)
    return all(
        (np.abs(own) < limit).all()
        and np.array_equal(_move(own.astype(np.int64), HIGH_BIT, HIGH_BIT + 1), theirs)
        for own, theirs in results
    )


def widen_call(reference: Evaluation) -> Call:
    return reference.call.with_buffers(_move_inputs(reference, _KERNELS_BIT))


def narrow_outcome(outcome: Outcome) -> Outcome:
    outputs = [
        y if isinstance(y, Sparse) or y.dtype != np.int64 else _move(y, _KERNELS_BIT, HIGH_BIT)
        for y in outcome.outputs
    ]
    return replace(outcome, outputs=outputs)


def _move_inputs(reference: Evaluation, bit: int) -> dict[str, Buffer]:
    return {
        name: replace(buffer, base=_move(buffer.base, HIGH_BIT, bit))
        for name, buffer in reference.inputs.items()
        if buffer.base.dtype == np.int64
    }


def _move(values: Array, old: int, new: int) -> Array:
    """Move the high parts from one bit to another. A low part that is too large stays wrong."""
    high = ((values >> (old - 1)) + 1) >> 1
    most = 2 ** (min(old, new) - 1)
    return np.asarray((high << new) + np.clip(values - (high << old), -most, most))
