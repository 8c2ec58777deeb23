"""Makes the parameters and buffers of two functions into inputs that both of them get."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from opcheck.api.torch.arguments import FlatFunction, make_name
from opcheck.api.torch.binding import Slot, call_with_slots
from opcheck.api.torch.captures import CapturedTensor, Place
from opcheck.api.torch.matching import (
    OR_FREEZE,
    match_tensors,
    require_counterparts,
    require_same_ties,
)
from opcheck.api.torch.probing import Probe
from opcheck.api.torch.snapshots import SavedAttributes
from opcheck.api.torch.tensors import (
    can_be_operand,
    have_equal_values,
    is_plain,
    is_uniform,
    make_given,
    vary_uniform,
)
from opcheck.backends.torch.dynamo import force_eager
from opcheck.cases.given import Given
from opcheck.cases.space import Option, Params, Space
from opcheck.core.arrays import LARGE_ELEMENTS, Array, move_to
from opcheck.core.case import Arguments
from opcheck.core.dtypes import round_to
from opcheck.core.errors import UsageError
from opcheck.core.operand import Operand
from opcheck.core.wording import abbreviate

MAX_PARAMETERS = 1024
# Cases hold small frozen weights while the call has no more elements than this.
_MAX_WITH_FROZEN = 2**21
STATE_OPTION = "state_dict"
_LOAD = "Copy them over first: kernel.load_state_dict(reference.state_dict())"


@dataclass(frozen=True, eq=False)
class _Pair:
    """A tensor of the kernel and the reference's, and what the cases need of them."""

    kernel: CapturedTensor
    reference: CapturedTensor
    requires_grad: bool

    @property
    def is_used(self) -> bool:
        return any(c.is_read or c.is_written for c in (self.kernel, self.reference))

    @property
    def is_state(self) -> bool:
        # A kernel that writes a weight is found as one that writes an input is.
        return self.reference.is_written or (self.kernel.is_written and not self.requires_grad)

    @property
    def is_parameter(self) -> bool:
        return any(isinstance(c.tensor, nn.Parameter) for c in (self.kernel, self.reference))

    @property
    def is_saved(self) -> bool:
        return self.is_parameter or self.kernel.is_saved or self.reference.is_saved

    @property
    def is_varied(self) -> bool:
        """True if its values would hide faults, so that the cases get others."""
        is_weight = self.is_saved or self.requires_grad
        return self.is_count or (is_weight and is_uniform(self.kernel.tensor))

    @property
    def is_count(self) -> bool:
        """True for one number that the call updates, and that is still at its start."""
        x = self.kernel.tensor
        return self.is_state and x.numel() == 1 and x.dtype is not torch.bool and x.item() in (0, 1)

    @property
    def is_required(self) -> bool:
        """True if the cases must hold it, whatever its size."""
        # As an operand, a large weight is judged where it lies, and a write to it is found.
        x = self.kernel.tensor
        is_large = x.numel() > LARGE_ELEMENTS and self.is_saved and can_be_operand(x)
        return self.is_used and (self.requires_grad or self.is_state or self.is_varied or is_large)

    def have_equal_values(self) -> bool:
        """Compare weights in the kernel's dtype, which may be narrower, and tables exactly."""
        actual, wanted = self.kernel.tensor, self.reference.tensor
        may_round = (self.is_parameter or self.requires_grad or self.is_state) and is_plain(wanted)
        may_round &= actual.is_floating_point() and wanted.is_floating_point()
        return have_equal_values(actual, wanted.to(actual.dtype) if may_round else wanted)

    def make_values(self, seed: int) -> Tensor:
        x = self.kernel.tensor
        if not self.is_varied:
            return x.detach()
        return x.detach() + 2 if self.is_count else vary_uniform(x, seed)


