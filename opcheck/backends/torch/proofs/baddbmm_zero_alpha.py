"""With `alpha=0`, oneDNN's bfloat16 baddbmm ignores `beta`, and at `beta=0` writes nothing."""

import torch

ones = torch.ones(1, 32, 32, dtype=torch.bfloat16)
got = torch.baddbmm(ones, ones, ones, beta=2, alpha=0)[0, 0, 0].item()
assert got == 2, f"the result is {got}, exactly 2"
