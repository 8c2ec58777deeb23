"""A sparse embedding with padding_idx has no gradient for a 0-d index."""

import torch
import torch.nn.functional as F

weight = torch.zeros(2, 1, requires_grad=True)
try:
    F.embedding(torch.tensor(0), weight, padding_idx=1, sparse=True).sum().backward()
    got = weight.grad.to_dense().tolist()
except IndexError as error:
    got = error
assert got == [[1], [0]], f"the gradient is exactly [[1], [0]], but: {got}"
