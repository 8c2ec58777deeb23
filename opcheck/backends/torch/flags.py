"""Sets PyTorch's precision flags and reads them back.

TF32 is read through `fp32_precision` alone, since the older `allow_tf32` getters raise while the
two disagree. It is set through both, for the sake of kernels that use those getters.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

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


def tf32_state() -> str:
    """Of a GPU's products, convolutions and recurrent layers."""
    return "/".join(switch.fp32_precision for _, own in _tf32_owners() for switch in own)


@contextmanager
def tf32(on: bool) -> Iterator[None]:
    with ExitStack() as restore:
        for owner, own in _tf32_owners():
            for switch in own:
                restore.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
            try:
                older = owner.allow_tf32
            except RuntimeError:
                older = own[0].fp32_precision != "tf32"
            if older != on:
                restore.callback(setattr, owner, "allow_tf32", older)
                owner.allow_tf32 = on
            for switch in own:
                switch.fp32_precision = "tf32" if on else "ieee"
        yield


def _tf32_owners() -> list[tuple[Any, list[Any]]]:
    """Each object that has `allow_tf32`, with the newer switches that it stands for."""
    matmul, cudnn = torch.backends.cuda.matmul, cast(Any, torch.backends.cudnn)
    return [(matmul, [matmul]), (cudnn, [cudnn.conv, cudnn.rnn])]


def set_strict() -> None:
    """No TF32, and no 16-bit accumulation."""
    for owner, _ in _tf32_owners():
        owner.allow_tf32 = False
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
