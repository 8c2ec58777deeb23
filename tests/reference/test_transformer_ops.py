"""The references of a transformer's ops against ONNX's evaluator and PyTorch's own functions."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx import helper
from onnx.reference import ReferenceEvaluator

import opcheck
from opcheck.backends.torch.kernels.attention import varlen_attention
from opcheck.core.dtypes import to_float64
from opcheck.reference.evaluation import Evaluation
from opcheck.reference.ops import OPS
from tests.support.onnx_nodes import Reference


def run_node(kind, *inputs, outputs=1, **attributes):
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    node = helper.make_node(kind, names, [f"y{i}" for i in range(outputs)], **attributes)
    feeds = {name: x for name, x in zip(names, inputs, strict=True) if name}
    return ReferenceEvaluator(node, opsets={"": 23}).run(None, feeds)[-1]


def rotate(
    query, key, positions, rotary_dim=None, interleave=False, rope_scale=1.0, rope_theta=1e4
):
    width = rotary_dim or query.shape[-1]
    angles = np.outer(positions / rope_scale, 1 / rope_theta ** (np.arange(0, width, 2) / width))
    tables = np.cos(angles)[None], np.sin(angles)[None]
    form = {"interleaved": int(interleave), "rotary_embedding_dim": width}
    return {
        name: run_node("RotaryEmbedding", x.swapaxes(0, 1)[None], *tables, **form)[0].swapaxes(0, 1)
        for name, x in (("query_out", query), ("key_out", key))
    }


def add_and_normalise(input, residual, weight, eps=1e-6):
    total = torch.tensor(input + residual)
    normed = F.rms_norm(total, weight.shape, torch.tensor(weight), eps)
    return {"output": normed, "residual_out": total}


def gate_by_silu(input):
    gate, up = np.split(input, 2, -1)
    return {"output": F.glu(torch.tensor(np.concatenate([gate * up, gate], -1)))}


def gate_by_gelu(input, approximate="none"):
    gate, up = torch.tensor(input).chunk(2, -1)
    return {"output": F.gelu(gate, approximate=approximate) * up}


def attend(q, k, v, scale, left, right, softcap, slopes, sinks):
    """Return one sequence's output and logsumexp. A sink is a key of zeros with a bias."""
    (queries, heads, dim), keys = q.shape, len(k)
    ahead = np.arange(keys) - (np.arange(queries)[:, None] + keys - queries)
    bias = -np.abs(ahead) * (np.zeros(heads) if slopes is None else slopes)[:, None, None]
    bias[:, ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))] = -np.inf
    last = np.full(heads, -np.inf) if sinks is None else sinks
    bias = np.concatenate([bias, np.broadcast_to(last[:, None, None], (heads, queries, 1))], -1)
    k, v = (np.pad(x, [(0, 1), (0, 0), (0, 0)]) for x in (k, v))
    # An attribute is a float32, so the scale goes into the query.
    tensors = [x.swapaxes(0, 1)[None] for x in (q * (scale or dim**-0.5), k, v)]
    form = {"scale": 1.0, "softcap": softcap, "qk_matmul_output_mode": 2}
    y, scores = (run_node("Attention", *tensors, bias[None], outputs=n, **form)[0] for n in (1, 4))
    lse = np.logaddexp.reduce(scores, -1)
    return np.where(lse[..., None] == -np.inf, 0, y).swapaxes(0, 1), lse


def attend_packed(q, k, v, cu_seqlens_q, cu_seqlens_k, **options):
    left, right = options.get("window_size", (-1, -1))
    rest = (
        options.get("softmax_scale"),
        left,
        0 if options.get("causal") else right,
        options.get("softcap", 0.0),
        options.get("alibi_slopes"),
        options.get("sinks"),
    )
    parts = np.split(q, cu_seqlens_q[1:-1]), *(np.split(x, cu_seqlens_k[1:-1]) for x in (k, v))
    sequences = [sequence for sequence in zip(*parts, strict=True) if len(sequence[0])]
    outputs, lses = zip(*(attend(*sequence, *rest) for sequence in sequences), strict=True)
    return {"output": np.concatenate(outputs), "lse": np.concatenate(lses, 1)}


def decode(query, key_cache, value_cache, block_tables, seq_lens, **options):
    def read(cache, factor):
        pairs = zip(block_tables, seq_lens, strict=True)
        rows = [np.concatenate(to_float64(cache)[pages])[:length] for pages, length in pairs]
        return np.concatenate(rows) * options.get(factor, 1.0)

    keys, values = read(key_cache, "k_scale"), read(value_cache, "v_scale")
    starts = np.arange(len(query) + 1), np.cumsum([0, *seq_lens])
    options |= {
        "softmax_scale": options.get("scale"),
        "window_size": (options.get("window", 0) - 1, 0),
    }
    results = attend_packed(query, keys, values, *starts, **options)
    return results | {"lse": results["lse"].T}


def write_caches(key, value, key_cache, value_cache, slot_mapping, k_scale=1.0, v_scale=1.0):
    def write(new, cache, scale):
        if cache.itemsize == 1:
            zero = np.zeros((), cache.dtype)
            new = run_node("QuantizeLinear", new / scale, np.array(1.0), zero, saturate=1)
        cache = to_float64(cache).copy()
        for row, slot in zip(to_float64(new), slot_mapping, strict=True):
            if slot >= 0:
                cache[divmod(slot, cache.shape[1])] = row
        return cache

    return {
        "key_cache": write(key, key_cache, k_scale),
        "value_cache": write(value, value_cache, v_scale),
    }


