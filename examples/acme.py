"""A whole backend. Run it with: opcheck run -b examples/acme.py:Acme --op silu"""

import torch

from opcheck.backends.torch import TorchBackend


def my_silu(x: torch.Tensor) -> torch.Tensor:
    return x * x.sigmoid()


class Acme(TorchBackend):
    name = "acme"
    device = "cpu"
    ops = {"silu": my_silu}
