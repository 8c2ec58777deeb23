"""Faults in a transformer's fused layers, its cache and its attentions."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind, Witness, fault
from benchmarks.kernels.faults.batch1.splicing import joined, learning, spliced
from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.witness import Probe, distance, randn
from opcheck.backends.torch.kernels.attention import (
    count_group,
    merge_attention,
    paged_attention,
    varlen_attention,
)
from opcheck.backends.torch.kernels.transformer import (
    FUSED_LAYERS,
    add_rms_norm,
    kv_cache_write,
    linear_cross_entropy,
    rotary_embedding,
)

BFLOAT16, E4M3, E5M2 = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2


def _make_rotary(
    frequency_dtype: torch.dtype | None = None,
    angle_dtype: torch.dtype | None = None,
    divides_by_head: bool = False,
) -> Kernel:
    """As in Hugging Face's models, with cosines and sines in the tested dtype."""

    def kernel(
        query: Tensor,
        key: Tensor,
        positions: Tensor,
        rotary_dim: int | None = None,
        interleave: bool = False,
        rope_scale: float = 1.0,
        rope_theta: float = 1e4,
    ) -> tuple[Tensor, Tensor]:
        rotary_embedding(query, key, positions, rotary_dim)  # it vets the call
        width, dtype = rotary_dim or query.shape[-1], wide(query).dtype
        steps = torch.arange(0, width, 2, dtype=dtype)
        frequencies = 1 / rope_theta ** (steps / (query.shape[-1] if divides_by_head else width))
        frequencies = (frequencies / rope_scale).to(frequency_dtype or dtype).to(dtype)
        angles = (positions[:, None, None] * frequencies).to(angle_dtype or dtype).to(dtype)
        angles = angles.repeat_interleave(2, -1) if interleave else angles.repeat(1, 1, 2)
        cos, sin = angles.cos().to(query.dtype), angles.sin().to(query.dtype)

        def rotate(x: Tensor) -> Tensor:
            x, rest = x[..., :width], x[..., width:]
            if interleave:
                partner = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
            else:
                partner = torch.cat([-x[..., width // 2 :], x[..., : width // 2]], -1)
            return torch.cat([x * cos + partner * sin, rest], -1)

        return rotate(query), rotate(key)

    return kernel


def _rotate_at(position: int, **options: Any) -> Witness:
    return lambda probe: probe.errors(
        *randn(2, 1, 2, 16, dtype=BFLOAT16), torch.tensor([position]), **options
    )


@fault("rotary_embedding", Kind.ACCUMULATOR, _rotate_at(1001), dtypes=("bfloat16",))
def rotary_embedding_has_angles_in_bfloat16(faulty: bool) -> Kernel:
    return _make_rotary(angle_dtype=BFLOAT16 if faulty else None)


@fault("rotary_embedding", Kind.ACCUMULATOR, _rotate_at(30001), dtypes=("bfloat16",))
def rotary_embedding_keeps_its_frequencies_in_float16(faulty: bool) -> Kernel:
    """They are a buffer, which `model.half()` has cast."""
    return _make_rotary(frequency_dtype=torch.float16 if faulty else None)


@fault("rotary_embedding", Kind.OPTION, _rotate_at(9, rotary_dim=8))
def rotary_embedding_spreads_partial_frequencies_over_the_head(faulty: bool) -> Kernel:
    return _make_rotary(divides_by_head=faulty)


@fault(
    "add_rms_norm",
    Kind.FORMULA,
    lambda probe: probe.errors(learning(2, 8), learning(2, 8), randn(8)),
)
def add_rms_norm_residual_misses_the_gradient_of_the_sum(faulty: bool) -> Kernel:
    def change(y: Any, input: Tensor, residual: Tensor, *_: Any, **__: Any) -> Any:
        return y[0], input + residual.detach()

    return spliced(faulty, add_rms_norm, change)


@fault(
    "add_rms_norm",
    Kind.RANGE,
    lambda probe: probe.errors(*(randn(2, 2, 8) * 300).half(), randn(8).half()),
    dtypes=("float16",),
)
def add_rms_norm_squares_in_float16(faulty: bool) -> Kernel:
    def kernel(input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> Any:
        add_rms_norm(input, residual, weight)  # it vets the call
        total = wide(input) + residual
        squares = total.to(input.dtype).square().float() if faulty else total.square()
        normed = total * (squares.mean(-1, keepdim=True) + eps).rsqrt()
        return (normed.to(input.dtype) * weight).to(input.dtype), total.to(input.dtype)

    return kernel


@fault("silu_and_mul", Kind.RANGE, lambda probe: probe.errors(torch.tensor([[100.0, 1.0]])))
def silu_and_mul_divides_two_infinite_exponentials(faulty: bool) -> Kernel:
    def change(y: Tensor, input: Tensor) -> Tensor:
        gate, up = wide(input).chunk(2, -1)
        return joined((gate * (gate.exp() / (1 + gate.exp())) * up).to(y.dtype), y)

    return spliced(faulty, FUSED_LAYERS["silu_and_mul"], change)


@fault("gelu_and_mul", Kind.OPTION, lambda probe: probe.errors(randn(4, 16)))
def gelu_and_mul_always_takes_the_tanh_form(faulty: bool) -> Kernel:
    def kernel(input: Tensor, approximate: str = "none") -> Any:
        return FUSED_LAYERS["gelu_and_mul"](input, approximate="tanh" if faulty else approximate)

    return kernel


def _write_one(value: float, slot: int, dtype: torch.dtype, wanted: list[float]) -> Witness:
    def witness(probe: Probe) -> float:
        new, caches = torch.full((1, 1, 1), value), torch.zeros(2, 1, 2, 1, 1).to(dtype)
        probe.kernel(new, new, *caches, torch.tensor([slot]))
        return distance(caches[0].flatten(), torch.tensor(wanted))

    return witness


@fault("kv_cache_write", Kind.RAGGED, _write_one(1, -1, torch.float32, [0, 0]))
def kv_cache_write_sends_padding_to_the_last_slot(faulty: bool) -> Kernel:
    def kernel(
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        slot_mapping: Tensor,
        **scales: Any,
    ) -> None:
        slots = slot_mapping % key_cache.shape[:2].numel() if faulty else slot_mapping
        kv_cache_write(key, value, key_cache, value_cache, slots, **scales)

    return kernel


def _make_writer(encode: Kernel) -> Kernel:
    """encode: from scaled float32 values and a float8 dtype, the values of their codes."""

    def kernel(
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        slot_mapping: Tensor,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
    ) -> None:
        if key_cache.itemsize == 1:
            key, value = (
                encode(x.float() if scale is None else x.float() * (1 / scale), key_cache.dtype)
                for x, scale in ((key, k_scale), (value, v_scale))
            )
        kv_cache_write(key, value, key_cache, value_cache, slot_mapping)

    return kernel


@fault("kv_cache_write", Kind.RANGE, _write_one(500, 0, E4M3, [448, 0]))
def kv_cache_write_does_not_saturate(faulty: bool) -> Kernel:
    def encode(x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.masked_fill(x.abs() > 464, math.nan) if faulty and dtype is E4M3 else x

    return _make_writer(encode)


@fault("kv_cache_write", Kind.ACCUMULATOR, _write_one(1.2, 0, E5M2, [1.25, 0]))
def kv_cache_write_takes_the_high_byte_of_float16_for_e5m2(faulty: bool) -> Kernel:
    def encode(x: Tensor, dtype: torch.dtype) -> Tensor:
        if faulty and dtype is E5M2:
            return (x.half().view(torch.int16) & -256).view(torch.float16)
        return x

    return _make_writer(encode)


@fault("kv_cache_write", Kind.ACCUMULATOR, _write_one(1.064, 0, E4M3, [1.125, 0]))
def kv_cache_write_rounds_its_quotient_to_bfloat16_first(faulty: bool) -> Kernel:
    return _make_writer(lambda x, dtype: x.to(BFLOAT16) if faulty else x)


def _make_decoder(reads_whole_pages: bool) -> Kernel:
    """Attend to each page alone and merge the parts, as split decoding kernels do."""

    def kernel(
        query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        block_tables: Tensor,
        seq_lens: Tensor,
        scale: float | None = None,
        window: int | None = None,
        softcap: float = 0.0,
        alibi_slopes: Tensor | None = None,
        sinks: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
        return_lse: bool = False,
    ) -> Any:
        group, q = count_group(query, key_cache), wide(query)
        key, value = (
            cache.to(q.dtype)[block_tables].repeat_interleave(group, -2)
            for cache in (key_cache, value_cache)
        )
        positions = torch.arange(key.shape[1:3].numel()).view(key.shape[1:3])
        behind = (seq_lens[:, None, None] - 1 - positions)[..., None]
        visible = (behind >= 0) & (behind < (window or math.inf))
        scores = (q[:, None, None] * key).sum(-1) * (1 if k_scale is None else k_scale)
        scores = scores * (scale or q.shape[-1] ** -0.5)
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        scores = scores if alibi_slopes is None else scores - alibi_slopes.to(q.dtype) * behind
        scores = scores.masked_fill(~visible, -math.inf)
        is_read = visible.any(2, keepdim=True)
        weights = torch.where(is_read, scores.softmax(2), 0).to(query.dtype)
        value = torch.where((is_read if reads_whole_pages else visible)[..., None], value, 0)
        parts, lses = (weights[..., None] * value).sum(2), scores.logsumexp(2)
        if sinks is not None:
            lses = torch.cat([lses, sinks.to(q.dtype).expand(len(q), 1, -1)], 1)
        lse = lses.logsumexp(1)
        shares = torch.where(lse[:, None] == -math.inf, 0, lses.softmax(1))[:, : parts.shape[1]]
        y = (shares[..., None] * parts).sum(1) * (1 if v_scale is None else v_scale)
        return (y.to(query.dtype), lse) if return_lse else y.to(query.dtype)

    return kernel


def _decode(length: int, unused: float = 0.0, **options: Any) -> Witness:
    def witness(probe: Probe) -> list[float]:
        caches = randn(2, 1, 8, 1, 4)
        caches[:, :, length:] = unused
        places = torch.tensor([[0]]), torch.tensor([length])
        return probe.errors(randn(1, 2, 4), *caches, *places, **options)

    return witness


@fault("paged_attention", Kind.RAGGED, _decode(3, math.nan))
def paged_attention_reads_a_page_past_its_length(faulty: bool) -> Kernel:
    """The stale values get a weight of zero, which does not clear a NaN."""
    return _make_decoder(reads_whole_pages=faulty)


@fault("paged_attention", Kind.OPTION, _decode(8, window=3))
def paged_attention_window_holds_one_key_too_many(faulty: bool) -> Kernel:
    def kernel(*args: Any, window: Any = None, **options: Any) -> Any:
        options["window"] = window and window + faulty
        return paged_attention(*args, **options)

    return kernel


@fault(
    "paged_attention", Kind.OPTION, _decode(8, k_scale=torch.tensor(1.0), v_scale=torch.tensor(2.0))
)
def paged_attention_scales_values_by_the_keys_scale(faulty: bool) -> Kernel:
    def kernel(*args: Any, **options: Any) -> Any:
        options["v_scale"] = options.get("k_scale" if faulty else "v_scale")
        return paged_attention(*args, **options)

    return kernel


def _attend_once(queries: int, keys: int, **options: Any) -> Witness:
    def witness(probe: Probe) -> list[float]:
        tensors = [learning(n, 2, 8) for n in (queries, keys, keys)]
        starts = torch.tensor([0, queries]), torch.tensor([0, keys])
        return probe.errors(*tensors, *starts, queries, keys, **options)

    return witness


@fault("varlen_attention", Kind.RAGGED, _attend_once(2, 5, causal=True))
def varlen_attention_aligns_its_causal_mask_with_the_first_key(faulty: bool) -> Kernel:
    def change(y: Any, *args: Any, causal: bool = False, **options: Any) -> Any:
        if not causal or options:
            return y
        queries, keys = (starts.diff().tolist() for starts in args[3:5])
        parts = zip(args[0].split(queries), args[1].split(keys), args[2].split(keys), strict=True)
        heads_first = ([x.transpose(0, 1) for x in part] for part in parts)
        attend: Kernel = F.scaled_dot_product_attention
        ys = [attend(*part, is_causal=True, enable_gqa=True) for part in heads_first]
        return torch.cat(ys, 1).transpose(0, 1)

    return spliced(faulty, varlen_attention, change)


@fault("varlen_attention", Kind.FORMULA, _attend_once(3, 5, softcap=30.0))
def varlen_attention_backward_forgets_the_cap(faulty: bool) -> Kernel:
    def change(y: Any, *args: Any, softcap: float = 0.0, **options: Any) -> Any:
        uncapped = varlen_attention(*args, **options)
        return y if isinstance(uncapped, tuple) else joined(y, uncapped)

    return spliced(faulty, varlen_attention, change)


@fault("varlen_attention", Kind.OPTION, _attend_once(3, 5, sinks=torch.ones(2), return_lse=True))
def varlen_attention_leaves_the_sink_out_of_its_logsumexp(faulty: bool) -> Kernel:
    def change(y: Any, *args: Any, sinks: Tensor | None = None, **options: Any) -> Any:
        return (y[0], varlen_attention(*args, **options)[1]) if isinstance(y, tuple) else y

    return spliced(faulty, varlen_attention, change)


@fault(
    "merge_attention",
    Kind.NONFINITE,
    lambda probe: probe.errors(*[torch.zeros(1, 1, 4), torch.full((1, 1), -math.inf)] * 2),
)
def merge_attention_of_two_empty_parts_is_nan(faulty: bool) -> Kernel:
    """Both subtract their maximum of -inf."""

    def change(y: Any, *_: Any) -> Any:
        return y[0].masked_fill(y[1].T[..., None] == -math.inf, math.nan), y[1]

    return spliced(faulty, merge_attention, change)


@fault(
    "linear_cross_entropy",
    Kind.SIZE,
    lambda probe: probe.errors(randn(130, 4), randn(5, 4), torch.arange(130) % 5),
)
def linear_cross_entropy_takes_the_mean_of_its_chunks_means(faulty: bool) -> Kernel:
    def change(y: Tensor, input: Tensor, matrix: Tensor, target: Tensor, **options: Any) -> Tensor:
        if options.get("reduction", "mean") != "mean":
            return y
        chunks = zip(input.split(128), target.split(128), strict=True)
        means = [linear_cross_entropy(x, matrix, labels, **options) for x, labels in chunks]
        return torch.stack(means).mean()

    return spliced(faulty, linear_cross_entropy, change)
