"""Finds how a kernel misreads an input: it swaps two axes, or never reads the end of one."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np

from opcheck.cases.data import scale_to
from opcheck.cases.views import CONTIGUOUS, lay_out
from opcheck.checks.trial import Trial
from opcheck.core.call import Buffer, Call, Outcome
from opcheck.core.clues import Unread
from opcheck.core.dtypes import FLOAT_DTYPES, equal_or_nan, get_dtype_name, to_float64
from opcheck.core.result import Status
from opcheck.judge.bits import describe_differences

# So many inputs are tried, and so many of the last axes of each.
_MAX_INPUTS, _MAX_AXES = 3, 3


def find_swapped_axes(
    trial: Trial, outcome: Outcome, tensor: str
) -> tuple[str, tuple[int, int]] | None:
    """Find an input and two of its axes, with which swapped the reference gives this output."""
    reference, floats = trial.evaluation, _list_floats(trial)
    if tensor not in reference.outputs or floats.keys() != reference.inputs.keys():
        return None
    got = outcome.outputs[reference.outputs.index(tensor)]
    if not isinstance(got, np.ndarray):
        return None
    for name, buffer in list(floats.items())[:_MAX_INPUTS]:
        for axes in combinations(range(len(buffer.shape))[-_MAX_AXES:], 2):
            other = _with_input(trial, name, lay_out(buffer.view().swapaxes(*axes), CONTIGUOUS))
            try:
                shape = other.evaluation.shape(tensor)
            except Exception:  # a reference may refuse that shape in any way
                continue
            # An output that is laid out as this input is may be swapped along with it.
            answers = [got, got.swapaxes(*axes)] if got.ndim == len(buffer.shape) else [got]
            for answer in (to_float64(answer) for answer in answers if answer.shape == shape):
                if other.judge.verdict({tensor: answer}, outcome.precision).status is Status.PASS:
                    return name, axes
    return None


def find_unread(
    trial: Trial, outcome: Outcome, tensor: str, execute: Callable[[Call], Outcome]
) -> Unread | None:
    """Find the end of an input's axis on which an output depends, and the kernel's does not."""
    reference = trial.evaluation
    if tensor not in reference.outputs:
        return None

    def is_unread(name: str, axis: int, first: int) -> bool:
        halved = _halve_from(reference.inputs[name], axis, first)
        other = execute(reference.call.with_buffers({name: halved}))
        ours, theirs = (Outcome(outputs=each.outputs) for each in (outcome, other))
        return not (other.error or describe_differences(ours, theirs, reference.call))

    def is_needed(name: str, axis: int, first: int) -> bool:
        other = _with_input(trial, name, _halve_from(reference.inputs[name], axis, first))
        ours, theirs = reference.exact(tensor), other.evaluation.exact(tensor)
        allowed = trial.judge.allowed(tensor, outcome.precision)
        return bool((~equal_or_nan(ours, theirs) & ~(np.abs(ours - theirs) <= allowed)).any())

    for name, buffer in list(_list_floats(trial).items())[:_MAX_INPUTS]:
        for axis, length in list(enumerate(buffer.shape))[: -_MAX_AXES - 1 : -1]:
            if length > 1 and is_unread(name, axis, length - 1):
                first = bisect_left(range(length - 1), True, key=partial(is_unread, name, axis))
                with np.errstate(invalid="ignore"):
                    if is_needed(name, axis, first):
                        return Unread(name, axis, first, length)
    return None


def _list_floats(trial: Trial) -> dict[str, Buffer]:
    """List the inputs that are dense floats, and only read."""
    return {
        name: buffer
        for name, buffer in trial.evaluation.inputs.items()
        if get_dtype_name(buffer.base.dtype) in FLOAT_DTYPES
        and not (buffer.entries or buffer.is_state)
    }


def _with_input(trial: Trial, name: str, buffer: Buffer) -> Trial:
    reference = trial.evaluation
    given = reference.inputs | {name: buffer}
    return Trial(reference.op, trial.case.without_gradients(), reference.seed, given=given)


def _halve_from(buffer: Buffer, axis: int, first: int) -> Buffer:
    """Halve the values from an index on, which keeps probabilities and the like valid."""
    halved = replace(buffer, base=buffer.base.copy())
    part = halved.view()[(slice(None),) * axis + (slice(first, None),)]
    part[...] = scale_to(part, get_dtype_name(part.dtype), 0.5)
    return halved
