"""CUDA layer_norm and rms_norm leave rows past 2**32 elements unwritten. Needs 18 GB."""

import torch
import torch.nn.functional as F

x = torch.tensor([7.0, 3.0], dtype=torch.float16, device="cuda").repeat(2**24 + 1, 128)

got = F.layer_norm(x, (256,))[-1, :2].tolist()
assert got == [1, -1], f"the last row starts {got}, exactly [1, -1]"
