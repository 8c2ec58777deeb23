"""The compiler crashes on splitting an axis of length zero."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.zeros(0, 3, device=device)
try:
    got = [part.shape for part in torch.compile(lambda x: x.split(2), fullgraph=True)(x)]
except Exception as error:
    got = " ".join(str(error).splitlines()[:2])

eager = [part.shape for part in x.split(2)]
assert got == eager, f"the result is {got!r}, and without the compiler {eager}"
