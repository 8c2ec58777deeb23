"""Each op as PyTorch computes it. What PyTorch lacks is composed from its own operations."""

from collections.abc import Mapping
from functools import partial

import torch
import torch.nn.functional as F

from opcheck.backends.base import Kernel
from opcheck.backends.torch.kernels import libraries, optimizers, sharded
from opcheck.backends.torch.kernels.attention import ATTENTIONS
from opcheck.backends.torch.kernels.composed import COMPOSED
from opcheck.backends.torch.kernels.elementwise import ELEMENTWISE
from opcheck.backends.torch.kernels.experts import EXPERTS, GROUPED_KERNELS
from opcheck.backends.torch.kernels.fused_attention import FUSED_ATTENTIONS
from opcheck.backends.torch.kernels.low_bit import LOW_BIT
from opcheck.backends.torch.kernels.low_bit_products import LOW_BIT_KERNELS, LOW_BIT_PRODUCTS
from opcheck.backends.torch.kernels.recurrent import LAYERS, run_recurrent
from opcheck.backends.torch.kernels.shapes import MOVES
from opcheck.backends.torch.kernels.sparse import SPARSE
from opcheck.backends.torch.kernels.state_spaces import STATE_SPACES
from opcheck.backends.torch.kernels.transformer import CHUNKED_LOSSES, FUSED_LAYERS
from opcheck.backends.torch.kernels.unrolled import unroll_recurrent

NATIVE_OPS = """
    abs neg sign reciprocal square sqrt rsqrt exp expm1 log log2 log10 log1p sin cos tan asin acos
    atan sinh cosh tanh asinh acosh atanh deg2rad rad2deg erf erfinv lgamma floor ceil trunc round
    logical_not clamp clone zeros_like ones_like
    relu leaky_relu prelu elu selu silu gelu sigmoid softsign softplus
    add sub mul div pow where sum mean softmax log_softmax amax var logsumexp cumsum
    topk sort argmax gather scatter scatter_add scatter_reduce index_put masked_fill
    reshape flatten squeeze unsqueeze permute cat split flip index_select index_add pad
    matmul linear tensordot conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
    batch_norm layer_norm instance_norm group_norm rms_norm
    ctc_loss cross_entropy mse_loss l1_loss binary_cross_entropy_with_logits
    addmm baddbmm interpolate grid_sample vector_norm kl_div cumprod logcumsumexp
    embedding embedding_bag scaled_dot_product_attention
""".split()  # noqa: SIM905


def get_native(name: str) -> Kernel:
    return getattr(F, name, None) or getattr(torch, name, None) or getattr(torch.linalg, name)


# One function for each op, which leaves the choice of a kernel to PyTorch.
KERNELS: dict[str, Kernel] = {
    **{name: get_native(name) for name in NATIVE_OPS},
    **ELEMENTWISE,
    **MOVES,
    **COMPOSED,
    **SPARSE,
    **LOW_BIT,
    **LOW_BIT_PRODUCTS,
    **FUSED_LAYERS,
    **ATTENTIONS,
    **EXPERTS,
    **STATE_SPACES,
    **{name: partial(run_recurrent, name) for name in LAYERS},
    **{name: kernels["single"] for name, kernels in optimizers.VARIANTS.items()},
    "sync_batch_norm": sharded.sync_batch_norm,
    "aggregate": sharded.aggregate,
}

Table = dict[str, Kernel | Mapping[str, Kernel]]
ON_CPU: Table = {
    **KERNELS,
    **optimizers.VARIANTS,
    **libraries.ON_CPU,
    **GROUPED_KERNELS,
    **LOW_BIT_KERNELS,
    **CHUNKED_LOSSES,
}
ON_CUDA: Table = {
    **KERNELS,
    **optimizers.VARIANTS,
    **libraries.list_gpu_kernels(),
    **GROUPED_KERNELS,
    **LOW_BIT_KERNELS,
    **CHUNKED_LOSSES,
    **FUSED_ATTENTIONS,
}
# For Dynamo, which traces neither PyTorch's recurrent layers nor a choice of library.
TRACEABLE: Table = {
    **KERNELS,
    **{name: partial(unroll_recurrent, name) for name in LAYERS},
    **{
        name: {kind: kernels[kind] for kind in ("foreach", "single")}
        for name, kernels in optimizers.VARIANTS.items()
    },
}
