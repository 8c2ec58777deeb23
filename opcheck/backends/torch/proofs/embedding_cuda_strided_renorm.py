"""With max_norm, CUDA embeddings measure and scale the wrong elements of a strided table."""

import torch
import torch.nn.functional as F

weight = torch.tensor([[3.0, 0.0], [4.0, 0.0]], device="cuda").t()
got = F.embedding(torch.tensor([0], device="cuda"), weight, max_norm=1.0).flatten().tolist()
assert abs(got[0] - 0.6) + abs(got[1] - 0.8) < 1e-5, f"the row is {got}, exactly [0.6, 0.8]"
