"""With max_norm, embedding_bag gives a dense gradient where a sparse one is asked for."""

import torch
import torch.nn.functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"
weight, index = torch.ones(5, 2, device=device, requires_grad=True), torch.arange(3, device=device)
bag = torch.compile(lambda index, weight: F.embedding_bag(index, weight, max_norm=9.0, sparse=True))
bag(index[None], weight).sum().backward()

assert weight.grad.is_sparse, f"the gradient's layout is {weight.grad.layout}"
