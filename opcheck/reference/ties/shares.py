"""Infers how a kernel split each tied gradient among the candidates.

Gradients are linear in the shares. A few passes give that sparse Jacobian, and a linear program
finds the shares, none negative and adding up to 1, that come nearest to the kernel's gradients.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import linprog
from scipy.sparse.csgraph import connected_components

from opcheck.core.arrays import Array
from opcheck.core.dtypes import max_or_zero, zero_nonfinite
from opcheck.reference.ties.probe import FIT_LIMIT, ExactPass, Probe
from opcheck.reference.ties.sites import COMMON_POLICIES, Choices, Policy, Site

# Columns that are probed together must not change the same element. These many groups are tried.
_GROUPS = (1, 4, 17)
_MAX_PROBED_SINGLY = 128
# So that an impulse stands out from the gradient that is there anyway.
_IMPULSE = 2.0**20
_DECODING_ERROR = 1e-7
# The solver's own tolerance is 1e-7.
_SOLVER_ERROR = 2.0**-20
_MAX_EDGES = 2**16
_MAX_SITES_TRIED_SINGLY = 16
# In standard deviations: an error up to this costs little, so that errors are spread evenly.
_CHEAP, _COST_BEYOND = 2, 50


class Fit(NamedTuple):
    """The shares that fit best.

    noise: the error that the fit may have moved into each element.
    is_open: the elements that depend on the shares in a way that the fit did not follow.
    """

    shares: Policy
    noise: Array
    is_open: Array


def draw_shares(rng: np.random.Generator, one_hot: bool = False) -> Policy:
    """Return a policy of random shares. With `one_hot`, one candidate of each result gets all."""

    def policy(site: Site) -> Array:
        weights = rng.uniform(0.1, 1, site.edge_count)
        if one_hot:
            greatest = np.zeros(len(site.picks))
            np.maximum.at(greatest, site.edges.result, weights)
            weights = 1.0 * (weights == greatest[site.edges.result])
        return site.normalise(weights)

    return policy


def _override(shares: Mapping[int, Array], otherwise: Policy) -> Policy:
    return lambda site: shares[site.number] if site.number in shares else otherwise(site)


def choose_policy(probe: Probe, choices: Choices, is_shared: Array) -> Choices:
    """Return the choices with the common policy that fits the shared elements best."""
    if not is_shared.any():
        return choices
    return probe.choose_nearest([replace(choices, shares=x) for x in COMMON_POLICIES], is_shared)


def choose_policy_by_site(probe: Probe, choices: Choices, is_shared: Array) -> Choices:
    """Give each site the common policy that fits best, since each may have a kernel of its own."""
    sites = _list_reached_sites(probe.run(choices))
    choices = choose_policy(probe, choices, is_shared)
    for site in sites[:_MAX_SITES_TRIED_SINGLY] if sites[1:] and is_shared.any() else ():
        policies = [_override({site.number: x(site)}, choices.shares) for x in COMMON_POLICIES]
        tried = [choices, *(replace(choices, shares=x) for x in policies)]
        choices = probe.choose_nearest(tried, is_shared)
    return choices


def _list_reached_sites(run: ExactPass) -> list[Site]:
    return [site for site in run.sites.values() if site.upstream is not None]


def _split_by_site(sites: list[Site], by_edge: Array) -> dict[int, Array]:
    parts = np.split(by_edge, np.cumsum([site.edge_count for site in sites[:-1]], dtype=int), -1)
    return {site.number: part for site, part in zip(sites, parts, strict=True)}


def fit_shares(probe: Probe, choices: Choices, noise: Array, usable: Array) -> Fit:
    """Improve on the shares of `choices`. usable: the elements that no open index changes."""
    base = probe.run(choices)
    if not (sites := _list_reached_sites(base)):
        return Fit(choices.shares, 0 * noise, np.zeros_like(usable))
    shares = np.concatenate([choices.shares(site) for site in sites])
    drawn = np.concatenate([draw_shares(probe.rng)(site) for site in sites])
    policy = _override(_split_by_site(sites, drawn), choices.shares)
    moved = probe.run(replace(choices, shares=policy)).values
    is_moved = probe.find_changes(base.values, moved)
    wanted = is_moved & ~probe.is_second
    matrix = _measure_jacobian(probe, choices, base, wanted)
    size = abs(matrix) @ np.ones(len(shares))
    # Ties within ties make gradients products of shares.
    miss = np.abs(moved - base.values - matrix @ (drawn - shares))
    is_linear = wanted & (miss <= _SOLVER_ERROR * size)
    sigma = np.maximum(noise, _SOLVER_ERROR * size)
    # What an open index changes takes part only if it fits, since it could pull the rest off.
    attempts = [is_linear, is_linear & usable] if (is_linear & ~usable).any() else [is_linear]
    for is_taken in attempts:
        rows = np.flatnonzero(is_taken & np.isfinite(probe.got))
        scaled = sparse.diags_array(1 / sigma[rows]) @ matrix[rows]
        errors = ((probe.got - base.values) / sigma)[rows]
        best, is_fitted, is_unfitted = _solve(scaled, errors, shares, sites)
        if max_or_zero(np.abs(errors - scaled @ (best - shares))) <= FIT_LIMIT:
            break
    is_open, added = is_moved & ~is_taken, 0 * noise
    is_open[rows[is_unfitted]], added[rows[is_fitted]] = True, sigma[rows[is_fitted]]
    return Fit(_override(_split_by_site(sites, best), choices.shares), added, is_open)


def _measure_jacobian(
    probe: Probe, choices: Choices, base: ExactPass, wanted: Array
) -> sparse.csr_array:
    """Return each wanted element's derivative by each edge's share, as far as it can be told."""
    sites = _list_reached_sites(base)
    offsets = [site.edge_offsets for site in sites]
    upstream = np.concatenate([site.upstream for site in sites])
    is_live = (np.concatenate(offsets) >= 0) & np.isfinite(upstream) & (upstream != 0)
    live = np.flatnonzero(is_live)
    # All edges into one element of an operand have the same effect, and so make one column.
    keys = np.concatenate([own + (n << 40) for n, own in enumerate(offsets)])[live]
    _, first, column = np.unique(keys, return_index=True, return_inverse=True)
    columns, scale = len(first), _IMPULSE * max_or_zero(np.abs(upstream[live]))
    elements = np.flatnonzero(wanted)

    def excite(variants: Iterator[Array]) -> Iterator[Array]:
        """Yield the effect of each variant of impulses, which has a weight for each column."""
        while weights := list(islice(variants, probe.variants_at_once)):
            impulses = np.zeros((len(weights), len(upstream)))
            impulses[:, live[first]] = np.array(weights) * scale
            excited = replace(choices, impulses=_split_by_site(sites, impulses))
            yield from (probe.run_variants(excited, len(weights)) - base.values)[
                :, elements
            ] / scale

    found = sparse.csr_array((len(wanted), columns))
    tried = [groups for groups in _GROUPS if 3 * groups < columns]
    for groups in [*tried, *[columns] * (0 < columns <= _MAX_PROBED_SINGLY)]:
        found, is_complete = _decode(excite, columns, groups, elements, len(wanted), probe.rng)
        # A few sums over all ties, as a small weight's gradient is, cannot tell them apart.
        if is_complete or (columns > max(len(elements), _MAX_PROBED_SINGLY) and not found.nnz):
            break
    return found @ sparse.csr_array((upstream[live], (column, live)), (columns, len(upstream)))


def _decode(
    excite: Callable[[Iterator[Array]], Iterator[Array]],
    columns: int,
    groups: int,
    elements: Array,
    size: int,
    rng: np.random.Generator,
) -> tuple[sparse.csr_array, bool]:
    """Excite a group of columns at once. Return the matrix, and whether each column shows.

    Where one column changes an element, an impulse weighted by column numbers tells which.
    Elements that several columns of one group change are left out.
    """
    number, check = np.arange(columns), rng.uniform(1, 2, columns)
    is_mixed, entries = np.zeros(len(elements), bool), []
    factors = [1, number, check] if groups < columns else [1]
    effects = excite((number % groups == n) * factor for n in range(groups) for factor in factors)
    for group in range(groups):
        effect = next(effects)
        is_hit = np.abs(effect) > _DECODING_ERROR**2 * max_or_zero(np.abs(np.nan_to_num(effect)))
        which = np.full(len(elements), group)
        if groups < columns:
            ratio = zero_nonfinite(next(effects) / effect)
            which = np.rint(ratio.clip(0, columns - 1)).astype(int)
            miss = np.abs(next(effects) - effect * check[which])
            is_mixed |= ~(miss <= _DECODING_ERROR * np.abs(effect)) & (is_hit | (miss > 0))
        entries.append((np.flatnonzero(is_hit), which[is_hit], effect[is_hit]))
    row, column, value = map(np.concatenate, zip(*entries, strict=True))
    keep = ~is_mixed[row]
    matrix = sparse.csr_array((value[keep], (elements[row[keep]], column[keep])), (size, columns))
    return matrix, not is_mixed.any() or len(np.unique(column[keep])) == columns


def _solve(
    matrix: sparse.csr_array, errors: Array, shares: Array, sites: list[Site]
) -> tuple[Array, Array, Array]:
    """Return the best shares, the rows that were fitted anew, and those that could not be."""
    totals = sparse.block_diag([_sum_by_key(site.edges.result) for site in sites], "csr")
    # In a top-k or a sort, no element can stand for more than one result.
    uses = [_sum_by_key(site.edges.candidate) * (site.candidates.width > 1) for site in sites]
    limits = sparse.block_diag(uses, "csr")
    limits.eliminate_zeros()
    # The program falls into independent parts. Those that misfit are solved, the smallest first.
    links = sparse.vstack([matrix, totals, limits])
    part = connected_components(sparse.block_array([[None, links.T], [links, None]]), False)[1]
    edge_part, row_part = part[: len(shares)], part[len(shares) :][: len(errors)]
    misfits = np.unique(row_part[np.abs(errors) > _CHEAP])
    sizes = np.bincount(edge_part, minlength=len(part))[misfits]
    order = np.argsort(sizes, kind="stable")
    taken = misfits[order][sizes[order].cumsum() <= _MAX_EDGES]
    edges, rows = np.flatnonzero(np.isin(edge_part, taken)), np.isin(row_part, taken)
    is_unfitted = np.isin(row_part, misfits) & ~rows
    if not len(edges):
        return shares, rows, is_unfitted
    matrix, totals, limits = matrix[rows][:, edges], totals[:, edges], limits[:, edges]
    totals, limits = (x[np.flatnonzero(x.sum(1))] for x in (totals, limits))
    # Errors that no shares could explain are cut, to keep the program well scaled.
    reach = 2 * (abs(matrix) @ np.ones(len(edges))) + _CHEAP
    target = errors[rows].clip(-reach, reach) + matrix @ shares[edges]
    count, one = len(target), sparse.eye_array(len(target))
    solution = linprog(
        np.repeat([0, 1, _COST_BEYOND], [len(edges), 2 * count, 2 * count]),
        sparse.hstack([limits, sparse.csr_array((limits.shape[0], 4 * count))]),
        np.ones(limits.shape[0]),
        sparse.block_array([[matrix, one, -one, one, -one], [totals, None, None, None, None]]),
        np.concatenate([target, np.ones(totals.shape[0])]),
        np.repeat([[0, 1], [0, _CHEAP], [0, np.inf]], [len(edges), 2 * count, 2 * count], 0),
    )
    if not solution.success:
        return shares, np.zeros_like(rows), is_unfitted | rows
    shares = shares.copy()
    shares[edges] = solution.x[: len(edges)].clip(0, 1)
    return shares, rows, is_unfitted


def _sum_by_key(keys: Array) -> sparse.csr_array:
    """Return the matrix that adds up the edges with the same key."""
    _, row = np.unique(keys, return_inverse=True)
    return sparse.csr_array((np.ones(len(keys)), (row, np.arange(len(keys)))))
