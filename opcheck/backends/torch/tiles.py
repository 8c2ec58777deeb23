"""Makes large tensors from small ones, and compares their repeats, all on the device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from opcheck.backends.room import GIB, HEADROOM, require_room
from opcheck.backends.torch.variants import override_attribute
from opcheck.core.call import Call
from opcheck.core.dtypes import Shape
from opcheck.core.tiling import Tile, Tiling

# With two threads, anything much larger would outlast the time that a call is given.
HOST_LIMIT = 2 * GIB
# The comparison must not itself rely on 64-bit offsets.
_CHUNK = 2**30


def tiled(small: Tensor, tile: Tile, count: int) -> Tensor:
    """Contiguous, but that channels stay last."""
    if tile == Tile() and small.ndim > 2 and small.stride(1) == 1 and not small.is_contiguous():
        last = tiled(small.detach().movedim(1, -1).contiguous(), tile, count)
        return last.movedim(-1, 1).requires_grad_(small.requires_grad)
    shape = tuple(small.shape)
    split, repeats = tile.split(shape, count)
    one = small.detach().reshape([1 if axis in repeats else n for axis, n in enumerate(split)])
    if len(repeats) == 1:
        large = one.expand(split).contiguous()
    else:
        large = one.new_zeros(split)
        large.diagonal(0, *repeats).copy_(one.squeeze(repeats).unsqueeze(-1))
    return large.view(tile.grow_shape(shape, count)).requires_grad_(small.requires_grad)


def extremes(large: Tensor, tile: Tile, count: int) -> tuple[Tensor, Tensor]:
    """Each element's least and greatest value among the repeats. A NaN wins both."""
    growth = tile.grow_shape((1,) * large.ndim, count)
    shape: Shape = tuple(n // factor for n, factor in zip(large.shape, growth, strict=True))
    split, repeats = tile.split(shape, count)
    chunks = large.detach().reshape(split).chunk(large.numel() // _CHUNK + 1, repeats[0])
    least = torch.stack([chunk.amin(repeats) for chunk in chunks]).amin(0)
    greatest = torch.stack([chunk.amax(repeats) for chunk in chunks]).amax(0)
    return least.reshape(shape), greatest.reshape(shape)


@contextmanager
def room_for(call: Call, tiling: Tiling, device: torch.device) -> Iterator[None]:
    """Raises NotImplementedError if memory is short, and gives all of it back afterwards."""
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device) if on_gpu else (HOST_LIMIT + HEADROOM, 0)
    shortage = require_room(call, tiling, free - HEADROOM, device)
    if not on_gpu:
        yield
        return
    index = torch.cuda.current_device() if device.index is None else device.index
    before = torch.cuda.get_per_process_memory_fraction(index)
    allowed = (free - HEADROOM + torch.cuda.memory_reserved(index)) / total
    torch.cuda.set_per_process_memory_fraction(min(before, allowed), index)
    try:
        with override_attribute(torch.backends.cudnn, "benchmark", tiling.autotune):
            yield
    except torch.OutOfMemoryError:
        raise shortage from None
    finally:
        torch.cuda.set_per_process_memory_fraction(before, index)
