"""Validates the sizes that a call of `compare` names, and models its reference over them."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from opcheck.api.torch.arguments import FlatFunction
from opcheck.api.torch.compared import TorchReference
from opcheck.api.torch.factories import FactoryInputs
from opcheck.api.torch.parameters import STATE_OPTION
from opcheck.api.torch.smaller_versions import count_calls
from opcheck.cases.given import Given
from opcheck.cases.space import require_size_name
from opcheck.core.errors import UsageError

_MAX_STEP, _MAX_STEPS = 256, 12
# A loop of so few ATen calls a step is still run to the end of the ladder.
_FEW_CALLS_A_STEP, _MAX_CALLS = 4, 8000
_LOOP_ENDS = (129, 257, 513, 1025)
_USE_A_FACTORY = (
    "make the inputs for each size with a factory, as in "
    "compare(kernel, reference, opcheck.InputFactory(make, {name}={n}))"
)


def require_size_names(sizes: Mapping[str, int]) -> None:
    for name in sizes:
        require_size_name(name, also_taken=["scale", STATE_OPTION])


def validate_sizes(sizes: object, tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Return `sizes=`, in which each size is all axes of one length."""
    if not isinstance(sizes, Mapping):
        raise UsageError("sizes= takes lengths by name, such as {'rows': x.shape[0]}")
    require_size_names(sizes)
    lengths = sorted({n for x in tensors.values() for n in x.shape if n > 1})
    for name, n in sizes.items():
        if type(n) is not int or n not in lengths or list(sizes.values()).count(n) > 1:
            raise UsageError(
                f"the size {name} must be the length of some axes, and of no other size. "
                f"The inputs' lengths above 1: {', '.join(map(str, lengths)) or 'none'}. "
                "An opcheck.InputFactory can name equal axes apart"
            )
    return dict(sizes)


def model_reference(
    reference: FlatFunction,
    given: Mapping[str, Given],
    device: torch.device,
    sizes: Mapping[str, int],
    factory: FactoryInputs | None,
) -> TorchReference:
    """Model the reference. A size varies parameters' axes too, if it is taken no other way."""
    compared = TorchReference(reference, given, device, sizes, factory=factory)
    has_captured = any(x.is_captured for x in given.values())
    fixed: dict[str, str] = {}
    for name, n in sizes.items():
        # An axis of one would broadcast against any parameter.
        others = [other for other in (max(n // 2, 1 + has_captured), n + 1, 2 * n) if other != n]
        compared.last_refusal = ""
        if not factory:
            _require_valid_indices(compared, name, others)
            if has_captured and not _takes_any(compared, name, others):
                given = {k: replace(x, free_lengths=x.free_lengths | {n}) for k, x in given.items()}
                compared = TorchReference(reference, given, device, sizes)
        if not _takes_any(compared, name, others):
            fixed[name] = f"{name} but {n}" + f" ({compared.last_refusal})" * bool(
                compared.last_refusal
            )
    for name, words in fixed.items():
        if not factory:
            raise UsageError(
                f"the reference takes no {words}. Take that out of sizes=, or "
                + _USE_A_FACTORY.format(name=name, n=sizes[name])
            )
        # A factory needs each of its sizes named, also one that a module's weights fix.
        if len(fixed) == len(sizes):
            raise UsageError(f"no size can vary: the factory or the reference takes no {words}")
        compared.left_out[f"other {name}"] = f"the factory or the reference takes no {words}"
        del compared.sizes[name]
    compared.multiples = {name: _find_multiple(compared, name) for name in compared.sizes}
    return compared


def limit_looped_sizes(compared: TorchReference) -> dict[str, int]:
    """Return, for each size that the reference loops over, where its ladder ends.

    A recurrence of a few steps is cheap, but a whole ladder up to 4,097 steps takes many minutes.
    """
    calls, limits = count_calls(compared.first_run), {}
    for name, n in compared.sizes.items():
        longer = compared.try_sizes(compared.dtype, compared.sizes | {name: 2 * n})
        per_step = (count_calls(longer) - calls) / n if longer else 0
        if per_step > _FEW_CALLS_A_STEP:
            affordable = (most for most in _LOOP_ENDS if per_step * most <= _MAX_CALLS)
            limits[name] = max(affordable, default=_LOOP_ENDS[0])
    return limits


def _find_multiple(compared: TorchReference, name: str) -> int:
    """Return the least step by which the reference lets a size change, as 2 for pairs."""
    n = compared.sizes[name]
    steps = [step for step in range(1, min(n, _MAX_STEP) + 1) if n % step == 0]
    others = {step: n - step if n > 2 * step else n + step for step in steps[:_MAX_STEPS]}
    return next((step for step in others if _takes_any(compared, name, [others[step]])), 1)


def _takes_any(compared: TorchReference, name: str, lengths: list[int]) -> bool:
    return any(compared.accepts_sizes(**{name: n}) for n in lengths)


def _require_valid_indices(compared: TorchReference, name: str, lengths: list[int]) -> None:
    for other in lengths:
        arguments = compared.make_arguments(compared.dtype, {name: other})
        if broken := compared.index_rules.find_broken(arguments):
            raise UsageError(
                f"{broken}, and would be invalid with {name}={other}. Take {name} out of sizes=, "
                "or " + _USE_A_FACTORY.format(name=name, n=compared.sizes[name])
            )
