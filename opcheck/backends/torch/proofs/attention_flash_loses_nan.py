"""The CPU's flash attention turns a NaN query into zeros."""

import torch
import torch.nn.functional as F

query = torch.full((1, 1, 1, 8), torch.nan)
key = value = torch.ones(1, 1, 2, 8)
got = F.scaled_dot_product_attention(query, key, value)
assert got.isnan().all(), f"the output is {got.flatten().tolist()}, exactly NaN"
