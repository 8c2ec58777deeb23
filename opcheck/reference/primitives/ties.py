"""Sites for the primitives that pick among values."""

from collections.abc import Callable, Sequence

import numpy as np

from opcheck.core.dtypes import Array, any_nonzero
from opcheck.reference.engine import Var, align, arithmetic
from opcheck.reference.primitives.shapes import concat, scatter_add, take
from opcheck.reference.ties.candidates import find_ties, list_candidates
from opcheck.reference.ties.sites import Recorder, Site, recorder


def share_between(
    y: Var, branches: Sequence[Var], share: float, tied: Callable[[], Array] | None = None
) -> Var:
    """Let two branches share the gradient of `y`, which is one of them element by element.

    share: the first one's in the exact answer.
    tied: where they meet exactly. By default they do wherever rounding cannot tell them apart.
    """
    if not (y.requires_grad and (current := recorder.get())):
        return y
    current.advance()
    if tied:
        hits = np.broadcast_to(tied()[..., None], (*y.shape, len(branches)))
        splits, values = hits[..., 0], np.zeros(())
    else:
        samples = np.stack(np.broadcast_arrays(*align(*branches)), -1)
        hits, splits, values = _find_hits(current, samples, y.exact, np.array(True))
    if not any_nonzero(hits.all(-1) & splits):
        return y
    sizes = [x.exact.size for x in branches]
    places = [
        np.broadcast_to(end - n + np.arange(n).reshape(x.shape) if x.requires_grad else -1, y.shape)
        for x, n, end in zip(branches, sizes, np.cumsum(sizes), strict=True)
    ]
    labels = np.arange(len(branches))
    found = list_candidates(hits, np.stack(places, -1), labels, len(labels), splits, values)
    site = current.add(found, has_index=False, has_gradient=True)
    site.usual = share, 1 - share
    return _redirect(y, branches, current, site)


def share_among(
    y: Var, taps: Var, real: Array, source: Var, places: Callable[[], Array], span: int = 0
) -> tuple[Var, Var | None]:
    """Let the real taps along the last axis share the gradient of `y`, which is the greatest.

    places: where each tap lies in the flat `source`.
    span: for an op that returns indices, the size of the planes that they count in. Then the
    second result is the indices, if choices are imposed.
    """
    if not ((y.requires_grad or span) and (current := recorder.get())):
        return y, None
    current.advance()
    hits, splits, values = _find_hits(current, taps.samples, y.exact, real)
    if not any_nonzero(hits.sum(-1) > 1):
        return y, None
    where = places()
    found = list_candidates(hits, where, where % max(span, 1), span, splits, values)
    site = current.add(found, span > 0, y.requires_grad)
    indices = Var(current.indices(site).reshape(-1, *y.shape)) if span and current.choices else None
    return _redirect(y, [source], current, site), indices


def _find_hits(
    current: Recorder, samples: Array, result: Array, real: Array
) -> tuple[Array, Array, Array]:
    """Return the candidates, the results whose gradient they share, and the exact values."""
    values, margin, _ = current.measure(samples)
    hits, splits = find_ties(values, margin, result, real), ~np.isnan(result)
    if current.is_block:
        # A deep graph is full of near ties. Its replays flip those, as they do a ReLU.
        splits = splits & ~(hits & (values != result[..., None])).any(-1)
    return hits, splits, values


def _redirect(y: Var, operands: Sequence[Var], current: Recorder, site: Site) -> Var:
    """Send the gradients of tied results along their edges, by the imposed shares."""
    if not (current.choices and len(site.edges.member)):
        return y
    outputs, places = site.edges.position, site.candidates.place[site.edges.member]
    shares, pushes = current.choices.shares(site), current.choices.pushes.get(site.number)
    is_tied = np.zeros(y.exact.size, bool)
    is_tied[outputs] = True
    flat, live = concat([x.reshape(x.exact.size) for x in operands], 0), places >= 0

    def vjp(g: Var) -> Var:
        flows = take(g.reshape(len(is_tied)), outputs[live])
        flows = _scale(flows, shares[live])
        if site.upstream is None:
            site.upstream = g.exact.ravel()
            flows = flows if pushes is None else flows + Var(pushes[:, live])
        return scatter_add(flows, places[live], flat.exact.size)

    return Var(y.samples, (y, lambda g: _mask(g, is_tied.reshape(y.shape))), (flat, vjp))


def _scale(g: Var, shares: Array) -> Var:
    samples = g.samples * shares
    if any_nonzero(inexact := ~np.isin(shares, (0, 1))):
        samples = np.where(inexact, arithmetic().store(samples), samples)
    return Var(samples, (g, lambda h: _scale(h, shares)))


def _mask(g: Var, dropped: Array) -> Var:
    return Var(np.where(dropped, 0, g.samples), (g, lambda h: _mask(h, dropped)))
