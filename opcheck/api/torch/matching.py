"""Finds the reference's counterpart of each parameter and buffer of the kernel."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import product

from torch import nn

from opcheck.api.torch.captures import CapturedTensor, Captures
from opcheck.api.torch.probing import Probe
from opcheck.api.torch.tensors import have_equal_values, is_uniform
from opcheck.core.errors import UsageError
from opcheck.core.wording import abbreviate

Tensors = Sequence[CapturedTensor]
# Maps tensors of the kernel to their counterparts in the reference.
Matches = dict[CapturedTensor, CapturedTensor]
Key = Callable[[CapturedTensor], Iterable[Hashable]]

OR_FREEZE = "To go without a gradient, call requires_grad_(False) on it or pass gradients=False"
_PRIVATE = "Register a private cache with persistent=False"
# From the surest sign to the weakest, which is for a layer inside a wrapper.
_KEYS: tuple[Key, ...] = (
    lambda captured: [id(captured.tensor)],
    lambda captured: captured.paths,
    lambda captured: captured.names,
    lambda captured: [name.rpartition(".")[2] for name in captured.names],
)


def match_tensors(kernel: Captures, reference: Captures, are_modules: bool) -> Matches:
    """Match the tensors by identity and by name, first those that both functions use.

    are_modules: both are modules, so a tensor that neither uses here may matter in another case.
    """
    # A closure may reach more than it uses, such as the other side's module.
    rounds = [
        (kernel.active, reference.active),
        (kernel.tensors, reference.active),
        (kernel.active, reference.tensors),
    ]
    matches: Matches = {}
    for (in_kernel, in_reference), key in product(rounds, _KEYS):
        _match_by(key, in_kernel, in_reference, matches)
    if are_modules:
        in_kernel = [captured for captured in kernel.tensors if captured.is_saved]
        in_reference = [captured for captured in reference.tensors if captured.is_saved]
        _match_by(lambda captured: captured.names, in_kernel, in_reference, matches)
    return matches


def require_counterparts(
    kernel: Probe, reference: Probe, matches: Matches, gradients: bool
) -> None:
    """Refuse a gradient or a piece of state that only one of the functions has."""
    matched = {c for a, b in matches.items() if a.passed_as == b.passed_as for c in (a, b)}
    in_kernel = [c for c in kernel.captures.active if not (c in matched or c.passed_as)]
    in_reference = [c for c in reference.captures.active if not (c in matched or c.passed_as)]

    def refuse(subject: str, is_at_fault: Callable[[CapturedTensor], bool], fix: str) -> None:
        parts = [
            f"only the {side} has {abbreviate(names, 8)}"
            for side, unmatched in (("kernel", in_kernel), ("reference", in_reference))
            if (names := [captured.name for captured in unmatched if is_at_fault(captured)])
        ]
        if parts:
            raise UsageError(
                f"{subject} cannot be compared: {', and '.join(parts)}. Give both functions "
                f"tensors of the same names, tied alike, or pass them as inputs. {fix}"
            )

    def is_state(captured: CapturedTensor) -> bool:
        if not captured.is_written or captured.name.rpartition(".")[2].startswith("_"):
            return False
        return captured.is_saved or (captured in in_reference and not captured.in_module)

    def is_renamed_weight(captured: CapturedTensor) -> bool:
        others = in_kernel if captured in in_reference else in_reference
        shapes = (other.tensor.shape for other in others if _is_uniform_weight(other))
        return _is_uniform_weight(captured) and captured.tensor.shape in shapes

    if gradients:
        refuse("some gradients", lambda captured: captured.tensor.requires_grad, OR_FREEZE)
        _require_no_hidden_leaf("kernel", kernel)
        _require_no_hidden_leaf("reference", reference)
    refuse("some of the state that the call changes", is_state, _PRIVATE)
    refuse("weights whose elements are all equal", is_renamed_weight, "Or give them other values")
    if names := sorted(kernel.resized ^ reference.resized):
        raise UsageError(
            f"only one of the functions gives {abbreviate(names)} a new shape. {_PRIVATE}"
        )


def require_same_ties(tied: CapturedTensor, counterpart: CapturedTensor, other: Captures) -> None:
    """Refuse a tensor with several names, if the other function has separate ones under those."""
    rivals = other.active if len(set(tied.names)) > 1 else []
    if any(c is not counterpart and c.is_saved and c.name in tied.names for c in rivals):
        raise UsageError(
            f"{abbreviate(tied.names)} are tied in only one of the functions. Tie them in both"
        )


def _match_by(key: Key, in_kernel: Tensors, in_reference: Tensors, matches: Matches) -> None:
    """Add the pairs that share a key. Where several do, their values must tell them apart."""
    taken = {*matches, *matches.values()}
    kernel_groups = _group_by(key, [captured for captured in in_kernel if captured not in taken])
    reference_groups = _group_by(key, [c for c in in_reference if c not in taken])
    for word, group in kernel_groups.items():
        found = list(product(group, reference_groups[word]))
        if len(found) > 1:
            found = [(a, b) for a, b in found if have_equal_values(a.tensor, b.tensor)]
        for a, b in found:
            is_unique = sum(a is c or b is d for c, d in found) == 1
            if is_unique and a not in matches and b not in matches.values():
                matches[a] = b


def _group_by(key: Key, tensors: Tensors) -> defaultdict[Hashable, list[CapturedTensor]]:
    groups = defaultdict(list)
    for captured in tensors:
        for word in dict.fromkeys(key(captured)):
            groups[word].append(captured)
    return groups


def _is_uniform_weight(captured: CapturedTensor) -> bool:
    return isinstance(captured.tensor, nn.Parameter) and is_uniform(captured.tensor)


def _require_no_hidden_leaf(side: str, probe: Probe) -> None:
    if shapes := sorted(str(list(x.shape)) for x in probe.hidden_leaves):
        raise UsageError(
            f"the {side} uses a tensor with requires_grad, of shape {abbreviate(shapes)}, that "
            f"opcheck cannot reach. Pass it as an input. {OR_FREEZE}"
        )
