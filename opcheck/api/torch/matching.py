"""Finds the reference's counterpart of each parameter and buffer of the kernel."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from opcheck.api.torch.captures import CapturedTensor
from opcheck.api.torch.probing import Usage
from opcheck.api.torch.state import is_plain, is_uniform
from opcheck.core.errors import UsageError
from opcheck.core.wording import abbreviate

Key = Callable[[CapturedTensor], Iterable[Hashable]]

OR_FREEZE = "To go without a gradient, call requires_grad_(False) on it or pass gradients=False"
_PRIVATE = "Register a private cache with persistent=False"
# From the surest sign to the weakest, which is for a layer inside a wrapper.
_KEYS: tuple[Key, ...] = (
    lambda own: [id(own.tensor)],
    lambda own: own.paths,
    lambda own: own.names,
    lambda own: [name.rpartition(".")[2] for name in own.names],
)


def match_tensors(
    kernel: Usage, reference: Usage, are_modules: bool
) -> dict[CapturedTensor, CapturedTensor]:
    """Map each tensor of the kernel to its counterpart in the reference.

    are_modules: both are modules, so a tensor that neither uses here may matter in another case.
    """
    ours, theirs = kernel.captures.tensors, reference.captures.tensors
    # A closure may reach more than it uses, such as the other side's module.
    rounds = [(kernel.active, reference.active), (ours, reference.active), (kernel.active, theirs)]
    pairs: dict[CapturedTensor, CapturedTensor] = {}
    for left, right in rounds:
        for key in _KEYS:
            _match_by(key, left, right, pairs)
    if are_modules:
        _match_by(lambda own: own.names if own.is_saved else [], ours, theirs, pairs)
    return pairs


def find_input(own: CapturedTensor, inputs: Mapping[str, Tensor]) -> str | None:
    """Return the name under which a captured weight is passed as an input too, if it is."""
    is_weight = own.in_module or own.tensor.requires_grad
    return next((name for name, x in inputs.items() if x is own.tensor and is_weight), None)


def require_counterparts(
    kernel: Usage,
    reference: Usage,
    matches: Mapping[CapturedTensor, CapturedTensor],
    inputs: Mapping[str, Tensor],
    gradients: bool,
) -> None:
    """Refuse a gradient or a piece of state that only one of the functions has."""
    sides = {"kernel": kernel, "reference": reference}
    alike = [(a, b) for a, b in matches.items() if find_input(a, inputs) == find_input(b, inputs)]
    matched = {own for pair in alike for own in pair}
    unmatched = {
        side: [own for own in usage.active if not (own in matched or find_input(own, inputs))]
        for side, usage in sides.items()
    }

    def refuse(is_lacking: Callable[[str, CapturedTensor], bool], what: str, fix: str) -> None:
        names = {
            side: [own.name for own in unmatched[side] if is_lacking(side, own)] for side in sides
        }
        if parts := [f"only the {side} has {abbreviate(x, 8)}" for side, x in names.items() if x]:
            raise UsageError(
                f"{what} cannot be compared: {', and '.join(parts)}. Give both functions "
                f"tensors of the same names, tied alike, or pass them as inputs. {fix}"
            )

    def is_state(side: str, own: CapturedTensor) -> bool:
        if own not in sides[side].written or own.name.rpartition(".")[2].startswith("_"):
            return False
        return own.is_saved or (side == "reference" and not own.in_module)

    def is_renamed_weight(side: str, own: CapturedTensor) -> bool:
        others = unmatched["kernel" if side == "reference" else "reference"]
        return _is_uniform_weight(own) and any(
            _is_uniform_weight(x) and x.tensor.shape == own.tensor.shape for x in others
        )

    if gradients:
        refuse(lambda _, own: own.tensor.requires_grad, "some gradients", OR_FREEZE)
        _require_no_hidden_leaf(sides)
    refuse(is_state, "some of the state that the call changes", _PRIVATE)
    refuse(is_renamed_weight, "weights whose elements are all equal", "Or give them other values")
    if names := sorted(kernel.resized ^ reference.resized):
        raise UsageError(
            f"only one of the functions gives {abbreviate(names)} a new shape. {_PRIVATE}"
        )


def require_same_ties(
    kernel: Usage, reference: Usage, pairs: Mapping[CapturedTensor, CapturedTensor]
) -> None:
    for ours, theirs in pairs.items():
        for own, other, usage in ((ours, theirs, reference), (theirs, ours, kernel)):
            rivals = usage.active if len(set(own.names)) > 1 else []
            if any(x is not other and x.is_saved and x.name in own.names for x in rivals):
                raise UsageError(
                    f"{abbreviate(own.names)} are tied in only one of the functions. Tie "
                    "them in both"
                )


def have_equal_values(a: Tensor, b: Tensor) -> bool:
    if a is b or not (is_plain(a) and is_plain(b) and a.shape == b.shape):
        return a is b
    wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
    a, b = (x.detach().to("cpu", wide) for x in (a, b))
    return torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)


def _match_by(
    key: Key,
    ours: Sequence[CapturedTensor],
    theirs: Sequence[CapturedTensor],
    pairs: dict[CapturedTensor, CapturedTensor],
) -> None:
    """Add the pairs that share a key. Where several do, their values must tell them apart."""
    groups = defaultdict[Hashable, tuple[list[CapturedTensor], list[CapturedTensor]]](
        lambda: ([], [])
    )
    for side, (tensors, taken) in enumerate([(ours, set(pairs)), (theirs, set(pairs.values()))]):
        for own in (own for own in tensors if own not in taken):
            for word in dict.fromkeys(key(own)):
                groups[word][side].append(own)
    for left, right in groups.values():
        found = [(a, b) for a in left for b in right]
        if len(found) > 1:
            found = [(a, b) for a, b in found if have_equal_values(a.tensor, b.tensor)]
        for a, b in found:
            is_unique = sum(a is c or b is d for c, d in found) == 1
            if is_unique and a not in pairs and b not in pairs.values():
                pairs[a] = b


def _is_uniform_weight(own: CapturedTensor) -> bool:
    return isinstance(own.tensor, nn.Parameter) and is_uniform(own.tensor)


def _require_no_hidden_leaf(sides: Mapping[str, Usage]) -> None:
    for side, usage in sides.items():
        if shapes := sorted(str(list(x.shape)) for x in usage.leaves):
            raise UsageError(
                f"the {side} uses a tensor with requires_grad, of shape {abbreviate(shapes)}, that "
                f"opcheck cannot reach. Pass it as an input. {OR_FREEZE}"
            )
