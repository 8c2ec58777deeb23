"""CUDA's flash and cuDNN attention fail to launch on more than 65,535 samples."""

import torch
import torch.nn.functional as F

x = torch.ones(2**16, 1, 8, 8, dtype=torch.float16, device="cuda")
try:
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        got = F.scaled_dot_product_attention(x, x, x).unique().tolist()
except RuntimeError as error:
    got = str(error).splitlines()[0]
assert got == [1], f"every element is exactly 1, but: {got}"
