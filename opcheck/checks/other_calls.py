"""Makes calls that differ from a case's own call in one respect, to be run around it."""

from dataclasses import replace

import numpy as np

from opcheck.cases.data import make_inputs, make_upstream
from opcheck.cases.sparsity import find_entries, make_entry_mask
from opcheck.cases.views import refill
from opcheck.checks.trial import Trial
from opcheck.core.call import Buffer, Call
from opcheck.core.dtypes import FLOAT_DTYPES, get_dtype_name, round_to, to_float64
from opcheck.reference.evaluation import Evaluation


def change_data(trial: Trial, only: str = "") -> Call:
    """Return the call with new data in the argument `only`, or else in all of its tensors."""
    call, case, seed = trial.evaluation.call, trial.case.bare, trial.evaluation.seed + 1
    buffers = make_inputs(case, seed)
    if case.is_given:  # the seed does not change them
        buffers = {name: _halve(buffer) for name, buffer in buffers.items()}
    for name, buffer in call.all_buffers.items():
        if buffer.entries and not case.is_given:
            buffers[name] = _move_entries(buffer)
        elif name not in buffers:
            dtype = get_dtype_name(buffer.base.dtype)
            buffers[name] = make_upstream(case, seed, name, buffer.shape, dtype)
    chosen = {name: b for name, b in buffers.items() if only in ("", name.partition(".")[0])}
    return call.with_buffers(chosen)


def change_option(trial: Trial, option: str) -> Call:
    """Return the call with the option's usual value, on the same tensors wherever they fit."""
    reference, case, buffers = trial.evaluation, trial.case, trial.evaluation.call.buffers
    point = {name: value for name, value in case.params.items() if name != option}
    usual = reference.op.space.make_case(case.op, case.dtype, point | {"gradients": case.gradients})
    other = Evaluation(reference.op, usual or case, reference.seed).call
    ours = {name: (b.shape, b.base.dtype) for name, b in buffers.items()}
    fitting = [n for n, b in other.buffers.items() if (b.shape, b.base.dtype) == ours.get(n)]
    return other.with_buffers({name: buffers[name] for name in fitting})


def change_dtype(trial: Trial, dtype: str) -> Call:
    """Return the call with its values converted to another dtype, in contiguous tensors."""
    reference, case, call = trial.evaluation, trial.case, trial.evaluation.call
    if reference.op.is_traced_per_dtype:
        traced = reference.op.space.make_case(case.op, dtype, dict(case.params))
        return Evaluation(reference.op, traced or case, reference.seed).call
    converted = {
        name: refill(buffer, round_to(to_float64(buffer.view()), dtype))
        for name, buffer in call.all_buffers.items()
        if get_dtype_name(buffer.base.dtype) == case.dtype
    }
    return replace(make_contiguous(call).with_buffers(converted), dtype=dtype)


def make_contiguous(call: Call) -> Call:
    return call.with_buffers({name: refill(b, b.view()) for name, b in call.all_buffers.items()})


def _move_entries(buffer: Buffer) -> Buffer:
    """Move a sparse tensor's entries but keep their number, by which a cache may know it."""
    assert buffer.entries is not None
    stored = np.roll(make_entry_mask(buffer.entries, buffer.shape), 1, 0)
    moved = refill(buffer, np.roll(buffer.view(), 1, 0))
    return replace(moved, entries=find_entries(buffer.entries.storage, stored))


def _halve(buffer: Buffer) -> Buffer:
    dtype = get_dtype_name(buffer.base.dtype)
    if dtype not in FLOAT_DTYPES:
        return buffer
    return replace(buffer, base=round_to(to_float64(buffer.base) / 2, dtype))
