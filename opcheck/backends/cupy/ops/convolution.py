"""Convolutions and transposed convolutions. A channels-last input gives a channels-last output."""

from collections.abc import Sequence
from functools import partial

from opcheck.backends.base import Kernel
from opcheck.backends.cupy.arrays import make_dense, replace_axis, view_or_copy
from opcheck.backends.cupy.autograd import record_vjps
from opcheck.backends.cupy.formulas import reduce_sum
from opcheck.backends.cupy.ops.arguments import PerAxis, expand_tuple, need, need_shape
from opcheck.backends.cupy.ops.pointwise import as_dtype
from opcheck.backends.cupy.ops.shape import squeeze, unsqueeze
from opcheck.backends.cupy.tensor import Tensor, empty
from opcheck.backends.cupy.windows import ConvAxis, convolve, convolve_transposed, correlate
from opcheck.core.arrays import Shape
from opcheck.core.dtypes import promote_dtypes


def _find_channels_last(x: Tensor) -> Shape | None:
    """Return the channels-last order of axes if x is in that order, or else None."""
    is_last = x.shape[1] > 1 and x.strides[1] == 1 and any(n > 1 for n in x.shape[2:])
    return (0, *range(2, x.ndim), 1) if is_last else None


def convolution(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    _check_ranks(rank, input, weight, groups)
    need(input.shape[-rank - 1] == groups * weight.shape[1], "the weight has other input channels")
    strides, gaps = expand_tuple(stride, rank, "stride"), expand_tuple(dilation, rank, "dilation")
    reaches = [gap * (taps - 1) for gap, taps in zip(gaps, weight.shape[2:], strict=True)]
    if isinstance(padding, str):
        need(padding == "valid" or (padding, max(strides)) == ("same", 1), "padding cannot be so")
        margins = reaches if padding == "same" else [0] * rank
    else:
        margins = [2 * width for width in expand_tuple(padding, rank, "padding", least=0)]
    axes = list(zip(input.shape[-rank:], margins, reaches, strides, gaps, strict=True))
    extents = [(n + margin - reach - 1) // step + 1 for n, margin, reach, step, _ in axes]
    conv_axes = [ConvAxis(step, margin // 2, gap) for _, margin, _, step, gap in axes]
    return _convolve(input, weight, bias, (weight.shape[0], *extents), conv_axes, groups, False)


def transposed_convolution(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    _check_ranks(rank, input, weight, groups)
    need(input.shape[-rank - 1] == weight.shape[0], "the weight has other input channels")
    strides, gaps = expand_tuple(stride, rank, "stride"), expand_tuple(dilation, rank, "dilation")
    conv_axes = list(map(ConvAxis, strides, expand_tuple(padding, rank, "padding", least=0), gaps))
    extras, extents = expand_tuple(output_padding, rank, "output_padding", least=0), []
    for n, taps, extra, (step, margin, gap) in zip(
        input.shape[-rank:], weight.shape[2:], extras, conv_axes, strict=True
    ):
        need(extra < max(step, gap), "output_padding must be below the stride or the dilation")
        extents.append((n - 1) * step + gap * (taps - 1) + 1 - 2 * margin + extra)
    sample = (groups * weight.shape[1], *extents)
    return _convolve(input, weight, bias, sample, conv_axes, groups, True)


def _check_ranks(rank: int, input: Tensor, weight: Tensor, groups: int) -> None:
    need(input.ndim - rank in (1, 2), f"the input must have {rank + 1} or {rank + 2} axes")
    need(weight.ndim == rank + 2, f"the weight must have {rank + 2} axes")
    need(groups > 0 and weight.shape[0] % groups == 0, "the groups must divide the channels")


def _convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    sample: Shape,
    conv_axes: Sequence[ConvAxis],
    groups: int,
    transposed: bool,
) -> Tensor:
    """Run a convolution or its transpose. `sample` is the shape of one sample of the output."""
    if input.ndim < weight.ndim:
        batch = unsqueeze(input, 0)
        return squeeze(_convolve(batch, weight, bias, sample, conv_axes, groups, transposed), 0)
    need(min(sample[1:]) > 0, "the kernel is larger than the padded input")
    need_shape(bias, sample[:1], "bias")
    dtype = promote_dtypes(x.dtype for x in (input, weight, bias) if x)
    order = _find_channels_last(input)
    input, weight = as_dtype(input, dtype), as_dtype(weight, dtype)
    bias = bias and as_dtype(bias, dtype)

    def split_groups(x: Tensor, axis: int = 1) -> Tensor:
        return view_or_copy(x, replace_axis(x.shape, axis, groups, x.shape[axis] // groups))

    # The weight is small, and is read in whole vectors only if it is laid out as the image.
    taps = split_groups(make_dense(weight, order) if order else weight, 0)
    forward, backward = (
        (convolve_transposed, convolve) if transposed else (convolve, convolve_transposed)
    )
    y = empty((input.shape[0], *sample), dtype, order)
    forward(split_groups(y), split_groups(input), taps, conv_axes, bias and split_groups(bias, 0))

    def to_input(g: Tensor) -> Tensor:
        gradient = empty(input.shape, dtype, order)
        backward(split_groups(gradient), split_groups(g), taps, conv_axes)
        return gradient

    def to_weight(g: Tensor) -> Tensor:
        gradient = empty(weight.shape, dtype, order)
        image, output = (g, input) if transposed else (input, g)
        correlate(split_groups(gradient, 0), split_groups(image), split_groups(output), conv_axes)
        return gradient

    def to_bias(g: Tensor) -> Tensor:
        return view_or_copy(reduce_sum("g", (0, *range(2, g.ndim)), g=g), sample[:1])

    return record_vjps(y, (input, to_input), (weight, to_weight), (bias, to_bias))


KERNELS: dict[str, Kernel] = {
    f"conv{kind}{rank}d": partial(kernel, rank)
    for kind, kernel in (("", convolution), ("_transpose", transposed_convolution))
    for rank in (1, 2, 3)
}
