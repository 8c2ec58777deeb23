"""On a long vector, CUDA cumprod and logcumsumexp vary in deterministic mode too."""

import torch

torch.use_deterministic_algorithms(True)
x = 1 + torch.randn(2**22, device="cuda") / 1000
varying = [
    scan.__name__
    for scan in (torch.cumprod, torch.logcumsumexp)
    if not all(torch.equal(scan(x, 0), scan(x, 0)) for _ in range(20))
]
assert not varying, f"{varying} vary from run to run"
