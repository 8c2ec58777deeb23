"""cuDNN's attention lets a query see every key when its mask allows none."""

import torch
import torch.nn.functional as F

x = torch.ones(1, 1, 8, 8, dtype=torch.float16, device="cuda")
mask = torch.ones(8, 8, dtype=torch.bool, device="cuda")
mask[0] = False
with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
    got = F.scaled_dot_product_attention(x, x, x, mask)[0, 0, 0, 0].item()

assert got != 1, "a query that may see nothing gets the masked values; other kernels give 0"
