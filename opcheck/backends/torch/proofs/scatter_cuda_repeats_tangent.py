"""On CUDA an element that scatter writes several times may get another writer's tangent."""

import torch

index = torch.randint(1024, (2**20,), generator=torch.Generator().manual_seed(0)).cuda()
src = torch.arange(2.0**20, device="cuda")

# The tangent is the input, and the function linear, so the two results must be equal.
y, tangent = torch.func.jvp(lambda x: x.new_zeros(1024).scatter(0, index, x), (src,), (src,))
assert y.equal(tangent), f"{(y != tangent).sum().item()} of 1,024 tangents are another writer's"
