"""CUDA's efficient attention raises when only the mask needs a gradient."""

import torch
import torch.nn.functional as F

x = torch.ones(2, 2, 8, 8, device="cuda")
mask = torch.zeros(2, 2, 8, 8, device="cuda", requires_grad=True)
try:
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        F.scaled_dot_product_attention(x, x, x, mask).sum().backward()
    got = mask.grad.abs().max().item()
except RuntimeError as error:
    got = str(error)
assert isinstance(got, float), f"the mask's gradient is exactly 0, but: {got}"
