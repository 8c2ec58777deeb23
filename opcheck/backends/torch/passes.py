"""The backward pass of a call, in each mode."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opcheck.core.case import ACCUMULATE, MICRO_BATCHES, REPEAT, REPEATED_CALLS, SECOND, WRITE

Found = dict[str | int, Tensor | None]

_NOT_OFFERED = re.compile(
    "derivative for .* is not implemented|once_differentiable|not currently support double backward"
)


class _Start(torch.autograd.Function):
    """A number whose gradient for each output is that output's upstream gradient, as it is.

    Given those gradients directly, autograd imports SymPy, which costs each process seconds.
    With several outputs it lies on their device: handed over from the host's thread, they would
    race, and gradients would add up in another order each time.
    """

    @staticmethod
    def forward(ctx: Any, upstream: Sequence[Tensor], *outputs: Tensor) -> Tensor:
        ctx.upstream = upstream
        return torch.zeros((), device=outputs[0].device if outputs[1:] else "cpu")

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.upstream


def start_of(outputs: Sequence[Tensor], upstream: Sequence[Tensor]) -> Tensor:
    return _Start.apply(upstream, *outputs)  # type: ignore[no-untyped-call]


class Backward:
    """forward: calls the kernel again. upstream: by the position of its output."""

    def __init__(
        self,
        forward: Callable[[], list[Tensor]],
        outputs: list[Tensor],
        inputs: Mapping[str, Tensor],
        upstream: Mapping[int, Tensor],
        initial_gradients: Mapping[str, Tensor],
    ) -> None:
        self._forward, self.outputs, self._inputs = forward, outputs, inputs
        self._upstream, self._initial_gradients = upstream, initial_gradients
        self.second: Found = {}

    def run(self, mode: str) -> dict[str, Tensor | None]:
        if not any(self.outputs[index].requires_grad for index in self._upstream):
            return dict(self._initial_gradients) if mode == ACCUMULATE else {}
        if mode == SECOND:
            return self._twice()
        if mode in (ACCUMULATE, REPEAT):
            return self._accumulated() if mode == ACCUMULATE else self._repeated()
        if mode == MICRO_BATCHES:
            return self._added()
        if mode == WRITE:
            outputs, upstream = self._seeds()
            self._written(outputs, [-3 * gradient for gradient in upstream], retain_graph=True)
        return self._written(*self._seeds())

    def _seeds(self) -> tuple[list[Tensor], list[Tensor]]:
        live = [index for index in self._upstream if self.outputs[index].requires_grad]
        return [self.outputs[i].to_dense() for i in live], [self._upstream[i] for i in live]

    def _written(
        self, outputs: Sequence[Tensor], upstream: Sequence[Tensor], **options: Any
    ) -> dict[str, Tensor | None]:
        inputs = list(self._inputs.values())
        found = torch.autograd.grad(
            start_of(outputs, upstream), inputs, allow_unused=True, **options
        )
        return dict(zip(self._inputs, found, strict=True))

    def _accumulated(self) -> dict[str, Tensor | None]:
        for name, tensor in self._inputs.items():
            tensor.grad = self._initial_gradients[name]
        for _ in range(2):
            start_of(*self._seeds()).backward(retain_graph=True)
        return {name: tensor.grad for name, tensor in self._inputs.items()}

    def _repeated(self) -> dict[str, Tensor | None]:
        for _ in range(REPEATED_CALLS - 1):
            self._added()
            self.outputs = self._forward()
        return self._added()

    def _added(self) -> dict[str, Tensor | None]:
        """Gradients start empty, so autograd may keep the very tensor that the kernel returns."""
        outputs, upstream = self._seeds()
        # A kernel may well return a view of it, which the next call would then add into.
        start_of(outputs, [gradient.clone() for gradient in upstream]).backward()
        return {name: tensor.grad for name, tensor in self._inputs.items()}

    def _twice(self) -> dict[str, Tensor | None]:
        for gradient in self._upstream.values():
            gradient.requires_grad_()
        first = self._written(*self._seeds(), create_graph=True)
        given = {name: gradient for name, gradient in first.items() if gradient is not None}
        # Unless it is zero, a gradient depends on the upstream gradient.
        if any(not gradient.requires_grad and gradient.any() for gradient in given.values()):
            raise NotImplementedError("its gradients cannot be differentiated")
        live = [name for name, gradient in given.items() if gradient.requires_grad]
        try:
            # Unlike autograd.grad, this reaches the marks that once_differentiable leaves.
            if live:
                start_of(
                    [given[n] for n in live], [self._initial_gradients[n] for n in live]
                ).backward()
        except RuntimeError as error:
            if _NOT_OFFERED.search(str(error)):
                raise NotImplementedError(str(error)) from None
            raise
        self.second = {name: tensor.grad for name, tensor in self._inputs.items()}
        self.second |= {index: tensor.grad for index, tensor in self._upstream.items()}
        return first
