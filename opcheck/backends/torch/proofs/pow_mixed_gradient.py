"""pow's gradient takes `exponent - 1` in the exponent's own, narrower, type."""

import torch

base = torch.tensor([2.0**64], requires_grad=True)
exponent = torch.tensor([2.0**-10], dtype=torch.bfloat16)
torch.pow(base, exponent).backward()

got, exact = base.grad.item(), 2.0**-10 * 2.0 ** (64 * (2.0**-10 - 1))
assert abs(got - exact) < exact / 1000, f"the float32 gradient is {got:.6g}, exactly {exact:.6g}"
