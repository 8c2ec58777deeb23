"""On CUDA, adding a row-sparse tensor into a transposed dense one in place goes wrong."""

import torch

rows = torch.arange(19 * 117.0, device="cuda").reshape(19, 117)
dense = torch.zeros(117, 19, device="cuda").T
dense.add_(rows.to_sparse(1))
wrong = int((dense != rows).sum())
assert not wrong, f"{wrong} of {rows.numel()} elements are wrong"
