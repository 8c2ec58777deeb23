"""Hard inputs with huge, tiny and non-finite values, which `standard` adds.

Sound kernels differ most here, so each kind suits only some references. A case is made only if the
reference, as PyTorch runs it in the case's own dtypes, comes near the exact answer.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from opcheck.api.torch.arguments import FORM
from opcheck.api.torch.changes import (
    MAX_TARGETS,
    Change,
    GivenCall,
    Technique,
    Techniques,
    apply_changes,
    attempt,
    is_same,
    set_values,
)
from opcheck.api.torch.compared import Tried
from opcheck.api.torch.dry_runs import DryRun
from opcheck.api.torch.hard_values import (
    ADDS_UP,
    RANKS,
    find_spread,
    is_normalised,
)
from opcheck.api.torch.indices import CUSTOM, read_values
from opcheck.cases.data import make_rng
from opcheck.core.case import Arguments, find_leaves
from opcheck.core.dtypes import FORMATS
from opcheck.core.operand import Operand

# A longer chain may be a recurrence, which a sound kernel solves in chunks.
_SHORT, _PLAIN, _SINGLE = 96, 8, 3
_MIXES = rf"{ADDS_UP}|{RANKS}|cum|prod|scatter|gather|index|sampl"
_EXPONENTIATES = r"exp(?!and)|softmax|loss|entropy|attention"
# A sound kernel may spread a NaN over a whole tile, or over a whole matrix.
_SPREADS = (
    rf"{CUSTOM}|conv|attention|linalg_(?!vector)|cholesky|solve|fft|upsample|grid_sampler|ctc"
)
_SELECTS = r"relu|clamp|threshold|where|masked_fill|hard|shrink|(max|min)imum"
_SKIPS_NAN = r"nansum|nanmedian|fmax|fmin"
# Squares pass float16's range, and exponentials that of float32.
_LARGE, _STEPS = 2.0**9, 4
# Squares and cubes still fit float32.
_HUGE = 2.0**36
# Below a usual epsilon, and above the floors that quantisers put under their scales.
_TINY, _TINY_FLOAT16 = 2.0**-20, 2.0**-10
_WIDE_EXPONENT, _WIDE_EXPONENT_FLOAT16 = 28, 7
_NEAR = 0.125


def list_extreme_values(call: GivenCall) -> Techniques:
    if call.calls > _SHORT or call.runs(CUSTOM):
        return
    has_products = call.reference.has_products
    floats = [name for name in call.zeroable if call.tensors[name].is_float]
    free = [name for name in call.free if name in floats][:MAX_TARGETS]

    def make_rare(
        make: Callable[..., Tried | None], *args: Any, words: str, is_long: bool = False
    ) -> Technique:
        return Technique(partial(make, call, *args), words, is_long, True, True)

    for name in [name for name in floats if name not in call.scales][: MAX_TARGETS + 1]:
        if not is_normalised(read_values(call.tensors[name])):
            yield f"tiny.{name}", make_rare(_shrink, name, words=f"{name} is tiny")
    exponents = [name for name, x in call.tensors.items() if x.dtype == "float8_e8m0fnu"]
    for name in exponents[: MAX_TARGETS * (not has_products)]:
        words = f"{name} holds the least scale of its type"
        yield f"least.{name}", make_rare(_lower_scales, name, words=words)
    for name in free:
        yield f"large.{name}", make_rare(_enlarge, name, _LARGE, words=f"{name} is large")
        if not (has_products or call.runs(_EXPONENTIATES)):
            yield f"huge.{name}", make_rare(_enlarge, name, _HUGE, words=f"{name} is huge")
    for name in free * (not (has_products or call.runs(_MIXES))):
        words = f"{name} has magnitudes from tiny to huge"
        yield f"wide.{name}", make_rare(_widen, name, False, words=words, is_long=True)
        if call.calls <= _SINGLE:
            words = f"{name} has magnitudes from all over its type's range"
            yield f"widest.{name}", make_rare(_widen, name, True, words=words, is_long=True)
        if call.calls == 1:
            words = f"{name} has values outside the function's domain"
            yield f"outside.{name}", make_rare(_leave_domain, name, words=words)
    is_fused_product = has_products and (call.calls > _PLAIN or call.runs(_EXPONENTIATES))
    if is_fused_product or call.runs(_SPREADS) or call.runs("nan_to_num"):
        return
    # What NaN becomes in a cast to codes, or among the ranks of computed values, is left open.
    run = call.reference.first_run
    results = [*run.dtypes, *(call.reference.tensors[name].dtype for name in run.written)]
    if not all(dtype in FORMATS for dtype in results) and (
        call.calls > _SINGLE or not call.runs(RANKS) or call.runs("softmax|sigmoid")
    ):
        return
    for name, (key, (where, value, words)) in product(free, _NONFINITE.items()):
        # Products that are split into several of a narrower type make NaN of an infinity.
        # So does a product with a mask, which is a sound way to select.
        if math.isnan(value) or not (has_products or call.runs(_SELECTS)):
            is_long = name == free[0] and key in ("nan", "nan_last")
            yield (
                f"{key}.{name}",
                make_rare(_plant, name, where, value, words=words.format(name), is_long=is_long),
            )


def _pick_few(x: Tensor) -> Tensor:
    """Pick a pair of neighbours and a lone element, away from where a scan or a maximum starts."""
    picked = torch.zeros(x.numel(), dtype=torch.bool)
    start = x.numel() // 3 // 2 * 2
    picked[start : start + 2] = picked[x.numel() * 5 // 7] = True
    return picked.view(x.shape)


def _pick_last(x: Tensor) -> Tensor:
    return (torch.arange(x.numel()) == x.numel() - 1).view(x.shape)


def _pick_lines(x: Tensor) -> Tensor:
    """Pick a whole line along each axis."""
    picked = torch.zeros(x.shape, dtype=torch.bool)
    for axis in range(x.ndim):
        picked.movedim(axis, -1)[(-1,) * (x.ndim - 1)] = True
    return picked


_NONFINITE = {
    "nan": (_pick_few, math.nan, "{} has a few NaNs"),
    "nan_last": (_pick_last, math.nan, "the last element of {} is NaN"),
    "inf": (_pick_few, math.inf, "{} has a few of +inf"),
    "minus_inf": (_pick_few, -math.inf, "{} has a few of -inf"),
    "minus_inf_lines": (_pick_lines, -math.inf, "{} has whole lines of -inf"),
}


def _shrink(call: GivenCall, name: str, dtype: str, arguments: Arguments) -> Tried | None:
    factor = _TINY_FLOAT16 if _has_float16(arguments) else _TINY
    return _try_finite(call, name, lambda x: x * factor, dtype, arguments)


def _lower_scales(call: GivenCall, name: str, dtype: str, arguments: Arguments) -> Tried | None:
    x = read_values(arguments[name])
    codes = x.view(torch.uint8).masked_fill(_pick_few(x).to(x.device), 0)
    lowered = replace(
        set_values(arguments[name], codes.view(x.dtype)), geometry=arguments[name].geometry
    )
    return call.try_call(dtype, arguments | {name: lowered})


def _enlarge(
    call: GivenCall, name: str, spread: float, dtype: str, arguments: Arguments
) -> Tried | None:
    # A sound kernel may store products in float16.
    if _has_float16(arguments) and (spread > _LARGE or call.reference.has_products):
        return None
    rounded = arguments | {FORM: replace(call.get_form(arguments), rounded=(name,))}

    def enlarge(x: Tensor) -> Tensor:
        """Values lie close or far apart, so that no exponential of a difference is subnormal."""
        unit = x / find_spread(x)
        return (unit * _STEPS).round() * (spread / _STEPS) + unit.clamp(-4, 4)

    return _try_finite(
        call,
        name,
        enlarge if spread == _LARGE else lambda x: x * (spread / find_spread(x)),
        dtype,
        rounded,
    )


def _widen(
    call: GivenCall, name: str, is_whole: bool, dtype: str, arguments: Arguments
) -> Tried | None:
    """Spread the exponents, but for the elements whose results would not fit.

    Over the whole range, only the forward pass is judged. A GPU may flush what is near its end.
    """
    x, form = read_values(arguments[name]).double(), FORMATS[arguments[name].dtype]
    most = _WIDE_EXPONENT_FLOAT16 if _has_float16(arguments) else _WIDE_EXPONENT
    low, high = (math.log2(form.tiny) / 2, math.log2(form.largest)) if is_whole else (-most, most)
    exponents = make_rng("wide", name).uniform(low, high, x.shape)
    wide = x.sign() * torch.as_tensor(exponents).to(x).exp2()
    arguments = _freeze(arguments) if is_whole else arguments
    run = call.reference.evaluate(apply_changes({name: lambda _: wide}, arguments), dtype)
    for key, y in run.values.items():
        own = FORMATS.get(run.dtypes[key] if isinstance(key, int) else arguments[key].dtype)
        if own and y.shape == x.shape:
            wide = wide.where(y.to(x.device).abs() < own.largest / 2, x)
    return _try_finite(call, name, lambda _: wide, dtype, arguments)


def _leave_domain(call: GivenCall, name: str, dtype: str, arguments: Arguments) -> Tried | None:
    """Give both signs and a wider spread for the forward pass, if that makes NaN of some."""

    def change(x: Tensor) -> Tensor:
        factors = make_rng("outside").uniform(-_STEPS, _STEPS, x.shape)
        return x * torch.as_tensor(factors).to(x)

    changed = apply_changes({name: change}, _freeze(arguments))
    run = call.reference.evaluate(changed, dtype)
    has_nan = any(y.isnan().any() for y in run.values.values())
    return (changed, run) if has_nan and _is_reached_by_pytorch(call, changed, run) else None


def _try_finite(
    call: GivenCall, name: str, change: Change, dtype: str, arguments: Arguments
) -> Tried | None:
    tried = call.change({name: change}, dtype, arguments)
    return tried if tried and _is_reached_by_pytorch(call, *tried) else None


def _plant(
    call: GivenCall, name: str, pick: Change, value: float, dtype: str, arguments: Arguments
) -> Tried | None:
    """Plant NaN or an infinity for the forward pass, if each NaN in the answer follows from a NaN.

    One that comes of inf - inf, or of a product with a mask's zero, depends on the formula.
    """
    picked, arguments = pick(read_values(arguments[name])), _freeze(arguments)

    def evaluate(filler: float) -> Tried:
        changes = {name: lambda x: x.masked_fill(picked.to(x.device), filler)}
        changed = apply_changes(changes, arguments)
        return changed, call.reference.evaluate(changed, dtype)

    changed, run = evaluate(value)
    spoilt = {key: y.isnan() for key, y in run.values.items() if y.isnan().any()}
    if spoilt and not math.isnan(value):
        return None
    # What a comparison makes of NaN depends on which way round it is written.
    is_ranked = any(dtype not in FORMATS for dtype in run.dtypes)
    if math.isnan(value) and not (spoilt or is_ranked or call.runs(_SKIPS_NAN)):
        return None
    if spoilt:
        low, high = (evaluate(filler)[1].values for filler in (-_LARGE, _LARGE))
        if any((is_nan & (low[key] == high[key])).any() for key, is_nan in spoilt.items()):
            return None
    return (changed, run) if _is_reached_by_pytorch(call, changed, run) else None


def _freeze(arguments: Arguments) -> Arguments:
    operands = find_leaves(arguments, Operand)
    return arguments | {name: replace(x, requires_grad=False) for name, x in operands}


def _has_float16(arguments: Arguments) -> bool:
    return any(x.dtype == "float16" for _, x in find_leaves(arguments, Operand))


def _is_reached_by_pytorch(call: GivenCall, arguments: Arguments, run: DryRun) -> bool:
    """False if the reference itself overflows on the way, in its tensors' own dtypes."""

    def run_on(device: torch.device) -> dict[Any, Tensor]:
        tensors = {
            name: read_values(x).to("cpu" if x.on_host else device, copy=True)
            for name, x in find_leaves(arguments, Operand)
        }
        with torch.no_grad():
            return (
                dict[Any, Tensor](enumerate(call.reference.function(**arguments | tensors)))
                | tensors
            )

    def is_near(got: Tensor, exact: Tensor) -> bool:
        got, finite = got.to(exact), exact.isfinite()
        errors, sizes = (got - exact)[finite].abs(), exact[finite].abs()
        is_close = not finite.any() or bool(errors.max() <= _NEAR * sizes.max())
        return is_close and is_same(got[~finite], exact[~finite])

    # Only a reference that makes tensors on the device needs that, and small cases run on the host.
    found = attempt(run_on, call.reference.device if run.device else torch.device("cpu"))
    found = found or attempt(run_on, call.reference.device)
    if not found:
        return True
    return all(
        is_near(found[key], y)
        for key, y in run.values.items()
        if found[key].is_floating_point() and found[key].itemsize > 1
    )
