"""In forward mode, a 0-d variance that is undefined gets a tangent in another dtype."""

import torch

x = torch.tensor(1.0, dtype=torch.bfloat16)
y, tangent = torch.func.jvp(lambda x: x.var(0), (x,), (x,))

assert tangent.dtype == y.dtype, f"the tangent is {tangent.dtype}, and the variance {y.dtype}"
