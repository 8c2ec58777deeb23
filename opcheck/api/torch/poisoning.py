"""Hard inputs with NaN in the elements that the answer does not depend on."""

from functools import partial

import torch
from torch import Tensor

from opcheck.api.torch.changes import (
    GivenCall,
    Technique,
    Techniques,
    apply_changes,
    attempt,
    have_same_values,
    is_same,
)
from opcheck.api.torch.compared import Tried
from opcheck.api.torch.hard_values import (
    FLOAT8,
)
from opcheck.api.torch.indices import read_values
from opcheck.api.torch.unused import guess_unused
from opcheck.core.case import Arguments, find_leaves
from opcheck.core.operand import Operand

_LARGE, _LARGE_FLOAT8 = 2.0**10, 2.0**8


class Poisoner:
    def __init__(self, call: GivenCall) -> None:
        self._call = call
        self._latest_guess: tuple[object, dict[str, Tensor]] = None, {}

    def list_techniques(self) -> Techniques:
        for name in self._call.floats:
            words = f"{name} holds NaN wherever the answer does not depend on it"
            yield f"poisoned.{name}", Technique(partial(self._poison, name), words)

    def _poison(self, name: str, dtype: str, arguments: Arguments) -> Tried | None:
        unused = self._guess_unused(dtype, arguments).get(name)
        if unused is None or not unused.any():
            return None
        plain = self._call.reference.evaluate(arguments, dtype)
        # Both signs show a dependence that NaN does not, as that of a comparison.
        large = _LARGE_FLOAT8 if arguments[name].dtype in FLOAT8 else _LARGE
        for value in (large, -large, torch.nan):
            changed = apply_changes({name: partial(_fill, unused, value)}, arguments)
            run = self._call.reference.evaluate(changed, dtype, self._call.gradients)
            wanted = dict(plain.values)
            if name in wanted:
                untouched = wanted[name] == read_values(arguments[name]).to(wanted[name])
                wanted[name] = _fill(unused & untouched, value, wanted[name])
                wanted |= {
                    k: wanted[name] for k in wanted if is_same(plain.values[k], plain.values[name])
                }
            # An ignored row leaves a loss as it is, and may still put NaN into a weight's gradient.
            if not (run.has_finite_gradients and have_same_values(run.values, wanted)):
                return None
        return changed, run

    def _guess_unused(self, dtype: str, arguments: Arguments) -> dict[str, Tensor]:
        """Guess for all inputs in one backward pass, or else take what the call overwrites."""
        shapes = [x.shape for _, x in find_leaves(arguments, Operand)]
        key = dtype, shapes, self._call.get_form(arguments).changed
        if self._latest_guess[0] != key:
            found = attempt(guess_unused, self._call.reference, arguments, dtype, self._call.floats)
            if found is None:
                written = (name for name in self._call.floats if self._call.tensors[name].updated)
                found = {name: torch.ones((), dtype=torch.bool) for name in written}
            self._latest_guess = key, {name: mask for name, mask in found.items() if mask.any()}
        return self._latest_guess[1]


def _fill(where: Tensor, value: float, x: Tensor) -> Tensor:
    return x.masked_fill(where.to(x.device), value)
