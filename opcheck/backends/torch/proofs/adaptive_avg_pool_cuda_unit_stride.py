"""With one channel, CUDA's adaptive average steps from sample to sample by the channel's stride."""

import torch
import torch.nn.functional as F

memory = torch.zeros(64, device="cuda")
memory[4:8] = 1
x = memory.as_strided((2, 1, 2, 2), (4, 32, 2, 1))
got = F.adaptive_avg_pool2d(x, 2)[1].min().item()
assert got == 1, f"the second sample's average is {got}, exactly 1"
