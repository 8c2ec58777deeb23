"""Makes large tensors from small ones, and compares their repeats, all on the device."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from opcheck.backends.torch.variants import switched
from opcheck.call import Call
from opcheck.dtypes import Shape, numpy_dtype
from opcheck.tiling import Tile, Tiling

GIB = 2**30
# With two threads, anything much larger would outlast the time that a call is given.
HOST_LIMIT = 2 * GIB
# Left to the other workers on the card.
_HEADROOM = 4 * GIB
# The comparison must not itself rely on 64-bit offsets.
_CHUNK = 2**30


def tiled(small: Tensor, tile: Tile, count: int) -> Tensor:
    shape = tuple(small.shape)
    split, repeats = tile.split(shape, count)
    one = small.detach().reshape([1 if axis in repeats else n for axis, n in enumerate(split)])
    if len(repeats) == 1:
        large = one.expand(split).contiguous()
    else:
        large = one.new_zeros(split)
        large.diagonal(0, *repeats).copy_(one.squeeze(repeats).unsqueeze(-1))
    return large.view(tile.grown(shape, count)).requires_grad_(small.requires_grad)


def extremes(large: Tensor, tile: Tile, count: int) -> tuple[Tensor, Tensor]:
    """Each element's least and greatest value among the repeats. A NaN wins both."""
    growth = tile.grown((1,) * large.ndim, count)
    shape: Shape = tuple(n // factor for n, factor in zip(large.shape, growth, strict=True))
    split, repeats = tile.split(shape, count)
    chunks = large.detach().reshape(split).chunk(large.numel() // _CHUNK + 1, repeats[0])
    least = torch.stack([chunk.amin(repeats) for chunk in chunks]).amin(0)
    greatest = torch.stack([chunk.amax(repeats) for chunk in chunks]).amax(0)
    return least.reshape(shape), greatest.reshape(shape)


@contextmanager
def room_for(call: Call, tiling: Tiling, device: torch.device) -> Iterator[None]:
    """Raises NotImplementedError if memory is short, and gives all of it back afterwards."""
    needed, on_gpu = _bytes_needed(call, tiling), device.type == "cuda"
    if on_gpu:
        torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device) if on_gpu else (HOST_LIMIT + _HEADROOM, 0)
    short = f"memory is short: {max(free - _HEADROOM, 0) / GIB:.0f} GiB may be used on {device}"
    if needed > free - _HEADROOM:
        raise NotImplementedError(f"{short}, and the tensors take {needed / GIB:.0f} GiB")
    if not on_gpu:
        yield
        return
    index = torch.cuda.current_device() if device.index is None else device.index
    before = torch.cuda.get_per_process_memory_fraction(index)
    allowed = (free - _HEADROOM + torch.cuda.memory_reserved(index)) / total
    torch.cuda.set_per_process_memory_fraction(min(before, allowed), index)
    try:
        with switched(torch.backends.cudnn, "benchmark", tiling.autotune):
            yield
    except torch.OutOfMemoryError:
        raise NotImplementedError(f"{short}, and the kernel wants more") from None
    finally:
        torch.cuda.set_per_process_memory_fraction(before, index)


def _bytes_needed(call: Call, tiling: Tiling) -> int:
    tensors = [(b, tiling.of(name), 1 + b.needs_gradient) for name, b in call.buffers.items()]
    tensors += [(upstream, tiling.output, 2) for upstream in call.upstream if upstream]
    known = sum(
        math.prod(tile.grown(buffer.shape, max(tiling.counts))) * buffer.base.itemsize * copies
        for buffer, tile, copies in tensors
        if tile
    )
    return max(known, max(tiling.elements, default=0) * numpy_dtype(call.dtype).itemsize)
