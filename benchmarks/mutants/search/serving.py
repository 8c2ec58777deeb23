"""Calls of attention, caches, experts, sampling, state spaces and low-bit ops."""

from typing import Any

import numpy as np

from benchmarks.mutants.search.calls import Arguments, generates
from benchmarks.mutants.search.fuzz import Fuzz, Shape
from benchmarks.mutants.search.tensors import size_product
from opcheck.core.call import Buffer
from opcheck.core.dtypes import numpy_dtype

_FLOAT8 = {"float8_e4m3fn": 448, "float8_e5m2": 57344}


def _heads(f: Fuzz) -> tuple[int, int, int]:
    """The heads of the queries and of the keys, and their size."""
    keys = f.between(1, 3)
    size = f.pick(f.up_to(40), f.up_to(300), 8, 16, 32, 64, 64, 96, 128, 128, 256)
    return keys * f.pick(1, 1, 2, 4, f.up_to(20)), keys, size


def _scales(f: Fuzz, shape: Shape, dtype: str = "float32") -> Buffer:
    values = 2 ** f.numbers.uniform(-3, 3, shape) * f.pick(1, 1, 2**-6)
    if dtype == "float8_e8m0fnu":
        values = 2 ** np.round(np.log2(values))
    return f.place(values, dtype)


def _codes(f: Fuzz, shape: Shape, dtype: str, is_state: bool = False) -> Buffer:
    if dtype in _FLOAT8:
        values = f.numbers.standard_normal(shape) * f.pick(0.01, 1, 1, 50)
        return f.place(abs(values) if f.chance(0.2) else values, dtype, is_state=is_state)
    if dtype in ("int8", "uint8"):
        return f.place(f.numbers.integers(0, 256, shape), dtype)
    return f.tensor(shape, is_state=is_state)


@generates("scaled_dot_product_attention")
def attention(f: Fuzz, op: str) -> Arguments:
    heads, key_heads, size = _heads(f)
    queries, keys, batch = *f.sizes(2, heads * max(size / 16, 1)), f.pick(1, 1, 2, 3)
    options = f.options(scale=f.pick(0.25, 1.0, -0.5))
    options |= {"enable_gqa": True} if heads != key_heads else {}
    mask = (*f.broadcast((batch, heads)), queries, keys)
    if f.chance(0.3):
        options["is_causal"] = True
    elif f.chance():
        options["attn_mask"] = f.tensor(mask, dtype=f.pick("bool", f.dtype))
    return {
        "query": f.tensor((batch, heads, queries, size)),
        "key": f.tensor((batch, key_heads, keys, size)),
        "value": f.tensor((batch, key_heads, keys, f.pick(size, size, f.up_to(size)))),
        **options,
    }


@generates("varlen_attention")
def varlen_attention(f: Fuzz, op: str) -> Arguments:
    (heads, key_heads, size), parts = _heads(f), f.between(1, 4)
    queries, keys = f.sizes(2, heads * max(size / 16, 1))
    starts = [f.bounds(queries, parts), f.bounds(keys, parts)]
    if f.chance():
        keys, starts = queries, starts[:1] * 2
    window = tuple(f.pick(-1, f.between(0, 3), f.up_to(keys)) for _ in range(2))
    return {
        "q": f.tensor((queries, heads, size)),
        **{name: f.tensor((keys, key_heads, size)) for name in "kv"},
        **{f"cu_seqlens_{n}": f.place(s, "int32") for n, s in zip("qk", starts, strict=True)},
        **{f"max_seqlen_{n}": int(np.diff(s).max()) for n, s in zip("qk", starts, strict=True)},
        **f.options(softmax_scale=0.25, causal=True, window_size=window),
        **f.options(alibi_slopes=_scales(f, (heads,))),
    }


@generates("merge_attention")
def merge_attention(f: Fuzz, op: str) -> Arguments:
    tokens, heads, size = f.sizes(3, 2)
    arguments = {}
    for part in ("prefix", "suffix"):
        is_empty = f.numbers.random((heads, tokens)) < f.pick(0, 0, 0.4)
        lse = f.numbers.standard_normal((heads, tokens)) * f.pick(1, 10, 100)
        lse = np.where(is_empty, f.pick(-np.inf, np.inf), lse)
        output = f.numbers.standard_normal((tokens, heads, size)) * ~is_empty.T[..., None]
        arguments[f"{part}_output"] = f.place(output, f.dtype, learns=True)
        arguments[f"{part}_lse"] = f.place(lse, f.wide, learns=True)
    return arguments


