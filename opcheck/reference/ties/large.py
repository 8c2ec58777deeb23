"""Ties in a large case: reads a kernel's indices off its outputs, and keeps the valid ones.

The reference then runs under those, so that all that follows from them gets the ordinary budget.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.dtypes import any_nonzero, equal_or_nan, to_float64
from opcheck.reference.ties.sites import MARGIN

# Indices that look invalid after the first number of noise samples get the second.
_SAMPLES = (8, 32)


class Ranking(NamedTuple):
    """One call that picks indices along an axis, such as an argmax, a top-k or a sort.

    keys: the samples of what it ranks. indices: its exact result, with that axis kept.
    is_sorted: the order of its results is fixed. is_stable: so is that of equal keys.
    """

    keys: Array
    indices: Array
    axis: int
    is_sorted: bool
    is_stable: bool


class RankingLog:
    """The rankings of one forward pass, by their order.

    imposed: the indices that some of them are to return. Without any, all are recorded.
    """

    def __init__(self, imposed: Mapping[int, Array] = {}) -> None:
        self._imposed, self._count = imposed, 0
        self.rankings: list[Ranking] = []

    def visit(self, describe: Callable[[], Ranking]) -> Array | None:
        """Return the indices to impose on the next ranking, if there are any."""
        self._count += 1
        if not self._imposed:
            self.rankings.append(describe())
        return self._imposed.get(self._count - 1)


current_log = ContextVar[RankingLog | None]("current_log", default=None)
# Makes the forward pass of one noise sample, and returns its rankings and its outputs' samples.
Draw = Callable[[int], tuple[list[Ranking], Mapping[str, Array]]]


def infer_indices(draw: Draw, answer: Mapping[str, Array]) -> dict[int, Array]:
    """Return, for each ranking whose indices are returned as they are, those to impose on it.

    They are the kernel's in each row where those are valid, and the reference's own elsewhere.
    """
    rankings, outputs = draw(0)
    claimed = {
        n: to_float64(got).reshape(ranking.indices.shape)
        for n, ranking in enumerate(rankings)
        for name, got in answer.items()
        if name in outputs and _are_equal(outputs[name][0], ranking.indices)
    }
    del outputs
    errors = {n: _measure_error(rankings[n]) for n in claimed}
    is_exact, drawn = all(len(rankings[n].keys) == 1 for n in claimed), 1
    for samples in (1,) if is_exact else _SAMPLES:
        for number in range(drawn, samples):
            rankings = draw(number)[0]
            errors = {n: np.maximum(errors[n], _measure_error(rankings[n])) for n in claimed}
        valid = {n: _check_rows(rankings[n], got, errors[n] * MARGIN) for n, got in claimed.items()}
        if not any(any_nonzero(~rows) for rows in valid.values()):
            break
        drawn = samples
    return {n: np.where(valid[n], got, rankings[n].indices) for n, got in claimed.items()}


def _are_equal(output: Array, indices: Array) -> bool:
    return output.size == indices.size and not any_nonzero(output.ravel() != indices.ravel())


def _measure_error(ranking: Ranking) -> Array:
    exact, noisy = ranking.keys[0], ranking.keys[-1]
    error = np.where(equal_or_nan(exact, noisy), 0, np.abs(noisy - exact))
    return np.where(np.isnan(error), np.inf, error)


def _check_rows(ranking: Ranking, got: Array, margins: Array) -> Array:
    """Mark the rows whose indices are in range, differ, and point at keys that tie with the due."""
    arrays = (ranking.keys[0], margins, got, ranking.indices)
    keys, margins, got, own = (np.moveaxis(x, ranking.axis, -1) for x in arrays)
    is_wrong = (got < 0) | (got >= keys.shape[-1])
    got, own = (np.where(is_wrong, 0, x).astype(np.int64) for x in (got, own))
    if not ranking.is_sorted:
        got, own = (_take(x, np.argsort(_take(keys, x))) for x in (got, own))
    picked, due = _take(keys, got), _take(keys, own)
    margin = _take(margins, got) + _take(margins, own)
    is_wrong |= ~(equal_or_nan(picked, due) | (np.abs(picked - due) <= margin) | np.isinf(margin))
    ascending = _take(got, np.argsort(got))
    is_wrong[..., 1:] |= ascending[..., 1:] == ascending[..., :-1]
    if ranking.is_stable:
        is_equal = equal_or_nan(picked[..., 1:], picked[..., :-1]) & (margin[..., 1:] == 0)
        is_wrong[..., 1:] |= is_equal & (got[..., 1:] < got[..., :-1])
    return np.moveaxis(~is_wrong.any(-1, keepdims=True), -1, ranking.axis)


def _take(values: Array, indices: Array) -> Array:
    return np.take_along_axis(values, indices, -1)
