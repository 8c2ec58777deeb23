"""tensordot rounds each product to 16 bits when it sums strided operands to one number."""

import torch

a = torch.tensor([[1 + 2**-7, 0], [-1 - 2**-6, 0]], dtype=torch.bfloat16).t()
b = torch.tensor([[1 + 2**-7, 1], [0, 0]], dtype=torch.bfloat16)

got, exact = torch.tensordot(a, b).item(), 2**-14
assert got == exact, f"got {got}, and {torch.tensordot(a.contiguous(), b).item()} when contiguous"