@generates("rotary_embedding")
def rotary_embedding(f: Fuzz, op: str) -> Arguments:
    heads, key_heads, size = _heads(f)
    size += size % 2
    [tokens] = f.sizes(1, heads * size / 2, least=0)
    return {
        "query": f.tensor((tokens, heads, size)),
        "key": f.tensor((tokens, key_heads, size)),
        "positions": f.indices((tokens,), f.up_to(2**17), f.pick("int32", "int64")),
        **f.options(rotary_dim=2 * f.pick(f.up_to(size // 2), max(size // 4, 1)), interleave=True),
        **f.options(rope_scale=f.pick(4.0, 0.5), rope_theta=f.pick(100.0, 5e5)),
    }


@generates("add_rms_norm silu_and_mul")
def fused_layer(f: Fuzz, op: str) -> Arguments:
    shape = f.shape(1, cost=2)
    if op == "silu_and_mul":
        return {"input": f.tensor((*shape[:-1], 2 * shape[-1]))}
    tensors = {"input": f.tensor(shape), "residual": f.tensor(shape)}
    return tensors | {"weight": f.tensor(shape[-1:]), **f.options(eps=f.pick(1e-5, 0.5))}


@generates("kv_cache_write paged_attention")
def paged(f: Fuzz, op: str) -> Arguments:
    f.is_differentiable = f.has_gradients = False
    (heads, key_heads, size), page = _heads(f), f.pick(1, 16, 16, 32, f.up_to(300))
    batch, kind = f.up_to(5), f.pick(f.dtype, f.dtype, *_FLOAT8)
    [longest] = f.sizes(1, batch * key_heads * size / 16)
    longest = min(longest, f.pick(2**16, 2**17, 2**17, 2**19) // (batch * key_heads * size))
    columns = -(-longest // page)
    shape, writes = (batch * columns + 1, page, key_heads, size), op == "kv_cache_write"
    arguments = {name: _codes(f, shape, kind, writes) for name in ("key_cache", "value_cache")}
    if kind in _FLOAT8:
        arguments |= f.options(k_scale=_scales(f, ()), v_scale=_scales(f, ()))
    if writes:
        f.is_exact, tokens = True, f.up_to(longest)
        slots = f.numbers.permutation(shape[0] * page)[:tokens]
        slots[f.numbers.random(tokens) < f.pick(0, 0.3)] = -1
        arguments |= {name: f.tensor((tokens, key_heads, size)) for name in ("key", "value")}
        return arguments | {"slot_mapping": f.place(slots, f.pick("int64", "int32"))}
    tables = f.numbers.permutation(shape[0])[1:].reshape(batch, columns)
    lengths = [f.pick(longest, f.between(0, longest), f.up_to(longest)) for _ in range(batch)]
    return {
        "query": f.tensor((batch, heads, size)),
        **arguments,
        "block_tables": f.place(tables, "int32"),
        "seq_lens": f.place(lengths, "int32"),
        **f.options(scale=0.25, window=f.up_to(longest + 9), softcap=f.pick(2.0, 30.0)),
        **f.options(alibi_slopes=_scales(f, (heads,)), return_lse=True),
        **f.options(sinks=f.tensor((heads,), is_finite=True)),
    }


@generates("moe_topk")
def moe_topk(f: Fuzz, op: str) -> Arguments:
    f.upstream_dtype, (tokens, experts) = f.wide, f.sizes(2)
    experts = min(experts, f.between(500, 1100))
    arguments = {"gating_output": f.tensor((tokens, experts)), "topk": f.up_to(min(experts, 40))}
    return arguments | f.options(renormalize=True, scoring="sigmoid")


@generates("fused_moe")
def fused_moe(f: Fuzz, op: str) -> Arguments:
    experts = f.up_to(9)
    (tokens, hidden, inner), picks = f.sizes(3, experts), f.up_to(experts)
    ids = np.argsort(f.numbers.random((tokens, experts)))[:, :picks]
    ids[f.numbers.random(ids.shape) < f.pick(0, 0.3)] = -1
    return {
        "hidden_states": f.tensor((tokens, hidden)),
        "w1": f.tensor((experts, 2 * inner, hidden), scale=hidden**-0.5),
        "w2": f.tensor((experts, hidden, inner), scale=inner**-0.5),
        "topk_weights": f.tensor(ids.shape, abs, f.wide),
        "topk_ids": f.place(ids, "int32"),
        **f.options(activation="gelu"),
    }


@generates("top_k_top_p_filter")
def sampling_filter(f: Fuzz, op: str) -> Arguments:
    f.is_differentiable = f.has_gradients = False
    tokens, words = f.sizes(2, 2)
    shares = np.where(f.numbers.random(tokens) < 0.2, 1, f.numbers.uniform(0.01, 1, tokens))
    limits = f.options(k=f.indices((tokens,), words + 1, "int32", 1), p=f.place(shares, "float32"))
    # A row with NaN or +inf has no probabilities to cut by.
    logits = f.tensor((tokens, words), lambda x: np.where(x < np.finfo("f2").max, x, 0))
    return {"logits": logits, **limits}


@generates("causal_conv1d")
def causal_conv1d(f: Fuzz, op: str) -> Arguments:
    (batch, channels, length), width = f.sizes(3, 2), f.between(2, 4)
    arguments = {"x": f.tensor((batch, channels, length)), "weight": f.tensor((channels, width))}
    arguments |= f.options(bias=f.tensor((channels,)), activation="silu")
    if f.chance(0.3) and batch < 40:
        starts = f.numbers.random((batch, length)) < min(4 / length, 0.4)
        return arguments | {"seq_idx": f.place(starts.cumsum(1), "int32")}
    states = f.tensor((batch, channels, width - 1))
    return arguments | f.options(initial_states=states, return_final_states=True)


def _packing(f: Fuzz, batch: int, length: int) -> tuple[int, int, Arguments]:
    """The batch, the number of sequences, and their bounds if they are packed."""
    if f.chance(0.7):
        return batch, batch, {}
    parts = f.between(1, 4)
    return 1, parts, {"cu_seqlens": f.place(f.bounds(length, parts), "int32")}


@generates("selective_scan")
def selective_scan(f: Fuzz, op: str) -> Arguments:
    length, groups = f.up_to(f.pick(8, 8, 150)), f.pick(1, 2)
    batch, channels, states = f.sizes(3, 8 * length * groups)
    (batch, count, arguments), channels = _packing(f, batch, length), channels * groups
    arguments |= f.options(delta_softplus=True, return_last_state=True)
    shape, sign = (batch, channels, length), np.asarray if "delta_softplus" in arguments else abs
    for name in "BC":
        own = f.pick((channels, states), (batch, states, length), (batch, groups, states, length))
        arguments[name] = f.tensor(own, dtype=f.wide if len(own) == 2 else None)
    arguments |= {"u": f.tensor(shape), "delta": f.tensor(shape, sign, scale=f.pick(1, 0.05))}
    arguments["A"] = f.tensor((channels, states), lambda x: -abs(x), f.wide)
    return arguments | f.options(
        D=f.tensor((channels,), dtype=f.wide),
        z=f.tensor(shape),
        delta_bias=f.tensor((channels,), sign, f.wide, scale=0.1),
        initial_state=f.tensor((count, channels, states), dtype=f.wide),
    )


@generates("gated_delta_rule")
def gated_delta_rule(f: Fuzz, op: str) -> Arguments:
    length, heads, group = f.up_to(f.pick(8, 40, 150)), f.between(1, 2), f.pick(1, 1, 2)
    keys, values = (min(n + 1, 64) for n in f.sizes(2, length))
    batch, count, arguments = _packing(f, f.between(1, 2), length)
    lead = (batch, length, heads * group)
    arguments |= {n: f.tensor((batch, length, heads, keys), scale=keys**-0.5) for n in "qk"}
    arguments |= {"v": f.tensor((*lead, values)), "beta": f.tensor(lead, lambda x: abs(np.tanh(x)))}
    arguments["g"] = f.tensor(lead, lambda x: -abs(x), f.wide, scale=f.pick(1, 0.02))
    state = f.tensor((count, heads * group, keys, values), dtype=f.wide)
    options = f.options(scale=0.5, output_final_state=True, use_qk_l2norm_in_kernel=True)
    return arguments | options | f.options(initial_state=state)


def _count_blocks(shape: Shape, block: Any) -> Shape:
    pairs = zip(shape, block, strict=True) if block else ()
    return tuple(1 if step == -1 else -(-n // step) for n, step in pairs)


@generates("quantize_scaled")
def quantize_scaled(f: Fuzz, op: str) -> Arguments:
    f.is_differentiable = f.has_gradients = False
    f.is_exact = True
    format = f.pick(*_FLOAT8, *_FLOAT8, "int8", "int8", "int4", "mxfp8", "mxfp4", "nvfp4")
    rows, columns = f.sizes(2)
    shape = (rows, columns + -columns % f.pick(1 + format.endswith("4"), 16, 32, 128))
    arguments = {"input": f.tensor(shape, is_finite=True), "format": format}
    if format.startswith(("float", "int")) and f.chance(0.8):
        usual = [(1, -1), (-1, 1), (1, 128), (128, 128), (1, 32), (128, 1)]
        arguments["block"] = f.pick(*usual, (f.up_to(200), f.up_to(300)))
    if not format.startswith("mx") and f.chance(0.3):
        scale = _scales(f, _count_blocks(shape, arguments.get("block")))
        arguments["scale"] = f.in_float64["scale"] = scale
    return arguments


@generates("scaled_mm")
def scaled_mm(f: Fuzz, op: str) -> Arguments:
    f.is_differentiable = f.has_gradients = False
    m, n, k = size_product(f)
    kind = f.pick(*_FLOAT8, "float8_e4m3fn", "int8", "uint8")
    kinds = kind, f.pick(*_FLOAT8) if kind in _FLOAT8 else kind
    scales, blocks = "float32", f.pick([None] * 2, [(1, -1)] * 2, [(1, 128), (128, 128)])
    blocks = [(1, 128)] * 2 if f.chance(0.15) else blocks
    if kind == "uint8" or (kind in _FLOAT8 and f.chance(0.2)):
        is_nvfp4 = kind == "uint8" and f.chance()
        scales = "float8_e4m3fn" if is_nvfp4 else "float8_e8m0fnu"
        blocks = [(1, 16 if is_nvfp4 else 32)] * 2
    k += -k % f.pick(1, 16, 128)
    depth = 2 * k if kind == "uint8" else k
    right = _codes(f, (n, k), kinds[1])
    f.in_float64 = {
        "scale_a": _scales(f, _count_blocks((m, depth), blocks[0]), scales),
        "scale_b": _scales(f, _count_blocks((n, depth), blocks[1])[::-1], scales),
        "out_dtype": "float64",
    }
    return {
        "a": _codes(f, (m, k), kind),
        "b": Buffer(right.base, (k, n), right.strides[::-1], right.offset, is_state=True),
        **f.in_float64,
        "out_dtype": f.dtype,
        **f.options(bias=f.tensor((n,)), use_fast_accum=True),
    }


@generates("int4_mm")
def int4_mm(f: Fuzz, op: str) -> Arguments:
    f.is_differentiable = f.has_gradients = False
    (m, n, k), options = size_product(f), f.options(group_size=f.pick(64, 128))
    group = options.get("group_size", 32)
    groups = min(-(-k // group), 64)
    return {
        "input": f.tensor((m, groups * group)),
        "weight": _codes(f, (n, groups * group // 2), "uint8"),
        "scale": f.tensor((n, groups), abs),
        **f.options(zero=f.tensor((n, groups))),
        **options,
    }


@generates("quantize dequantize")
def quantize(f: Fuzz, op: str) -> Arguments:
    f.is_differentiable = f.has_gradients = False
    shape, kind = f.shape(1, least=1), f.pick("int8", "uint8")
    ends = sorted(f.numbers.standard_normal(2).astype(numpy_dtype(f.dtype)) * f.pick(1, 3))
    limits = {name: f.place(end, f.dtype) for name, end in zip(("low", "high"), ends, strict=True)}
    if op == "dequantize":
        return {"input": _codes(f, shape, kind), **limits}
    return {"input": f.tensor(shape, is_finite=True), "dtype": kind, **f.pick(limits, {})}
