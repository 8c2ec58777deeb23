"""CUDA's fused attention kernels are chosen for misaligned views, and then lose the device."""

import torch
import torch.nn.functional as F

x = torch.ones(2 * 2 * 8 * 8 + 1, dtype=torch.float16, device="cuda")[1:].view(2, 2, 8, 8)
try:
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        got = F.scaled_dot_product_attention(x, x, x).unique().tolist()
except RuntimeError as error:
    got = str(error).splitlines()[0]
assert got == [1], f"every element is exactly 1, but: {got}"
