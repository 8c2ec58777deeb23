"""Faults in convolutions and pooling."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.splicing import (
    HALVES,
    exact,
    hooked,
    joined,
    learning,
    misread,
    per_axis,
    spliced,
)
from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.witness import randn

_CONVOLVING = ("stride", "padding", "dilation", "groups")
_TRANSPOSED = ("stride", "padding", "output_padding", "groups", "dilation")


def _convolution(faulty: bool, op: str, change: Kernel) -> Kernel:
    """change: from the right kernel, its result, three operands and the options by name.

    It sees only batched calls that are not empty.
    """
    right = exact(getattr(F, op))

    def named(
        y: Tensor, input: Tensor, weight: Tensor, bias: Any = None, *rest: Any, **options: Any
    ) -> Tensor:
        if 0 in (y.numel(), input.numel()):
            return y
        options |= zip(_TRANSPOSED if "transpose" in op else _CONVOLVING, rest, strict=False)
        if input.ndim < weight.ndim:
            return change(right, y[None], input[None], weight, bias, **options)[0]
        return change(right, y, input, weight, bias, **options)

    return spliced(faulty, right, named)


@fault(
    "conv2d",
    Kind.OPTION,
    lambda probe: probe.errors(randn(1, 2, 9, 9), randn(3, 2, 2, 2), padding="same", dilation=3),
)
def conv2d_dilated_same_pads_the_wrong_side(faulty: bool) -> Kernel:
    """The odd element of padding goes before the data, and not after it."""

    def change(conv: Kernel, y: Tensor, x: Tensor, w: Tensor, b: Any, **options: Any) -> Tensor:
        gaps = per_axis(options.get("dilation", 1), 2)
        if options.pop("padding", 0) != "same" or max(gaps) == 1:
            return y
        down, across = (gap * (size - 1) for gap, size in zip(gaps, w.shape[2:], strict=True))
        widths = [width for total in (across, down) for width in (total - total // 2, total // 2)]
        return conv(F.pad(x.double(), widths), w, b, **options).to(y.dtype)

    return _convolution(faulty, "conv2d", change)


@fault(
    "conv2d",
    Kind.STRIDES,
    lambda probe: probe.errors(randn(2, 5, 5, 3).movedim(3, 1), randn(6, 1, 3, 3), groups=3),
)
def conv2d_channels_last_depthwise_interleaves_multiplier(faulty: bool) -> Kernel:
    """An output channel reads the input channel of its remainder, and not of its quotient."""

    def change(conv: Kernel, y: Tensor, x: Tensor, w: Tensor, b: Any, **options: Any) -> Tensor:
        last = x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()
        if not last or w.shape[1] != 1:
            return y
        cycled = x.repeat(1, len(w) // x.shape[1], 1, 1)
        return joined(conv(cycled, w, b, **options | {"groups": len(w)}), y)

    return _convolution(faulty, "conv2d", change)


@fault(
    "conv1d", Kind.SIZE, lambda probe: probe.errors(randn(65, 2, 9), learning(4, 1, 3), groups=2)
)
def conv1d_grouped_weight_gradient_drops_batch_tail(faulty: bool) -> Kernel:
    """A batch of over 64 is unfolded 64 samples at a time, and the count is rounded down."""

    def change(conv: Kernel, y: Tensor, x: Tensor, w: Tensor, b: Any, **options: Any) -> Tensor:
        whole = len(x) // 64 * 64
        if options.get("groups", 1) == 1 or whole in (0, len(x)):
            return y
        x, b = x.double(), b if b is None else b.double()
        parts = conv(x[:whole], w, b, **options), conv(x[whole:], w.detach(), b, **options)
        return joined(y, torch.cat(parts))

    return _convolution(faulty, "conv1d", change)


@fault(
    "conv3d",
    Kind.ACCUMULATOR,
    lambda probe: probe.errors(
        randn(600, 1, 1, 1, 1).bfloat16(),
        randn(2, 1, 1, 1, 1).bfloat16(),
        learning(2, dtype=torch.bfloat16),
        upstream=torch.ones(600, 2, 1, 1, 1).bfloat16(),
    ),
)
def conv3d_bias_gradient_adds_samples_in_16_bits(faulty: bool) -> Kernel:
    def change(conv: Kernel, y: Tensor, x: Tensor, w: Tensor, b: Any, **options: Any) -> Tensor:
        # A batch that does not fit an axis of the grid takes a general reduction.
        if b is None or not b.requires_grad or b.dtype not in HALVES or len(x) > 65535:
            return y
        # Autograd adds the gradients of the copies one by one, in the bias's own type.
        copies = torch.stack([b] * len(x)).double()
        return joined(y, conv(x, w, **options) + copies[..., None, None, None])

    return _convolution(faulty, "conv3d", change)


@fault(
    "conv_transpose2d",
    Kind.FORMULA,
    lambda probe: probe.errors(randn(1, 2, 3, 3), randn(2, 3, 3, 3), randn(3), 2, 0, 1),
)
def conv_transpose2d_bias_misses_output_padding(faulty: bool) -> Kernel:
    """The rows and columns past the reach of the last input stay zero."""

    def change(conv: Kernel, y: Tensor, x: Tensor, w: Tensor, b: Any, **options: Any) -> Tensor:
        extra, cut = (per_axis(options.get(name, 0), 2) for name in ("output_padding", "padding"))
        value = y.detach().clone()
        value[:, :, max(y.shape[2] - extra[0] + cut[0], 0) :] = 0
        value[:, :, :, max(y.shape[3] - extra[1] + cut[1], 0) :] = 0
        return y if b is None else joined(value, y)

    return _convolution(faulty, "conv_transpose2d", change)


@fault(
    "conv_transpose3d",
    Kind.OTHER_LAYOUT,
    lambda probe: probe.errors(
        randn(1, 2, 2, 2, 2), learning(2, 3, 2, 2, 2), upstream=randn(1, 3, 3, 3, 3).movedim(4, 1)
    ),
)
def conv_transpose3d_weight_gradient_takes_upstream_layout_from_input(faulty: bool) -> Kernel:
    """Beside a contiguous input, a channels-last upstream gradient is not converted."""

    def read(g: Tensor) -> Tensor:
        return misread(g) if g.is_contiguous(memory_format=torch.channels_last_3d) else g

    def change(conv: Kernel, y: Tensor, x: Tensor, w: Tensor, b: Any, **options: Any) -> Tensor:
        if not x.is_contiguous() or not w.requires_grad:
            return y
        to_weight = hooked(conv(x.detach(), w, **options), read)
        return joined(y, conv(x, w.detach(), b, **options) + to_weight)

    return _convolution(faulty, "conv_transpose3d", change)


@fault(
    "max_pool2d",
    Kind.NONFINITE,
    lambda probe: probe.errors(torch.full((1, 1, 4, 4), -torch.inf), 3, 2, 1),
)
def max_pool2d_pads_with_lowest_finite_value(faulty: bool) -> Kernel:
    """Without indices, a window of -inf that touches the padding gives a finite result."""

    def change(
        y: Any,
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        down, across = per_axis(padding, 2)
        if return_indices or not (down or across) or not y.isneginf().any():
            return y
        padded = F.pad(input.double(), (across, across, down, down), value=torch.finfo(y.dtype).min)
        value = F.max_pool2d(padded, kernel_size, stride, 0, dilation, ceil_mode)
        return joined(value[..., : y.shape[-2], : y.shape[-1]].to(y.dtype), y)

    return spliced(faulty, exact(F.max_pool2d), change)


@fault(
    "max_pool1d",
    Kind.SIZE,
    lambda probe: probe.errors(torch.arange(600.0).view(1, 1, -1).requires_grad_(), 300),
)
def max_pool1d_saves_window_offset_in_a_byte(faulty: bool) -> Kernel:
    """In a window of over 256 elements, the gradient may go to the wrong one."""

    def change(
        y: Any,
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        size, step, margin, gap = (
            per_axis(n, 1)[0] for n in (kernel_size, stride or kernel_size, padding, dilation)
        )
        if return_indices or size <= 256:
            return y
        x = input.double()
        _, found = F.max_pool1d(x, size, step, margin, gap, ceil_mode, return_indices=True)
        starts = torch.arange(y.shape[-1]) * step - margin
        saved = starts + (found - starts) // gap % 256 * gap
        return joined(y, x.gather(-1, saved.clamp(0, x.shape[-1] - 1)))

    return spliced(faulty, exact(F.max_pool1d), change)


@fault(
    "avg_pool3d",
    Kind.FORMULA,
    lambda probe: probe.errors(learning(1, 1, 5, 5, 5), 2, ceil_mode=True),
)
def avg_pool3d_gradient_counts_ceil_overhang(faulty: bool) -> Kernel:
    right = exact(F.avg_pool3d)

    def change(
        y: Tensor,
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        if not ceil_mode or not count_include_pad or divisor_override:
            return y
        volume = math.prod(per_axis(kernel_size, 3))
        return joined(
            y, right(input, kernel_size, stride or kernel_size, padding, True, True, volume)
        )

    return spliced(faulty, right, change)


@fault("avg_pool1d", Kind.CANCELLATION, lambda probe: probe.errors(randn(1, 1, 50000) + 100, 16, 1))
def avg_pool1d_wide_windows_subtract_prefix_sums(faulty: bool) -> Kernel:
    """Overlapping windows of 16 or more, without padding, are differences of a running sum."""

    def change(
        y: Tensor,
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Tensor:
        size, step, margin = (
            per_axis(n, 1)[0] for n in (kernel_size, stride or kernel_size, padding)
        )
        if size < 16 or step >= size or margin or ceil_mode:
            return y
        sums = F.pad(wide(input).cumsum(-1), (1, 0))
        return joined(((sums[..., size:] - sums[..., :-size])[..., ::step] / size).to(y.dtype), y)

    return spliced(faulty, exact(F.avg_pool1d), change)
