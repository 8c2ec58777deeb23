"""In deterministic mode, CUDA's sparse_mask fails with an error about types."""

import torch

mask = torch.eye(2, device="cuda").to_sparse_csr()
dense = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device="cuda")
torch.use_deterministic_algorithms(True)

try:
    got = dense.sparse_mask(mask).values().tolist()
except RuntimeError as error:
    got = error
assert got == [1.0, 4.0], f"the values are [1.0, 4.0], but: {got}"
