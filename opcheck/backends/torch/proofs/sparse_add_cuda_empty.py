"""CUDA cannot add two CSR tensors that have no rows."""

import torch

x = torch.zeros(0, 7).to_sparse_csr().cuda()
try:
    got = tuple((x + x).to_dense().shape)
except RuntimeError as error:
    got = error
assert got == (0, 7), f"the sum is empty, but: {got}"
