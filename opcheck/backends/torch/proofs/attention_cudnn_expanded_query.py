"""cuDNN's attention raises on an expanded query if the values have another size."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

options = {"dtype": torch.float16, "device": "cuda"}
query = torch.ones(1, 2, 8, 8, **options).expand(8, 2, 8, 8)
key, value = torch.ones(8, 2, 8, 8, **options), torch.ones(8, 2, 8, 16, **options)
try:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        got = F.scaled_dot_product_attention(query, key, value).mean().item()
except RuntimeError as error:
    got = str(error)
assert got == 1, f"the result is {got!r}, exactly 1"
