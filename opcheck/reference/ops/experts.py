"""Mixtures of experts: routing, products by group, and the whole layer."""

from functools import partial
from itertools import pairwise

import numpy as np
from numpy.random import Generator

from opcheck.cases.space import Option, Params, Size, space
from opcheck.cases.sweeps import MANY_TILES
from opcheck.core.arrays import Array
from opcheck.core.case import OFF, Arguments
from opcheck.core.dtypes import FORMATS
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.definition import call_context, op
from opcheck.reference.engine import Var, arithmetic, as_var, map_gradient, using
from opcheck.reference.ops.activations import gelu, sigmoid, silu
from opcheck.reference.ops.common import get_init_scale, omit_unset
from opcheck.reference.ops.products import VALUES
from opcheck.reference.ops.state_space_cases import make_integers, widen, with_mixed_dtypes
from opcheck.reference.primitives.allowances import store
from opcheck.reference.primitives.ranking import rank, take_ranked
from opcheck.reference.primitives.scans import draw_error
from opcheck.reference.primitives.shapes import concat, scatter_add, stack, take
from opcheck.reference.primitives.softmax import softmax

# Groups of a multiple of this many 16-bit numbers start at multiples of 16 bytes.
_ALIGNMENT = 8


@space(
    tokens=Size(5),
    experts=Size(19, least=1, most=1025),
    # Fast kernels take only powers of two.
    count=Option("any", "power_of_two"),
    topk=Option(2, 1, 8, apart=("all",), rare=(3, 6), sweep=(4, 5, 7, 9, 10, 12, 16, 17)),
    renormalize=Option(False, True),
    scoring=Option("softmax", "sigmoid"),
    # In a row with fewer than topk experts left, a masked one may be chosen, but only once.
    # Close ones differ in their last 8 bits, which a sorting key may have given to the index.
    logits=Option("ordinary", "close", apart=("masked", "sunken"), rare=("nan_rows",)),
    values=("broad", "offset", "flat", "constant", "ties", "near"),
    invalid={
        "too_many": lambda p: {"topk": p.experts + 1},
        "none": lambda p: {"topk": 0},
        "scoring": lambda p: {"scoring": "tanh"},
        "rank": lambda p: {"gating_output": Operand((p.experts,))},
    },
    bulk=2**14,
    typical=(
        {
            "tokens": (1, 7, 33),
            "experts": (60, 64, 128, 160, 256, 384, 512),
            "topk": (4, 6, 8, 10, 16),
        },
    ),
    large=batched("gating_output", dtype="float32"),
)
def moe_topk_cases(p: Params) -> Arguments | None:
    def mask(values: Array, rng: Generator) -> Array:
        is_masked = rng.random(values.shape) < 0.8
        is_masked[1:2], is_masked[:, p.experts // 2] = True, False
        return np.where(is_masked, -np.inf, values)

    if (p.logits, p.scoring) == ("sunken", "sigmoid"):  # every score would underflow
        return None
    step = 2**7 * FORMATS[p.dtype].unit
    changes = {"masked": mask, "sunken": lambda x, _: x - 2**7, "close": lambda x, _: 3 + x * step}
    # The padding tokens of a captured batch may hold NaN, and must still get valid experts.
    changes["nan_rows"] = lambda x, _: np.where(np.arange(len(x))[:, None] % 3 == 1, np.nan, x)
    experts = p.experts if p.count == "any" else 1 << (p.experts - 1).bit_length()
    given = {"renormalize": p.renormalize, "scoring": p.scoring != "softmax" and p.scoring}
    return {
        "gating_output": Operand((p.tokens, experts), prepare=changes.get(p.logits)),
        "topk": experts if p.topk == "all" else min(p.topk, experts),
    } | omit_unset(given)


@op(
    "experts",
    moe_topk_cases,
    outputs=("weights", "ids"),
    result_dtype=lambda case: (widen(case.dtype), "int32"),
    rules={"amp": "float32"},
    not_covered=("a bias on the scores", "groups of experts"),
)
def moe_topk(
    gating_output: Var, topk: int, renormalize: bool = False, scoring: str = "softmax"
) -> tuple[Var, Var]:
    """As vLLM's `topk_softmax`: each token's `topk` greatest scores in order, and their experts.

    `gating_output` is (tokens, experts), and `scoring` is `"softmax"` or `"sigmoid"`. `renormalize`
    divides the weights by their sum. They are computed in float32 at least, and the ids are int32.
    Scores that are equal, or that rounding may reorder, come in any order.
    """
    logits = map_gradient(gating_output, store)
    with using(arithmetic().for_node(widen(call_context.get().dtypes["gating_output"]))):
        scores = {"softmax": partial(softmax, dim=-1), "sigmoid": sigmoid}[scoring](logits)
        ids = rank(scores, topk)
        weights = take_ranked(scores, ids)
        if renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        if renormalize and scoring == "softmax":
            weights = _allow_direct_softmax(weights, take_ranked(logits, ids))
        return weights, ids


def _allow_direct_softmax(weights: Var, chosen: Var) -> Var:
    """Add the error of a softmax over the chosen logits alone, whose gradient's terms cancel.

    After a softmax over all logits, the backward pass of that one would take it out again.
    """

    def vjp(g: Var) -> Var:
        return draw_error(chosen.shape, lambda: 4 * g.samples[:1] * weights.samples[:1])

    return Var(weights.samples, (weights, lambda g: g), (chosen, vjp))


def _find_group_ends(total: int, groups: int, load: str) -> Array:
    """Share out `total` rows among the groups."""
    number = np.arange(groups)
    if load in ("tiny", "overloaded"):
        # All but one group get a row or two, while there are any to spare.
        sizes = 1 + number % 2 * (load == "tiny")
        sizes = sizes * (sizes.cumsum() < total)
        sizes[-1 if load == "tiny" else groups // 2] += total - sizes.sum()
        return np.asarray(sizes.cumsum())
    shares = 1 + number * 3 % 5
    if load == "empty":  # the first, the last, and every third between
        shares = shares * ((number % 3 > 0) & (number < groups - 1) | (number == groups // 2))
    step = _ALIGNMENT if load == "aligned" else 1
    ends = total * shares.cumsum() // shares.sum()
    return np.where(ends < total, ends - ends % step, total)


@space(
    total=Size(24, most=4097, step=_ALIGNMENT),
    groups=Size(5, least=1, most=257),
    k=Size(16, most=4097, step=_ALIGNMENT),
    n=Size(8, most=513, step=_ALIGNMENT),
    # The axis that is cut into groups: the forward pass, the weight's gradient, and their mirror.
    form=Option("rows", "depth", "columns", "batch", apart=("padded_depth",)),
    load=Option("uneven", "empty", "tiny", "overloaded", "aligned"),
    values=VALUES,
    invalid={
        "inner_size": lambda p: {"mat_b": Operand((p.groups, p.k + _ALIGNMENT, p.n))},
        "group_count": lambda p: {"mat_b": Operand((p.groups + 1, p.k, p.n))},
        "no_offsets": lambda p: {"offs": None},
    },
    bulk=2**14,
    typical=(
        {"total": (8, 136, 256), "groups": (2, 8), "k": (64, 72), "n": (64, 136)},
        {"total": (MANY_TILES,), "groups": (2,), "k": (8,), "n": (136,)},
    ),
    large=batched("mat_a", "mat_b", form="batch", dtype="bfloat16"),
)
def grouped_mm_cases(p: Params) -> Arguments | None:
    offs = make_integers(_find_group_ends(p.total, p.groups, p.load))
    if p.form == "padded_depth":  # kernels leave the padding's gradient unwritten
        is_used = np.arange(p.total + _ALIGNMENT) < p.total
        padded = partial(Operand, requires_grad=False)
        return {
            "mat_a": padded((p.k, len(is_used)), prepare=lambda x, _: np.where(is_used, x, np.nan)),
            "mat_b": padded((len(is_used), p.n), scale=get_init_scale(p.total)),
            "offs": offs,
        }
    left, right = {
        "rows": ((p.total, p.k), (p.groups, p.k, p.n)),
        "depth": ((p.k, p.total), (p.total, p.n)),
        "columns": ((p.groups, p.n, p.k), (p.k, p.total)),
        "batch": ((p.groups, p.total, p.k), (p.groups, p.k, p.n)),
    }[p.form]
    arguments = {"mat_a": Operand(left), "mat_b": Operand(right, scale=get_init_scale(left[-1]))}
    if p.form == "batch":
        return arguments if p.load == "uneven" else None
    return arguments | {"offs": offs}


@op(
    "experts",
    grouped_mm_cases,
    rules={"amp": "narrow"},
    not_covered=("bias", "out_dtype", "rows and columns of the result past the last group"),
)
def grouped_mm(mat_a: Var, mat_b: Var, *, offs: Var | None = None) -> Var:
    """As PyTorch's `grouped_mm`. `offs` (int32) holds where each group ends, and may repeat.

    A 3-d operand has a matrix for each group. Beside one, a 2-d `mat_a` is cut by rows and a 2-d
    `mat_b` by columns. Two 2-d operands are cut along their depth, and give a stack of matrices.
    What lies there past the last group is padding.
    """
    if offs is None:
        return mat_a @ mat_b
    bounds = [0, *offs.integers.tolist()]
    if mat_a.ndim == mat_b.ndim:
        zeros = as_var(np.zeros((mat_a.shape[0], mat_b.shape[1])))
        depths = [slice(a, b) if a < b or not bounds[-1] else None for a, b in pairwise(bounds)]
        return stack([mat_a[:, depth] @ mat_b[depth] if depth else zeros for depth in depths])
    # Most of many groups are empty. The last one stays, and gives the result its shape.
    groups = [(n, slice(a, b)) for n, (a, b) in enumerate(pairwise(bounds[:-1])) if a < b]
    groups.append((len(bounds) - 2, slice(bounds[-2], None)))
    if mat_b.ndim == 3:
        return concat([mat_a[rows] @ mat_b[n] for n, rows in groups], 0)
    return concat([mat_a[n] @ mat_b[:, columns] for n, columns in groups], 1)


def _make_routes(p: Params, topk: int) -> Operand:
    """Give each token its experts under the case's load. Only with one load may they repeat."""

    def draw(values: Array, rng: Generator) -> Array:
        scores = rng.random((p.tokens, p.experts))
        if p.load == "overloaded":
            scores[:, p.experts // 2] += 1
        elif p.load in ("empty", "tiny"):  # the first, the last, and every third between
            scores[:, ::3] -= 2
            scores[:, -1] -= 1
            scores[-1:, 0] += 4 * (p.load == "tiny")
        ids = rng.permuted(np.argsort(-scores)[:, :topk], axis=1)
        if p.load == "repeated":
            ids[::2, -1] = ids[::2, 0]
        if p.load == "elsewhere":  # other devices hold all the chosen experts
            ids[:] = -1
        if p.absent:
            ids[rng.random(ids.shape) < 0.25] = ids[1:2] = -1
        return ids

    return Operand((p.tokens, topk), "constant", p.ids, prepare=draw)


@with_mixed_dtypes
@space(
    tokens=Size(7, most=1025),
    experts=Size(6, least=1, most=513),
    hidden=Size(8, least=1, most=1025),
    inner=Size(5, least=1, most=1025),
    topk=Option(2, 1, 4, sweep=(3, 5, 6, 8, 10)),
    load=Option("even", "empty", "tiny", "overloaded", sweep=("repeated", "elsewhere")),
    absent=Option(False, True),
    activation=Option("silu", "gelu"),
    ids=Option("int32", apart=("int64",)),
    values=("positive", "broad", "tiny", "constant", "nan"),
    invalid={
        "hidden_size": lambda p: {"w1": Operand((p.experts, 2 * p.inner, p.hidden + 1))},
        "inner_size": lambda p: {"w2": Operand((p.experts, p.hidden, p.inner + 1))},
        "weights_size": lambda p: {"topk_weights": Operand((p.tokens, 3), dtype=widen(p.dtype))},
        "activation": lambda p: {"activation": "softmax"},
    },
    bulk=2**13,
    typical=(
        {"tokens": (1, 4, 33), "experts": (16, 64), "topk": (6, 8, 10), "inner": (4,)},
        {"tokens": (1, 16, 130), "experts": (4,), "hidden": (32, 64), "inner": (32, 48)},
    ),
    large=batched("hidden_states", "topk_weights", "topk_ids", experts=2, topk=1, gradients=OFF),
)
def fused_moe_cases(p: Params) -> Arguments:
    topk, first = min(p.topk, p.experts), (p.experts, 2 * p.inner, p.hidden)
    return {
        "hidden_states": Operand((p.tokens, p.hidden)),
        "w1": Operand(first, "parameter", scale=get_init_scale(p.hidden)),
        "w2": Operand((p.experts, p.hidden, p.inner), "parameter", scale=get_init_scale(p.inner)),
        "topk_weights": Operand((p.tokens, topk), "parameter", widen(p.dtype), domain=(0, 1)),
        "topk_ids": _make_routes(p, topk),
    } | omit_unset({"activation": p.activation != "silu" and p.activation})


@op(
    "experts",
    fused_moe_cases,
    rules={"amp": "narrow", "wide": ("topk_weights",)},
    parts=2,
    not_covered=("expert_map", "apply_router_weight_on_input", "quantised weights"),
)
def fused_moe(
    hidden_states: Var,
    w1: Var,
    w2: Var,
    topk_weights: Var,
    topk_ids: Var,
    *,
    activation: str = "silu",
) -> Var:
    """As vLLM's `fused_experts`: each token gets the weighted sum of its experts' gated layers.

    `w1` is (experts, 2 · inner, hidden), with the gate's rows first, and `w2` is (experts, hidden,
    inner). `activation` is `"silu"` or `"gelu"`. `topk_weights` is float32 beside 16-bit data. An
    id of -1 adds nothing, whatever its weight. An expert that a token names twice counts twice.
    """
    (tokens, topk), inner, ids = topk_ids.shape, w2.shape[-1], topk_ids.integers.ravel()
    slots = np.argsort(ids, kind="stable")[np.count_nonzero(ids < 0) :]
    offs = as_var(np.bincount(ids[slots], minlength=len(w1.exact)).cumsum())
    # Kernels may add up a token's few experts in the storage type, forward and backward.
    with using(arithmetic().summing_in_storage):
        rows = take(hidden_states, slots // topk)
    both = grouped_mm(rows, w1.mT, offs=offs)
    gated = {"silu": silu, "gelu": gelu}[activation](both[:, :inner]) * both[:, inner:]
    results = grouped_mm(gated, w2.mT, offs=offs) * take(topk_weights.flatten(), slots)[:, None]
    with using(arithmetic().summing_in_storage):
        return scatter_add(results, slots // topk, tokens)
