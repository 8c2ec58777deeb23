"""CUDA adaptive average pooling takes the wrong windows on an axis of over 46,340 outputs."""

import torch
import torch.nn.functional as F

x = torch.arange(66597.0, device="cuda").reshape(1, 1, -1, 1)
wrong = (F.adaptive_avg_pool2d(x, (None, 1)) != x).sum().item()

assert wrong == 0, f"{wrong} outputs differ from the input, exactly none"
