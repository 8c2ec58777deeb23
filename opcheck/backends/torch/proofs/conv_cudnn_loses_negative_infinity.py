"""On some shapes, cuDNN's float16 convolution gives 0 where the sum overflows to -inf."""

import torch
import torch.nn.functional as F

options = {"dtype": torch.float16, "device": "cuda"}
x, weight = torch.ones(1, 3, 3, 3, **options), torch.full((2, 3, 3, 3), 4, **options)
x[0, 0, 0, 0] = -60_000
got = F.conv2d(x, weight).flatten().tolist()
assert got == [-torch.inf] * 2, f"the result is {got}, exactly -239896, which rounds to -inf"
