"""Attention over packed sequences, and the merging of attentions over parts of the keys."""

import numpy as np
from numpy.random import Generator

from opcheck.cases.ragged import make_ragged_lengths
from opcheck.cases.space import Option, Params, Size
from opcheck.cases.variations import Scores
from opcheck.core.arrays import Array
from opcheck.core.case import OFF, Arguments
from opcheck.core.operand import Operand
from opcheck.reference.definition import call_context, op
from opcheck.reference.engine import Var, arithmetic, detach, using
from opcheck.reference.ops.attention import HEAD_SIZES, HEADS, MISALIGNED
from opcheck.reference.ops.common import omit_unset
from opcheck.reference.ops.serving import (
    build_score_options,
    list_result_dtypes,
    make_constant,
    mixed_space,
)
from opcheck.reference.ops.state_space_cases import widen
from opcheck.reference.primitives.allowances import (
    add_error,
    add_slope_error,
    no_gradient_at,
    store,
)
from opcheck.reference.primitives.attention import MASKED, attend_padded, gather_padded, mark_empty
from opcheck.reference.primitives.choices import where
from opcheck.reference.primitives.functions import exp
from opcheck.reference.primitives.shapes import stack, take
from opcheck.reference.primitives.softmax import logsumexp, subtract_max

_WINDOWS = {"none": None, "left": (2, -1), "both": (3, 1), "own": (0, 0), "wide": (100, 37)}
_WINDOWS |= {"right": (-1, 2), "ahead": (0, -1), "behind": (3, 0)}
# These end at the edge of a tile, or beside it, or bound nothing.
_SWEPT_WINDOWS = {f"{n}_back": (n, 0) for n in (1, 15, 16, 63, 64)} | {"endless": (2**30, 2**30)}
_WINDOWS |= _SWEPT_WINDOWS
_TILED = {"batch": 2, "queries": 131, "keys": 150}


def _list_lengths(p: Params) -> tuple[Array, Array]:
    """Return how many queries and keys each sequence has."""
    if p.lengths == "equal":
        return np.full(p.batch, p.queries), np.full(p.batch, p.keys)
    shortest = 0 if p.lengths == "empty" else 1
    longest = p.queries + p.keys * (p.lengths == "more_queries")
    queries = np.array(make_ragged_lengths(p.batch, longest, shortest))
    if p.lengths == "same":
        return queries, queries
    keys = np.array(make_ragged_lengths(p.batch, p.keys, shortest))
    # Otherwise the longest and the shortest of both would fall together.
    return queries, keys if p.lengths == "paired" else np.roll(keys, 1)


