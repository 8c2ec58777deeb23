"""cuDNN's attention returns None for an empty batch."""

import torch
import torch.nn.functional as F

x = torch.ones(0, 2, 8, 8, dtype=torch.float16, device="cuda")
with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
    got = F.scaled_dot_product_attention(x, x, x)

assert got is not None, "the output is None, exactly an empty tensor"
