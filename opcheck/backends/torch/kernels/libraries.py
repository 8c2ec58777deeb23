"""Ops for which PyTorch chooses between a vendor's library and its own kernels.

A library's kernel declines what PyTorch would not hand to it, so a result's name is never a guess.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from opcheck.backends.base import Kernel
from opcheck.backends.torch.devices import is_rocm
from opcheck.backends.torch.kernels.recurrent import LAYERS, run_recurrent
from opcheck.backends.torch.variants import Variant, override_attribute

_CONVOLUTIONS = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
_ATTENTION = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}
_SAMPLE_BY_SAMPLE = "it takes one sample at a time, and there are millions"
_internals: Any = torch._C


def _require(taken: bool) -> None:
    if not taken:
        raise NotImplementedError("PyTorch leaves this call to its native kernel")


def _convolution(
    name: str, input: Tensor, weight: Tensor, bias: Any = None, **options: Any
) -> Tensor:
    def expand_option(option: str, usual: int) -> list[int]:
        value = options.get(option, usual)
        if value == "same":
            reaches = zip(expand_option("dilation", 1), weight.shape[2:], strict=True)
            return [(gap * (size - 1) + 1) // 2 for gap, size in reaches]
        value = 0 if value == "valid" else value
        return [value] * (weight.ndim - 2) if isinstance(value, int) else list(value)

    chosen = _internals._select_conv_backend(
        input if input.ndim == weight.ndim else input[None],
        weight,
        bias,
        expand_option("stride", 1),
        expand_option("padding", 0),
        expand_option("dilation", 1),
        "transpose" in name,
        expand_option("output_padding", 0),
        options.get("groups", 1),
    )
    # oneDNN's transposed convolution has no name in Python.
    _require(chosen.name.startswith(("Cudnn", "Miopen")) or chosen.name in ("Mkldnn", "???"))
    return getattr(F, name)(input, weight, bias, **options)


def _batch_norm(input: Tensor, mean: Any, variance: Any, **options: Any) -> Tensor:
    weight, bias = options.get("weight"), options.get("bias")
    _require(weight is not None and bias is not None and input.numel() > 0)
    statistics = (weight, weight) if mean is None else (mean, variance)
    mode = (options.get("training", False), options.get("eps", 1e-5))
    chosen = _internals._select_batch_norm_backend(input, weight, bias, *statistics, *mode)
    _require(chosen.name in ("Cudnn", "Miopen"))
    return F.batch_norm(input, mean, variance, **options)


def _recurrent(kind: str, input: Tensor, weights: list[Tensor], **options: Any) -> Any:
    _require("clip" not in options)
    if input.is_cuda and is_rocm():
        _require(input.dtype in (torch.float16, torch.float32) and input.numel() > 0)
        _require(torch.backends.cudnn.enabled and not options.get("proj_size"))
    elif input.is_cuda:
        _require(torch.cudnn_is_acceptable(input))
    else:
        has_bfloat16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
        _require(input.dtype is torch.float32 or (input.dtype is torch.bfloat16 and has_bfloat16))
        _require(
            torch.backends.mkldnn.is_available() and not options.keys() & {"lengths", "proj_size"}
        )
    return run_recurrent(kind, input, weights, **options)


def _ctc_loss(log_probs: Tensor, targets: Tensor, *lengths: Any, **options: Any) -> Tensor:
    """Run the library's CTC, on the only targets that it takes: concatenated int32 on the host."""
    frames, counts = (n.tolist() if isinstance(n, Tensor) else list(n) for n in lengths)
    targets = targets.cpu()
    if targets.ndim == 2:
        targets = torch.cat([row[:n] for row, n in zip(targets, counts, strict=True)])
    targets = targets.int()
    # Older releases have no CTC from MIOpen.
    takes = getattr(torch, "_use_miopen_ctc_loss", None) if is_rocm() else torch._use_cudnn_ctc_loss
    _require(bool(takes and takes(log_probs, targets, frames, counts, options.get("blank", 0))))
    return F.ctc_loss(log_probs, targets, frames, counts, **options)  # type: ignore[arg-type]


def _attention(*args: Any, **kwargs: Any) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # one for each kernel that is switched off
        try:
            return F.scaled_dot_product_attention(*args, **kwargs)
        except RuntimeError as error:
            if str(error).startswith(("No available kernel", "No viable backend")):
                raise NotImplementedError("this kernel does not take the call") from None
            raise


def _list_attention_kernels(*names: str) -> dict[str, Kernel]:
    return {name: Variant(_attention, partial(sdpa_kernel, _ATTENTION[name])) for name in names}


@contextmanager
def _disable_libraries() -> Iterator[None]:
    with (
        override_attribute(torch.backends.cudnn, "enabled", False),
        override_attribute(torch.backends.mkldnn, "enabled", False),
        torch.backends.nnpack.flags(enabled=False),
    ):
        yield


def _pair_with_native(library: str, kernels: dict[str, Kernel]) -> dict[str, dict[str, Kernel]]:
    def build_native(name: str) -> Variant:
        function = partial(run_recurrent, name) if name in LAYERS else getattr(F, name)
        return Variant(function, _disable_libraries, _SAMPLE_BY_SAMPLE if "conv" in name else None)

    return {
        name: {library: Variant(k), "native": build_native(name)} for name, k in kernels.items()
    }


_SHARED: dict[str, Kernel] = {name: partial(_convolution, name) for name in _CONVOLUTIONS}
ON_CPU = _pair_with_native("onednn", _SHARED | {"lstm": partial(_recurrent, "lstm")}) | {
    "scaled_dot_product_attention": _list_attention_kernels("flash", "math")
}


def list_gpu_kernels() -> dict[str, dict[str, Kernel]]:
    """List the kernels for the device `cuda`. On ROCm the library is MIOpen, not cuDNN."""
    kernels = _SHARED | {name: partial(_recurrent, name) for name in LAYERS}
    kernels |= {"batch_norm": _batch_norm, "ctc_loss": _ctc_loss}
    attentions = [name for name in _ATTENTION if not (is_rocm() and name == "cudnn")]
    pairs = _pair_with_native("miopen" if is_rocm() else "cudnn", kernels)
    return pairs | {"scaled_dot_product_attention": _list_attention_kernels(*attentions)}
