"""One function as a backend, for `opcheck.check`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from opcheck.backends.base import Kernel
from opcheck.backends.binding import flatten, invoke
from opcheck.backends.handwritten import call_backward
from opcheck.backends.torch.backend import TorchBackend
from opcheck.backends.torch.kernels import KERNELS
from opcheck.backends.torch.shipped import TorchCuda
from opcheck.core.case import find_leaves, substitute
from opcheck.core.precision import Precision
from opcheck.core.spec import OpSpec
from opcheck.core.toggles import CUDNN, DETERMINISTIC, PRECISION, Toggle


class FunctionBackend(TorchBackend):
    """A backend of one kernel, which runs under the caller's flags unless a call sets toggles."""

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
        """Leave out toggles that contradict the caller, or only test PyTorch's fallback kernels."""
        return [
            toggle
            for toggle in super().common_toggles()
            if not (toggle.fresh or toggle is CUDNN)
            and not (toggle is DETERMINISTIC and not self._is_deterministic)
            and not (toggle.may_change == PRECISION and self._declared)
        ]


def with_backward(op: OpSpec, forward: Kernel, backward: Kernel) -> Kernel:
    """Join a forward pass and a hand-written backward pass into one differentiable kernel."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        arguments = op.signature.bind(*args, **kwargs).arguments
        tensors = dict(find_leaves(arguments, Tensor))
        floats = [
            n for n, x in tensors.items() if x.is_floating_point() and n not in op.rules.state
        ]
        detached = substitute(arguments, {name: x.detach() for name, x in tensors.items()})
        outputs = flatten(invoke(forward, op.signature, detached))

        def vjp(upstream: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
            found = call_backward(backward, op, detached, floats, outputs, upstream)
            return tuple(found.get(name) for name in tensors)

        return _HandwrittenBackward.apply(outputs, vjp, *tensors.values())  # type: ignore[no-untyped-call]

    return kernel


class _HandwrittenBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: list[Any], vjp: Kernel, *inputs: Tensor) -> tuple[Any, ...]:
        ctx.vjp = vjp
        return tuple(y.detach() if isinstance(y, Tensor) else y for y in outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.vjp(upstream)
