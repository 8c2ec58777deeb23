"""Pooling in one to three dimensions. The output is laid out as the input is."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from opcheck.backends.base import Kernel
from opcheck.backends.cupy.autograd import record_vjps
from opcheck.backends.cupy.compiler import Source
from opcheck.backends.cupy.device import launch_each
from opcheck.backends.cupy.layout import Layout, unit_strides
from opcheck.backends.cupy.ops.arguments import PerAxis, expand_tuple, need
from opcheck.backends.cupy.tensor import Tensor, empty

OutputSize = int | Sequence[int | None]
Pooled = Tensor | tuple[Tensor, Tensor]


class _Windows(NamedTuple):
    """The windows along one axis. `reach` is their dilated extent, and 0 if they are adaptive."""

    size: int
    outputs: int
    reach: int = 0
    stride: int = 1
    padding: int = 0
    dilation: int = 1


def _check_extents(input: Tensor, rank: int) -> Sequence[int]:
    need(input.ndim - rank in (1, 2), f"the input must have {rank + 1} or {rank + 2} axes")
    need(min(input.shape[-rank:]) > 0, "a pooled axis is empty")
    return input.shape[-rank:]


def _plan_sliding(
    input: Tensor,
    rank: int,
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: PerAxis,
    dilation: PerAxis,
    ceil_mode: bool,
) -> list[_Windows]:
    windows = []
    for n, taps, step, margin, gap in zip(
        _check_extents(input, rank),
        expand_tuple(kernel_size, rank, "kernel_size"),
        expand_tuple(kernel_size if stride is None else stride, rank, "stride"),
        expand_tuple(padding, rank, "padding", least=0),
        expand_tuple(dilation, rank, "dilation"),
        strict=True,
    ):
        reach = gap * (taps - 1) + 1
        need(2 * margin <= reach, "the padding may be at most half of the kernel")
        outputs = (n + 2 * margin - reach + (step - 1 if ceil_mode else 0)) // step + 1
        need(outputs > 0, "the kernel is larger than the padded input")
        # No window starts in the padding at the end.
        outputs = min(outputs, -(-(n + margin) // step))
        windows.append(_Windows(n, outputs, reach, step, margin, gap))
    return windows


def _plan_adaptive(input: Tensor, rank: int, output_size: OutputSize) -> list[_Windows]:
    extents = _check_extents(input, rank)
    wanted = (output_size,) * rank if isinstance(output_size, int) else output_size
    sizes = [n if size is None else size for n, size in zip(extents, wanted, strict=True)]
    return list(map(_Windows, extents, expand_tuple(sizes, rank, "output_size")))


def _pool(
    x: Tensor, windows: list[_Windows], is_max: bool, counts_padding: bool = False, divisor: int = 0
) -> tuple[Tensor, Tensor | None]:
    rank, shape, dtype, order = len(windows), x.shape, x.dtype, x.order
    planes = x.ndim - rank
    y = empty((*shape[:planes], *(axis.outputs for axis in windows)), dtype, order)
    indices = empty(y.shape, "int64") if is_max else None

    def run(kernel: str, target: Tensor, source: Tensor) -> Tensor:
        by_plane = [(*t.strides[:planes], *[0] * rank) for t in (source, indices or source)]
        # An absent axis has one place, whose coordinate is 0.
        axes = [-1] * (3 - rank) + list(range(planes, target.ndim))
        coordinates = [unit_strides(axis, target.ndim) for axis in axes]
        layout = Layout.merge_axes(target.shape, [target.strides, *by_plane, *coordinates])
        steps = [(_Windows(1, 1, 1), 0)] * (3 - rank)
        steps += zip(windows, source.strides[planes:], strict=True)
        launch_each(
            Source("pooling.cu", f"{kernel}<{dtype}, {int(is_max)}>"),
            target.size,
            *(target, source, indices, layout.packed, steps, counts_padding, divisor),
        )
        return target

    run("pool_forward", y, x)
    y = record_vjps(y, (x, lambda g: run("pool_backward", empty(shape, dtype, order), g)))
    return y, indices


def _pool_maxima(x: Tensor, windows: list[_Windows], return_indices: bool) -> Pooled:
    y, indices = _pool(x, windows, is_max=True)
    return (y, indices) if indices and return_indices else y


def max_pool(
    rank: int,
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Pooled:
    windows = _plan_sliding(input, rank, kernel_size, stride, padding, dilation, ceil_mode)
    return _pool_maxima(input, windows, return_indices)


def avg_pool(
    rank: int,
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    need(divisor_override != 0, "the divisor must not be zero")
    windows = _plan_sliding(input, rank, kernel_size, stride, padding, 1, ceil_mode)
    return _pool(input, windows, False, count_include_pad, divisor_override or 0)[0]


def adaptive_max_pool(
    rank: int, input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Pooled:
    return _pool_maxima(input, _plan_adaptive(input, rank, output_size), return_indices)


def adaptive_avg_pool(rank: int, input: Tensor, output_size: OutputSize) -> Tensor:
    return _pool(input, _plan_adaptive(input, rank, output_size), is_max=False)[0]


_KINDS: list[Kernel] = [max_pool, avg_pool, adaptive_max_pool, adaptive_avg_pool]
KERNELS: dict[str, Kernel] = {
    f"{kernel.__name__}{rank}d": partial(kernel, rank) for kernel in _KINDS for rank in (1, 2, 3)
}
