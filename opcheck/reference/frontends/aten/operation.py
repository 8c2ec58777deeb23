"""One intercepted ATen call, and the ways to run it on the samples of its operands."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opcheck.core.arrays import Array
from opcheck.core.dtypes import FLOAT_DTYPES, FORMATS
from opcheck.core.errors import Unmodelled
from opcheck.reference.arithmetic import Arithmetic
from opcheck.reference.engine import Var, arithmetic, using
from opcheck.reference.frontends.aten.indices import INDEX_CHECKS
from opcheck.reference.frontends.aten.shadow_storage import PAIRS, ShadowStorage
from opcheck.reference.ties.sites import Recorder, Site

# The samples of each tensor that a call takes or returns.
Samples = list[Tensor]
# What large calls have returned, without data, by their functions and their arguments' forms.
_outlines: dict[object, Any] = {}
_MAX_OUTLINES = 4096
_FEW_ELEMENTS = 2**13
_SINGULAR = torch.linalg.LinAlgError  # type: ignore[attr-defined]
# ATen's arguments and results nest in nothing else, and pytree is far slower.
_SEQUENCES = (list, tuple)
_VALUE_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def name_operation(function: Any) -> str:
    """Return the name that a function's rule goes by, such as `mm` or `torchvision::roi_align`."""
    return function._schema.name.removeprefix("aten::")


def is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def list_tensors(value: Any) -> list[Tensor]:
    return [x for x in _list_leaves([value]) if isinstance(x, Tensor)]


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, _SEQUENCES):
        return type(value)([map_tensors(change, each) for each in value])
    return value


def _list_leaves(values: Iterable[Any]) -> list[Any]:
    leaves = []
    for value in values:
        if isinstance(value, _SEQUENCES):
            leaves += _list_leaves(value)
        else:
            leaves.append(value)
    return leaves


def _fill_in(value: Any, leaves: Iterator[Any]) -> Any:
    return [_fill_in(x, leaves) for x in value] if isinstance(value, _SEQUENCES) else next(leaves)


class Context:
    """What the ATen calls of one forward or backward pass share. `dtype` is the one under test.

    has_flipped: in a large case, a noise sample has picked another index than the exact one.
    returns_codes: some result of the function may be an integer or a float8 tensor.
    """

    def __init__(
        self, shadows: ShadowStorage, dtype: str, recorder: Recorder | None, returns_codes: bool
    ) -> None:
        self.shadows, self.dtype, self.recorder = shadows, dtype, recorder
        self.returns_codes = returns_codes
        self.rounding = arithmetic().fix_grid()
        self._on_one_grid = cache(partial(self.rounding.for_node, has_products=True))
        self._on_fresh_grids = cache(partial(arithmetic().for_node, has_products=True))
        self.has_flipped = False

    def choose_grid(self, dtype: torch.dtype, is_tested: bool) -> str:
        """Return the dtype to round a result to: its own, or the tested one if that is coarser.

        Whatever descends from a tensor of the tested dtype is rounded to it, even where the
        function computes in a wider one, since a sound kernel need not widen anything.
        """
        own = dtype_name(dtype)
        return _choose_coarser(own, self.dtype if is_tested else own)

    def rounding_to(self, dtype: str) -> Arithmetic:
        """Return the arithmetic that stores results in this dtype."""
        # A shifted grid has a slight bias of its own, which a recurrence would add up.
        return (self._on_fresh_grids if self.shadows.has_loop else self._on_one_grid)(dtype)


