"""The choice of each token's experts."""

from opcheck.backends.base import Kernel
from opcheck.backends.cupy.arrays import make_dense
from opcheck.backends.cupy.autograd import record_vjps
from opcheck.backends.cupy.ops.arguments import need
from opcheck.backends.cupy.rows import launch_over_rows
from opcheck.backends.cupy.tensor import Tensor, empty, get_compute_dtype

_SCORINGS = ("softmax", "sigmoid")


def moe_topk(
    gating_output: Tensor, topk: int, renormalize: bool = False, scoring: str = "softmax"
) -> tuple[Tensor, Tensor]:
    need(gating_output.ndim == 2, "gating_output must be (tokens, experts)")
    tokens, experts = gating_output.shape
    need(0 < topk <= experts, f"topk must be from 1 to the {experts} experts, not {topk}")
    need(scoring in _SCORINGS, f"scoring must be one of {_SCORINGS}, not {scoring!r}")
    weights = empty((tokens, topk), get_compute_dtype(gating_output.dtype))
    ids = empty((tokens, topk), "int32")

    def run(kernel: str, by_rank: Tensor, *others: Tensor) -> None:
        is_sigmoid, given = str(int(scoring == "sigmoid")), (ids, by_rank, topk, renormalize)
        launch_over_rows("moe_topk.cu", kernel, is_sigmoid, [gating_output, *others], 1, given)

    def vjp(g: Tensor) -> Tensor:
        gradient = empty(gating_output.shape, gating_output.dtype)
        run("route_backward", make_dense(g), gradient)
        return gradient

    run("route_forward", weights)
    return record_vjps(weights, (gating_output, vjp)), ids


KERNELS: dict[str, Kernel] = {"moe_topk": moe_topk}
