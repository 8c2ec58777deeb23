"""CPU max_pool3d raises on an unbatched volume that has the strides of a channels-last image."""

import torch
import torch.nn.functional as F

x = torch.ones(2, 2, 2, 2).to(memory_format=torch.channels_last)
try:
    got = F.max_pool3d(x, 2).flatten().tolist()
except RuntimeError as error:
    got = str(error)

exact = [1.0, 1.0]
assert got == exact, f"the result is {got!r}, exactly {exact}"
