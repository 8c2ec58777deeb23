"""Each op as PyTorch computes it. What PyTorch lacks is composed from its own operations."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opcheck.backends.torch.recurrent import recurrent

Kernel = Callable[..., Any]

AS_THEY_ARE = """
    abs neg sign reciprocal square sqrt rsqrt exp expm1 log log2 log10 log1p sin cos tan asin acos
    atan sinh cosh tanh asinh acosh atanh deg2rad rad2deg erf erfinv lgamma floor ceil trunc round
    logical_not clamp clone zeros_like ones_like
    relu leaky_relu prelu elu selu silu gelu sigmoid softsign softplus
    add sub mul div pow where sum mean softmax log_softmax matmul linear
    conv1d conv2d conv3d batch_norm layer_norm ctc_loss
""".split()  # noqa: SIM905
TENSORS_ONLY = ("maximum", "minimum", "hypot", "logical_and", "logical_or", "logical_xor")
SCALAR_ON_RIGHT = ("remainder", "eq", "ne", "lt", "le", "gt", "ge")


def native(name: str) -> Kernel:
    return getattr(F, name, None) or getattr(torch, name)


def _with_scalars(kernel: Kernel, takes_right: bool, input: Any, other: Any) -> Tensor:
    if not isinstance(input, Tensor):
        input = other.new_tensor(input)
    elif not (isinstance(other, Tensor) or takes_right):
        other = input.new_tensor(other)
    return kernel(input, other)


def _widely(kernel: Kernel, input: Tensor, *options: Any) -> Tensor:
    """A composition in float32 at least, so that it rounds once as a fused kernel would."""
    return kernel(input.to(torch.promote_types(input.dtype, torch.float32)), *options).to(
        input.dtype
    )


def _cbrt(x: Tensor) -> Tensor:
    return x.abs().pow(1 / 3).copysign(x)


def _gamma(x: Tensor) -> Tensor:
    whole = x.floor()
    sign = torch.where((x < 0) & (whole % 2 == 1), -1.0, 1.0)
    sign = torch.where((x < 0) & (x == whole), torch.nan, sign)
    return torch.where(x == 0, x.detach().reciprocal(), x.lgamma().exp() * sign)


def _round_half_away(input: Tensor) -> Tensor:
    whole = input.trunc()
    return torch.where((input - whole).abs() >= 0.5, whole + input.sign(), whole)


def _smooth_l1(input: Tensor, beta: float = 1.0) -> Tensor:
    return F.smooth_l1_loss(input, torch.zeros_like(input), reduction="none", beta=beta)


KERNELS: dict[str, Kernel] = {
    **{name: native(name) for name in AS_THEY_ARE},
    **{name: partial(_with_scalars, native(name), False) for name in TENSORS_ONLY},
    **{name: partial(_with_scalars, native(name), True) for name in SCALAR_ON_RIGHT},
    "cbrt": partial(_widely, _cbrt),
    "rcbrt": partial(_widely, lambda x: _cbrt(x).reciprocal()),
    "gamma": partial(_widely, _gamma),
    "round_half_away": _round_half_away,
    "smooth_l1": _smooth_l1,
    "cast": lambda input, dtype: input.to(getattr(torch, dtype)),
    "add_n": lambda inputs: reduce(torch.add, inputs),
    **{name: partial(recurrent, name) for name in ("rnn_tanh", "rnn_relu", "lstm", "gru")},
}
