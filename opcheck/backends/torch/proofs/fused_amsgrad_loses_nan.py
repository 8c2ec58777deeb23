"""Fused AMSGrad leaves a NaN out of its running maximum. The other kernels keep it."""

import torch

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
weight = torch.zeros(1)
weight.grad = torch.full((1,), torch.nan)
optimizer = torch.optim.Adam([weight], amsgrad=True, fused=True)
optimizer.step()

got = optimizer.state[weight]["max_exp_avg_sq"]
assert got.isnan(), f"the maximum is {got.item()}, exactly NaN"
