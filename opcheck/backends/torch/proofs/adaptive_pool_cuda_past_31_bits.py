"""CUDA adaptive pooling's gradient overflows its offsets past 2**31 elements. Needs 14 GB."""

import torch
import torch.nn.functional as F

x = torch.ones(2**23 + 64, 1, 16, 16, dtype=torch.float16, device="cuda", requires_grad=True)
try:
    F.adaptive_avg_pool2d(x, 2).sum().backward()
    got = x.grad[-1].unique().tolist()
except RuntimeError as error:
    got = str(error).splitlines()[0]
assert got == [1 / 64], f"the last sample's gradient is exactly 1/64, but: {got}"
