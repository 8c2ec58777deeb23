"""var's gradient scales by 2/n first, which underflows float16 though the result does not."""

import torch

x = torch.tensor([128.0, -128.0], dtype=torch.float16).repeat(2**15).requires_grad_()
x.var(correction=0).backward(torch.tensor(2.0**-11, dtype=torch.float16))

got, exact = x.grad[0].item(), 2.0**-19
assert got == exact, f"the gradient is {got}, exactly {exact}"
