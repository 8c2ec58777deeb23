"""Primitives that choose indices by value, as a sort or a top-k does.

Each returns one valid answer by itself, and the kernel's once that is imposed and valid. All noise
samples share the indices. Whatever is computed from them, gradients included, follows the choice.
"""

from collections.abc import Callable, Mapping

import numpy as np

from opcheck.core.arrays import Array
from opcheck.reference.engine import Var
from opcheck.reference.primitives.shapes import gather
from opcheck.reference.ties.candidates import Candidates, list_ranges, number_elements
from opcheck.reference.ties.order import list_in_order, order_rows
from opcheck.reference.ties.sites import Reader, Recorder, current_recorder

# Gives the result that the kernel chose, from its tensors by name. It need not be valid.
Read = Callable[[Mapping[str, Array]], Array]


def rank(
    scores: Var,
    k: int | None = None,
    *,
    descending: bool = True,
    stable: bool = False,
    any_order: bool = False,
    read: Read | None = None,
) -> Var:
    """Return the indices of the first k scores in order along the last axis, or of all.

    NaN is the greatest. Scores that are equal, or that rounding may reorder, come in any order.

    stable: equal scores keep their order. That needs a k of 1, or of all.
    any_order: only the set of the k indices is fixed.
    read: without it, the kernel's indices are traced to its integer outputs or searched for.
    """
    *outer, extent = scores.shape
    k = extent if k is None else k
    if not 0 <= k <= extent:
        raise ValueError(f"k must be from 0 to {extent}, not {k}")
    assert not stable or k in (1, extent)
    if k and scores.size and (recorder := current_recorder.get()):
        recorder.advance()
        measured = recorder.measure(scores.samples.reshape(len(scores.samples), -1, extent))
        offsets, outputs = (number_elements((scores.size // extent, n)) for n in (extent, k))
        candidates = list_in_order(measured, offsets, outputs, descending, stable, any_order)
        own = candidates.index.reshape(-1, extent)[:, :k]
        return choose(recorder, candidates, own.reshape(*outer, k), _as_certain(read))
    return Var(order_rows(scores.samples[:1], descending)[..., :k].astype(np.float64))


def count_negative(x: Var, read: Read | None = None) -> Var:
    """Count the elements below zero along the last axis, as a cut of a running sum does.

    One that rounding may move across zero counts either way.
    """
    own = np.asarray((x.exact < 0).sum(-1))
    if not (own.size and (recorder := current_recorder.get())):
        return Var(own[None].astype(np.float64))
    recorder.advance()
    values, margin, _ = recorder.measure(x.samples)
    least, most = (np.ravel((values + side * margin < 0).sum(-1)) for side in (1, -1))
    return choose(recorder, list_ranges(least, most + 1, x.shape[-1] + 1), own, _as_certain(read))


def take_ranked(x: Var, indices: Var) -> Var:
    """Pick along the last axis by the indices of `rank`. A search tries several at once."""
    if len(indices.samples) == 1:
        return gather(x, indices.integers)
    at = indices.samples.astype(np.int64)
    return Var(np.take_along_axis(x.samples, at, -1), (x, lambda g: _put_ranked(g, indices, x)))


def _put_ranked(g: Var, indices: Var, like: Var) -> Var:
    samples = np.zeros((len(indices.samples), *like.shape))
    rows = np.indices(indices.samples.shape, sparse=True)[:-1]
    np.add.at(samples, (*rows, indices.samples.astype(np.int64)), g.samples)
    return Var(samples, (g, lambda h: take_ranked(h, indices)))


def choose(recorder: Recorder, candidates: Candidates, own: Array, read: Reader | None) -> Var:
    """Record a site, and return its indices: the imposed ones, or else the reference's own."""
    site = recorder.add(candidates, has_index=True, has_gradient=False)
    site.read = read
    if recorder.choices:
        return Var(recorder.impose_indices(site).reshape(-1, *own.shape))
    site.requested = own.ravel()
    return Var(own[None].astype(np.float64))


def _as_certain(read: Read | None) -> Reader | None:
    if read is None:
        return None
    return lambda answer: (found := np.ravel(read(answer)), np.ones(len(found), bool))
