"""Embeddings add up the hits on a row in the 16-bit type."""

import torch
import torch.nn.functional as F

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
weight = torch.zeros(2, 1, dtype=torch.bfloat16, requires_grad=True)
upstream = torch.tensor([[16_384]] + [[1]] * 2048, dtype=torch.bfloat16)
F.embedding(torch.zeros(2049, dtype=torch.int64), weight).backward(upstream)

got, exact = weight.grad[0].item(), 16_384 + 2048
assert got == exact, f"the gradient is {got}, exactly {exact}"
