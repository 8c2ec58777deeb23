"""Makes the parameters and buffers of two functions into inputs that both of them get."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from opcheck.api.torch.arguments import make_name
from opcheck.api.torch.binding import Binding, Slot
from opcheck.api.torch.captures import CapturedTensor, Place
from opcheck.api.torch.gradients import Function
from opcheck.api.torch.matching import (
    OR_FREEZE,
    find_input,
    have_equal_values,
    match_tensors,
    require_counterparts,
    require_same_ties,
)
from opcheck.api.torch.probing import Usage
from opcheck.api.torch.state import SavedAttributes, is_plain, is_uniform, vary_uniform
from opcheck.api.torch.tensors import can_be_operand, given_of
from opcheck.backends.torch.dynamo import force_eager
from opcheck.cases.given import Given
from opcheck.cases.space import MAX_ELEMENTS, Option, Params, Space
from opcheck.core.case import Arguments
from opcheck.core.errors import UsageError
from opcheck.core.operand import Operand
from opcheck.core.wording import abbreviate

MAX_PARAMETERS = 1024
OPTION = "state_dict"
_LOAD = "Copy them over first: kernel.load_state_dict(reference.state_dict())"


@dataclass(frozen=True)
class _Pair:
    """A tensor of the kernel and the reference's, and what the cases need of them."""

    kernel: CapturedTensor
    reference: CapturedTensor
    is_used: bool
    requires_grad: bool
    is_state: bool

    @property
    def is_parameter(self) -> bool:
        return any(isinstance(own.tensor, nn.Parameter) for own in (self.kernel, self.reference))

    @property
    def is_saved(self) -> bool:
        return self.is_parameter or self.kernel.is_saved or self.reference.is_saved

    @property
    def is_varied(self) -> bool:
        return self.is_count or (
            (self.is_saved or self.requires_grad) and is_uniform(self.kernel.tensor)
        )

    @property
    def is_count(self) -> bool:
        """True for one number that the call updates, and that is still at its start."""
        x = self.kernel.tensor
        return self.is_state and x.numel() == 1 and x.dtype is not torch.bool and x.item() in (0, 1)

    @property
    def is_required(self) -> bool:
        return self.is_used and (self.requires_grad or self.is_state or self.is_varied)

    def have_equal_values(self) -> bool:
        """A reference may hold its weights in a wider type. Its tables must agree exactly."""
        ours, theirs = self.kernel.tensor, self.reference.tensor
        may_round = (self.is_parameter or self.requires_grad or self.is_state) and is_plain(theirs)
        may_round &= ours.is_floating_point() and theirs.is_floating_point()
        return have_equal_values(ours, theirs.to(ours.dtype) if may_round else theirs)


