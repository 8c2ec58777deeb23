"""Primitives that write flat terms to flat places of a tensor, where several may meet."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.dtypes import equal_or_nan
from opcheck.reference.engine import Var, arithmetic, using, with_output_vjps
from opcheck.reference.primitives.allowances import or_nan_gradient, store
from opcheck.reference.primitives.choices import where
from opcheck.reference.primitives.ranking import choose, take_ranked
from opcheck.reference.primitives.shapes import concat, scatter_add, take
from opcheck.reference.primitives.ties import scale_by_shares, share_in_groups
from opcheck.reference.ties.candidates import list_ranges
from opcheck.reference.ties.sites import current_recorder


class Groups(NamedTuple):
    """Terms in order of their groups, of which none is empty.

    group: by term, its group. start, size: by group, its first term and how many it has.
    """

    terms: Var
    group: Array
    start: Array
    size: Array


def overwrite(input: Var, places: Array, terms: Var, output: str = "output") -> Var:
    """Write each term to its place. Of several, any one wins, and it alone gets the gradient.

    output: the op's tensor that shows the winners.
    """
    written, group = np.unique(places, return_inverse=True)
    terms, group, start, count = _sort_into_groups(terms, group)
    last = start + count - 1
    if len(written) == len(places) or not (recorder := current_recorder.get()):
        return _replace(input, written, take(terms, last))

    def read_winners(answer: Mapping[str, Array]) -> tuple[Array, Array]:
        got = answer[output].ravel()[written][group]
        distance = np.fmin(np.abs(got - terms.exact), np.inf)
        distance[equal_or_nan(got, terms.exact)] = 0
        is_nearest = distance == np.minimum.reduceat(distance, start)[group]
        winners = np.maximum.reduceat(np.where(is_nearest, np.arange(len(group)), -1), start)
        # Among equal terms only the gradient tells the winner, which is then searched for.
        return winners, (np.bincount(group, is_nearest) == 1) | (not terms.requires_grad)

    recorder.advance()
    candidates = list_ranges(start, start + count, len(places), is_exact=True)
    return _replace(
        input, written, take_ranked(terms, choose(recorder, candidates, last, read_winners))
    )


def combine_at(
    input: Var, places: Array, terms: Var, reduce: Callable[[Groups], Var], include_self: bool
) -> Var:
    """Reduce the terms of each place, with the input's own element or without it."""
    written, group = np.unique(places, return_inverse=True)
    if not len(written):
        return _replace(input, written, terms)
    if include_self:
        terms = concat([take(input.flatten(), written), terms], 0)
        group = np.concatenate([np.arange(len(written)), group])
    return _replace(input, written, reduce(_sort_into_groups(terms, group)))


def add_up(groups: Groups) -> Var:
    """Add each group's terms. Equal ones, as an expanded tensor gives, round alike."""
    terms, group, _, count = groups
    repeats = np.unique(group + 1j * terms.exact, return_counts=True, equal_nan=False)[1].max()
    return scatter_add(terms, group, len(count), repeats=int(repeats))


def multiply_out(groups: Groups) -> Var:
    """Multiply each group's terms. As in kernels, a factor's gradient is the product over it.

    Where that quotient is undefined, as beside a zero, it is the product of the others.
    """
    terms, group, _, count = groups
    y = _multiply_in_pairs(groups._replace(terms=or_nan_gradient(terms, ~np.isfinite(terms.exact))))
    y = where(count > 1, store(y), y)
    divides = np.isfinite(y.exact) & (y.exact != 0)
    factors = where(divides[group], terms, 1.0)

    def vjp(g: Var, product: Var) -> Var:
        return take(g * product, group) / factors

    return where(divides, with_output_vjps(y.samples, (factors, vjp)), y)


def _multiply_in_pairs(groups: Groups) -> Var:
    terms, group, start, count = groups
    with using(arithmetic().in_accumulator):
        while len(group) > len(count):
            nth = np.arange(len(group)) - start[group]
            second, odd = np.flatnonzero(nth % 2), (start + count - 1)[count % 2 == 1]
            parts = [take(terms, second - 1) * take(terms, second), take(terms, odd)]
            order = group[np.concatenate([second, odd])]
            terms, group, start, count = _sort_into_groups(concat(parts, 0), order)
    return terms


def find_greatest(groups: Groups) -> Var:
    """NaN wins. Equal maxima share the gradient evenly, though any shares are valid."""
    terms, group, start, _ = groups
    perturbed = arithmetic().perturb(terms.samples)
    hits = 1.0 * (perturbed == np.maximum.reduceat(perturbed, start, 1)[:, group])
    shares = hits / np.add.reduceat(hits, start, 1)[:, group]
    peak = np.maximum.reduceat(terms.samples, start, 1)
    y = Var(peak, (terms, lambda g: scale_by_shares(take(g, group), shares)))
    return share_in_groups(y, terms, group, start)


def _sort_into_groups(terms: Var, group: Array) -> Groups:
    order, count = np.argsort(group, kind="stable"), np.bincount(group)
    return Groups(take(terms, order), group[order], count.cumsum() - count, count)


def _replace(input: Var, places: Array, values: Var) -> Var:
    """Put values at distinct places. The other elements stay exactly as they are."""
    sources = np.arange(input.size)
    sources[places] = input.size + np.arange(len(places))
    return take(concat([input.flatten(), values], 0), sources).reshape(*input.shape)
