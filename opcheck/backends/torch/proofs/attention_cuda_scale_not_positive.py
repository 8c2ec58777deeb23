"""Flash and cuDNN attention scale their padding's -inf, so a scale of 0 or less gives NaN."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

x = torch.ones(1, 1, 7, 8, dtype=torch.float16, device="cuda")
with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
    got = F.scaled_dot_product_attention(x, x, x, scale=0.0)[0, 0, 0, 0].item()
assert got == 1, f"the output is {got}, exactly 1"
