"""Records the ties of the primitives that pick among values, and imposes choices on them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.dtypes import any_nonzero, equal_or_nan
from opcheck.reference.engine import Var, align, arithmetic
from opcheck.reference.primitives.shapes import concat, scatter_add, take
from opcheck.reference.ties.candidates import (
    Ties,
    find_ties,
    list_candidates,
    list_ranges,
    number_operands,
)
from opcheck.reference.ties.sites import Recorder, Site, current_recorder


def share_between(
    y: Var, branches: Sequence[Var], share: float, tied: Callable[[], Array] | None = None
) -> Var:
    """Let two branches share the gradient of `y`, which is one of them element by element.

    share: the first branch's in the exact answer.
    tied: where they meet exactly. By default they do wherever rounding cannot tell them apart.
    """
    if not (y.requires_grad and (recorder := current_recorder.get())):
        return y
    recorder.advance()
    if tied:
        hits = np.broadcast_to(tied()[..., None], (*y.shape, len(branches)))
        ties, is_shared = Ties(hits, hits), hits[..., 0]
    else:
        samples = np.stack(np.broadcast_arrays(*align(*branches)), -1)
        ties, is_shared = _find_shared_ties(recorder, samples, y.exact, True)
    if not any_nonzero(ties.near.all(-1) & is_shared):
        return y
    offsets = np.stack(number_operands(branches, y.shape), -1)
    site = recorder.add(list_candidates(ties, offsets, is_shared), False, has_gradient=True)
    site.default_shares = share, 1 - share
    return _redirect(y, branches, recorder, site)


def share_among(
    y: Var, taps: Var, valid: Array, source: Var, offsets: Callable[[], Array], extent: int = 0
) -> tuple[Var, Var | None]:
    """Let the valid taps along the last axis share the gradient of `y`, which is the greatest.

    offsets: where each tap lies in the flat `source`.
    extent: for an op that returns indices, the size of the planes that they count in. Then the
    second result is the indices, if choices are imposed.
    """
    if not ((y.requires_grad or extent) and (recorder := current_recorder.get())):
        return y, None
    recorder.advance()
    ties, is_shared = _find_shared_ties(recorder, taps.samples, y.exact, valid)
    if not any_nonzero(ties.near.sum(-1) > 1):
        return y, None
    at = offsets()
    candidates = list_candidates(ties, at, is_shared, at % max(extent, 1), extent)
    site, indices = recorder.add(candidates, extent > 0, y.requires_grad), None
    if extent and recorder.choices:
        indices = Var(recorder.impose_indices(site).reshape(-1, *y.shape))
    return _redirect(y, [source], recorder, site), indices


def share_in_groups(y: Var, terms: Var, group: Array, start: Array) -> Var:
    """Let each run of flat terms share the gradient of its element of `y`, which is its greatest.

    group: by term, its element. start: by element, its first term.
    """
    if not (y.requires_grad and (recorder := current_recorder.get())):
        return y
    recorder.advance()
    (values, margin, _), peak = recorder.measure(terms.samples), y.exact[group]
    near = exact = equal_or_nan(values, peak)
    if margin.any():
        slack = np.maximum.reduceat(np.where(exact, margin, 0), start)[group]
        near = exact | (np.abs(values - peak) <= margin + slack)
    count, equal = (np.add.reduceat(hits.astype(int), start) for hits in (near, exact))
    is_shared = ~np.isnan(y.exact) & ((count == equal) | (not recorder.has_many_near_ties))
    if not any_nonzero(is_shared & (count > 1)):
        return y
    candidates = replace(
        list_ranges(np.zeros_like(count), count, int(count.max())),
        offset=np.flatnonzero(near),
        shares_gradient=is_shared,
        is_exact=equal > 1,
    )
    return _redirect(y, [terms], recorder, recorder.add(candidates, False, has_gradient=True))


def _find_shared_ties(
    recorder: Recorder, samples: Array, result: Array, valid: Array | bool
) -> tuple[Ties, Array]:
    """Return the ties, and the results whose gradient the tied values may share."""
    values, margin, _ = recorder.measure(samples)
    ties, is_shared = find_ties(values, margin, result, valid), ~np.isnan(result)
    if recorder.has_many_near_ties:
        # A deep graph is full of near ties. Its noise samples flip those, as they do a ReLU.
        is_shared = is_shared & (ties.near == ties.exact).all(-1)
    return ties, is_shared


def _redirect(y: Var, operands: Sequence[Var], recorder: Recorder, site: Site) -> Var:
    """Send the gradients of tied results along their edges, by the imposed shares."""
    if not (recorder.choices and site.edge_count):
        return y
    outputs, offsets = site.edges.result, site.edge_offsets
    shares, impulses = recorder.choices.shares(site), recorder.choices.impulses.get(site.number)
    is_tied = np.zeros(y.size, bool)
    is_tied[outputs] = True
    flat, live = concat([x.flatten() for x in operands], 0), offsets >= 0

    def vjp(g: Var) -> Var:
        flows = scale_by_shares(take(g.flatten(), outputs[live]), shares[live])
        if site.upstream is None:
            site.upstream = g.exact.ravel()[outputs]
            flows = flows if impulses is None else flows + Var(impulses[:, live])
        return scatter_add(flows, offsets[live], flat.size)

    return Var(y.samples, (y, lambda g: _zero_at(g, is_tied.reshape(y.shape))), (flat, vjp))


def scale_by_shares(g: Var, shares: Array) -> Var:
    """Multiply by shares of a gradient. Those of 0 and 1 leave no rounding error."""
    samples = g.samples * shares
    if any_nonzero(inexact := ~np.isin(shares, (0, 1))):
        samples = np.where(inexact, arithmetic().store(samples), samples)
    return Var(samples, (g, lambda h: scale_by_shares(h, shares)))


def _zero_at(g: Var, mask: Array) -> Var:
    return Var(np.where(mask, 0, g.samples), (g, lambda h: _zero_at(h, mask)))
