"""CUDA's flash attention is chosen for a last axis of size 1 whose stride it then refuses."""

import torch
import torch.nn.functional as F

x = torch.ones(1, 2, 5, 1, dtype=torch.float16, device="cuda")
value = torch.ones(2, dtype=torch.float16, device="cuda").as_strided((1, 2, 1, 1), (2, 1, 2, 2))
key = value.clone(memory_format=torch.contiguous_format)
try:
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        query = x.contiguous(memory_format=torch.channels_last)
        got = F.scaled_dot_product_attention(query, key, value).unique().tolist()
except RuntimeError as error:
    got = str(error).splitlines()[0]
assert got == [1], f"every element is exactly 1, but: {got}"
