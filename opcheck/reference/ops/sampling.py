"""Filtering logits before a token is sampled."""

import numpy as np
from numpy.random import Generator

from opcheck.cases.space import Option, Params, Size, space
from opcheck.core.arrays import Array
from opcheck.core.case import Arguments
from opcheck.core.operand import Operand
from opcheck.reference.definition import call_context, op
from opcheck.reference.engine import Var, arithmetic, as_var, detach, using
from opcheck.reference.ops.common import omit_unset
from opcheck.reference.ops.reductions import cumsum
from opcheck.reference.ops.state_space_cases import widen, with_mixed_dtypes
from opcheck.reference.primitives.allowances import add_error
from opcheck.reference.primitives.choices import where
from opcheck.reference.primitives.ranking import choose, rank
from opcheck.reference.primitives.shapes import gather, stack
from opcheck.reference.primitives.softmax import softmax
from opcheck.reference.ties.candidates import Ties, list_candidates
from opcheck.reference.ties.sites import current_recorder


def _make_counts(p: Params) -> Operand:
    def draw(values: Array, rng: Generator) -> Array:
        most = min(p.vocabulary, 64) if p.k == "few" else p.vocabulary
        if p.k == "edges":
            return rng.choice([1, 2, most - 1, most], p.tokens).clip(1, most)
        return rng.integers(1, most, p.tokens, endpoint=True)

    return Operand((p.tokens,), "constant", "int32", prepare=draw)


def _make_masses(p: Params) -> Operand:
    def draw(values: Array, rng: Generator) -> Array:
        if p.p == "edges":
            return rng.choice([2.0**-20, 0.5, 1 - 2.0**-10, 1], p.tokens)
        return rng.uniform(0.05, 0.99, p.tokens)

    return Operand((p.tokens,), "constant", widen(p.dtype), prepare=draw)


def _ban_tokens(values: Array, rng: Generator) -> Array:
    """Mask most of each row, as a grammar does, so that k may exceed what is left."""
    is_banned = rng.random(values.shape) < 0.75
    is_banned[:, values.shape[1] // 2] = False
    return np.where(is_banned, -np.inf, values)


@with_mixed_dtypes
@space(
    tokens=Size(5, most=129),
    vocabulary=Size(19, least=1, most=2**15 + 1),
    k=Option("few", None, "any", "edges"),
    p=Option("any", None, "edges"),
    banned=Option(False, True),
    values=("broad", "saturated", "offset", "sunken", "flat", "constant", "ties", "near"),
    invalid={
        "k_size": lambda p: {"k": _make_counts(Params(**vars(p) | {"tokens": p.tokens + 1}))},
        "p_size": lambda p: {"p": _make_masses(Params(**vars(p) | {"tokens": p.tokens + 1}))},
    },
    bulk=2**14,
)
def filter_cases(p: Params) -> Arguments | None:
    if not (p.k or p.p):
        return None
    prepare = _ban_tokens if p.banned else None
    logits = Operand((p.tokens, p.vocabulary), scale=2, prepare=prepare, requires_grad=False)
    return omit_unset(
        {"logits": logits, "k": p.k and _make_counts(p), "p": p.p and _make_masses(p)}
    )


@op("sampling", filter_cases, rules={"amp": "float32", "wide": ("p",)})
def top_k_top_p_filter(logits: Var, k: Var | None = None, p: Var | None = None) -> Var:
    """As vLLM's `apply_top_k_top_p`: sets the logits (tokens, vocabulary) that it drops to -inf.

    A row keeps its `k` greatest, and of those the fewest whose renormalised probabilities reach
    `p`. Both have an element for each row. Of the logits that tie at a cut, it may keep any that it
    needs, or else all. Probabilities are summed in float32 at least, and where a sum is within its
    rounding error of `p`, the cut may fall on either side.
    """
    scores = detach(logits)
    with using(arithmetic().for_node(widen(call_context.get().dtypes["logits"]))):
        if p is not None:  # a kernel may rank the probabilities, which are rounded
            peak = scores.samples[:1].max(-1, keepdims=True)
            scores = add_error(scores, lambda: 2 + peak - logits.samples[:1])
        ranked = gather(scores, np.argsort(-scores.exact))
        sums = cumsum(softmax(ranked, -1), -1)
    order = rank(scores, read=lambda got: np.lexsort((-logits.exact, got["output"] == -np.inf)))
    count = _count_kept(ranked, sums, k, p)
    is_kept = np.argsort(order.samples) < count.samples[..., None]
    return where(Var(is_kept), logits, np.array(-np.inf))


def _count_kept(ranked: Var, sums: Var, k: Var | None, p: Var | None) -> Var:
    """Return how many logits each row keeps: as many as the kernel did, if that is valid."""
    rows, width = ranked.shape
    cuts = np.minimum((ranked.exact > -np.inf).sum(-1), width if k is None else k.integers).clip(1)
    own = cuts
    if p is not None:
        totals = sums.exact[np.arange(rows), cuts - 1]
        needed = (sums.exact < (p.exact * totals)[:, None]).sum(-1) + 1
        own = np.where(p.exact < 1, np.minimum(needed, cuts), cuts)
    if not (rows and (recorder := current_recorder.get())):
        return as_var(own)
    recorder.advance()
    margins = np.broadcast_to(
        recorder.measure(stack([ranked, sums]).samples).margin, (2, rows, width)
    )
    is_valid = np.zeros((rows, width + 1), bool)
    for row, (blur, error) in enumerate(margins.swapaxes(0, 1)):
        masses = None if p is None else p.exact[row] + np.array([[-1], [1]]) * error.max()
        is_valid[row] = _mark_valid_counts(
            ranked.exact[row], 2 * blur, sums.exact[row], cuts[row], masses
        )
    candidates = list_candidates(Ties(is_valid, is_valid), np.array(-1), np.zeros(rows, bool))
    is_certain = np.ones(rows, bool)
    return choose(
        recorder, candidates, own, lambda got: ((got["output"] != -np.inf).sum(-1), is_certain)
    )


def _mark_valid_counts(
    ranked: Array, blur: Array, sums: Array, k: int, masses: Array | None
) -> Array:
    """Mark how many of a row's logits, from none to all, a valid answer may keep.

    blur: by logit, how far below it others tie with it. sums: the running sums of probabilities.
    masses: the least and the most that p may seem to be, as a column.
    """
    is_group_end = np.concatenate([[False], ranked[:-1] > ranked[1:], [True]])
    counts = np.arange(len(ranked) + 1)

    def mark_cuts(least: Array, most: Array) -> Array:
        """Mark the cuts in these ranges, and where they end once they take in their ties."""
        with_ties = np.searchsorted(-ranked, (blur - ranked)[most - 1], "right")
        return mark_ranges(least, most) | (mark_ranges(least, with_ties) & is_group_end)

    def mark_ranges(least: Array, most: Array) -> Array:
        return np.searchsorted(least, counts, "right") > np.searchsorted(np.sort(most), counts)

    after_top_k = mark_cuts(np.array([k]), np.array([k]))
    if masses is None:
        return after_top_k
    survivors = counts[after_top_k]
    return mark_cuts(
        *np.minimum(np.searchsorted(sums, masses * sums[survivors - 1]) + 1, survivors)
    )
