"""Infers what a kernel chose at one site of a large case, from what it computed with that.

All rows try another valid choice in the same pass. An element that only one row changes is that
row's evidence, and the row keeps what fits its evidence best.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.dtypes import any_nonzero
from opcheck.reference.ties.large.evidence import NOBODY, Evidence, mark_owned, trace_owners
from opcheck.reference.ties.large.probe import LargeProbe, Tensors
from opcheck.reference.ties.large.sites import Choice, Imposed
from opcheck.reference.ties.probe import FIT_LIMIT
from opcheck.reference.ties.search import MAX_CANDIDATES

_SWEEPS = 4
# A sweep tries as many moves as make this many elements in all, but no fewer than the second.
_SWEPT_ELEMENTS, _MIN_MOVES = 2**30, 48
# In units of the cost, about what one element's error of a standard deviation adds.
_LEAST_GAIN = 1


class Found(NamedTuple):
    """The choice that fits best.

    is_closed: the rows whose shares are known, or are known to be wrong.
    is_settled: by tensor, the elements that no other valid choice would fit better.
    """

    choice: Choice
    is_closed: Array
    is_settled: Tensors


def vary(choice: Choice) -> Choice:
    """Return another choice in every row, which sends some of each gradient to each candidate."""
    every = np.ones_like(choice.pinned)
    if rivals := choice.ties.rivals:  # the next writer may have the same value
        return Choice.from_picks(choice.ties, every, rivals.find_farthest(choice.picks))
    return replace(choice.rotate(1).share_randomly(0), pinned=every)


def search_site(
    probe: LargeProbe,
    imposed: Imposed,
    number: int,
    is_shared: Tensors,
    is_final: bool,
    tries_all: bool,
) -> Found | None:
    """Improve on the site's choice in `imposed`. None if the answer shows nothing of it.

    is_shared: the elements that ties at other sites change.
    is_final: no later site has other ties after another choice here.
    tries_all: near ties whose evidence is shared are searched too, and pinned if a move fits.
    """
    given = imposed.choices[number]
    start = replace(given, pinned=np.ones_like(given.pinned))
    other, every = vary(start), start.pinned

    def run(choice: Choice) -> Tensors:
        return probe.run(imposed.choose({number: choice}))

    base, full = run(start), run(other)
    owners = trace_owners(probe, every, lambda rows: run(start.take(other, rows)), base, full)
    if not any(any_nonzero(x >= 0) for x in owners.values()):
        return None
    sigma = probe.measure_noise(imposed.choose({number: start.share_evenly()}))
    evidence = Evidence(probe, owners, sigma)
    is_alone = ~evidence.find_touching(is_shared, every) & is_final
    # What rounding leaves open, and the answer does not show for sure, stays rounding error.
    is_due = is_alone | given.ties.is_exact
    is_shown = evidence.find_decisive(base, full, is_due | tries_all)
    del full
    if given.ties.rivals:  # writers may differ by one ulp, and a copy must still be exact
        is_shown = evidence.find_touching({name: x >= 0 for name, x in owners.items()}, every)
    search, measured = _Search(imposed, number, start, evidence, base, is_shown), start.picks
    search.run()
    for _ in range(_SWEEPS if given.ties.rivals else 0):
        if not any_nonzero((found := search.choice).picks != measured):
            break
        # Writers may differ in size, and so does the noise of what follows from them.
        evidence = evidence._replace(sigma=probe.measure_noise(imposed.choose({number: found})))
        search, measured = (
            _Search(imposed, number, found, evidence, run(found), is_shown),
            found.picks,
        )
        search.run()
    is_decided = is_shown & is_alone & (search.score.fits | search.is_refuted)
    if given.ties.rivals:  # a writer that was not tried may fit better still
        is_decided &= given.ties.moves <= search.limit
    is_settled = {name: mark_owned(x, is_decided) for name, x in owners.items()}
    # Among more than two candidates, some may show only in elements that rows share.
    is_closed = is_decided & (given.ties.is_pair | search.is_refuted)
    has_moved = given.ties.sum_by_row(search.choice.picks != start.picks) > 0
    is_pinned = (is_shown & is_due) | (has_moved & search.score.fits)
    return Found(given.take(search.choice, is_pinned), is_closed, is_settled)


class _Search:
    """Changes `choice` in the shown rows. `is_refuted` marks those that no valid choice fits."""

    def __init__(
        self,
        imposed: Imposed,
        number: int,
        choice: Choice,
        evidence: Evidence,
        values: Tensors,
        is_shown: Array,
    ) -> None:
        self._imposed, self._number, self._evidence = imposed, number, evidence
        self._probe, self._ties, self._is_shown = evidence.probe, choice.ties, is_shown
        self.choice, self._values = choice, values
        self.score, self.is_refuted = evidence.score(values, is_shown), np.zeros_like(is_shown)
        self.limit = min(max(_SWEPT_ELEMENTS // self._probe.size, _MIN_MOVES), MAX_CANDIDATES)

    def run(self) -> None:
        ties = self._ties
        if ties.edges:
            self._try(self.choice.share_evenly(), self._misfits)
            if ties.width == 1 and any_nonzero(rows := self._misfits & ~ties.is_pair):
                self._read_shares(rows)
        has_gained = self._sweep()
        for _ in range(1, _SWEEPS):
            # A third index may show in elements that the first two leave alone, as in a mask.
            follows = ties.index is not None and any(map(any_nonzero, self._unexplained.values()))
            if not (has_gained := (has_gained or follows) and self._sweep(follows)):
                break
        if any_nonzero(rows := self._misfits & ties.is_pair):
            if ties.edges:
                self._mix_shares(rows)
            self._refute_pairs(rows & ~self.score.fits)
        is_single = ties.sum_by_row(ties.count > 1) == 1
        is_complete = ties.is_pair | (is_single & (ties.moves <= self.limit))
        self.is_refuted |= is_complete & ~self.score.fits_outputs

    @property
    def _misfits(self) -> Array:
        score = self.score
        is_close = score.cost <= _LEAST_GAIN if self._ties.rivals else score.is_close
        return self._is_shown & ~is_close & ~self.is_refuted

    @property
    def _unexplained(self) -> Tensors:
        return self._evidence.mark_unexplained(self._values)

    def _run(self, choice: Choice) -> Tensors:
        return self._probe.run(self._imposed.choose({self._number: choice}))

    def _adopt(self, choice: Choice, values: Tensors | None = None) -> None:
        self.choice, self._values = choice, values or self._run(choice)
        self.score = self._evidence.score(self._values, self._is_shown)

    def _try(self, other: Choice, rows: Array, follows: bool = False) -> bool:
        """Take the other choice in those of the rows where it fits better. True if any do."""
        if not any_nonzero(rows):
            return False
        values = self._run(self.choice.take(other, rows))
        if follows:
            self._extend_evidence(other, rows, values)
        gains = rows & (self._evidence.score(values, rows).cost < self.score.cost - _LEAST_GAIN)
        del values
        if has_gained := any_nonzero(gains):
            self._adopt(self.choice.take(other, gains))
        return has_gained

    def _extend_evidence(self, other: Choice, rows: Array, values: Tensors) -> None:
        """Find the owners of the elements that do not fit, if the other choice changes some."""
        probe, base, known = self._probe, self._values, self._evidence.owners
        if not any(
            any_nonzero(is_odd & probe.find_changes(name, base[name], values[name]))
            for name, is_odd in self._unexplained.items()
        ):
            return
        found = trace_owners(
            probe, rows, lambda x: self._run(self.choice.take(other, x)), base, values
        )
        owners = {name: np.where(x == NOBODY, found[name], x) for name, x in known.items()}
        self._evidence = self._evidence._replace(owners=owners)
        self._adopt(self.choice, base)

    def _sweep(self, follows: bool = False) -> bool:
        """Let the rows that misfit try each of their moves in turn. True if some row gained.

        follows: all rows do, and the owners of elements that do not fit are traced on the way.
        """
        ties, has_gained = self._ties, False
        for step in range(self.limit):
            rows = (self._is_shown if follows else self._misfits) & (ties.moves > step)
            if not any_nonzero(rows):
                break
            moved, is_valid = self._move(step)
            has_gained |= self._try(moved, rows & is_valid, follows)
            if ties.edges and ties.width == 1:
                has_gained |= self._try(self._toggle(step), rows & self._misfits & ~ties.is_pair)
        return has_gained

    def _move(self, step: int) -> tuple[Choice, Array]:
        """In each row let one result pick another candidate, whose holder gets the old one.

        Return that choice, and the rows in which it is valid and new.
        """
        ties, picks, pinned = self._ties, self.choice.picks, self.choice.pinned
        if ties.width == 1:
            moved = Choice.from_picks(ties, pinned, ties.start + np.minimum(ties.count - 1, step))
            is_new = moved.picks != picks
            if moved.shares is not None:
                is_new |= ties.sum_by_result(np.abs(moved.shares - self.choice.shares)) > 0
            return moved, is_new
        ends = np.where(ties.count > 1, ties.count, 0).cumsum(0)
        move = ends[ties.width - 1 :: ties.width] - np.maximum(ties.moves - step, 1)
        result = np.searchsorted(ends, move + 1)
        old, new = picks[result], ties.start[result] + ties.count[result] - (ends[result] - move)
        holders = np.full_like(ties.offset, NOBODY)
        holders[picks] = np.arange(len(picks), like=picks)
        holder = holders[new]
        place = old - ties.start[holder]
        may_drop = pinned if ties.required is None else old >= ties.required
        is_valid = np.where(holder >= 0, (place >= 0) & (place < ties.count[holder]), may_drop)
        is_valid &= new != old
        picks, swaps = picks.copy(), is_valid & (holder >= 0)
        picks[holder[swaps]], picks[result[is_valid]] = old[swaps], new[is_valid]
        return Choice.from_picks(ties, pinned, picks), is_valid

    def _toggle(self, step: int) -> Choice:
        """Add a candidate to those that share a gradient evenly, or drop it from them.

        A kernel splits a gradient among the values that its own rounding has made equal.
        """
        edges, shares = self._ties.edges, self.choice.shares
        assert edges
        assert shares is not None
        is_toggled = edges.candidate == self._ties.start[edges.result] + step
        return self.choice.share_by(((shares > 0) ^ is_toggled).astype(np.float64))

    def _mix_shares(self, rows: Array) -> None:
        """Fit the split of the gradient between a row's two valid picks."""
        ties, before = self._ties, self.choice
        first = before.take(Choice.from_picks(ties, before.pinned, before.picks), rows)
        last = first.take(replace(first.rotate(1), picks=first.picks), rows)
        assert first.shares is not None
        assert last.shares is not None
        place, sigma = self._evidence.fit_line(self._run(first), self._run(last), rows)
        # Beside an exact zero, even a slight share is far off.
        nearest = np.rint(place.clip(0, 1))
        place = np.where(np.abs(place - nearest) < FIT_LIMIT * sigma, nearest, place.clip(0, 1))
        shares = first.shares + ties.to_edges(place) * (last.shares - first.shares)
        mixed = replace(first, shares=shares)
        fits = self._evidence.score(self._run(mixed), rows).fits
        self._adopt(before.take(mixed, rows & fits))

    def _refute_pairs(self, rows: Array) -> None:
        """Refute these rows, unless they mix the gradients that their two indices give."""
        if self._ties.index is not None and any_nonzero(rows):
            evidence, base = self._evidence, self._values
            other = self._run(self.choice.take(self.choice.rotate(1), rows))
            place = evidence.fit_line(base, other, rows)[0].clip(0, 1)
            mixed = {
                name: x
                + place[np.maximum(evidence.owners[name], 0)].astype(x.dtype) * (other[name] - x)
                for name, x in base.items()
            }
            rows = rows & ~evidence.score(mixed, rows).fits
        self.is_refuted |= rows

    def _read_shares(self, rows: Array) -> None:
        """Read each candidate's share off the elements that it alone changes, however many tie."""
        ties, choice = self._ties, self.choice
        assert choice.shares is not None
        among, shares = ties.to_edges(rows), choice.shares

        def run(edges: Array) -> Tensors:
            return self._run(replace(choice, shares=shares + edges))

        full = run(among)
        owners = trace_owners(self._probe, among, run, self._values, full)
        known = self._evidence.owners  # rows that are left alone here may share an element too
        owners = {name: np.where(known[name] >= 0, x, NOBODY) for name, x in owners.items()}
        change, sigma = self._evidence._replace(owners=owners).fit_line(self._values, full, among)
        del full, owners
        read, doubt = shares + change, FIT_LIMIT * sigma
        tolerance = ties.sum_by_result(doubt)
        if not any_nonzero(rows := rows & np.isfinite(tolerance)):
            return
        self._try(choice.share_by(np.where(read > doubt / 2, read, 0)), rows)
        is_negative = ties.sum_by_result((read < -doubt).astype(np.float64)) > 0
        is_invalid = is_negative | (np.abs(ties.sum_by_result(read) - 1) > tolerance)
        self.is_refuted |= rows & is_invalid & ~self.score.fits
