"""PyTorch's own kernels, on a CPU and on a GPU."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from opcheck.backends.base import Kernel
from opcheck.backends.overlap import Overlapping
from opcheck.backends.torch.backend import TorchBackend
from opcheck.backends.torch.devices import can_capture, is_rocm
from opcheck.backends.torch.kernels import KERNELS, ON_CPU, ON_CUDA
from opcheck.backends.torch.kernels.forms import list_inplace_kernels, list_out_kernels
from opcheck.backends.torch.staging import staging
from opcheck.blocks.passes import CALLABLES
from opcheck.core.arrays import Array
from opcheck.core.dtypes import HALF_DTYPES
from opcheck.core.precision import Precision
from opcheck.core.spec import OpSpec
from opcheck.core.toggles import TF32_OVERRIDE

# By op, the dtypes for which PyTorch lacks a kernel, forward or backward.
MISSING_ON_CUDA = {"ctc_loss": HALF_DTYPES, "embedding_bag": ("bfloat16",)}
MISSING_ON_CPU = dict.fromkeys(
    ("ctc_loss", "avg_pool3d", "sparse_linear", "block_layout_pool3d", "block_usage_sparse"),
    HALF_DTYPES,
)


class _Shipped(TorchBackend):
    extensions = True
    known_issues = "known.toml"

    def __init__(self) -> None:
        self.out_ops, self.inplace_ops = list_out_kernels(self.ops), list_inplace_kernels(self.ops)

    def _list_block_kernels(self) -> Mapping[str, Kernel]:
        """Let PyTorch choose among an op's kernels, as it does in a model."""
        several = [op for op in KERNELS if isinstance(self.ops.get(op), Mapping)]
        return {**super()._list_block_kernels(), **{op: KERNELS[op] for op in several}}


class TorchCpu(_Shipped):
    name = "torch-cpu"
    device = "cpu"
    ops = ON_CPU
    missing_dtypes = MISSING_ON_CPU
    # Its threads race for a repeated index, as PyTorch documents.
    nondeterministic = ("index_put",)


class TorchCuda(_Shipped, Overlapping):
    name = "torch-cuda"
    device = "cuda"
    ops = ON_CUDA
    missing_dtypes = MISSING_ON_CUDA
    # Each adds with atomics somewhere, as PyTorch documents or as it was seen to.
    nondeterministic = f"""
        index_add index_select pad cumsum max_pool3d avg_pool3d adaptive_*
        gather scatter scatter_add scatter_reduce index_put
        interpolate grid_sample cumprod logcumsumexp
        ctc_loss/native cross_entropy embedding embedding_bag sparse_dot sparse_linear
        scaled_dot_product_attention/flash scaled_dot_product_attention/efficient
        varlen_attention/flash
        {"conv*/miopen" if is_rocm() else "conv*/cudnn scaled_dot_product_attention/cudnn"}
    """.split()

    def precision(self, op: OpSpec, dtype: str) -> Precision:
        """Honour NVIDIA_TF32_OVERRIDE, which NVIDIA's libraries obey and users' kernels may not."""
        declared = super().precision(op, dtype)
        if op.name == "varlen_attention":
            # Flex attention is Triton's, whose exponential flushes, and which ignores the override.
            return replace(declared, flush_to_zero=True)
        if os.environ.get(TF32_OVERRIDE.name) == "0" and not is_rocm():
            return replace(declared, matmul_input=None)
        return declared

    def captures(self) -> Sequence[str]:
        return ["1", CALLABLES] if can_capture() else []

    def mark(self) -> Array | None:
        try:
            return staging.mark(self._device)
        except RuntimeError:  # the device is lost already
            return None
