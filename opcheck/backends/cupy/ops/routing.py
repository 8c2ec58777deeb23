"""The choice of each token's experts."""

from opcheck.backends.base import Kernel
from opcheck.backends.cupy import device
from opcheck.backends.cupy.arrays import make_dense
from opcheck.backends.cupy.autograd import record_vjps
from opcheck.backends.cupy.compiler import Source
from opcheck.backends.cupy.layout import VECTOR_BYTES
from opcheck.backends.cupy.ops.arguments import need
from opcheck.backends.cupy.ops.transformer import holds_vectors
from opcheck.backends.cupy.rows import launch_over_rows
from opcheck.backends.cupy.tensor import Tensor, empty, get_compute_dtype

_SCORINGS = ("softmax", "sigmoid")
# As in moe_topk.cu.
_GROUP, _AT_ONCE, _WARP = 8, 4, 32
# Small blocks take turns at loading and picking.
_BLOCK_BYTES = 16 * 1024


def moe_topk(
    gating_output: Tensor, topk: int, renormalize: bool = False, scoring: str = "softmax"
) -> tuple[Tensor, Tensor]:
    need(gating_output.ndim == 2, "gating_output must be (tokens, experts)")
    tokens, experts = gating_output.shape
    need(0 < topk <= experts, f"topk must be from 1 to the {experts} experts, not {topk}")
    need(scoring in _SCORINGS, f"scoring must be one of {_SCORINGS}, not {scoring!r}")
    weights = empty((tokens, topk), get_compute_dtype(gating_output.dtype))
    ids = empty((tokens, topk), "int32")
    is_sigmoid = int(scoring == "sigmoid")

    def vjp(g: Tensor) -> Tensor:
        rows = [gating_output, empty(gating_output.shape, gating_output.dtype)]
        picks = (ids, make_dense(g), topk, renormalize)
        launch_over_rows("moe_topk.cu", "route_backward", str(is_sigmoid), rows, 1, picks)
        return rows[1]

    record, peaks_offset = _lay_out_record(gating_output, weights.itemsize)
    per_token = record + topk * (weights.itemsize + ids.itemsize)
    warps = min(max(_BLOCK_BYTES // (per_token * _WARP), 1), device.THREADS // _WARP)
    if not (tokens_a_block := min(warps * _WARP, device.get_max_shared_bytes() // per_token)):
        raise NotImplementedError(f"{experts:,} logits do not fit into shared memory")
    width = VECTOR_BYTES // gating_output.itemsize
    width = width if holds_vectors(gating_output, width) else 1
    device.launch(
        Source("moe_topk.cu", f"route_forward<{gating_output.dtype}, {width}, {is_sigmoid}>"),
        -(-tokens // tokens_a_block),
        (gating_output, gating_output.strides, tokens, experts, ids, weights, topk, renormalize),
        (tokens_a_block, record, peaks_offset),
        threads=warps * _WARP,
        shared=tokens_a_block * per_token,
    )
    return record_vjps(weights, (gating_output, vjp)), ids


def _lay_out_record(logits: Tensor, peak_bytes: int) -> tuple[int, int]:
    """Return the bytes of a token's record in shared memory, and where its peaks start."""
    groups = -(-logits.shape[1] // _GROUP)
    peaks_offset = groups * _GROUP * logits.itemsize
    end = peaks_offset + -(-groups // _AT_ONCE) * _AT_ONCE * peak_bytes
    # With an odd number of vectors, adjacent threads read from different banks.
    return end | VECTOR_BYTES, peaks_offset


KERNELS: dict[str, Kernel] = {"moe_topk": moe_topk}