class SharedState:
    """The tensors that both functions hold, by the names that they have in the cases.

    Raises UsageError where a gradient or a piece of state could not be judged.

    hints: what may explain a failure.
    """

    def __init__(
        self,
        kernel: Usage,
        reference: Usage,
        inputs: Mapping[str, Tensor],
        gradients: bool,
        are_modules: bool,
    ) -> None:
        self._kernel, self._reference, self._inputs = kernel, reference, inputs
        self._gradients = gradients
        self.hints: list[str] = []
        matches = match_tensors(kernel, reference, are_modules)
        require_counterparts(kernel, reference, matches, inputs, gradients)
        pairs = [self._make_pair(a, b) for a, b in matches.items() if not self._is_left_out(a, b)]
        self._pairs: dict[str, _Pair] = {}
        for pair in self._keep_within_limit(self._keep_equal(pairs)):
            self._pairs[make_name(pair.reference.name, [*inputs, *self._pairs], "module_")] = pair
        self.tensors = {
            name: self._copy_values(i, p) for i, (name, p) in enumerate(self._pairs.items())
        }
        if varied := [name for name, pair in self._pairs.items() if pair.is_varied]:
            self.hints.append(
                f"{abbreviate(varied)}: all elements were equal, so both functions got "
                f"varied values, except in cases with {OPTION}=given."
            )

    @property
    def with_gradients(self) -> list[str]:
        return [name for name, pair in self._pairs.items() if pair.requires_grad]

    def clear(self) -> None:
        """Let go of the copies, which may be on a GPU."""
        self.tensors.clear()

    def make_given(self, device: torch.device) -> dict[str, Given]:
        return {
            name: replace(
                given_of(name, self.tensors[name], device),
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
            if arguments is None or getattr(params, OPTION) != "given":
                return arguments
            return arguments | {n: _fill(arguments[n], value) for n, value in values.items()}

        options = {**space.options, OPTION: Option("varied", apart=("given",))}
        return replace(space, build=build, options=options) if values else space

    def bind_kernel(self, function: Function) -> Function:
        slots = self._find_inputs(self._kernel)
        for name, p in self._pairs.items():
            is_reassigned = p.is_state and p.kernel in self._kernel.reassigned
            slots[name] = Slot(p.kernel, None, is_reassigned, p.is_state)
        return Binding(function, slots, resized=_find_resized(self._kernel))

    def bind_reference(self, function: Function) -> Function:
        """Bind the reference. Each call starts from the same attributes, so no cache affects it."""
        usage, slots = self._reference, self._find_inputs(self._reference)
        for name, p in self._pairs.items():
            dtype = p.reference.tensor.dtype
            is_reassigned = p.is_state and p.reference in usage.reassigned
            other = None if dtype == p.kernel.tensor.dtype else dtype
            slots[name] = Slot(p.reference, other, is_reassigned, p.is_state)
        taken = {slot.captured for slot in slots.values()}
        others = [own for own in usage.active if own not in taken and is_plain(own.tensor)]
        constants = {own: own.tensor.detach().cpu() for own in others}
        binding = Binding(function, slots, constants, _find_resized(usage))
        attributes = SavedAttributes(usage.captures.modules.values())

        def call(**tensors: Tensor) -> list[Any]:
            attributes.restore()
            try:
                with force_eager():
                    return binding(**tensors)
            finally:
                attributes.restore()

        return call

    def _make_pair(self, ours: CapturedTensor, theirs: CapturedTensor) -> _Pair:
        is_used = any(
            own in usage.read or own in usage.written
            for own, usage in ((ours, self._kernel), (theirs, self._reference))
        )
        requires_grad = self._gradients and (
            ours.tensor.requires_grad or theirs.tensor.requires_grad
        )
        # A kernel that writes a weight is found as one that writes an input is.
        is_state = theirs in self._reference.written or (
            ours in self._kernel.written and not requires_grad
        )
        if requires_grad and is_used and not ours.tensor.requires_grad:
            raise UsageError(
                f"{theirs.name} has requires_grad in the reference and not in the kernel, so its "
                "gradient cannot be compared. Set it in both or in neither"
            )
        return _Pair(ours, theirs, is_used, requires_grad, is_state)

    def _is_left_out(self, ours: CapturedTensor, theirs: CapturedTensor) -> bool:
        """True if the two are judged as an input or an output, or are caches that change shape."""
        return any(
            find_input(own, self._inputs) or own in usage.reassigned - usage.written
            for own, usage in ((ours, self._kernel), (theirs, self._reference))
        )

    def _find_inputs(self, usage: Usage) -> dict[str, Slot]:
        """Return the slots of tensors that the function holds, and that are passed to it too."""
        return {name: Slot(own) for own in usage.active if (name := find_input(own, self._inputs))}

    def _keep_equal(self, pairs: Iterable[_Pair]) -> list[_Pair]:
        """Return the pairs with equal values. Constants that differ stay with their functions."""
        equal, unequal = list[_Pair](), list[_Pair]()
        for pair in pairs:
            (equal if pair.have_equal_values() else unequal).append(pair)
        unequal = [pair for pair in unequal if pair.is_used]
        for pair in (p for p in unequal if p.requires_grad or (p.is_state and p.is_saved)):
            ours, theirs = list(pair.kernel.tensor.shape), list(pair.reference.tensor.shape)
            if ours != theirs:
                raise UsageError(
                    f"{pair.reference.name} is {ours} in the kernel and {theirs} in the reference. "
                    "Pass it as an input, and rearrange it inside one of the functions"
                )
        text = (
            f"{abbreviate([p.reference.name for p in unequal])}: the two functions hold other "
            "values"
        )
        if any(p.requires_grad or (p.is_state and p.is_saved) for p in unequal):
            raise UsageError(f"{text}. {_LOAD}")
        self.hints += [f"{text}. If that is not meant: {_LOAD.lower()}"] if unequal else []
        return equal

    def _keep_within_limit(self, pairs: list[_Pair]) -> list[_Pair]:
        """Keep all that must be judged, and other weights while there is room for sizes to grow."""
        chosen = [pair for pair in pairs if pair.is_required]
        count = sum(x.numel() for x in (*self._inputs.values(), *(p.kernel.tensor for p in chosen)))
        if count > MAX_ELEMENTS or len(chosen) > MAX_PARAMETERS:
            largest = max(chosen, key=lambda pair: pair.kernel.tensor.numel()).reference.name
            raise UsageError(
                f"with {len(chosen):,} parameters and buffers the call holds {count:,} elements. "
                f"The limits are {MAX_PARAMETERS:,} and {MAX_ELEMENTS:,}. Build the modules "
                f"smaller, or pass fewer rows. The largest is {largest}. {OR_FREEZE}"
            )
        others = [p for p in pairs if p.is_saved and not p.is_required]
        others = [pair for pair in others if can_be_operand(pair.kernel.tensor)]
        for pair in sorted(others, key=lambda pair: pair.kernel.tensor.numel()):
            count += pair.kernel.tensor.numel()
            chosen += [pair] if count <= MAX_ELEMENTS // 2 and len(chosen) < MAX_PARAMETERS else []
        kept = {pair.kernel for pair in chosen}
        require_same_ties(self._kernel, self._reference, {p.kernel: p.reference for p in chosen})
        return [pair for pair in pairs if pair.kernel in kept]

    def _copy_values(self, number: int, pair: _Pair) -> Tensor:
        x = pair.kernel.tensor
        if not pair.is_varied:
            return x.detach().clone()
        return x.detach() + 2 if pair.is_count else vary_uniform(x, number)


def _fill(operand: Operand, value: float) -> Operand:
    return replace(operand, prepare=lambda *_: np.full(operand.shape, value, np.float64))


def _find_resized(usage: Usage) -> list[Place]:
    places = {own.name: own.places[0] for own in usage.captures.tensors if own.is_saved}
    return [(places | usage.captures.empty_buffers)[name] for name in sorted(usage.resized)]
