"""CUDA logcumsumexp keeps its running logarithm in the 16-bit type, where it stalls."""

import torch

got = torch.zeros(1024, 2, dtype=torch.bfloat16, device="cuda").logcumsumexp(0)[-1, 0].item()
assert abs(got - 6.9315) < 2**-5, f"the last result is {got}, exactly log(1024) = 6.9315"
