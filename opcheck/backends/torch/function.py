"""One function as a backend, for `opcheck.check`."""

from collections.abc import Callable, Sequence
from typing import Any

from opcheck.backends.torch.backend import TorchBackend
from opcheck.backends.torch.kernels import KERNELS
from opcheck.backends.torch.shipped import TorchCuda
from opcheck.precision import Precision
from opcheck.spec import OpSpec
from opcheck.toggles import CUDNN, DETERMINISTIC, PRECISION, Toggle


class FunctionBackend(TorchBackend):
    """It runs under the caller's flags, but for the length of a call that has a setting."""

    name = "function"

    def __init__(
        self,
        op: str,
        kernel: Callable[..., Any] | None,
        device: str,
        declared: Precision | None,
        deterministic: bool = True,
    ) -> None:
        """With no kernel the op is a block, and its nodes run on PyTorch's own functions."""
        self.device, self._declared, self._is_deterministic = device, declared, deterministic
        self.ops = KERNELS if kernel is None else {op: kernel}
        self.nondeterministic = [] if deterministic else list(self.ops)
        if kernel is None and deterministic and device.startswith("cuda"):
            self.nondeterministic = [glob.partition("/")[0] for glob in TorchCuda.nondeterministic]

    def precision(self, op: OpSpec, dtype: str) -> Precision:
        return self._declared or super().precision(op, dtype)

    def common_toggles(self) -> Sequence[Toggle]:
        """None that would contradict the caller, or put PyTorch's fallback kernels on trial."""
        return [
            toggle
            for toggle in super().common_toggles()
            if not (toggle.fresh or toggle is CUDNN)
            and not (toggle is DETERMINISTIC and not self._is_deterministic)
            and not (toggle.may_change == PRECISION and self._declared)
        ]
