"""Intercepts each ATen call of a PyTorch function, forward or backward, and applies its rule."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from opcheck.core.dtypes import ignore_float_errors
from opcheck.core.errors import Unmodelled
from opcheck.reference.arithmetic import NeedsFloat64
from opcheck.reference.frontends.aten import bit_views, codes, general, noise, positions, quantisers
from opcheck.reference.frontends.aten.exact_values import (
    centre_samples,
    impose_exact,
    impose_exact_rows,
)
from opcheck.reference.frontends.aten.footprint import watch_size
from opcheck.reference.frontends.aten.low_bit_formulas import FORMULAS, multiply_integers
from opcheck.reference.frontends.aten.operation import Context, Operation, list_tensors, map_tensors
from opcheck.reference.frontends.aten.rules import Rule, get_rule
from opcheck.reference.frontends.aten.scale_gradients import follow_scale_errors
from opcheck.reference.frontends.aten.sites import Redirection, run_site
from opcheck.reference.frontends.aten.slices import SLICE_RULES, SliceRules
from opcheck.reference.frontends.aten.steps import SLICING, count_slices
from opcheck.reference.frontends.aten.writers import settle_repeats

aten: Any = torch.ops.aten
_SIMPLER = "Write that step of the reference in simpler PyTorch operations"
_GIVE_FORMULA = "Say what it computes, with opcheck.register_rule(op, formula)"
# They return their argument's memory, though their schemas do not say so.
_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift_fresh")
_WIDENING_PRODUCTS = (aten.mm.dtype, aten.bmm.dtype)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_LAZY_KEYS = (torch._C.DispatchKey.Conjugate, torch._C.DispatchKey.Negative)
Follower = Callable[[Context, Any, Sequence[Any], Any], None]


class RoundingMode(TorchDispatchMode):
    """Redoes ATen calls on shadow storage, and counts them by name in `seen`.

    follow: is given each call's function, arguments and result.
    """

    def __init__(self, context: Context, seen: Counter[str], follow: Follower) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._context, self._seen, self._follow = context, seen, follow
        self._decomposing: list[object] = []
        self._latest_empty: Tensor | None = None
        self._unattached: dict[Redirection, Tensor] = {}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # the subclass turns the call into calls on plain tensors
        if _is_meta(args, kwargs or {}):  # as when a module with no storage is initialised
            return func(*args, **kwargs or {})
        if self._latest_empty is not None:
            self._context.shadows.reread(self._latest_empty)
            self._latest_empty = None
        with _resolve_lazy_views():
            returned = self._dispatch(func, args, kwargs or {})
            follow_scale_errors(self._context, func, args, kwargs or {}, returned)
        if func._schema.is_mutable:
            bit_views.follow_writes(self._context.shadows, list_tensors(returned))
        if func is aten.empty.memory_format:  # C++ may fill it unseen, as `ctc_loss` does
            self._latest_empty = returned
        self._follow(self._context, func, args, returned)
        return returned

    def attach_redirections(self) -> None:
        """Impose shares on the calls so far. Autograd makes a node only once a call returns."""
        for redirection, result in self._unattached.items():
            redirection.attach(result.grad_fn)
        self._unattached.clear()

    @ignore_float_errors
    def _dispatch(self, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if function.namespace == "prims":
            with self:
                return function.impl_aten(*args, **kwargs)
        if _is_composite(function):
            with self:  # these arrive only from decompositions
                return function._op_dk(_COMPOSITE, *args, **kwargs)
        if function is aten.native_batch_norm.default:  # its schema hides that it writes
            with self:
                return function.decompose(*args, **kwargs)
        if function.namespace != "aten":
            return self._run_custom(Operation(function, args, kwargs, self._context))
        _require_modelled(function, args, kwargs)
        if function in _WIDENING_PRODUCTS:  # the CPU has no kernel for these
            *operands, dtype = args
            wide = [self._cast(dtype, x) for x in operands]
            return self._dispatch(function.overloadpacket.default, wide, kwargs)
        if formula := FORMULAS.get(function):
            with self:
                if (found := formula(*args, **kwargs)) is not NotImplemented:
                    return found
        if function is aten._int_mm.default:
            self._seen["mm"] += 1
            return multiply_integers(self._context.shadows, *args)
        if function is aten.view.dtype:
            return bit_views.view_bits(self._context, *args)
        if on_slices := SLICE_RULES.get(function):
            found = on_slices(SliceRules(self._context.shadows, self._dispatch), *args, **kwargs)
            if found is not NotImplemented:
                return found
        if _is_view(function):
            views = function(*args, **kwargs)
            if function in SLICING:
                count_slices(self._context.shadows, args[0], views)
            return views
        call = Operation(function, args, kwargs, self._context)
        if function._schema.is_mutable:
            return self._run_in_place(call)
        call = call if self._decomposing else settle_repeats(call, self._dispatch)
        positions.widen_positions(call)
        watch_size(call)
        _require_dense(function, call.results)
        rule = get_rule(call)
        involves_floats = call.operand_shadows or call.floats or call.gives_floats
        if not (call.results and (involves_floats or rule.ranks)):
            return call.exact
        if call.gives_floats and not call.floats and call.kwargs.get("dtype") is None:
            call = self._convert_integers(call)
        self._seen[call.name] += 1
        returned = self._apply(rule, call)
        positions.follow_positions(call, returned)
        bit_views.note_rounding_sum(call, returned)
        if not rule.ranks:
            codes.follow_codes(call, returned, rule.only_moves)
        return returned

    def _run_custom(self, call: Operation) -> Any:
        """Run an operation that is not ATen's: by its formula, or else itself in float64."""
        self._seen[call.name] += 1
        if formula := get_rule(call).formula:
            with self:
                return formula(*call.args, **call.kwargs)
        if call.shadows.dtype is not torch.float64:  # or a float32 result could have either dtype
            raise NeedsFloat64
        _require_modelled(call.function, call.args, call.kwargs)
        if call.function._schema.is_mutable or call.function.is_view:
            raise Unmodelled(f"{call.name}, which writes or views an argument", _GIVE_FORMULA)
        try:
            watch_size(call)
            has_results = call.results
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            reason = str(error).partition("\n")[0][:200]
            what = f"{call.name}, which fails in float64 on {call.shadows.place} ({reason})"
            raise Unmodelled(what, _GIVE_FORMULA) from error
        return self._apply(get_rule(call), call) if has_results else call.exact

    def _apply(self, rule: Rule, call: Operation) -> Any:
        if rule.formula:
            return self._run_without_rule(call)
        if call.is_complex and not rule.takes_complex:
            return _run_on_complex(call)
        if not rule.ranks and (narrow := quantisers.find_narrow_dtype(call)):
            return quantisers.store_narrow(call, narrow)
        if (exact := positions.run_on_whole_numbers(call)) is not NotImplemented:
            return exact
        compute = rule.compute if call.gives_floats or rule.ranks else rule.compute_integers
        compute = compute or self._run_without_rule
        if not (rule.find_ties and (rule.ranks or not self._decomposing)):
            return compute(call)
        returned, redirection = run_site(call, compute, rule.find_ties, rule.ranks)
        if redirection:
            self._unattached[redirection] = list_tensors(returned)[0]
        return returned

    def _run_without_rule(self, call: Operation) -> Any:
        if (found := self._decompose(call)) is not NotImplemented:
            return found
        if torch.Tag.pointwise in call.function.tags:
            return noise.round_once(call)
        return general.round_generally(call)

    def _convert_integers(self, call: Operation) -> Operation:
        """Make floats of the integers that a call would itself convert, and compute in float32."""
        if not call.tensors:
            kwargs = call.kwargs | {"dtype": call.float_dtype}
            return Operation(call.function, call.args, kwargs, self._context)
        args = map_tensors(partial(self._cast, call.float_dtype), call.args)
        return Operation(call.function, args, call.kwargs, self._context)

    def _cast(self, dtype: torch.dtype, x: Tensor) -> Tensor:
        return self._dispatch(aten._to_copy.default, [x], {"dtype": dtype})

    def _run_in_place(self, call: Operation) -> Any:
        """Run the same operation out of place, and copy its results."""
        schema = call.function._schema.arguments
        outs = [call.kwargs[argument.name] for argument in schema if argument.is_out]
        name = call.name if outs else call.name.removesuffix("_")
        if (not outs and name == call.name) or not hasattr(aten, name):
            return self._decompose_in_place(call)
        kwargs = {k: v for k, v in call.kwargs.items() if not any(v is out for out in outs)}
        with self:
            returned = getattr(aten, name)(*call.args, **kwargs)
        targets = outs or list_tensors(call.args[0])
        for target, y in zip(targets, list_tensors(returned), strict=True):
            if target.shape != y.shape:
                raise Unmodelled(f"{call.function}, which resizes a tensor", "Leave out `out=`")
            # The target is what gets the autograd node.
            self._unattached |= {r: target for r, result in self._unattached.items() if result is y}
            cast = y if target.dtype == y.dtype else self._cast(target.dtype, y)
            call.shadows.write(target, call.shadows.read_lasting(cast), call.is_tested)
            positions.pass_on_history(call.shadows, cast, target)
            codes.pass_on_coding(call.shadows, cast, target)
            call.shadows.pass_on_sides(cast, target)
        return tuple(outs) if outs[1:] else outs[0] if outs else call.args[0]

    def _decompose(self, call: Operation) -> Any:
        """Take the noise from the call's steps, and the exact results from the call itself."""
        if (found := self._run_steps(call)) is NotImplemented or self._decomposing:
            return found
        if not self._context.rounding.is_rounded and any(len(x) > 1 for x in call.operands):
            return impose_exact_rows(call, found)
        return impose_exact(call, found, call.exact)

    def _decompose_in_place(self, call: Operation) -> Any:
        exact, operands = call.run_on_copies()
        if (found := self._run_steps(call)) is NotImplemented:
            raise Unmodelled(str(call.function), _SIMPLER)
        for x, after in zip(call.tensors, operands, strict=True):
            is_written = (shadow := call.shadows.find(x)) and shadow.is_written
            if is_written and (samples := centre_samples(call.shadows, x, after[0])) is not None:
                call.shadows.write(x, samples, call.is_tested)
        return impose_exact(call, found, exact)

    def _run_steps(self, call: Operation) -> Any:
        decomposition = get_rule(call).formula or decomposition_table.get(call.function)
        if decomposition is None or call.function in self._decomposing:
            return NotImplemented
        call.release_exact()
        self._decomposing.append(call.function)
        try:
            with self:
                return decomposition(*call.args, **call.kwargs)
        except NotImplementedError:
            return NotImplemented
        finally:
            self._decomposing.pop()


