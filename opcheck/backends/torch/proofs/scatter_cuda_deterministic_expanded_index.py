"""In deterministic mode, CUDA's scatters raise for an expanded index of narrower rows."""

import torch

torch.use_deterministic_algorithms(True)
index = torch.arange(7, device="cuda")[:, None].expand(7, 5)
x, src = torch.zeros(7, 6, device="cuda"), torch.ones(7, 5, device="cuda")

try:
    got = x.scatter(0, index, src).sum().item()
except RuntimeError as error:
    raise AssertionError(f"a valid call raises: {error}") from None
assert got == 35, f"the result adds up to {got}, exactly 35"
