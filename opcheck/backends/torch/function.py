"""One function as a backend, for `opcheck.check`."""

from collections.abc import Callable, Sequence
from typing import Any

from opcheck.backends.torch.backend import TorchBackend
from opcheck.precision import Precision
from opcheck.spec import OpSpec
from opcheck.toggles import CUDNN, DETERMINISTIC, PRECISION, Toggle


class FunctionBackend(TorchBackend):
    """It runs under the caller's flags, but for the length of a call that has a setting."""

    name = "function"

    def __init__(
        self,
        op: str,
        kernel: Callable[..., Any],
        device: str,
        declared: Precision | None,
        deterministic: bool = True,
    ) -> None:
        self.ops, self.device, self._declared = {op: kernel}, device, declared
        self.nondeterministic = [] if deterministic else [op]

    def precision(self, op: OpSpec, dtype: str) -> Precision:
        return self._declared or super().precision(op, dtype)

    def common_toggles(self) -> Sequence[Toggle]:
        """None that would contradict the caller, or put PyTorch's fallback kernels on trial."""
        return [
            toggle
            for toggle in super().common_toggles()
            if not (toggle.fresh or toggle is CUDNN)
            and not (toggle is DETERMINISTIC and self.nondeterministic)
            and not (toggle.may_change == PRECISION and self._declared)
        ]
