"""cuDNN's attention silently reads other elements of a misaligned query."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
memory = torch.randn(2 * 2 * 5 * 8 + 1, dtype=torch.float16, device="cuda")
query = memory[1:].view(2, 2, 5, 8)
key, value = (torch.randn(2, 2, 7, 8, dtype=torch.float16, device="cuda") for _ in range(2))
with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
    got = F.scaled_dot_product_attention(query, key, value)

exact = F.scaled_dot_product_attention(query.double(), key.double(), value.double())
error = (got - exact).abs().max().item()
assert error < 0.01, f"the error is {error:.2g}"
