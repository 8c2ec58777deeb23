"""On CUDA, the float16 losses of an image are added up in float16, and their mean overflows."""

import torch
import torch.nn.functional as F

logits = torch.zeros(256, 2, 2, 3, dtype=torch.float16, device="cuda")
logits[:, 1] = 1024
got = F.cross_entropy(logits, torch.zeros(256, 2, 3, dtype=torch.long, device="cuda")).item()
assert abs(got - 1024) < 8, f"the mean loss is {got}, exactly 1024"
