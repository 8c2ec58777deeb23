"""The rounding noise of each kind of ATen call. Each function returns what the caller gets."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opcheck.core.arrays import Array, as_array
from opcheck.core.dtypes import (
    FORMATS,
    NARROW_DTYPES,
    any_beyond,
    any_nonzero,
    equal_or_nan,
    get_dtype_name,
    round_to,
)
from opcheck.core.torch.tf32 import hold_tf32
from opcheck.reference.arithmetic import Arithmetic
from opcheck.reference.engine import Var
from opcheck.reference.frontends.aten import factors
from opcheck.reference.frontends.aten.codes import find_coding, holds_codes, is_narrow
from opcheck.reference.frontends.aten.operation import Operation, Samples, dtype_name, list_tensors
from opcheck.reference.frontends.aten.scale_gradients import note_float8_product
from opcheck.reference.frontends.aten.shadow_storage import ShadowStorage, lay_out_as
from opcheck.reference.frontends.aten.sites import impose_indices
from opcheck.reference.quantising import Coding
from opcheck.reference.rounding import Rounded

# From this many terms on, a product costs more than a few passes over its operands.
_DEEP = 512


def move(call: Operation) -> Any:
    return call.wrap(call.run())


def clone(call: Operation) -> Any:
    y = call.wrap(call.operands)
    return factors.pass_on(call, y)


def step(call: Operation) -> Any:
    return call.wrap(call.run_perturbed())


def mask_gradient(call: Operation) -> Any:
    """Zero a gradient where a branch does. Elsewhere it keeps its own noise, not amplified."""
    [perturbed] = call.run_perturbed()
    return call.wrap([torch.where(perturbed == 0, 0, call.operands[0])])


def compare(call: Operation) -> Any:
    """Run a comparison, and note where its sides are equal: a `where` may have a kink there."""
    y = step(call)
    if any(x.requires_grad for x in call.tensors):
        a, b = (call.shadows.read(x)[0] if isinstance(x, Tensor) else x for x in call.args)
        shadow = call.shadows[y.untyped_storage()]
        shadow.compared, shadow.at_equality = call.tensors, lay_out_as((a == b)[None], y)
    return y


def pick(
    call: Operation, maths: Callable[..., Var] | None = None, breaks_ties: bool = False
) -> Any:
    """Pick among values. Indices come from perturbed samples, whose picks later branches see."""
    perturbed = call.run_perturbed(breaks_ties and not call.shadows.device)
    has_codes = holds_codes(call.shadows, call.tensors[0])  # the maths would add to their flips
    plain = call.run_maths(maths) if maths and not has_codes else call.run()
    each = zip(call.results, plain, perturbed, strict=True)
    picked = [values if y.is_floating_point() else indices for y, values, indices in each]
    returned = call.wrap(impose_indices(call, picked))
    if call.site and call.site.candidates.required is not None:  # samples may differ in order
        return returned
    for y, samples in zip(list_tensors(returned), perturbed, strict=True):
        shadow = call.shadows[y.untyped_storage()]
        shadow.perturbed, shadow.is_picked = lay_out_as(samples, y), True
        if call.shadows.device and not y.is_floating_point():
            call.context.has_flipped |= not samples[-1].equal(samples[0])
    return returned


def apply_maths(maths: Callable[..., Var], call: Operation) -> Any:
    is_factor = call.name in ("mul", "div")
    samples = factors.apply_factor(maths, call) if is_factor else call.run_maths(maths)
    y = _wrap_rounded(call, samples)
    return factors.pass_on(call, y) if is_factor or call.name in ("add", "sub") else y


def round_once(call: Operation) -> Any:
    """Round each element of the results as a library function's."""
    store = partial(call.rounding.store, library=True, overwrite=True)
    return _wrap_rounded(call, [call.apply(store, y) for y in call.run()])


def add_up(call: Operation, is_product: bool = False, is_average: bool = False) -> Any:
    """Round sums. The same call on squares gives the sums of squares, and on ones the lengths."""
    rounding, operands = call.rounding, call.operands
    codings = [find_coding(call.shadows, x) for x in call.tensors]
    if is_average or call.name.startswith("convolution"):
        rounding.allow_other_terms()
    if is_product:
        operands = list(factors.round_scaled_operands(call))
        for n, coding in enumerate(codings[: 2 if call.name == "convolution" else None]):  # no bias
            if coding is None:
                operands[n] = call.shadows.apply(rounding.requantise, operands[n])
        operands = [call.shadows.apply(rounding.round_matmul_operand, x) for x in operands]
    is_deep = call.name == "mm" and call.tensors[0].shape[-1] >= _DEEP
    totals = (
        _multiply_errors(call, *operands) if is_deep and call.shadows.device else call.run(operands)
    )
    if not rounding.is_rounded:
        return _wrap_rounded(call, totals)
    call.release_exact()
    with allow_tf32(call.shadows) if is_product else nullcontext():
        squares, counts = call.run_changed(torch.square), _count_terms(call)
    if not is_product:  # a factor such as `alpha` may be negative
        squares = list(map(np.abs, squares))
    if is_average:
        terms = _estimate_window(call)
        squares, counts = [q / terms for q in squares], [np.array(terms)] * len(counts)
    if call.name.endswith("_backward") and ("pool" in call.name or "pad" in call.name):
        # The gradients of overlapping windows, or of padding's copies, may be added as stored.
        overlaps = _count_overlaps(call) if is_average else None
        if overlaps != 1:
            rounding = rounding.summing_in_storage
            counts = [np.array(overlaps)] if overlaps else counts
    sums = zip(totals, squares, counts, strict=True)
    rounded = [
        call.apply(rounding.round_sum, y, partial(as_array, q), n, is_product) for y, q, n in sums
    ]
    if call.name.startswith("convolution"):  # as Winograd's transform or an FFT does
        sides = [call.to_array(x[:1]) for x in operands[:2]] * (call.name == "convolution")
        rounded = [call.apply(rounding.spread_error, y, sides) for y in rounded]
    if call.name in ("mm", "bmm") and all(_is_float8(rounding, coding) for coding in codings):
        a, b = (call.to_array(x[:1]) for x in operands)
        with allow_tf32(call.shadows):
            rounded = [call.apply(rounding.truncate_float8_sum, rounded[0], a, b)]
        note_float8_product(call)
    returned = _wrap_rounded(call, rounded)
    if is_product or call.name == "sum":
        factors.note_product(call, returned, squares)
    return returned


