"""Channels-last CUDA max_pool2d gives the index 0 for a window of -inf, wherever that lies."""

import torch
import torch.nn.functional as F

x = torch.ones(1, 2, 2, 4, device="cuda").contiguous(memory_format=torch.channels_last)
x[..., 2:] = -torch.inf
got = F.max_pool2d(x, 2, return_indices=True)[1][0, 0, 0, 1].item()

window = [2, 3, 6, 7]
assert got in window, f"the index is {got}, and the window holds {window}"
