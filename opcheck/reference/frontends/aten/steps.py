"""Notices a reference that loops over slices, and allows for kernels that reorder its steps.

A gradient in a recurrence is a product of two sums, over the earlier and over the later steps. A
chunked or parallel scan multiplies those sums' parts. So where both sums happen to cancel, it still
errs as it does in a typical element, while the loop's own error all but vanishes.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from opcheck.core.arrays import Array, to_host
from opcheck.reference.arithmetic import Arithmetic
from opcheck.reference.frontends.aten.operation import list_tensors
from opcheck.reference.frontends.aten.shadow_storage import ShadowStorage

aten: Any = torch.ops.aten
SLICING = {
    *(aten.select.int, aten.slice.Tensor),
    *(aten.unbind.int, aten.split.Tensor, aten.split_with_sizes.default),
}
# A fused projection is cut into fewer parts than this.
_MIN_STEPS = 8
# A reordered gradient errs by about this many roundings of a typical element, in the compute type.
_ROUNDINGS = 2
# The quantile that counts as typical, among about this many elements. A mean would follow outliers.
_TYPICAL, _SAMPLED = 0.9, 4096


def count_slices(shadows: ShadowStorage, source: Tensor, slices: object) -> None:
    """Note a loop once a tensor has been cut into many slices."""
    if shadow := shadows.find(source):
        shadow.slices += sum(x.numel() < source.numel() for x in list_tensors(slices))
        shadows.has_loop |= shadow.slices >= _MIN_STEPS


def add_reordering_error(gradient: Array, rounding: Arithmetic) -> Array:
    """Give each element the error of a typical one. What is exact, or exactly zero, stays so."""
    if len(gradient) == 1:
        return gradient
    exact = gradient[:1]
    # An odd stride does not keep to one channel of a width that is a power of two.
    sizes = np.abs(to_host(exact.ravel()[:: exact.size // _SAMPLED | 1]))
    if not (sizes := sizes[np.isfinite(sizes) & (sizes > 0)]).size:
        return gradient
    scale = _ROUNDINGS * float(np.quantile(sizes, _TYPICAL))
    return rounding.add_error(gradient, lambda: np.sign(exact) * scale)
