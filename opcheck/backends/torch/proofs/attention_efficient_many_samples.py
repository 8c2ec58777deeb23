"""CUDA's efficient attention cannot give a mask's gradient on more than 65,535 samples."""

import torch
import torch.nn.functional as F

x = torch.ones(2**16, 1, 8, 8, dtype=torch.float16, device="cuda", requires_grad=True)
mask = torch.zeros_like(x, requires_grad=True)
try:
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        F.scaled_dot_product_attention(x, x, x, mask).sum().backward()
    got = mask.grad.unique().tolist()
except RuntimeError as error:
    got = str(error).splitlines()[0]
assert got == [0], f"all values are equal, so the gradient is exactly 0, but: {got}"
