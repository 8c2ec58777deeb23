"""In deterministic mode, CUDA's adaptive_max_pool3d gradient neither repeats nor is refused."""

import torch
import torch.nn.functional as F

torch.use_deterministic_algorithms(True)
x = torch.randn(8, 16, 5, 7, 11, device="cuda", requires_grad=True)
y = F.adaptive_max_pool3d(x, (4, 6, 10))
upstream = torch.randn_like(y)

runs = [torch.autograd.grad(y, x, upstream, retain_graph=True)[0] for _ in range(20)]
others = sum(not torch.equal(run, runs[0]) for run in runs)
assert not others, f"{others} of 20 gradients differ from the first"
