"""Calls a function with a case's tensors in place of the parameters and buffers that it holds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opcheck.api.torch.captures import CapturedTensor, Place
from opcheck.api.torch.state import imitate, shares_memory
from opcheck.backends.base import MalformedResult

Values = Mapping[CapturedTensor, Tensor]


@dataclass(frozen=True)
class Slot:
    """The parameter or buffer that one of a case's tensors stands in for.

    dtype: the dtype in which this function holds it, if that differs from the case's.
    is_reassigned: the function puts a new tensor in its place, and may keep the old one.
    is_state: its value after the call is judged.
    """

    captured: CapturedTensor
    dtype: torch.dtype | None = None
    is_reassigned: bool = False
    is_state: bool = False

    def prepare(self, x: Tensor) -> Tensor:
        original = self.captured.tensor
        if self.dtype or self.is_reassigned:
            x = x.to(self.dtype or x.dtype, copy=True)
        elif not x.requires_grad:
            # With an alias, an assignment to `.data` leaves the case's tensor where it is.
            x = x.detach()
        if x.requires_grad and (hooks := original._backward_hooks):
            x = x.view_as(x)  # the case's tensor serves many calls, and must not collect hooks
            for hook in hooks.values():
                x.register_hook(hook)
        return imitate(x, original)

    def write_back(self, x: Tensor, now: object) -> None:
        """Copy into the case's tensor whatever has taken its place."""
        if x.requires_grad or (self.dtype and not self.is_state):
            return
        if not (isinstance(now, Tensor) and now.shape == x.shape):
            raise MalformedResult(
                f"changed the shape of {self.captured.name}, which was {list(x.shape)}"
            )
        if not shares_memory(now, x):
            x.copy_(now.detach())


@dataclass
class Binding:
    """A function of tensors by name, which installs those of `slots` for the time of the call.

    constants: stand-ins for the captured tensors that no case varies.
    resized: buffers whose shape the call changes. They are returned after the outputs.
    """

    function: Callable[..., list[Any]]
    slots: Mapping[str, Slot] = field(default_factory=dict)
    constants: Values = field(default_factory=dict)
    resized: Sequence[Place] = ()

    def __call__(self, /, **tensors: Tensor) -> list[Any]:
        values = {slot.captured: slot.prepare(tensors[name]) for name, slot in self.slots.items()}
        values |= {own: imitate(x.detach(), own.tensor) for own, x in self.constants.items()}
        before = [place.get() for place in self.resized]
        _install(values)
        try:
            outputs = self.function(**tensors)
            for name, slot in self.slots.items():
                slot.write_back(tensors[name], slot.captured.find_successor(values[slot.captured]))
            after = [place.get() for place in self.resized]
        finally:
            _uninstall(values)
            for place, x in zip(self.resized, before, strict=True):
                place.set(x)
        for y in outputs if values else ():
            if isinstance(y, Tensor) and y.grad_fn:
                y.register_hook(partial(_install_for_backward, values))
        return [*outputs, *(x.detach() for x in after if x is not None)]


def _install(values: Values) -> None:
    for captured, x in values.items():
        captured.install(x)


def _uninstall(values: Values) -> None:
    for captured in values:
        captured.install(captured.tensor)


def _install_for_backward(values: Values, _: Tensor) -> None:
    """Install the values until the backward pass ends. Checkpointing reads the module again."""
    _install(values)
    torch.autograd.Variable._execution_engine.queue_callback(partial(_uninstall, values))
