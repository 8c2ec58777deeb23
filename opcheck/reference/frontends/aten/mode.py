"""Meets each ATen call of a PyTorch function, forward or backward, and finds the rule for it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from opcheck.core.dtypes import FORMATS, any_nonzero, ignore_float_errors
from opcheck.core.errors import Unmodelled
from opcheck.reference.arithmetic import Arithmetic
from opcheck.reference.frontends.aten import rules as table
from opcheck.reference.frontends.aten.operation import Operation, Samples, dtype_name
from opcheck.reference.frontends.aten.shadow_storage import ShadowStorage, laid_like
from opcheck.reference.frontends.aten.ties import Sites
from opcheck.reference.size_limit import check_size

aten: Any = torch.ops.aten
_SIMPLER = "Write that step of the reference in simpler PyTorch operations"
# They return their argument's memory, though their schemas do not say so.
_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift_fresh")
_CASTS = ("_to_copy", "copy")


class Rounding(TorchDispatchMode):
    """dtype: the one under test. A result is rounded to it if it descends from a tensor of that
    type, whatever type the function computes it in, since a sound kernel need not widen anything.

    seen: the names of the operations so far. sites: in a forward pass, its ties.
    """

    def __init__(
        self,
        shadows: ShadowStorage,
        rules: Arithmetic,
        dtype: str,
        seen: set[str],
        sites: Sites | None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._shadows, self._rules, self._dtype, self._seen = shadows, rules, dtype, seen
        self._rules_for = cache(partial(rules.for_node, has_products=True))
        self._sites = sites
        self._decomposing: set[object] = set()

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return self._dispatched(func, args, kwargs or {})

    @ignore_float_errors
    def _dispatched(self, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if function.namespace == "prims":
            with self:
                return function.impl_aten(*args, **kwargs)
        if function.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:  # it is one that a decomposition has called
                return function.decompose(*args, **kwargs)
        _require_modelled(function, args, kwargs)
        call = Operation(function, args, kwargs, self._shadows)
        if function.is_view or torch.Tag.inplace_view in function.tags or call.name in _VIEWS:
            return function(*args, **kwargs)
        if function._schema.is_mutable:
            return self._written(call)
        for y in call.results:
            check_size(y.shape)
        if call.name in table.RANKS and call.results:  # whole numbers tie too
            self._seen.add(call.name)
            return self._by_rule(call)
        if not call.results or not (call.shadows or call.floats or _gives_floats(call)):
            return call.exact
        if not call.floats and _gives_floats(call) and not _names_dtype(call):
            call = self._widened(call)
        self._seen.add(call.name)
        return self._by_rule(call)

    def _by_rule(self, call: Operation) -> Any:
        name, rules = call.name, self._rules_for(self._grid(call))
        if name in table.RANKS:
            return self._picked(call, rules)
        if not _gives_floats(call) or name in table.STEPS:
            return self._made(call, self._branched(call, rules))
        if name in _CASTS:
            return self._cast(call, rules)
        if name in table.KINKS:
            return self._picked(call, rules)
        if name in table.MOVES:
            return self._made(call, call.in_each_lane())
        if name in table.MATHS:
            return self._rounded(call, call.by_maths(table.MATHS[name], rules), rules)
        if name in table.PRODUCTS | table.SUMS | table.AVERAGES:
            samples = call.summed(rules, name in table.PRODUCTS, name in table.AVERAGES)
            return self._rounded(call, samples, rules)
        if name not in table.ROUNDED and (found := self._decomposed(call)) is not NotImplemented:
            return found
        if name in table.ROUNDED or torch.Tag.pointwise in call.function.tags:
            samples = [torch.from_numpy(rules.store(y.numpy(), True)) for y in call.in_each_lane()]
            return self._rounded(call, samples, rules)
        raise Unmodelled(str(call.function), _SIMPLER)

    def _grid(self, call: Operation) -> str:
        own = dtype_name(call.float_dtype)
        kinds = [name for name in (own, self._dtype if call.is_tested else own) if name in FORMATS]
        return max(kinds, key=lambda name: FORMATS[name].unit, default="float32")

    def _branched(self, call: Operation, rules: Arithmetic) -> Samples:
        strayed = partial(
            self._shadows.strayed, rules=self._rules, breaks_ties=call.name in table.RANKS
        )
        return call.in_each_lane(strayed, rules if call.floats else None)

    def _picked(self, call: Operation, rules: Arithmetic) -> Any:
        """Indices come from the strayed lanes, and later branches see the values picked there."""
        maths, strayed = table.MATHS.get(call.name), self._branched(call, rules)
        plain = call.by_maths(maths, rules) if maths else call.in_each_lane()
        is_value = [y.is_floating_point() for y in call.results]
        samples = [
            a if chosen else b for chosen, a, b in zip(is_value, plain, strayed, strict=True)
        ]
        site = self._sites.record(call) if self._sites else None
        returned = self._made(
            call, self._sites.impose(site, call, samples) if self._sites else samples
        )
        if self._sites:
            self._sites.await_node(site, call, _tensors_in(returned)[0])
        if site and site.candidates.required is not None:  # its lanes may lie in other orders
            return returned
        for y, own in zip(_tensors_in(returned), strayed, strict=True):
            if shadow := self._shadows.find(y):
                shadow.strayed = laid_like(y, own)
        return returned

    def _cast(self, call: Operation, rules: Arithmetic) -> Any:
        source, target = call.tensors[-1], call.tensors[0].dtype
        target = call.kwargs.get("dtype") or target
        call.float_dtype = target
        grid, name = self._grid(call), dtype_name(target)
        if name not in FORMATS:  # float8, where the rounding is the point
            strayed = self._shadows.strayed(source, self._rules, breaks_ties=False)
            return self._made(call, [strayed.to(target).double()])
        samples, shadow = call.in_each_lane(), self._shadows.find(source)
        last, before = shadow.grid if shadow else None, dtype_name(source.dtype)
        is_wider = before in FORMATS and torch.promote_types(source.dtype, target) == target
        if is_wider or last == grid or _is_exact(samples[0], name):
            return self._made(call, samples, last)
        store = torch.from_numpy(self._rules_for(grid).store(samples[0].numpy()))
        return self._rounded(call, [store], rules)

    def _rounded(self, call: Operation, samples: Samples, rules: Arithmetic) -> Any:
        """Counts and positions stay exact. What overflows its own type may be infinite."""
        grid, own = self._grid(call), dtype_name(call.float_dtype)
        from_constants = not call.is_tested and all(len(s.memory) == 1 for s in call.shadows)
        if from_constants and all(_is_whole(y[:1], grid) for y in samples):
            return self._made(call, [y[:1] for y in samples])
        if own in FORMATS and rules.is_rounded:
            samples = [_overflowing(y, own, rules) for y in samples]
        return self._made(call, samples, grid)

    def _made(self, call: Operation, samples: Samples, grid: str | None = None) -> Any:
        own = iter(samples)

        def made(like: Tensor) -> Tensor:
            dtype = call.float_dtype if like.is_floating_point() else like.dtype
            y = self._shadows.made(like, dtype, next(own), call.is_tested)
            if shadow := self._shadows.find(y):
                shadow.grid = grid
            return y

        return tree_map_only(Tensor, made, call.exact)

    def _widened(self, call: Operation) -> Operation:
        """Whole numbers that an operation makes floats of, which it would compute in float32."""
        dtype = call.float_dtype
        if call.tensors:
            args = tree_map_only(Tensor, partial(self._as_float, dtype), call.args)
            return Operation(call.function, args, call.kwargs, self._shadows)
        return Operation(call.function, call.args, call.kwargs | {"dtype": dtype}, self._shadows)

    def _as_float(self, dtype: torch.dtype, x: Tensor) -> Tensor:
        return self._dispatched(aten._to_copy.default, [x], {"dtype": dtype})

    def _written(self, call: Operation) -> Any:
        """As the same operation out of place, and then a copy."""
        schema = call.function._schema.arguments
        outs = [call.kwargs[argument.name] for argument in schema if argument.is_out]
        name = call.name if outs else call.name.removesuffix("_")
        if (not outs and name == call.name) or not hasattr(aten, name):
            if (found := self._decomposed(call)) is NotImplemented:
                raise Unmodelled(str(call.function), _SIMPLER)
            return found
        kwargs = {k: v for k, v in call.kwargs.items() if not any(v is out for out in outs)}
        with self:
            returned = getattr(aten, name)(*call.args, **kwargs)
        targets = outs or _tensors_in(call.args[0])
        for target, y in zip(targets, _tensors_in(returned), strict=True):
            if target.shape != y.shape:
                raise Unmodelled(f"{call.function}, which resizes a tensor", "Leave out `out=`")
            if target.dtype != y.dtype:
                y = self._dispatched(aten._to_copy.default, [y], {"dtype": target.dtype})
            self._shadows.write(target, self._shadows.samples(y), call.is_tested)
        return tuple(outs) if outs[1:] else outs[0] if outs else call.args[0]

    def _decomposed(self, call: Operation) -> Any:
        decomposition = decomposition_table.get(call.function)
        if decomposition is None or call.function in self._decomposing:
            return NotImplemented
        with self._within(call.function), self, suppress(NotImplementedError):
            return decomposition(*call.args, **call.kwargs)
        return NotImplemented

    @contextmanager
    def _within(self, function: object) -> Iterator[None]:
        self._decomposing.add(function)
        try:
            yield
        finally:
            self._decomposing.discard(function)


def _require_modelled(function: Any, args: Sequence[Any], kwargs: Any) -> None:
    if function.namespace != "aten":
        raise Unmodelled(f"{function}, which is not one of PyTorch's own operations", _SIMPLER)
    if torch.Tag.nondeterministic_seeded in function.tags:
        what = f"{function}, which draws random numbers"
        raise Unmodelled(what, "Draw them outside, and pass them as an input")
    if function is aten.view.dtype and (args[0].is_floating_point() or args[1].is_floating_point):
        raise Unmodelled("a view of a tensor's bits as another type", _SIMPLER)
    for x in _tensors_in([*args, *kwargs.values()]):
        if x.is_complex() or x.layout is not torch.strided or x.is_quantized or x.is_nested:
            what = f"{function} on a complex, sparse, quantised or nested tensor"
            raise Unmodelled(what, "Write the reference with dense tensors of real numbers")


def _tensors_in(value: Any) -> list[Tensor]:
    return [x for x in torch.utils._pytree.tree_leaves(value) if isinstance(x, Tensor)]


def _gives_floats(call: Operation) -> bool:
    return any(y.is_floating_point() or y.is_complex() for y in call.results)


def _names_dtype(call: Operation) -> bool:
    return call.kwargs.get("dtype") is not None


def _is_exact(samples: Tensor, dtype: str) -> bool:
    values = samples.numpy()
    return len(values) == 1 and np.array_equal(FORMATS[dtype].round(values), values, True)


def _is_whole(samples: Tensor, dtype: str) -> bool:
    return _is_exact(samples, dtype) and torch.equal(samples, samples.round())


def _overflowing(samples: Tensor, dtype: str, rules: Arithmetic) -> Tensor:
    exact = samples[:1].numpy()
    beyond = np.isfinite(exact) & (np.abs(exact) > FORMATS[dtype].largest)
    if not any_nonzero(beyond):
        return samples
    infinite = np.where(beyond, np.copysign(np.inf, exact), samples.numpy())
    return torch.from_numpy(rules.either(samples.numpy(), infinite.view))
