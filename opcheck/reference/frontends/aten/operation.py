"""One ATen call, redone in each lane."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from opcheck.core.dtypes import FLOAT_DTYPES, Array
from opcheck.core.errors import Unmodelled
from opcheck.reference.arithmetic import Arithmetic
from opcheck.reference.engine import Var, using
from opcheck.reference.frontends.aten.rules import SCATTERS
from opcheck.reference.frontends.aten.shadow_storage import ShadowStorage

Samples = list[Tensor]
# Gives the lanes of one of a call's tensors.
Source = Callable[[Tensor], Tensor]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Operation:
    """Its results are lists of float64 lanes, one for each tensor that the call returns."""

    def __init__(
        self, function: Any, args: Sequence[Any], kwargs: Any, shadows: ShadowStorage
    ) -> None:
        self.function, self.args, self.kwargs, self._shadows = function, args, kwargs, shadows
        self.name: str = function.overloadpacket.__name__
        self._leaves, self._structure = tree_flatten((args, kwargs))
        if self.name in ("scatter", "scatter_reduce"):
            reduction = next((leaf for leaf in self._leaves if isinstance(leaf, str)), None)
            self.name = SCATTERS.get(reduction, "") if reduction else self.name
        self.tensors = [x for x in self._leaves if isinstance(x, Tensor)]
        self.floats = [x for x in self.tensors if x.is_floating_point()]
        self.shadows = [shadow for x in self.tensors if (shadow := shadows.find(x))]
        self.is_tested = any(shadow.is_tested for shadow in self.shadows)

    @cached_property
    def exact(self) -> Any:
        """What it returns in the exact lane, with PyTorch's own strides and errors."""
        return self._in_lane(0, [self._shadows.samples(x) for x in self.tensors])

    @cached_property
    def results(self) -> list[Tensor]:
        return [y for y in tree_leaves(self.exact) if isinstance(y, Tensor)]

    @cached_property
    def float_dtype(self) -> torch.dtype:
        """That of its floating-point results, had it been run as it was called."""
        if named := [d for d in self._leaves if isinstance(d, torch.dtype) and d.is_floating_point]:
            return named[0]
        dtypes = [x.dtype for x in self.floats if x.ndim] or [x.dtype for x in self.floats]
        return reduce(torch.promote_types, dtypes) if dtypes else torch.get_default_dtype()

    def in_each_lane(
        self, source: Source | None = None, numbers: Arithmetic | None = None
    ) -> Samples:
        """numbers: the arithmetic that rounds its Python numbers, as a branch sees them."""
        given = [(source or self._shadows.samples)(x) for x in self.tensors]
        constants = {
            index: numbers.perturb(numbers.round_constant(np.array([leaf])))
            for index, leaf in enumerate(self._leaves)
            if numbers and isinstance(leaf, float)
        }
        count = max([1, *map(len, given), *map(len, constants.values())])
        found = [self.results]
        try:
            for lane in range(1, count):
                returned = self._in_lane(lane, given, constants)
                found.append([y for y in tree_leaves(returned) if isinstance(y, Tensor)])
            return [torch.stack(each).double() for each in zip(*found, strict=True)]
        except (RuntimeError, IndexError):
            raise Unmodelled(
                f"{self.function}, whose shape or indices depend on a rounded value",
                "Keep the shape fixed, as torch.where does",
            ) from None

    def by_maths(self, maths: Callable[..., Var], rules: Arithmetic) -> Samples:
        leaves = [
            Var(self._shadows.samples(x).numpy()) if isinstance(x, Tensor) else x
            for x in self._leaves
        ]
        args, kwargs = tree_unflatten(leaves, self._structure)
        with using(rules):
            return [torch.from_numpy(np.array(maths(*args, **kwargs).samples, np.float64))]

    def summed(self, rules: Arithmetic, is_product: bool, is_average: bool) -> Samples:
        """The same call on squares gives each sum's sum of squares, and on ones its length."""

        def operand(x: Tensor) -> Tensor:
            samples = self._shadows.samples(x)
            return _mapped(rules.round_matmul_operand, samples) if is_product else samples

        totals = self.in_each_lane(operand)
        if not rules.is_rounded:
            return totals
        squares, counts = self._on(torch.square), self._on(torch.ones_like)
        if is_average:
            terms = self._window
            squares, counts = [q / terms for q in squares], [np.array(terms)] * len(counts)
        return [
            torch.from_numpy(rules.round_sum(total.numpy(), q.view, np.abs(n), is_product))
            for total, q, n in zip(totals, squares, counts, strict=True)
        ]

    @property
    def _window(self) -> float:
        sizes = sorted(max(x.numel(), 1) for x in (self.floats[0], self.results[0]))
        kernel = next((a for a in self.args if isinstance(a, list | tuple)), [1])
        return sizes[1] / sizes[0] + 1 if "adaptive" in self.name else math.prod(kernel)

    def _on(self, change: Callable[[Tensor], Tensor]) -> list[Array]:
        exact = [self._shadows.samples(x)[:1] for x in self.tensors]
        pairs = zip(self.tensors, exact, strict=True)
        returned = self._in_lane(0, [change(e) if x.is_floating_point() else e for x, e in pairs])
        return [np.abs(y.numpy())[None] for y in tree_leaves(returned) if isinstance(y, Tensor)]

    def _in_lane(self, lane: int, given: Samples, constants: dict[int, Array] | None = None) -> Any:
        own, leaves = iter(given), list[Any]()
        for index, leaf in enumerate(self._leaves):
            if isinstance(leaf, Tensor):
                leaves.append(self._operand(leaf, next(own), lane))
            elif constants and index in constants:
                leaves.append(float(constants[index][lane % len(constants[index])]))
            elif isinstance(leaf, torch.dtype) and dtype_name(leaf) in FLOAT_DTYPES:
                leaves.append(torch.float64)
            else:
                leaves.append(torch.device("cpu") if isinstance(leaf, torch.device) else leaf)
        args, kwargs = tree_unflatten(leaves, self._structure)
        return self.function(*args, **kwargs)

    def _operand(self, x: Tensor, samples: Tensor, lane: int) -> Tensor:
        if x.is_floating_point():
            return samples[lane % len(samples)]
        # float64 would cut whole numbers past 2**53, such as those of a hash.
        return samples[lane % len(samples)].to(x.dtype) if self._shadows.find(x) else x.cpu()


def _mapped(function: Callable[[Array], Array], samples: Tensor) -> Tensor:
    return torch.from_numpy(function(samples.numpy()))
