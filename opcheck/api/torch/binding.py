"""Calls a function with a case's tensors in place of the parameters and buffers that it holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opcheck.api.torch.arguments import FlatFunction
from opcheck.api.torch.captures import CapturedTensor, Place, installed
from opcheck.api.torch.tensors import imitate, shares_memory
from opcheck.backends.base import MalformedResult


@dataclass(frozen=True)
class Slot:
    """The parameter or buffer that one of a case's tensors stands in for.

    dtype: the dtype in which this function holds it, if that differs from the case's.
    is_state: its value after the call is judged.
    """

    captured: CapturedTensor
    dtype: torch.dtype | None = None
    is_state: bool = False

    def prepare(self, x: Tensor) -> Tensor:
        original = self.captured.tensor
        # A function that puts a new tensor in its place may keep the old one.
        if self.dtype or (self.is_state and self.captured.is_reassigned):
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


def call_with_slots(
    function: FlatFunction,
    slots: Mapping[str, Slot],
    constants: Mapping[CapturedTensor, Tensor],
    resized: Sequence[Place],
    /,
    **tensors: Tensor,
) -> list[Any]:
    """Call the function while those of the tensors that `slots` names are installed.

    constants: stand-ins for the captured tensors that no case varies.
    resized: buffers whose shape the call changes. They are returned after the outputs.
    """
    values = {slot.captured: slot.prepare(tensors[name]) for name, slot in slots.items()}
    values |= {captured: imitate(x.detach(), captured.tensor) for captured, x in constants.items()}
    before = [place.get() for place in resized]
    try:
        with installed(values):
            outputs = function(**tensors)
            for name, slot in slots.items():
                slot.write_back(tensors[name], slot.captured.find_successor(values[slot.captured]))
            after = [place.get() for place in resized]
    finally:
        for place, x in zip(resized, before, strict=True):
            place.set(x)
    for y in outputs if values else ():
        if isinstance(y, Tensor) and y.grad_fn:
            y.register_hook(partial(_install_for_backward, values))
    return [*outputs, *(x.detach() for x in after if x is not None)]


def _install_for_backward(values: Mapping[CapturedTensor, Tensor], _: Tensor) -> None:
    """Install the values until the backward pass ends. Checkpointing reads the module again."""
    engine = torch.autograd.Variable._execution_engine
    for captured, x in values.items():
        captured.install(x)
        engine.queue_callback(partial(captured.install, captured.tensor))