class SharedState:
    """The tensors that both functions hold, by the names that they have in the cases.

    Raises UsageError where a gradient or a piece of state could not be judged.

    tensors: the values of each, on its device. They may be the user's own, and must not be written.
    hints: what may explain a failure.
    """

    def __init__(
        self,
        kernel: Probe,
        reference: Probe,
        inputs: Mapping[str, Tensor],
        gradients: bool,
        are_modules: bool,
    ) -> None:
        self._kernel, self._reference = kernel, reference
        self.hints: list[str] = []
        matches = match_tensors(kernel.captures, reference.captures, are_modules)
        require_counterparts(kernel, reference, matches, gradients)
        pairs = [
            _make_pair(*match, gradients)
            for match in matches.items()
            if not any(map(_is_judged_elsewhere, match))
        ]
        self._pairs: dict[str, _Pair] = {}
        self.tensors: dict[str, Tensor] = {}
        for seed, pair in enumerate(_keep_within_limit(self._keep_equal(pairs), inputs.values())):
            require_same_ties(pair.kernel, pair.reference, reference.captures)
            require_same_ties(pair.reference, pair.kernel, kernel.captures)
            name = make_name(pair.reference.name, [*inputs, *self._pairs], "module_")
            self._pairs[name], self.tensors[name] = pair, pair.make_values(seed)
        if varied := [name for name, pair in self._pairs.items() if pair.is_varied]:
            self.hints.append(
                f"{abbreviate(varied)}: all elements were equal, so both functions got "
                f"varied values, except in cases with {STATE_OPTION}=given."
            )

    @property
    def with_gradients(self) -> list[str]:
        return [name for name, pair in self._pairs.items() if pair.requires_grad]

    def make_given(self, device: torch.device) -> dict[str, Given]:
        return {
            name: replace(
                make_given(name, self.tensors[name], device),
                requires_grad=pair.requires_grad,
                updated=pair.is_state,
                is_captured=True,
            )
            for name, pair in self._pairs.items()
        }

    def add_given_values(self, space: Space) -> Space:
        """Return the space with cases on the user's own values of the tensors that are varied."""
        varied = {name: p.kernel.tensor for name, p in self._pairs.items() if p.is_varied}
        values = {name: x.detach().max().item() for name, x in varied.items()}

        def build(params: Params) -> Arguments | None:
            arguments = space.build(params)
            if arguments is None or getattr(params, STATE_OPTION) != "given":
                return arguments
            return arguments | {n: _fill(arguments[n], value) for n, value in values.items()}

        options = {**space.options, STATE_OPTION: Option("varied", apart=("given",))}
        return replace(space, build=build, options=options) if values else space

    def bind_kernel(self, function: FlatFunction) -> FlatFunction:
        slots = _find_input_slots(self._kernel)
        slots |= {name: Slot(p.kernel, is_state=p.is_state) for name, p in self._pairs.items()}
        return partial(call_with_slots, function, slots, {}, _find_resized(self._kernel))

    def bind_reference(self, function: FlatFunction) -> FlatFunction:
        """Bind the reference. Each call starts from the same attributes, so no cache affects it."""
        captures, slots = self._reference.captures, _find_input_slots(self._reference)
        for name, pair in self._pairs.items():
            dtype = pair.reference.tensor.dtype
            other_dtype = None if dtype == pair.kernel.tensor.dtype else dtype
            slots[name] = Slot(pair.reference, other_dtype, pair.is_state)
        taken = {slot.captured for slot in slots.values()}
        others = [c for c in captures.active if c not in taken and is_plain(c.tensor)]
        constants = {captured: _place_constant(captured.tensor) for captured in others}
        resized = _find_resized(self._reference)
        attributes = SavedAttributes(captures.modules.values())

        def call(**tensors: Tensor) -> list[Any]:
            attributes.restore()
            try:
                with force_eager():
                    return call_with_slots(function, slots, constants, resized, **tensors)
            finally:
                attributes.restore()

        return call

    def _keep_equal(self, pairs: list[_Pair]) -> list[_Pair]:
        """Return the pairs with equal values. Constants that differ stay with their functions."""
        equal = [pair for pair in pairs if pair.have_equal_values()]
        unequal = [pair for pair in pairs if pair.is_used and pair not in equal]
        judged = [p for p in unequal if p.requires_grad or (p.is_state and p.is_saved)]
        for pair in judged:
            shape, wanted = list(pair.kernel.tensor.shape), list(pair.reference.tensor.shape)
            if shape != wanted:
                raise UsageError(
                    f"{pair.reference.name} is {shape} in the kernel and {wanted} in the "
                    "reference. Pass it as an input, and rearrange it inside one of the functions"
                )
        names = abbreviate([pair.reference.name for pair in unequal])
        text = f"{names}: the two functions hold other values"
        if judged:
            raise UsageError(f"{text}. {_LOAD}")
        if unequal:
            self.hints.append(f"{text}. If that is not meant: {_LOAD.lower()}")
        return equal


def _make_pair(kernel: CapturedTensor, reference: CapturedTensor, gradients: bool) -> _Pair:
    requires_grad = gradients and (kernel.tensor.requires_grad or reference.tensor.requires_grad)
    pair = _Pair(kernel, reference, requires_grad)
    if requires_grad and pair.is_used and not kernel.tensor.requires_grad:
        raise UsageError(
            f"{reference.name} has requires_grad in the reference and not in the kernel, so its "
            "gradient cannot be compared. Set it in both or in neither"
        )
    return pair


def _is_judged_elsewhere(captured: CapturedTensor) -> bool:
    """True for an input, and for a tensor that changes shape: that is an output, or a cache."""
    return bool(captured.passed_as) or (captured.is_reassigned and not captured.is_written)


def _keep_within_limit(pairs: list[_Pair], inputs: Iterable[Tensor]) -> list[_Pair]:
    """Keep all that must be judged, and other weights while there is room for sizes to grow."""
    chosen = [pair for pair in pairs if pair.is_required]
    if len(chosen) > MAX_PARAMETERS:
        raise UsageError(
            f"the call holds {len(chosen):,} parameters and buffers, over the limit of "
            f"{MAX_PARAMETERS:,}. Compare the layers one by one. {OR_FREEZE}"
        )
    count = sum(x.numel() for x in (*inputs, *(pair.kernel.tensor for pair in chosen)))
    others = [p for p in pairs if p.is_saved and not p.is_required]
    others = [pair for pair in others if can_be_operand(pair.kernel.tensor)]
    for pair in sorted(others, key=lambda pair: pair.kernel.tensor.numel()):
        count += pair.kernel.tensor.numel()
        if count <= _MAX_WITH_FROZEN and len(chosen) < MAX_PARAMETERS:
            chosen.append(pair)
    return [pair for pair in pairs if pair in chosen]


def _place_constant(x: Tensor) -> Tensor:
    """Return a small tensor on the host, where small cases read it. A large one stays."""
    return x.detach() if x.numel() > LARGE_ELEMENTS else x.detach().cpu()


def _fill(operand: Operand, value: float) -> Operand:
    def make_values(*_: object) -> Array:
        return np.broadcast_to(
            move_to(operand.device, round_to(np.array(value), str(operand.dtype))), operand.shape
        )

    return replace(operand, prepare=make_values)


def _find_input_slots(probe: Probe) -> dict[str, Slot]:
    """Return the slots of tensors that the function holds, and that are passed to it too."""
    return {c.passed_as: Slot(c) for c in probe.captures.active if c.passed_as}


def _find_resized(probe: Probe) -> list[Place]:
    places = {c.name: c.places[0] for c in probe.captures.tensors if c.is_saved}
    return [(places | probe.captures.empty_buffers)[name] for name in sorted(probe.resized)]
