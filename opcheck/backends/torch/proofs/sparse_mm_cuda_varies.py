"""In deterministic mode, CUDA's CSR product neither repeats nor is refused."""

import torch

torch.use_deterministic_algorithms(True)
a = torch.randn(120, 1440, device="cuda").relu().to_sparse_csr()
b = torch.randn(1440, 56, device="cuda")

runs = [torch.sparse.mm(a, b) for _ in range(20)]
others = sum(not torch.equal(run, runs[0]) for run in runs)
assert not others, f"{others} of 20 products differ from the first"
