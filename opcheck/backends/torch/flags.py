"""Sets PyTorch's precision flags and reads them back.

Only the `fp32_precision` interface is used, since the older `allow_tf32` getters raise once
anyone in the process has used the newer one.
"""

from typing import Any

import torch

from opcheck.precision import Precision

_CUT_TO = {"tf32": "tf32", "bf16": "bfloat16"}


def _switches(device_type: str) -> dict[str, Any]:
    """By op family, the object whose `fp32_precision` governs it."""
    backends: Any = torch.backends
    library = backends.cudnn if device_type == "cuda" else backends.mkldnn
    matmul = backends.cuda.matmul if device_type == "cuda" else backends.mkldnn.matmul
    switches = {"convolution": library.conv, "recurrent": library.rnn}
    return switches | dict.fromkeys(("products", "attention", "sparse"), matmul)


def tf32_switches() -> tuple[Any, ...]:
    """Those of a GPU's products, convolutions and recurrent layers."""
    return tuple(_switches("cuda")[family] for family in ("products", "convolution", "recurrent"))


def set_strict() -> None:
    """No TF32, and no 16-bit accumulation."""
    for switch in (*_switches("cpu").values(), *_switches("cuda").values()):
        switch.fp32_precision = "ieee"
    matmul = torch.backends.cuda.matmul
    matmul.allow_fp16_accumulation = False
    matmul.allow_fp16_reduced_precision_reduction = False
    matmul.allow_bf16_reduced_precision_reduction = False


def read(device_type: str, family: str, dtype: str) -> Precision:
    switches = _switches(device_type)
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
    return Precision(
        matmul_input=cut if dtype == "float32" else None,
        accumulator=dtype
        if on_gpu and dtype == "float16" and matmul.allow_fp16_accumulation
        else None,
        partial_sums=dtype if on_gpu and split.get(dtype) else None,
        flush_to_zero=flushes,
    )


def _flushes_subnormals() -> bool:
    """`torch.set_flush_denormal` has no getter. It sets a mode of this thread's processor."""
    smallest_normal = float(torch.finfo(torch.float64).tiny)
    return smallest_normal / 4 * 4 == 0
