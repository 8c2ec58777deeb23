"""Sets PyTorch's precision flags and reads them back."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from opcheck.backends.torch.variants import override_attribute
from opcheck.core.precision import Precision
from opcheck.core.torch.tf32 import describe_cuda_tf32

_CUT_TO = {"tf32": "tf32", "bf16": "bfloat16"}
_WITH_PRODUCTS = (
    "products",
    "attention",
    "sparse",
    "low-bit",
    "transformer",
    "experts",
    "state spaces",
)


def _map_switches(device_type: str) -> dict[str, Any]:
    """Return, by op family, the object whose `fp32_precision` governs it."""
    backends: Any = torch.backends
    library = backends.cudnn if device_type == "cuda" else backends.mkldnn
    matmul = backends.cuda.matmul if device_type == "cuda" else backends.mkldnn.matmul
    switches = {"convolution": library.conv, "recurrent": library.rnn}
    return switches | dict.fromkeys(_WITH_PRODUCTS, matmul)


def describe_tf32(device_type: str = "cuda") -> str:
    """Return the precision of a GPU's products, convolutions and recurrent layers."""
    if device_type == "xpu":
        return "tf32" if torch.backends.mkldnn.allow_tf32 else "ieee"
    return describe_cuda_tf32()


def hold_xpu_tf32(on: bool) -> AbstractContextManager[None]:
    """Turn TF32 on or off on Intel's GPUs, where one flag governs all of oneDNN's kernels."""
    return override_attribute(torch.backends.mkldnn, "allow_tf32", on)


def set_strict() -> None:
    """Turn off TF32 and 16-bit accumulation."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    if torch.backends.mkldnn.allow_tf32:  # only a build for Intel's GPUs has it
        torch.backends.mkldnn.allow_tf32 = False  # type: ignore[assignment]
    for switch in (*_map_switches("cpu").values(), *_map_switches("cuda").values()):
        switch.fp32_precision = "ieee"
    matmul = torch.backends.cuda.matmul
    matmul.allow_fp16_accumulation = False
    matmul.allow_fp16_reduced_precision_reduction = False
    matmul.allow_bf16_reduced_precision_reduction = False


def read_precision(device_type: str, family: str, dtype: str) -> Precision:
    switches = _map_switches(device_type)
    if device_type == "xpu":
        is_cut = family in switches and dtype == "float32" and describe_tf32("xpu") == "tf32"
        return Precision(matmul_input="tf32" if is_cut else None)
    if device_type not in ("cpu", "cuda"):  # Metal's specification lets it flush subnormal numbers
        return Precision(flush_to_zero=device_type == "mps")
    flushes = device_type == "cpu" and _flushes_subnormals()
    if family not in switches:
        return Precision(flush_to_zero=flushes)
    # Convolutions and recurrent layers may be computed through matmul too.
    modes = {switches[family].fp32_precision, switches["products"].fp32_precision}
    cut = next((_CUT_TO[mode] for mode in ("bf16", "tf32") if mode in modes), None)
    matmul, on_gpu = torch.backends.cuda.matmul, device_type == "cuda"
    split = {
        "float16": matmul.allow_fp16_reduced_precision_reduction,
        "bfloat16": matmul.allow_bf16_reduced_precision_reduction,
    }
    is_split = on_gpu and bool(split.get(dtype))
    return Precision(
        matmul_input=cut if dtype == "float32" else None,
        accumulator=dtype
        if on_gpu and dtype == "float16" and matmul.allow_fp16_accumulation
        else None,
        partial_sums=dtype if is_split else None,
        split_to_fill=is_split,
        flush_to_zero=flushes,
    )


def _flushes_subnormals() -> bool:
    """True if this thread flushes subnormals. `torch.set_flush_denormal` has no getter."""
    smallest_normal = float(torch.finfo(torch.float64).tiny)
    return smallest_normal / 4 * 4 == 0
