"""PyTorch's own kernels, on a CPU and on a GPU."""

from opcheck.backends.torch.backend import TorchBackend
from opcheck.backends.torch.kernels import KERNELS


class TorchCpu(TorchBackend):
    name = "torch-cpu"
    device = "cpu"
    ops = KERNELS
    extensions = True
    known_issues = "known.toml"


class TorchCuda(TorchBackend):
    name = "torch-cuda"
    device = "cuda"
    ops = KERNELS
    extensions = True
    known_issues = "known.toml"