def take_loss(softcap=None, **arguments):
    given = {k: torch.tensor(x) if isinstance(x, np.ndarray) else x for k, x in arguments.items()}
    if not softcap and hasattr(F, "linear_cross_entropy"):
        return {"output": F.linear_cross_entropy(**given)}
    logits = F.linear(*(given.pop(k, None) for k in ("input", "linear_weight", "linear_bias")))
    capped = softcap * (logits / softcap).tanh() if softcap else logits
    return {"output": F.cross_entropy(capped, **given)}


SOURCES = {
    "rotary_embedding": rotate,
    "add_rms_norm": add_and_normalise,
    "silu_and_mul": gate_by_silu,
    "gelu_and_mul": gate_by_gelu,
    "varlen_attention": attend_packed,
    "paged_attention": decode,
    "kv_cache_write": write_caches,
    "linear_cross_entropy": take_loss,
}


@pytest.mark.parametrize("op", SOURCES)
def test_agrees_with_an_outside_source(op, op_cases):
    compared = 0
    for case in op_cases(op, "float64"):
        sizes = [operand.size for operand in case.operands.values()]
        if case.values not in ("normal", "positive", "broad") or 0 in sizes:
            continue
        reference = Evaluation(OPS[op], replace(case, layouts={}), 0)
        arrays = {name: np.array(buffer.view()) for name, buffer in reference.inputs.items()}
        with np.errstate(all="ignore"):
            wanted = SOURCES[op](**case.arguments | arrays)
        for name in reference.outputs or wanted:
            got = reference.exact(name)
            np.testing.assert_allclose(got, wanted[name], rtol=1e-8, atol=1e-8, err_msg=case.id)
            compared += got.size
    assert compared > 50


@pytest.mark.parametrize("cut", [0, 3, 7])
def test_merged_parts_are_the_attention_over_all_keys(cut):
    q, k, v = (np.random.default_rng(n).standard_normal((n, 2, 4))[:7] for n in (5, 7, 8))
    plain = (None, -1, -1, 0.0, None, None)
    with np.errstate(all="ignore"):
        parts = [attend(q, k[keys], v[keys], *plain) for keys in (slice(cut), slice(cut, None))]
    merged = Reference().merge_attention(*parts[0], *parts[1])
    for got, wanted in zip(merged, attend(q, k, v, *plain), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-12)


@pytest.mark.parametrize(
    ("interleave", "wanted"), [(False, [-3, -4, 1, 2]), (True, [-2, 1, -4, 3])]
)
def test_a_quarter_turn_in_both_styles(interleave, wanted):
    x = np.array([[[1.0, 2, 3, 4]]])
    turned, _ = Reference().rotary_embedding(x, x, np.array([1]), None, interleave, 2 / np.pi, 1.0)
    np.testing.assert_allclose(turned[0, 0], wanted)


def test_every_slot_past_a_length_is_poisoned_and_pages_are_shuffled(op_cases):
    case = op_cases("paged_attention", "float32")[0]
    inputs = Evaluation(OPS["paged_attention"], case, 0).inputs
    tables, lengths = inputs["block_tables"].view(), inputs["seq_lens"].view()
    for name in ("key_cache", "value_cache"):
        is_finite = np.isfinite(inputs[name].view()[tables]).any((-2, -1)).reshape(len(tables), -1)
        assert (is_finite == (np.arange(is_finite.shape[1]) < lengths[:, None])).all()
    assert (np.diff(tables[:, 0]) < 0).any() or (tables[:, 1] != tables[:, 0] + 1).any()


@pytest.mark.parametrize(
    ("written", "passes"), [(np.nan, True), (np.inf, True), (-np.inf, False), (0.0, False)]
)
def test_a_logsumexp_of_nan_may_be_flash_attentions_infinity(written, passes):
    def kernel(*args, **options):
        y, lse = varlen_attention(*args, **options)
        return y, lse.masked_fill(lse.isnan(), written)

    case = "varlen_attention:bfloat16:batch=3,queries=5,keys=7,dim=8,return_lse=true,values=nan"
    with nullcontext() if passes else pytest.raises(opcheck.CheckFailed, match="lse: got"):
        opcheck.check("varlen_attention", kernel, dtypes="bfloat16", where=case, gradients=False)


@pytest.mark.parametrize(("slope", "passes"), [(1.0, True), (1.25, False)])
def test_a_sink_may_be_a_sigmoid_of_the_logsumexp(slope, passes):
    """Its gradient then cancels to zero where the sink has next to no weight."""

    def kernel(q, k, v, *args, sinks, **options):
        y, lse = varlen_attention(
            q.float(), k.float(), v.float(), *args, **options, return_lse=True
        )
        sinks = sinks.float()
        sinks = sinks.detach() + slope * (sinks - sinks.detach())
        return (y * (lse.T - sinks).sigmoid()[..., None]).to(q.dtype)

    cases = (
        "batch=3,queries=5,keys=7,dim=8,scores=sinks",
        "batch=1,queries=3,keys=1,dim=107,heads=1x1,softmax_scale=0.75,window=both,scores=all,"
        "values=positive",
    )
    options = {"dtypes": "bfloat16", "checks": "parity", "level": "standard"}
    with nullcontext() if passes else pytest.raises(opcheck.CheckFailed, match=r"grad\.sinks"):
        results = opcheck.check(
            "varlen_attention", kernel, where=lambda case: case.id.endswith(cases), **options
        )
        assert [result.status for result in results] == ["pass", "inconclusive"]
