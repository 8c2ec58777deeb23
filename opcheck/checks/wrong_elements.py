"""Relates the wrong elements of a tensor to the inputs that they come from."""

from collections.abc import Iterator

import numpy as np

from opcheck.checks import parity
from opcheck.checks.trial import Trial
from opcheck.core.arrays import Array
from opcheck.core.call import Outcome
from opcheck.core.clues import Inputs
from opcheck.core.dtypes import (
    FORMATS,
    equal_or_nan,
    get_dtype_name,
    ignore_float_errors,
    to_float64,
)

# Ordinary values are about 1. From these on, exp overflows float16, and 1 + x loses many bits.
_LARGE, _SMALL = 10.0, 2.0**-5
# A mean of so many standard deviations is an offset.
_OFFSET = 6
_FEW = 8
# No index or length is as large.
_LARGE_INTEGER = 2.0**23


class WrongElements:
    """The wrong elements of one tensor of a small case."""

    def __init__(self, trial: Trial, outcome: Outcome, tensor: str) -> None:
        got = parity.collect_answer(trial, outcome)[0][tensor]
        budget = trial.judge.budget(tensor, outcome.precision)
        wrong = budget.compute_shares(got) > 1
        self._marks = wrong if wrong.any() else ~equal_or_nan(got, budget.exact)
        self._got, self._exact = got[self._marks], budget.exact[self._marks]
        self._buffers = trial.evaluation.call.all_buffers

    @ignore_float_errors
    def describe_inputs(self) -> tuple[Inputs, ...]:
        """Say what is unusual about the inputs.

        Values of every magnitude say nothing as a whole, so there the wrong elements' own count.
        """
        found = set[Inputs]()
        for buffer in self._buffers.values():
            dtype, values = get_dtype_name(buffer.base.dtype), to_float64(buffer.view())
            if buffer.base.dtype.kind in "biu":
                found |= {Inputs.LARGE} if (np.abs(values) > _LARGE_INTEGER).any() else set()
            elif values.shape == self._marks.shape and _has_every_magnitude(values):
                found.update(_describe_elements(values[self._marks], dtype))
            elif values.size:
                found.update(_describe_tensor(values, dtype))
        return tuple(kind for kind in Inputs if kind in found)

    def find_source(self) -> str | None:
        """Name the input whose elements the wrong ones are, from elsewhere, and the right not."""
        is_ordinary = self._got.all() and np.isfinite(self._got).all()
        for name, buffer in self._buffers.items() if is_ordinary else ():
            values = to_float64(buffer.view())
            is_copy, is_right_copy = (np.isin(x, values) for x in (self._got, self._exact))
            is_in_place = (
                values.shape == self._marks.shape and (values[self._marks] == self._got).all()
            )
            if (
                is_copy.size > 1
                and is_copy.all()
                and not is_in_place
                and is_right_copy.mean() < 0.5
            ):
                return name
        return None


def _has_every_magnitude(values: Array) -> bool:
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return bool(sizes.size and np.quantile(sizes, 0.05) * 2**16 < sizes.max())


def _describe_elements(values: Array, dtype: str) -> Iterator[Inputs]:
    """Yield what all of these values are."""
    sizes = np.abs(values[np.isfinite(values)])
    if not sizes.size:
        yield Inputs.NONFINITE
    elif sizes.min() >= _LARGE:
        yield Inputs.LARGE
    elif not sizes.any():
        yield Inputs.ZEROS
    elif sizes.max() <= _SMALL * 8:
        yield Inputs.TINY if _underflows(sizes.max(), dtype) else Inputs.SMALL


def _describe_tensor(values: Array, dtype: str) -> Iterator[Inputs]:
    finite = values[np.isfinite(values)]
    if finite.size < values.size:
        yield Inputs.NONFINITE
    if not (largest := np.abs(finite).max(initial=0)):
        yield from [Inputs.ZEROS] * bool(finite.size)
        return
    if largest >= _LARGE * 8 or np.quantile(np.abs(finite), 0.9) >= _LARGE:
        yield Inputs.LARGE
    elif largest <= _SMALL and finite.size >= _FEW:
        yield Inputs.TINY if _underflows(largest, dtype) else Inputs.SMALL
    if finite.size >= _FEW:
        if abs(finite.mean()) > _OFFSET * finite.std():
            yield Inputs.OFFSET
        if np.count_nonzero(finite) < finite.size:
            yield Inputs.ZEROS
        if 2 * len(np.unique(finite)) <= min(finite.size, 64):
            yield Inputs.TIES


def _underflows(size: float, dtype: str) -> bool:
    return dtype in FORMATS and size * size < FORMATS[dtype].tiny
