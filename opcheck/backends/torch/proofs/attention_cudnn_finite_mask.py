"""cuDNN's attention hides a key by a finite number, so one with a huge score shows through."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

options = {"dtype": torch.bfloat16, "device": "cuda"}
query, key = torch.ones(1, 1, 2, 8, **options), torch.zeros(1, 1, 2, 8, **options)
value = torch.zeros_like(key)
key[..., 1, :], value[..., 1, :] = 2**16, 1
mask = torch.tensor([[True, False]] * 2, device="cuda")
with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
    got = F.scaled_dot_product_attention(query, key, value, mask).max().item()
assert got == 0, f"the hidden key has the weight {got}, exactly 0"
