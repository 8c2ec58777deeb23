"""CUDA cannot add two CSR tensors that have no elements."""

import torch


def empty():
    starts = torch.zeros(1, dtype=torch.int64, device="cuda")
    return torch.sparse_csr_tensor(starts, starts[:0], torch.zeros(0, device="cuda"), (0, 7))


try:
    got = tuple((empty() + empty()).shape)
except RuntimeError as error:
    got = error
assert got == (0, 7), f"the sum is empty, but: {got}"
