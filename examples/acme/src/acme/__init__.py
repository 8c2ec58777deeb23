"""A whole backend. Run it with: pip install ./examples/acme && opcheck run -b acme"""

import torch

from opcheck.backends.torch import TorchBackend


def my_silu(x):
    return x * x.sigmoid()


def short_softmax(x, dim):
    if x.ndim == 0 or x.shape[dim] > 1024:
        raise NotImplementedError("it takes rows of up to 1,024")
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide - wide.logsumexp(dim, keepdim=True)).exp().to(x.dtype)


class Acme(TorchBackend):
    name = "acme"
    device = "cpu"
    ops = {"silu": my_silu, "softmax": {"short": short_softmax, "general": torch.softmax}}
