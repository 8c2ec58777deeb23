"""Convolutions and transposed convolutions, in any number of dimensions."""

import jax.numpy as jnp
from jax import Array, lax

from opcheck.backends import Kernel
from opcheck.backends.jax.kernels.common import PerAxis, expand_tuple, require
from opcheck.backends.jax.kernels.products import add_bias


def _convolve(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    if input.ndim < weight.ndim:
        return _convolve(input[None], weight, bias, stride, padding, dilation, groups)[0]
    rank = weight.ndim - 2
    y = lax.conv_general_dilated(
        input,
        weight,
        expand_tuple(stride, rank),
        padding if isinstance(padding, str) else [(p, p) for p in expand_tuple(padding, rank)],
        rhs_dilation=expand_tuple(dilation, rank),
        feature_group_count=groups,
    )
    require(all(y.shape[2:]), f"the kernel {weight.shape} is larger than the input {input.shape}")
    return add_bias(y, bias, -rank - 1)


def _convolve_transposed(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Array:
    """Convolve a dilated input, as `lax.conv_transpose` does. That function has no groups."""
    options = (stride, padding, output_padding, groups, dilation)
    if input.ndim < weight.ndim:
        return _convolve_transposed(input[None], weight, bias, *options)[0]
    (inputs, outputs, *kernel), rank = weight.shape, weight.ndim - 2
    strides, margins, extra, gaps = (expand_tuple(o, rank) for o in (*options[:3], dilation))
    fits = all(e < max(s, g) for e, s, g in zip(extra, strides, gaps, strict=True))
    require(fits, "output_padding must be less than the stride or the dilation")
    require(min(strides) > 0, "strides must be positive")
    taps = weight.reshape(groups, inputs // groups, outputs, *kernel).swapaxes(1, 2)
    taps = jnp.flip(taps.reshape(groups * outputs, -1, *kernel), range(2, rank + 2))
    ends = [g * (k - 1) - m for g, k, m in zip(gaps, kernel, margins, strict=True)]
    widths = [(end, end + more) for end, more in zip(ends, extra, strict=True)]
    y = lax.conv_general_dilated(input, taps, [1] * rank, widths, strides, gaps, None, groups)
    return add_bias(y, bias, -rank - 1)


KERNELS: dict[str, Kernel] = {
    **{f"conv{rank}d": _convolve for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": _convolve_transposed for rank in (1, 2, 3)},
}
