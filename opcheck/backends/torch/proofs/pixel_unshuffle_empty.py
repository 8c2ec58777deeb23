"""CPU pixel_unshuffle returns an empty batch in its old shape."""

import torch
import torch.nn.functional as F

got, exact = tuple(F.pixel_unshuffle(torch.zeros(0, 1, 4, 4), 2).shape), (0, 4, 2, 2)
assert got == exact, f"the shape is {got}, exactly {exact}"
