"""PyTorch's own kernels, on a CPU and on a GPU."""

from opcheck.backends.torch.backend import TorchBackend
from opcheck.backends.torch.kernels import ON_CPU, ON_CUDA


class TorchCpu(TorchBackend):
    name = "torch-cpu"
    device = "cpu"
    ops = ON_CPU
    extensions = True
    known_issues = "known.toml"


class TorchCuda(TorchBackend):
    name = "torch-cuda"
    device = "cuda"
    ops = ON_CUDA
    extensions = True
    known_issues = "known.toml"
