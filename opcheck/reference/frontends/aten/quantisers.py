"""The rules of the calls that make codes: `round` and its kin, and casts to narrow types."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opcheck.core.arrays import Array
from opcheck.core.dtypes import NARROW_DTYPES
from opcheck.core.low_bit import LOW_BIT_FORMATS
from opcheck.reference.frontends.aten import noise
from opcheck.reference.frontends.aten.codes import holds_codes, is_narrow, read_to_round
from opcheck.reference.frontends.aten.operation import Operation, dtype_name
from opcheck.reference.frontends.aten.shadow_storage import PAIRS
from opcheck.reference.quantising import (
    TO_WHOLE_NUMBERS,
    Coding,
    Quantiser,
    cast_to_narrow,
    quantise,
    saturate_noise,
)


def round_to_whole(call: Operation) -> Any:
    if call.kwargs.get("decimals") or not call.floats:
        return noise.step(call)
    [x], quantiser = call.tensors, TO_WHOLE_NUMBERS[call.name]
    if (shadow := call.shadows.find(x)) and shadow.made_by == "log2":
        quantiser = quantiser._replace(is_nearest=False)
    return _wrap_codes(call, _run(call, partial(quantise, quantiser), x))


def find_buckets(call: Operation) -> Any:
    """Run `bucketize` or `searchsorted`, by which references round to a table such as float4's."""
    pair = call.tensors[:: 1 if call.name == "bucketize" else -1]
    if len(pair) != 2 or len(call.floats) != 2 or pair[1].ndim != 1 or len(pair[1]) < 2:
        return noise.step(call)
    shadows, (x, edges) = call.shadows, pair
    if len(rows := shadows.read(edges)) > 1:
        return noise.step(call)
    table, right = (
        rows[0].contiguous(),
        call.kwargs.get("right") or call.kwargs.get("side") == "right",
    )

    def locate(values: Array) -> Tensor:
        return torch.bucketize(shadows.from_array(values).contiguous(), table, right=right)

    def find_width(values: Array) -> Array:
        return shadows.to_array(table.diff()[(locate(values) - 1).clamp(0, len(table) - 2)])

    quantiser = Quantiser(lambda v: shadows.to_array(locate(v).double()), find_width, True)
    return _wrap_codes(call, _run(call, partial(quantise, quantiser), x))


def cast_to_integers(call: Operation) -> Any:
    source, target = call.tensors[-1], call.results[0].dtype
    if target is torch.bool or not source.is_floating_point():
        return noise.step(call)
    codes = _run(call, partial(quantise, TO_WHOLE_NUMBERS["trunc"]), source)
    limits = torch.iinfo(target)
    if len(codes) > 1 and target.itemsize < 4:
        codes = call.shadows.apply(saturate_noise, codes, limits.min, limits.max)
    [samples] = call.run([*call.operands[:-1], codes])
    is_new = target.itemsize == 1 and not holds_codes(call.shadows, source)
    return _wrap_codes(call, samples) if is_new else call.wrap([samples])


def find_narrow_dtype(call: Operation) -> torch.dtype | None:
    """Return the dtype of a call's results, if that is a float of 8 bits or fewer."""
    own = call.tensors[0] if call.name == "copy" else next(iter(call.floats), None)
    dtype = call.kwargs.get("dtype") or (None if own is None else own.dtype)
    return dtype if dtype and is_narrow(dtype) and call.gives_floats else None


def store_narrow(call: Operation, dtype: torch.dtype) -> Any:
    """Run a call whose results have a narrow type. Most such calls are casts, or move values."""
    name, call.float_dtype = dtype_name(dtype), dtype
    is_cast, is_known = call.name in ("_to_copy", "copy"), name in NARROW_DTYPES
    if dtype is PAIRS or not (is_cast or is_known):
        return noise.move(call)
    if not is_cast:
        return call.wrap([call.shadows.apply(LOW_BIT_FORMATS[name].round, y) for y in call.run()])
    source, shape = call.tensors[-1], call.results[0].shape
    if is_known:
        codes = _run(call, partial(cast_to_narrow, name), source)
    else:  # one of the fnuz types, which only an intermediate may have
        codes = read_to_round(call.context, source).to(dtype).to(call.shadows.dtype)
    leading = [1] * (len(shape) - source.ndim)
    return call.wrap([codes.reshape(len(codes), *leading, *source.shape).expand(-1, *shape)])


def _run(call: Operation, step: Callable[..., Array], x: Tensor) -> Tensor:
    shadows, context = call.shadows, call.context
    rows, perturbed = shadows.read(x), read_to_round(context, x)
    rounding = context.rounding_to(context.choose_grid(x.dtype, call.is_tested))
    if holds_codes(shadows, x) or not x.is_floating_point():  # their flips are final
        rows = rows[:1]
    arrays = (shadows.to_array(each.to(shadows.dtype)) for each in (rows, perturbed))
    return shadows.from_array(step(*arrays, rounding, context.returns_codes))


def _wrap_codes(call: Operation, samples: Tensor) -> Tensor:
    y: Tensor = call.wrap([samples])
    call.shadows[y.untyped_storage()].coding = Coding()
    return y