def _is_float8(rounding: Arithmetic, coding: Coding | None) -> bool:
    """True for an operand that reaches the tensor cores as float8."""
    if coding:
        return coding.is_float8
    return isinstance(rounding, Rounded) and rounding.precision.requantise in NARROW_DTYPES


def cast(call: Operation) -> Any:
    return factors.pass_on(call, _convert(call))


def _convert(call: Operation) -> Any:
    source = call.tensors[-1]
    target = call.float_dtype = call.kwargs.get("dtype") or call.tensors[0].dtype
    keeps_values = call.name == "_to_copy" and source.is_floating_point()
    [samples], shadow = call.operands if keeps_values else call.run(), call.shadows.find(source)
    last_grid, is_float = shadow.grid if shadow else None, dtype_name(source.dtype) in FORMATS
    is_wider = is_float and torch.promote_types(source.dtype, target) == target
    is_wider |= is_narrow(source.dtype)
    if is_wider or last_grid == call.grid or _is_representable(call, samples, dtype_name(target)):
        return call.shadows.pass_on_sides(source, call.wrap([samples], last_grid))
    return _wrap_rounded(call, [call.apply(call.rounding.store, samples)])


def _multiply_errors(call: Operation, a: Tensor, b: Tensor) -> Samples:
    """Get a large product's noisy row from its operands' errors, which multiply far faster."""
    if len(a) == len(b) == 1:
        return call.run([a, b])
    rows = call.exact.expand(2, -1, -1).clone()
    with allow_tf32(call.shadows):
        if len(a) > 1:
            rows[1].addmm_(a[1] - a[0], b[-1])
        if len(b) > 1:
            rows[1].addmm_(a[0], b[1] - b[0])
    return [rows]


def allow_tf32(shadows: ShadowStorage) -> AbstractContextManager[None]:
    """Speed up float32 products of errors and of squares, of which three digits are enough."""
    return hold_tf32(True) if shadows.place.type == "cuda" else nullcontext()


def _count_terms(call: Operation) -> Sequence[Array | int]:
    """Return how many terms each sum has. The usual calls need no run to tell."""
    if call.name in ("mm", "bmm", "mv", "dot"):
        return [call.tensors[0].shape[-1]]
    if call.name == "sum":
        return [call.tensors[0].numel() // max(call.results[0].numel(), 1)]
    return list(map(np.abs, call.run_changed(torch.ones_like)))


def _estimate_window(call: Operation) -> float:
    """Return about how many terms each sum of an average pooling, or its backward pass, has."""
    smaller, larger = sorted(max(x.numel(), 1) for x in (call.floats[0], call.results[0]))
    kernel = next((a for a in call.args if isinstance(a, list | tuple)), [1])
    return larger / smaller + 1 if "adaptive" in call.name else math.prod(kernel)


def _count_overlaps(call: Operation) -> float:
    """Return in at most how many of an average pooling's windows an element lies."""
    windows, input = (x.shape[-(3 if "3d" in call.name else 2) :] for x in call.floats[:2])
    if "adaptive" in call.name:
        pairs = zip(windows, input, strict=True)
        return float(math.prod(-(-count // n) + 1 if n % count else 1 for count, n in pairs))
    kernel = call.arguments["kernel_size"]
    each = np.ceil(np.divide(kernel, call.arguments["stride"] or kernel))
    return float(np.broadcast_to(each, len(input)).prod())


def _wrap_rounded(call: Operation, samples: Samples) -> Any:
    """Wrap rounded results. Counts and positions stay exact, and overflows may be infinite."""
    grid, dtype, exact = call.grid, dtype_name(call.float_dtype), [y[:1] for y in samples]
    is_constant = not call.is_tested and all(len(x.memory) == 1 for x in call.operand_shadows)
    if is_constant and all(y.equal(y.round()) and _is_representable(call, y, grid) for y in exact):
        return call.wrap(exact)
    if dtype in FORMATS and call.context.rounding.is_rounded:
        rounding = call.context.rounding
        samples = [call.apply(_allow_overflow, y, dtype, rounding) for y in samples]
    return call.wrap(samples, grid)


def _is_representable(call: Operation, samples: Tensor, dtype: str) -> bool:
    if len(samples) > 1:
        return False
    values = call.shadows.to_array(samples)
    return not any_nonzero(~equal_or_nan(round_to(values, dtype).astype(values.dtype), values))


def _allow_overflow(samples: Array, dtype: str, rounding: Arithmetic) -> Array:
    exact = samples[:1]
    # bfloat16 has float32's range, so float32 samples overflow by themselves.
    has_range = FORMATS[dtype].tiny <= FORMATS[get_dtype_name(samples.dtype)].tiny
    if has_range or not any_beyond(exact, FORMATS[dtype].largest):
        return samples
    beyond = np.isfinite(exact) & (np.abs(exact) > FORMATS[dtype].largest)
    if not any_nonzero(beyond):
        return samples
    return rounding.either(samples, lambda: np.where(beyond, np.copysign(np.inf, exact), samples))
