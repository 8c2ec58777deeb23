"""Causal flash attention scales its mask too, so a scale of zero or below gives NaN."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

x = torch.ones(1, 1, 4, 8)
with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
    got = F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.0)[0, 0, 0, 0].item()
assert got == 1, f"the output is {got}, exactly 1"