@mixed_space(
    batch=Size(3, least=1, most=33),
    queries=Size(5, least=1, most=257),
    keys=Size(7, least=1, most=1025),
    dim=Size(8, least=1, most=257, step=8),
    # Kernels are tuned for a model's head size. It comes with several tiles of queries and keys.
    head=Option("any", apart=(64, 128)),
    heads=HEADS,
    lengths=Option("paired", "same", "crossed", apart=("empty", "more_queries"), sweep=("equal",)),
    softmax_scale=Option(None, 0.75),
    causal=Option(False, True),
    window=Option(
        "none",
        "left",
        "both",
        apart=("own", "wide"),
        rare=("right", "ahead", "behind"),
        sweep=(*_SWEPT_WINDOWS,),
    ),
    # Few kernels take these, so crossing them would hide most of the other pairs.
    scores=Option("plain", apart=("softcap", "alibi", "sinks", "all", "all_with_lse")),
    return_lse=Option(False, apart=(True,)),
    # A server that captures its calls passes the most that any sequence may ever have.
    bounds=Option("tight", sweep=("loose",)),
    values=("positive", "broad", "saturated", "tiny", "constant", "nan"),
    invalid={
        "dim": lambda p: {"q": Operand((_list_lengths(p)[0].sum(), 2, 2 * p.dim))},
        "heads": lambda p: {"q": Operand((_list_lengths(p)[0].sum(), 3, p.dim))},
    },
    bulk=2**13,
    layouts_apart=MISALIGNED,
    typical=(
        # Decoding, and a chunk of a prompt after its cached start.
        {
            "queries": (1, 1, 4, 17),
            "keys": (130, 520),
            "heads": ((4, 2), (8, 1)),
            "gradients": (OFF,),
        },
        {"batch": (2,), "heads": ((1, 1),), "queries": (1, 17), "keys": (33,), "dim": HEAD_SIZES},
        {
            "batch": (2,),
            "heads": ((1, 1),),
            "queries": (70, 128),
            "keys": (128, 140),
            "window": ("15_back", "16_back", "63_back", "64_back"),
        },
    ),
    attends=Scores("q", "k", "v", "softmax_scale"),
)
def varlen_cases(p: Params) -> Arguments:
    if p.head != "any":
        p = Params(**vars(p) | _TILED | {"dim": p.head})
    (heads, kv_heads), (queries, keys) = p.heads, _list_lengths(p)
    has_all, return_lse = p.scores.startswith("all"), p.return_lse or p.scores == "all_with_lse"
    requires_grad, slack = not return_lse, 200 * (p.bounds == "loose")
    key = Operand((int(keys.sum()), kv_heads, p.dim), "parameter", requires_grad=requires_grad)
    given = {"softmax_scale": p.softmax_scale, "causal": p.causal}
    scores = Params(
        softcap=30.0 if has_all else p.scores == "softcap" and 1.5,
        alibi=has_all or p.scores == "alibi",
        sinks=has_all or p.scores == "sinks",
        return_lse=return_lse,
    )
    return {
        "q": Operand((int(queries.sum()), heads, p.dim), requires_grad=requires_grad),
        "k": key,
        "v": key,
        "cu_seqlens_q": make_constant(np.cumsum([0, *queries]), "int32"),
        "cu_seqlens_k": make_constant(np.cumsum([0, *keys]), "int32"),
        "max_seqlen_q": int(queries.max()) + slack,
        "max_seqlen_k": int(keys.max()) + slack,
        **omit_unset(given | {"window_size": _WINDOWS[p.window]}),
        **build_score_options(scores, heads, requires_grad),
    }


def _list_rows(cu_seqlens: Var) -> tuple[Array, Array]:
    """Return the packed row of each sequence's each position, and whether it has that position."""
    starts = cu_seqlens.integers[:, None]
    rows = starts[:-1] + np.arange(np.diff(starts, axis=0).max(initial=1))
    return rows, rows < starts[1:]


@op(
    "transformer",
    varlen_cases,
    outputs=("output", "lse"),
    result_dtype=list_result_dtypes,
    rules={"amp": "traced", "constants": ("alibi_slopes",)},
    not_covered=("dropout_p", "block_table"),
    parts=4,
)
def varlen_attention(
    q: Var,
    k: Var,
    v: Var,
    cu_seqlens_q: Var,
    cu_seqlens_k: Var,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Var | None = None,
    sinks: Var | None = None,
    return_lse: bool = False,
) -> Var | tuple[Var, Var]:
    """As FlashAttention's `flash_attn_varlen_func`, on packed (tokens, heads, head) tensors.

    A sequence's last query lines up with its last key, for `causal`, ALiBi and `window_size`, which
    gives how many keys are seen to the left and to the right, or -1 for all. A scaled score is
    capped to `softcap` * tanh(score / `softcap`), and then loses its head's float32 slope times the
    distance. A head's sink is one more score, with no value. A query that sees no key gives zeros.
    The logsumexp is (heads, tokens), in float32 or float64, and includes the sink. Of nothing it is
    -inf or +inf, and in place of NaN it may be +inf. Calls that return it take no gradients.
    """
    (q_rows, is_query), (k_rows, is_key) = _list_rows(cu_seqlens_q), _list_rows(cu_seqlens_k)
    # How far each key lies to the right of each query.
    ahead = (k_rows - cu_seqlens_k.integers[1:, None])[:, None] - (
        q_rows - cu_seqlens_q.integers[1:, None]
    )[:, :, None]
    left, right = (np.inf if reach < 0 else reach for reach in window_size)
    visible = is_key[:, None] & (-left <= ahead) & (ahead <= (0 if causal else right))
    padded = attend_padded(
        gather_padded(q, q_rows, is_query),
        gather_padded(k, k_rows, is_key),
        gather_padded(v, k_rows, is_key),
        visible[:, None],
        np.abs(ahead)[:, None],
        scale=softmax_scale,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
    )
    places = np.zeros(q.shape[0], int)
    places[q_rows[is_query]] = np.flatnonzero(is_query)

    def pack(x: Var) -> Var:
        return take(x.moveaxis(1, 2).reshape(is_query.size, x.shape[1], *x.shape[3:]), places)

    return (pack(padded[0]), pack(padded[1]).mT) if return_lse else pack(padded[0])


