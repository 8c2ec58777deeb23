"""Compares the results of two runs bit for bit."""

from contextlib import suppress

import numpy as np

from opcheck.cases.sparsity import densify
from opcheck.core.arrays import Array
from opcheck.core.bits import have_same_bits, mark_changes
from opcheck.core.call import Call, Outcome, Returned, Sparse
from opcheck.core.dtypes import to_float64
from opcheck.core.result import GRADIENT
from opcheck.judge.wording import locate_errors


def name_tensors(outcome: Outcome, call: Call) -> dict[str, Array]:
    """Return a run's outputs, gradients and state, by name."""
    names, buffers = call.op.outputs, call.buffers if outcome.state else {}
    if len(outcome.outputs) > len(names) == 1:
        names = tuple(f"{names[0]}.{index}" for index in range(len(outcome.outputs)))
    found: dict[str, Returned | None] = dict(zip(names, outcome.outputs, strict=False))
    found |= {GRADIENT + name: gradient for name, gradient in outcome.gradients.items()}
    found |= {name: buffers[name].view(base) for name, base in outcome.state.items()}
    return {name: _to_dense(tensor) for name, tensor in found.items() if tensor is not None}


def describe_differences(first: Outcome, second: Outcome, call: Call) -> dict[str, str]:
    """Describe each tensor that differs between two runs, by name."""
    ours, theirs = name_tensors(first, call), name_tensors(second, call)
    texts = {name: describe_difference(ours.get(name), theirs.get(name)) for name in ours | theirs}
    return {name: text for name, text in texts.items() if text}


def describe_difference(first: Array | None, second: Array | None) -> str | None:
    if first is None or second is None:
        return "it is missing from one run"
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return f"{first.dtype} {list(first.shape)} became {second.dtype} {list(second.shape)}"
    if have_same_bits(first, second):
        return None
    changed = mark_changes(first, second)
    index = np.unravel_index(np.argmax(changed), changed.shape)
    before, after = (float(to_float64(tensor[index])) for tensor in (first, second))
    place = f" at {[int(i) for i in index]}" if index else ""
    return f"{before!r} became {after!r}{place}\n  {locate_errors(changed, 'different')}"


def _to_dense(tensor: Returned) -> Array:
    """Make a sparse result dense, since the order of its entries means nothing."""
    if not isinstance(tensor, Sparse):
        return tensor
    with suppress(ValueError):  # its indices are out of range, which parity reports
        return densify(tensor)
    return tensor.values
