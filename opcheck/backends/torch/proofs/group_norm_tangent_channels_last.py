"""In forward mode, `group_norm` raises on an input whose channels come last."""

import torch
import torch.nn.functional as F

x = torch.arange(36.0).reshape(1, 4, 3, 3).to(memory_format=torch.channels_last)
try:
    _, tangent = torch.func.jvp(lambda x: F.group_norm(x, 2), (x,), (torch.zeros_like(x),))
    got = tangent.unique().tolist()
except RuntimeError as error:
    got = error

assert got == [0], f"got {got}, exactly 0 throughout"
