"""Implementations under test. `Backend` is the interface; `torch.TorchBackend` is the easy way."""

from opcheck.backends.base import Backend

__all__ = ["Backend"]
