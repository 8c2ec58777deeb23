"""With max_norm, embedding and embedding_bag give a dense gradient for sparse=True."""

import torch
import torch.nn.functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"
got = []
for lookup in (F.embedding, F.embedding_bag):
    weight = torch.ones(5, 2, device=device, requires_grad=True)
    compiled = torch.compile(lambda *x, f=lookup: f(*x, max_norm=9.0, sparse=True))
    compiled(torch.arange(3, device=device)[None], weight).sum().backward()
    got.append(weight.grad.layout)

assert got == [torch.sparse_coo] * 2, f"the gradients' layouts are {got}"