def _run_on_complex(call: Operation) -> Any:
    if not call.gives_floats:
        return noise.move(call)
    is_elementwise = torch.Tag.pointwise in call.function.tags or call.name in ("_to_copy", "copy")
    return general.round_elementwise(call) if is_elementwise else general.round_generally(call)


@contextmanager
def _resolve_lazy_views() -> Iterator[None]:
    """Turn on the conjugation and negation that PyTorch puts off, as they are outside a mode."""
    guard: Any = torch._C._SetExcludeDispatchKeyGuard
    with guard(_LAZY_KEYS[0], False), guard(_LAZY_KEYS[1], False):
        yield


@cache
def _is_composite(function: Any) -> bool:
    """True if eager PyTorch runs other operations in its place. `torch._decomp` adds more such."""
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(function.name(), _COMPOSITE))


@cache
def _is_view(function: Any) -> bool:
    is_declared = function.is_view or torch.Tag.inplace_view in function.tags
    return is_declared or function.overloadpacket.__name__ in _VIEWS


def _is_meta(args: Sequence[Any], kwargs: Any) -> bool:
    if device := kwargs.get("device"):
        return bool(device.type == "meta")
    return bool(args) and isinstance(args[0], Tensor) and args[0].is_meta


def _require_modelled(function: Any, args: Sequence[Any], kwargs: Any) -> None:
    if torch.Tag.nondeterministic_seeded in function.tags:
        what = f"{function}, which draws random numbers"
        raise Unmodelled(what, "Draw them outside, and pass them as an input")
    _require_dense(function, [*args, *kwargs.values()])


def _require_dense(function: Any, values: Sequence[Any]) -> None:
    for x in list_tensors(values):
        if x.layout is not torch.strided or x.is_quantized or x.is_nested:
            what = f"{function} on a sparse, quantised or nested tensor"
            raise Unmodelled(what, "Write the reference with dense tensors")