_EMPTY_LSE = {"negative": -np.inf, "positive": np.inf, "both": -np.inf}


@mixed_space(
    tokens=Size(5, most=1025),
    heads=Size(3, least=1, most=129),
    dim=Size(8, least=1, most=513, step=8),
    empty=Option("none", "negative", apart=("positive", "both")),
    values=("broad", "saturated", "offset", "sunken", "constant", "nan"),
    invalid={
        "dim": lambda p: {"suffix_output": Operand((p.tokens, p.heads, p.dim + 1))},
        "lse_shape": lambda p: {
            "suffix_lse": Operand((p.heads, p.tokens + 1), dtype=widen(p.dtype))
        },
    },
    bulk=2**14,
    typical=({"tokens": (1, 3), "heads": (8, 16), "dim": (64, 128, 512, 576)},),
)
def merge_cases(p: Params) -> Arguments:
    def build_part(name: str, side: int) -> Arguments:
        def mark_rows() -> Array:
            turn = np.add.outer(np.arange(p.heads), np.arange(p.tokens)) % 4
            is_empty: Array = (turn == side) | ((turn == 3) & (p.empty == "both"))
            return is_empty

        def clear_output(values: Array, rng: Generator) -> Array:
            return np.where(mark_rows().T[..., None], 0, values)

        def clear_lse(values: Array, rng: Generator) -> Array:
            return np.where(mark_rows(), _EMPTY_LSE[p.empty], values)

        has_empty, wide = p.empty != "none", widen(p.dtype)
        shape = (p.tokens, p.heads, p.dim)
        return {
            f"{name}_output": Operand(
                shape, "parameter", prepare=clear_output if has_empty else None
            ),
            f"{name}_lse": Operand(
                (p.heads, p.tokens), dtype=wide, scale=2, prepare=clear_lse if has_empty else None
            ),
        }

    return build_part("prefix", 1) | build_part("suffix", 2)


@op(
    "transformer",
    merge_cases,
    outputs=("output", "lse"),
    result_dtype=list_result_dtypes,
    rules={"amp": "traced"},
)
def merge_attention(
    prefix_output: Var, prefix_lse: Var, suffix_output: Var, suffix_lse: Var
) -> tuple[Var, Var]:
    """As vLLM's `merge_attn_states`: attention over all keys, from that over two parts of them.

    Outputs are (tokens, heads, head). Logsumexps are natural, (heads, tokens), and in float32 or
    float64. A part with no keys has an output of zeros and a logsumexp of -inf or +inf.
    """
    parts = stack([prefix_lse, suffix_lse])
    is_empty = np.isinf(parts.exact)
    has_no_keys = np.array(is_empty.all(0))
    parts = where(has_no_keys, 0.0, where(is_empty, MASKED, no_gradient_at(parts, is_empty)))
    with using(arithmetic().for_node(call_context.get().dtypes.get("prefix_lse", "float64"))):
        peak = parts.exact.max(0)
        powers = exp(subtract_max(parts, 0))
        total = powers.sum(0)
        # The form exp(part - lse) keeps the rounding of that logsumexp.
        total = add_error(total, lambda: peak * total.samples[:1])
        lse = mark_empty(logsumexp(parts, 0), has_no_keys)
        # A share may be a sigmoid of the parts' difference, whose slope is lost where it nears 1.
        sloped = add_slope_error(powers, parts - parts[::-1], detach(powers / total))
    # FlashInfer divides last, so that the terms of its derivatives cancel after they are rounded.
    weights = store(where(has_no_keys, 0.0, sloped)).mT[..., None]
    with using(arithmetic().with_wide_range):
        weighted = prefix_output * weights[0] + suffix_output * weights[1]
    return weighted / total.mT[..., None], lse
