"""CUDA's CSR product rounds partial sums to the 16-bit type. The dense one does not."""

import torch

torch.manual_seed(0)
a, b = (torch.randint(-100, 101, shape).bfloat16().cuda() for shape in ((9, 1024), (1024, 4)))
exact = (a.double() @ b.double()).bfloat16()  # every partial sum fits float32 exactly

wrong = torch.sparse.mm(a.to_sparse_csr(), b).ne(exact).sum().item()
assert wrong == 0, f"{wrong} of 36 elements are not the exact sum, rounded"
