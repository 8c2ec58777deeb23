"""embedding_bag's maximum leaves out a NaN, unless that comes first."""

import torch
import torch.nn.functional as F

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
weight = torch.tensor([[1.0], [torch.nan]])
got = F.embedding_bag(torch.tensor([[0, 1], [1, 0]]), weight, mode="max")
assert got.isnan().all(), f"the maxima are {got.flatten().tolist()}, exactly NaN"
