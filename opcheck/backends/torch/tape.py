"""Gradients through PyTorch's autograd."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from opcheck.backends.adapter import Gradients, SecondDerivatives, Tangents, Tape, Upstream
from opcheck.backends.base import MalformedResult
from opcheck.core.case import INPLACE

_NO_SECOND_DERIVATIVE = re.compile(
    "derivative for .* is not implemented|once_differentiable|not currently support double backward"
)
_NO_FORWARD_MODE = re.compile("forward[- ](mode )?AD|forward-mode", re.IGNORECASE)
# The in-place form has overwritten what its own backward pass needs.
_NO_INPLACE_GRADIENT = re.compile("modified by an inplace operation|In-place .* is not supported")


class _Root(torch.autograd.Function):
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


def make_root(outputs: Sequence[Tensor], upstream: Sequence[Tensor]) -> Tensor:
    """Return the scalar from which a backward pass with these upstream gradients starts."""
    return _Root.apply(upstream, *outputs)  # type: ignore[no-untyped-call]


class _Writable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def make_writable(x: Tensor) -> Tensor:
    """Return the same memory as a result of `x`, since autograd forbids writes to a leaf."""
    is_leaf = x.requires_grad and x.is_leaf and x.layout is torch.strided
    return _Writable.apply(x) if is_leaf else x  # type: ignore[no-untyped-call]


class TorchTape(Tape):
    """Accumulation is autograd's own, into each input's `.grad`."""

    _outputs: list[Tensor]
    # Of each tensor that a form writes, its node in the graph before the call.
    _histories: list[object]

    def forward(self) -> list[Tensor]:
        return self._call(self._make_operands())

    def jvp(self, directions: Gradients) -> tuple[list[Tensor], Tangents]:
        """The inputs require gradients too, or a custom op would drop tangents and not raise."""
        operands = self._make_operands()
        with forward_ad.dual_level(), _decline(_NO_FORWARD_MODE):
            # The first dual tensor loads TorchScript, whose warning the caller may make an error.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                duals = {n: forward_ad.make_dual(operands[n], t) for n, t in directions.items()}
            pairs = list(map(forward_ad.unpack_dual, self._call(operands | duals)))
        tangents = {i: pair.tangent for i, pair in enumerate(pairs) if pair.tangent is not None}
        return [pair.primal for pair in pairs], tangents

    def _make_operands(self) -> dict[str, Tensor]:
        return self.tensors | {
            name: make_writable(x)
            for name, x in self.inputs.items()
            if self.call.contract.may_overwrite(name) or name in self.call.into
            if not self.uploads[name].buffer.is_captured
        }

    def _call(self, operands: dict[str, Tensor]) -> list[Tensor]:
        # A caller's autocast keeps its cast of each leaf, whose data may have changed since.
        torch.clear_autocast_cache()
        self._histories = [operands[name].grad_fn for name in self.call.into]
        outputs, device = self.call_kernel(operands), self.adapter.device
        for output in outputs:
            if not isinstance(output, Tensor):
                raise MalformedResult(f"returned {type(output).__name__}, wanted a tensor")
            if output.device.type != device.type:
                raise MalformedResult(f"returned a tensor on {output.device}, not {device}")
        self._outputs = outputs
        return outputs

    def vjp(self, upstream: Upstream, keep_graph: bool = False) -> Gradients:
        take = partial(self._take_gradients, self._match_outputs(upstream), retain_graph=keep_graph)
        if self.call.form != INPLACE:
            return take()
        if self._outputs[0].grad_fn is self._histories[0]:
            raise NotImplementedError("autograd does not see the write in place")
        with _decline(_NO_INPLACE_GRADIENT):
            return take()

    def accumulate(self, upstream: Upstream, totals: Gradients, keep_graph: bool) -> Gradients:
        for name, total in totals.items():
            if self.inputs[name].grad is not total:
                self.inputs[name].grad = _lay_out_as_gradient(total, self.inputs[name])
        upstream = self._match_outputs(upstream)
        if not keep_graph:
            # Autograd may keep the very tensor that the kernel returns as `.grad`. That may be a
            # view of the upstream gradient, which the next call would then add into.
            upstream = {index: gradient.clone() for index, gradient in upstream.items()}
        if (root := self._make_root(upstream)) is not None:
            root.backward(retain_graph=keep_graph)
        return _read_gradients(self.inputs)

    def differentiate_twice(
        self, upstream: Upstream, directions: Gradients
    ) -> tuple[Gradients, SecondDerivatives]:
        upstream = {i: g.requires_grad_() for i, g in self._match_outputs(upstream).items()}
        first = self._take_gradients(upstream, create_graph=True)
        # Unless it is zero, a gradient depends on the upstream gradient.
        if any(not gradient.requires_grad and gradient.any() for gradient in first.values()):
            raise NotImplementedError("its gradients cannot be differentiated")
        live = [name for name, gradient in first.items() if gradient.requires_grad]
        with _decline(_NO_SECOND_DERIVATIVE):
            # Unlike autograd.grad, this reaches the marks that once_differentiable leaves.
            if live:
                make_root([first[n] for n in live], [directions[n] for n in live]).backward()
        return first, _read_gradients({**self.inputs, **upstream})

    def find_frozen_gradients(self) -> Gradients:
        # One that the kernel has written in place may have become part of the graph.
        frozen = {n: x for n, x in self.tensors.items() if n not in self.inputs and x.is_leaf}
        return _read_gradients(frozen)

    def _match_outputs(self, upstream: Upstream) -> Upstream:
        """Cast to each output's dtype and device. A wrong dtype is reported by itself."""
        return {
            i: g.to(self._outputs[i].device, self._outputs[i].dtype) for i, g in upstream.items()
        }

    def _make_root(self, upstream: Upstream) -> Tensor | None:
        """Return None if no output has a history."""
        live = [index for index in upstream if self._outputs[index].requires_grad]
        outputs = [self._outputs[index].to_dense() for index in live]
        return make_root(outputs, [upstream[index] for index in live]) if live else None

    def _take_gradients(self, upstream: Upstream, **options: Any) -> Gradients:
        if (root := self._make_root(upstream)) is None:
            return {}
        found = torch.autograd.grad(root, list(self.inputs.values()), allow_unused=True, **options)
        return {name: g for name, g in zip(self.inputs, found, strict=True) if g is not None}


@contextmanager
def _decline(refusal: re.Pattern[str]) -> Iterator[None]:
    """Turn the error with which autograd refuses a derivative into NotImplementedError."""
    try:
        yield
    except RuntimeError as error:
        if refusal.search(str(error)):
            raise NotImplementedError(str(error)) from None
        raise


def _lay_out_as_gradient(total: Tensor, x: Tensor) -> Tensor:
    """Give a contiguous gradient the strides of `x` if those leave no gaps, as autograd does."""
    if x.is_contiguous():
        return total
    like = torch.empty_like(x)
    return like.copy_(total) if like.stride() == x.stride() else total


def _read_gradients(tensors: dict[Any, Tensor]) -> dict[Any, Tensor]:
    return {key: x.grad for key, x in tensors.items() if x.grad is not None}
