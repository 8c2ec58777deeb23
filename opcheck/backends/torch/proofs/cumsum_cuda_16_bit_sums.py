"""CUDA cumsum keeps its running sum in the 16-bit type. The CPU's does not."""

import torch

got = torch.ones(1024, 2, dtype=torch.bfloat16, device="cuda").cumsum(0)[-1, 0].item()
assert got == 1024, f"the last sum is {got}, exactly 1,024"
