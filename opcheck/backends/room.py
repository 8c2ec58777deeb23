"""Whether a large case fits into memory."""

import math

from opcheck.core.call import Call
from opcheck.core.dtypes import numpy_dtype
from opcheck.core.tiling import Tiling

GIB = 2**30
# Left to the other workers on the card.
HEADROOM = 4 * GIB


def require_room(call: Call, tiling: Tiling, room: int, device: object) -> NotImplementedError:
    """Raises if the tensors do not fit. Returns the error for a kernel that then runs out."""
    short = f"memory is short: {max(room, 0) / GIB:.0f} GiB may be used on {device}"
    if (needed := _bytes_needed(call, tiling)) > room:
        raise NotImplementedError(f"{short}, and the tensors take {needed / GIB:.0f} GiB")
    return NotImplementedError(f"{short}, and the kernel wants more")


def _bytes_needed(call: Call, tiling: Tiling) -> int:
    tensors = [
        (b, tiling.find_tile(name), 1 + b.needs_gradient) for name, b in call.buffers.items()
    ]
    tensors += [(upstream, tiling.output, 2) for upstream in call.upstream if upstream]
    known = sum(
        math.prod(tile.grow_shape(buffer.shape, max(tiling.counts))) * buffer.base.itemsize * copies
        for buffer, tile, copies in tensors
        if tile
    )
    return max(known, max(tiling.elements, default=0) * numpy_dtype(call.dtype).itemsize)