class Operation:
    """An ATen function with its arguments."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: Any, context: Context) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.context, self.shadows = context, context.shadows
        self.name = name_operation(function)
        self._leaves = _list_leaves([*args, *kwargs.values()])
        self.tensors = [x for x in self._leaves if isinstance(x, Tensor)]
        self.floats = [x for x in self.tensors if is_inexact(x)]
        self.operand_shadows = [shadow for x in self.tensors if (shadow := self.shadows.find(x))]
        self.is_tested = any(shadow.is_tested for shadow in self.operand_shadows)
        self.site: Site | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        """All arguments by name, with the defaults."""
        schema = self.function._schema.arguments
        given = {argument.name: value for argument, value in zip(schema, self.args, strict=False)}
        return {argument.name: argument.default_value for argument in schema} | given | self.kwargs

    @cached_property
    def operands(self) -> Samples:
        return [self.shadows.read(x) for x in self.tensors]

    @cached_property
    def exact(self) -> Any:
        """What the call returns on exact values, with PyTorch's own strides and errors."""
        return self.run_sample(0, self.operands)

    @cached_property
    def outline(self) -> Any:
        """What the call returns. In a large case only the shapes and strides can be relied on.

        There they are remembered, which spares most calls a run whose values nobody needs.
        """
        if not self.shadows.device:
            return self.exact
        forms = _describe([*self.args, *self.kwargs.items()])
        key = (self.function, self.shadows.place, self.shadows.dtype, forms)
        if key not in _outlines or _VALUE_DEPENDENT.intersection(self.function.tags):
            if len(_outlines) >= _MAX_OUTLINES:
                _outlines.clear()
            _outlines[key] = map_tensors(_drop_data, self.exact)
        return _outlines[key]

    @cached_property
    def results(self) -> list[Tensor]:
        return list_tensors(self.outline)

    @property
    def gives_floats(self) -> bool:
        return any(map(is_inexact, self.results))

    @property
    def is_complex(self) -> bool:
        return any(x.is_complex() for x in (*self.floats, *self.results))

    @cached_property
    def float_dtype(self) -> torch.dtype:
        """The dtype of the floating-point results that the caller expects, or of their parts."""
        named = [d.to_real() for d in self._leaves if isinstance(d, torch.dtype)]
        if named := [d for d in named if d.is_floating_point]:
            return named[0]
        dtypes = [x.dtype for x in self.floats if x.ndim] or [x.dtype for x in self.floats]
        parts = [dtype.to_real() for dtype in dtypes]
        return reduce(torch.promote_types, parts) if parts else torch.get_default_dtype()

    @property
    def grid(self) -> str:
        return self.context.choose_grid(self.float_dtype, self.is_tested)

    @property
    def rounding(self) -> Arithmetic:
        return self.context.rounding_to(self.grid)

    def run(self, operands: Samples | None = None, numbers: Mapping[int, Array] = {}) -> Samples:
        """Run on each sample, without rounding. numbers: samples of Python numbers, by position."""
        operands = operands or self.operands
        count = max([1, *map(len, operands), *map(len, numbers.values())])
        found = [list_tensors(self.exact)]
        try:
            found += [self._run_noisy(n, operands, numbers) for n in range(1, count)]
            return [self._stack(each) for each in zip(*found, strict=True)]
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError):
            raise Unmodelled(
                f"{self.function}, whose shape or indices depend on a rounded value",
                "Keep the shape fixed, as torch.where does",
            ) from None

    def run_perturbed(self, breaks_ties: bool = False) -> Samples:
        """Run on the samples as branches see them, with Python numbers rounded as well."""
        read, rounding = self.shadows.read_perturbed, self.rounding
        operands = [read(x, self.context.rounding, breaks_ties) for x in self.tensors]
        numbers = {
            position: rounding.perturb(rounding.round_constant(np.array([leaf])))
            for position, leaf in enumerate(self._leaves)
            if self.floats and isinstance(leaf, float)
        }
        return self.run(operands, numbers)

    def run_on_copies(self) -> tuple[Any, Samples]:
        """Return the exact results of a call that writes its operands, and those operands."""
        copies = [x[:1].clone() for x in self.operands]
        return self.run_sample(0, copies), copies

    def run_changed(self, change: Callable[[Tensor], Tensor]) -> list[Array]:
        """Return the exact results, after this change to each float operand."""
        pairs = zip(self.tensors, self.operands, strict=True)
        operands = [change(own[:1]) if x.is_floating_point() else own for x, own in pairs]
        found = list_tensors(self.run_sample(0, operands))
        return [self.to_array(self._stack([y])) for y in found]

    def run_maths(self, maths: Callable[..., Var]) -> Samples:
        """Run the reference's own maths on the arguments, in place of PyTorch's function."""
        shadows = self.shadows
        own = (Var(self.to_array(x.to(shadows.dtype))) for x in self.operands)
        leaves = [next(own) if isinstance(x, Tensor) else x for x in self._leaves]
        args, kwargs = self._nest(leaves)
        self.release_exact()
        with using(self.rounding):
            return [shadows.from_array(maths(*args, **kwargs).samples)]

    def to_array(self, samples: Tensor) -> Array:
        """Return float samples as an array for the rounding of this call's results."""
        return samples.double().numpy() if self._is_small_step else self.shadows.to_array(samples)

    def apply(self, function: Callable[..., Array], samples: Tensor, *args: Any) -> Tensor:
        """Call a function of the rounding model on the samples of a result."""
        found = function(given := self.to_array(samples), *args)
        return samples if found is given else self.shadows.from_array(found)

    @cached_property
    def _is_small_step(self) -> bool:
        """True in a large case's loop on a CPU, where NumPy rounds three times as fast."""
        shadows = self.shadows
        if not (shadows.device and shadows.has_loop and shadows.place.type == "cpu"):
            return False
        return all(x.numel() <= _FEW_ELEMENTS for x in (*self.tensors, *self.results))

    def release_exact(self) -> None:
        """Free a large call's exact results, once only their outline is needed."""
        if self.shadows.device:
            vars(self).pop("exact", None)

    def wrap(self, samples: Samples, grid: str | None = None) -> Any:
        """Return what the caller gets: tensors of its own dtypes, with these samples behind."""
        # Memory that has been written once is written in place, so no result may share it.
        may_share = not any(shadow.memory.may_change for shadow in self.operand_shadows)
        own = iter(samples if may_share else map(torch.clone, samples))

        def create(like: Tensor) -> Tensor:
            y = self.shadows.create(
                like, self._choose_result_dtype(like), next(own), self.is_tested
            )
            self.shadows[y.untyped_storage()].grid = grid
            return y

        return map_tensors(create, self.outline)

    def _choose_result_dtype(self, like: Tensor) -> torch.dtype:
        # A custom op's result may have a dtype of its own, as a logsumexp often has.
        if not is_inexact(like) or like.dtype.to_real().itemsize < self.shadows.dtype.itemsize:
            return like.dtype
        return self.float_dtype.to_complex() if like.is_complex() else self.float_dtype

    def _run_noisy(self, n: int, operands: Samples, numbers: Mapping[int, Array]) -> Samples:
        try:
            return list_tensors(self.run_sample(n, operands, numbers))
        except _SINGULAR:  # the rounding has made it so
            return [y * torch.nan if is_inexact(y) else y for y in list_tensors(self.exact)]

    def _stack(self, rows: Sequence[Tensor]) -> Tensor:
        rows = [y.resolve_conj().resolve_neg() for y in rows]
        stacked = torch.stack(list(rows)) if rows[1:] else rows[0][None]
        is_wide = stacked.dtype is torch.float64
        return stacked if is_wide else stacked.to(self.shadows.choose_dtype(stacked.dtype))

    def run_sample(self, n: int, operands: Samples, numbers: Mapping[int, Array] = {}) -> Any:
        own, leaves = iter(operands), list[Any]()
        for position, leaf in enumerate(self._leaves):
            if isinstance(leaf, Tensor):
                leaves.append(self._select_sample(leaf, next(own), n))
            elif position in numbers:
                leaves.append(float(numbers[position][n % len(numbers[position])]))
            elif isinstance(leaf, torch.dtype) and (
                dtype_name(leaf) in FLOAT_DTYPES or leaf is PAIRS
            ):
                leaves.append(self.shadows.dtype)
            elif isinstance(leaf, torch.dtype) and leaf.is_complex:
                leaves.append(self.shadows.dtype.to_complex())
            else:
                leaves.append(self.shadows.place if isinstance(leaf, torch.device) else leaf)
        args, kwargs = self._nest(leaves)
        if self.shadows.device and (check := INDEX_CHECKS.get(self.name)):
            check(*args, **kwargs)
        return self.function(*args, **kwargs)

    def _nest(self, leaves: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return the arguments and the keyword arguments, with other leaves."""
        own = iter(leaves)
        args = _fill_in(self.args, own)
        return args, {name: _fill_in(value, own) for name, value in self.kwargs.items()}

    def _select_sample(self, x: Tensor, samples: Tensor, n: int) -> Tensor:
        if is_inexact(x):
            return samples[n % len(samples)]
        # float64 would cut whole numbers past 2**53, such as those of a hash.
        if self.shadows.find(x):
            return samples[n % len(samples)].to(x.dtype)
        return x.to(self.shadows.place)


@cache
def _choose_coarser(*names: str) -> str:
    units = {name: FORMATS[name].unit for name in names if name in FORMATS}
    return max(units, key=units.__getitem__, default="float32")


def _describe(value: object) -> object:
    if isinstance(value, Tensor):
        return value.dtype, value.shape, value.stride()
    return tuple(map(_describe, value)) if isinstance(value, _SEQUENCES) else (type(value), value)


def _drop_data(x: Tensor) -> Tensor:
    return torch.empty_like(x, device="meta")
