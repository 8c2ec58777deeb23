"""Sets PyTorch's precision flags and reads them back.

TF32 is read through `fp32_precision` alone, since the older `allow_tf32` getters raise while the
two disagree. It is set through both, for the sake of kernels that use those getters.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from opcheck.backends.torch.variants import override_attribute
from opcheck.core.precision import Precision

_CUT_TO = {"tf32": "tf32", "bf16": "bfloat16"}
_internals: Any = torch._C
_get, _set = _internals._get_fp32_precision_getter, _internals._set_fp32_precision_setter
# A switch whose value is "none" inherits from its backend's "all", and that from the generic one.
_PARENTS = (("generic", "all"), ("cuda", "all"), ("mkldnn", "all"))
_CUDA_SWITCHES = (("cuda", "matmul"), ("cuda", "conv"), ("cuda", "rnn"))
_CPU_MATMUL = ("mkldnn", "matmul")


def _map_switches(device_type: str) -> dict[str, Any]:
    """Return, by op family, the object whose `fp32_precision` governs it."""
    backends: Any = torch.backends
    library = backends.cudnn if device_type == "cuda" else backends.mkldnn
    matmul = backends.cuda.matmul if device_type == "cuda" else backends.mkldnn.matmul
    switches = {"convolution": library.conv, "recurrent": library.rnn}
    return switches | dict.fromkeys(("products", "attention", "sparse"), matmul)


def describe_tf32(device_type: str = "cuda") -> str:
    """Return the precision of a GPU's products, convolutions and recurrent layers."""
    if device_type == "xpu":
        return "tf32" if torch.backends.mkldnn.allow_tf32 else "ieee"
    return "/".join(_get(*switch) for switch in _CUDA_SWITCHES)


def hold_xpu_tf32(on: bool) -> AbstractContextManager[None]:
    """Turn TF32 on or off on Intel's GPUs, where one flag governs all of oneDNN's kernels."""
    return override_attribute(torch.backends.mkldnn, "allow_tf32", on)


@contextmanager
def hold_tf32(on: bool) -> Iterator[None]:
    """Turn CUDA's TF32 on or off, and afterwards put back every flag as it was stored."""
    stored, wanted = _read_stored(), "tf32" if on else "ieee"
    with ExitStack() as restore:
        restore.callback(_write_stored, stored)  # last, since the older setters overwrite these
        # The getter raises unless the newer switches agree with it, which these always do.
        _write_stored({("cuda", "matmul"): "ieee", _CPU_MATMUL: "ieee"})
        products = torch.get_float32_matmul_precision()
        _write_stored(stored)
        if (products != "highest") != on:
            restore.callback(torch.set_float32_matmul_precision, products)
            _internals._set_cublas_allow_tf32(on)
        own = dict.fromkeys([("cuda", "all"), *stored.keys() & _CUDA_SWITCHES], wanted)
        _write_stored(own)
        if not _older_cudnn_flag_agrees():
            if stored.keys() >= set(_CUDA_SWITCHES):
                restore.callback(_internals._set_cudnn_allow_tf32, not on)
                _internals._set_cudnn_allow_tf32(on)
                _write_stored(own)
            else:  # its setter would write switches that cannot be restored
                older = vars(type(torch.backends.cudnn))["allow_tf32"]
                restore.callback(setattr, older, "getter", older.getter)
                older.getter = lambda: on
        yield


def _read_stored() -> dict[tuple[str, str], str]:
    """Return what each switch holds itself, where PyTorch's getters give what it inherits.

    Left out are those in the state in which some releases start cuDNN's: TF32, unless a parent
    says otherwise. No setter brings that state back, so they must never be written.
    """
    stored = {}
    for parent in _PARENTS:
        stored[parent] = _get(*parent)
        _set(*parent, "none")
    alone = {switch: _get(*switch) for switch in (*_CUDA_SWITCHES, _CPU_MATMUL)}
    _set("cuda", "all", "ieee")
    stored |= {s: value for s, value in alone.items() if value == "none" or _get(*s) == value}
    _write_stored(stored)
    return stored


def _write_stored(values: dict[tuple[str, str], str]) -> None:
    for switch, value in values.items():
        _set(*switch, value)


def _older_cudnn_flag_agrees() -> bool:
    try:
        _internals._get_cudnn_allow_tf32()
    except RuntimeError:
        return False
    return True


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
    return Precision(
        matmul_input=cut if dtype == "float32" else None,
        accumulator=dtype
        if on_gpu and dtype == "float16" and matmul.allow_fp16_accumulation
        else None,
        partial_sums=dtype if on_gpu and split.get(dtype) else None,
        flush_to_zero=flushes,
    )


def _flushes_subnormals() -> bool:
    """True if this thread flushes subnormals. `torch.set_flush_denormal` has no getter."""
    smallest_normal = float(torch.finfo(torch.float64).tiny)
    return smallest_normal / 4 * 4 == 0
