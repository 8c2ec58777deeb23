"""The compiler crashes on two foreach steps with transposed gradients."""

import torch
from torch.optim.sgd import sgd


@torch.compile(fullgraph=True)
def two_steps(weights, gradients, kept):
    options = {"weight_decay": 0, "dampening": 0, "nesterov": False, "maximize": False}
    made = [None, None]
    sgd(weights, gradients[:2], made, foreach=True, lr=0.25, momentum=0.5, **options)
    for buffer, new in zip(kept, made, strict=True):
        buffer.copy_(new)
    sgd(weights, gradients[2:], kept, foreach=True, lr=0.25, momentum=0.5, **options)


shapes = [(3, 19), (2, 3, 2, 3)]
weights, kept = ([torch.zeros(shape, device="cuda") for shape in shapes] for _ in range(2))
gradients = [torch.ones_like(weight).mT.contiguous().mT for weight in weights * 2]
try:
    two_steps(weights, gradients, kept)
    got = weights[0][0, 0].item()
except Exception as error:
    got = " ".join(str(error).splitlines()[:2])

exact = -0.625
assert got == exact, f"the weight is {got!r}, exactly {exact}"
