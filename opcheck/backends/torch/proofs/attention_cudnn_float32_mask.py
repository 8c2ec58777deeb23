"""cuDNN's attention reads a float32 mask beside 16-bit queries as if it had their type."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

query = torch.zeros(1, 1, 8, 8, dtype=torch.float16, device="cuda")
value = torch.eye(8, dtype=torch.float16, device="cuda")[None, None]
mask = torch.full((1, 1, 8, 8), -64.0, device="cuda")
mask[..., 3] = 0
with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
    got = F.scaled_dot_product_attention(query, query, value, mask)[0, 0, 0, 3].item()
assert got == 1, f"the only key that the mask leaves has the weight {got}, exactly 1"
