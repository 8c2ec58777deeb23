"""Backends whose kernels take and return PyTorch tensors."""

from opcheck.backends.torch.backend import TorchBackend

__all__ = ["TorchBackend"]
