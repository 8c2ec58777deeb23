"""The memory-bound steps of a transformer layer: rotary embedding, norm and gated activation."""

import math
from collections.abc import Sequence

from opcheck.backends.base import Kernel
from opcheck.backends.cupy import device
from opcheck.backends.cupy.arrays import split_views, view_or_copy, zeros
from opcheck.backends.cupy.autograd import record_joint_vjp, record_vjps, requires_grad
from opcheck.backends.cupy.compiler import Source
from opcheck.backends.cupy.formulas import assign, evaluate, reduce_sum
from opcheck.backends.cupy.layout import VECTOR_BYTES
from opcheck.backends.cupy.ops.arguments import need, need_shape
from opcheck.backends.cupy.ops.shape import reshape
from opcheck.backends.cupy.rows import launch_over_rows
from opcheck.backends.cupy.tensor import ITEMSIZES, Tensor, empty, get_compute_dtype
from opcheck.core.dtypes import INDEX_DTYPES


def holds_vectors(x: Tensor, width: int) -> bool:
    """True if the last axis consists of aligned vectors of so many elements."""
    steps = [step for n, step in zip(x.shape[:-1], x.strides, strict=False) if n > 1]
    is_aligned = x.address % min(width * x.itemsize, VECTOR_BYTES) == 0
    return is_aligned and x.strides[-1] == 1 and not any(n % width for n in (x.shape[-1], *steps))


def rotary_embedding(
    query: Tensor,
    key: Tensor,
    positions: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1.0,
    rope_theta: float = 1e4,
) -> list[Tensor]:
    need(query.ndim == key.ndim == 3, "query and key must be (tokens, heads, head)")
    tokens, _, size = query.shape
    need_shape(key, (tokens, key.shape[1], size), "key")
    need_shape(positions, (tokens,), "positions")
    need(key.dtype == query.dtype, "query and key must have one dtype")
    need(positions.dtype in INDEX_DTYPES, f"positions must be integers, not {positions.dtype}")
    pairs, odd = divmod(size if rotary_dim is None else rotary_dim, 2)
    need(0 <= 2 * pairs <= size and not odd, f"rotary_dim must be even, and at most {size}")
    tokens_a_block = max(device.THREADS // max(size // 2, 1), 1)
    shared = 2 * tokens_a_block * pairs * ITEMSIZES[get_compute_dtype(query.dtype)]
    if shared > device.get_max_shared_bytes():
        raise NotImplementedError(f"{pairs:,} angles do not fit into shared memory")
    if tokens_a_block * (query.shape[1] + key.shape[1]) * size >= 2**31:
        raise NotImplementedError("the heads of one block's tokens need more than 31-bit offsets")

    def rotate(given: Sequence[Tensor | None], direction: float) -> list[Tensor | None]:
        results = [x and empty(x.shape, x.dtype) for x in given]
        width = VECTOR_BYTES // query.itemsize
        if pairs % width or not all(holds_vectors(x, width) for x in given if x):
            width = 1
        entry = f"rotate<{query.dtype}, {positions.dtype}, {width}, {int(interleave)}>"
        device.launch(
            Source("rotary.cu", entry),
            -(-tokens // tokens_a_block),
            [
                (y, x, x.shape[1], x.strides) if x else [0] * 6
                for y, x in zip(results, given, strict=True)
            ],
            (positions, positions.strides, tokens, tokens_a_block, size, pairs),
            (float(rope_theta), float(rope_scale), direction),
            shared=shared,
        )
        return results

    outputs = [y for y in rotate([query, key], 1.0) if y]
    return record_joint_vjp(outputs, [query, key], lambda *upstream: rotate(upstream, -1.0))


def add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6
) -> list[Tensor]:
    need(input.ndim, "the input must have an axis")
    need_shape(residual, input.shape, "residual")
    need_shape(weight, input.shape[-1:], "weight")
    need(residual.dtype == input.dtype, "input and residual must have one dtype")
    shape = (math.prod(input.shape[:-1]), input.shape[-1])
    x, r = reshape(input, shape), reshape(residual, shape)
    scales = empty((shape[0], 1), get_compute_dtype(x.dtype))

    def run(kernel: str, *others: Tensor) -> Tensor:
        tensors = [empty(shape, x.dtype), x, r, weight.broadcast(shape), *others]
        launch_over_rows("add_rms_norm.cu", kernel, weight.dtype, tensors, 1, scales, float(eps))
        return tensors[0]

    def vjp(*upstream: Tensor | None) -> list[Tensor | None]:
        g, bypass = (each or zeros(shape[1:], x.dtype).broadcast(shape) for each in upstream)
        to_sum = to_weight = None
        if requires_grad(x) or requires_grad(r):
            to_sum = run("add_rms_norm_backward", g, bypass)
        if requires_grad(weight):
            total = reduce_sum("g * ((x + r) * scale)", [0], x=x, r=r, g=g, scale=scales)
            to_weight = view_or_copy(total, weight.shape)
        return [to_sum, to_sum, to_weight]

    total = empty(shape, x.dtype)
    outputs = record_joint_vjp([run("add_rms_norm_forward", total), total], [x, r, weight], vjp)
    return [reshape(y, input.shape) for y in outputs]


def silu_and_mul(input: Tensor) -> Tensor:
    need(
        input.ndim and input.shape[-1] % 2 == 0, "the last axis must hold gate and up, of one size"
    )

    def halve(x: Tensor) -> list[Tensor]:
        return split_views(x, [x.shape[-1] // 2] * 2, x.ndim - 1)

    gate, up = halve(input)

    def vjp(g: Tensor) -> Tensor:
        gradient = empty(input.shape, input.dtype)
        statements = """to_gate = g * up * (sigmoid(gate) * (1 + gate * sigmoid(-gate)));
        to_up = g * (gate * sigmoid(gate))"""
        targets = dict(zip(("to_gate", "to_up"), halve(gradient), strict=True))
        assign(statements, targets, g=g, gate=gate, up=up)
        return gradient

    y = evaluate("gate * sigmoid(gate) * up", input.dtype, gate=gate, up=up)
    return record_vjps(y, (input, vjp))


KERNELS: dict[str, Kernel] = {
    "rotary_embedding": rotary_embedding,
    "add_rms_norm": add_rms_norm,
    "silu_and_mul": silu_and_mul,
}
