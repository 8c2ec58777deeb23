"""One function as a backend, for `opcheck.check`."""

from collections.abc import Callable
from typing import Any

from opcheck.backends.torch.backend import TorchBackend
from opcheck.precision import Precision
from opcheck.spec import OpSpec


class FunctionBackend(TorchBackend):
    """It reads the caller's precision flags and never sets them."""

    name = "function"

    def __init__(
        self, op: str, kernel: Callable[..., Any], device: str, declared: Precision | None
    ) -> None:
        self.ops, self.device, self._declared = {op: kernel}, device, declared

    def precision(self, op: OpSpec, dtype: str) -> Precision:
        return self._declared or super().precision(op, dtype)
