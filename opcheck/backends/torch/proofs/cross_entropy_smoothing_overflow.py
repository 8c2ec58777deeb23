"""cross_entropy sums over all classes in float16 before it scales by the smoothing."""

import torch
import torch.nn.functional as F

x = torch.tensor([[0] + [-10_000] * 9], dtype=torch.float16)
got = F.cross_entropy(x, torch.tensor([0]), label_smoothing=0.25).item()
assert abs(got - 2250) < 5, f"the loss is {got}, exactly 2,250"
