"""In forward mode, `logcumsumexp` loses the tangents of a prefix far below the row's peak."""

import torch

x = torch.tensor([-40.0, 0.0], dtype=torch.float64)
_, tangent = torch.func.jvp(lambda x: x.logcumsumexp(0), (x,), (torch.ones_like(x),))

got = tangent[0].item()
assert abs(got - 1) < 1e-9, f"the first tangent is {got}, exactly 1"
