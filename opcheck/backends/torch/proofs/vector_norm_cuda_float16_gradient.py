"""On CUDA, the float16 gradient of a norm of order -1 is zero for elements from 256 on."""

import torch

x = torch.full((16,), 512, dtype=torch.float16, device="cuda", requires_grad=True)
torch.linalg.vector_norm(x, -1).backward()

got = x.grad[0].item()
assert got == 1 / 256, f"the gradient is {got}, exactly 1/256"
