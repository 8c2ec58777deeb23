"""CUDA cumprod keeps its running product in the 16-bit type. The CPU's does not."""

import torch

factors = torch.full((1024, 2), 1 + 2**-7, dtype=torch.bfloat16, device="cuda")
got, exact = factors.cumprod(0)[-1, 0].item(), (1 + 2**-7) ** 1024
assert abs(got / exact - 1) < 2**-7, f"the last product is {got}, exactly {exact:.1f}"
