"""The noise of a step that rounds to codes, in a user's PyTorch or NumPy reference."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from opcheck.core.arrays import Array, as_array
from opcheck.core.dtypes import (
    any_beyond,
    any_nonzero,
    ignore_float_errors,
    max_magnitude,
    read_format,
    zero_nonfinite,
)
from opcheck.core.low_bit import E8M0, LOW_BIT_FORMATS
from opcheck.core.quantising import CodeChoice, code_choice
from opcheck.reference.arithmetic import Arithmetic
from opcheck.reference.rounding import QUANTISED, Rounded

# A sound kernel may round more often than its reference, as x * (1 / scale) does.
_CLOSE_GAIN = 2
# A value is clear of a boundary by this many roundings of itself, and of its code by this share of
# a step, short of which it hardly matters whether it is rounded.
_CLEAR_ROUNDINGS, _OFF_CODE = 3, 0.125
# Fewer values than this say nothing about a share of them.
_MIN_VALUES = 256


class Coding(NamedTuple):
    """How a tensor holds quantised values.

    is_scaled: they have been dequantised, or have met some other rounded arithmetic.
    is_packed: each element has several of 4 bits. is_float4: those are known to be e2m1.
    """

    is_float8: bool = False
    is_scaled: bool = False
    is_packed: bool = False
    is_float4: bool = False


class Quantiser(NamedTuple):
    """A step function, and the distance between its codes around each value.

    is_nearest: it takes the nearest code, as neither `floor` nor the exponent of a scale does.
    """

    round: Callable[[Array], Array]
    find_step: Callable[[Array], Array | float] = lambda _: 1.0
    is_nearest: bool = False


TO_WHOLE_NUMBERS = {
    "round": Quantiser(np.rint, is_nearest=True),
    **{name: Quantiser(getattr(np, name)) for name in ("floor", "ceil", "trunc")},
}


@ignore_float_errors
def quantise(
    quantiser: Quantiser, x: Array, perturbed: Array, rounding: Arithmetic, may_return: bool = True
) -> Array:
    """Return the codes of each sample. `perturbed` are the samples as a branch sees them.

    may_return: the codes may be an output, whose samples must reach as far as a kernel may err.
        For what is computed from them it is enough that a close call flips.
    """
    if len(x) == 1 or not isinstance(rounding, Rounded):
        return quantiser.round(perturbed)
    exact = x[:1]
    error = zero_nonfinite(x - exact)
    if quantiser.is_nearest and rounding.is_16_bit and exact.size >= _MIN_VALUES:
        rounding.events.add(QUANTISED)
        if code_choice.get() is CodeChoice.CLOSE:
            return quantiser.round(x + (_CLOSE_GAIN - 1) * error)
        if code_choice.get() is CodeChoice.FARTHER:
            return _take_farther(quantiser, exact, rounding.storage.unit)
    reach = np.abs(error)
    if may_return:  # errors that are in proportion to the values have a bound, and this is twice it
        worst = max_magnitude(np.where(error == 0, 0, error / exact))
        reach = 2 * worst * np.abs(exact) if worst < 1 else np.full_like(exact, np.inf)
    limit = np.maximum(reach, quantiser.find_step(exact))
    amplified = perturbed - exact
    is_far = np.isfinite(amplified) & (np.abs(amplified) > limit)
    return quantiser.round(np.where(is_far, exact + np.copysign(limit, amplified), perturbed))


def cast_to_narrow(
    name: str, x: Array, perturbed: Array, rounding: Arithmetic, may_return: bool = True
) -> Array:
    """Round to float8 or float4. Past its range a cast may saturate or not, as PyTorch's may."""
    form = LOW_BIT_FORMATS[name]
    quantiser = Quantiser(form.round, read_format(name).ulp, is_nearest=name != E8M0)
    codes = quantise(quantiser, x, perturbed, rounding, may_return)
    exact = x[:1]
    if form.overflow is None or not any_beyond(exact, form.largest):
        return codes
    unsaturated = form.round(exact, saturate=False)
    if not any_nonzero(overflows := ~np.isfinite(unsaturated) & ~np.isnan(exact)):
        return codes
    return rounding.either(codes, lambda: np.where(overflows, unsaturated, codes))


def saturate_noise(codes: Array, least: int, most: int) -> Array:
    """Keep noise from wrapping round an integer type that holds the exact value."""
    exact = codes[:1]
    return np.where((exact >= least) & (exact <= most), np.clip(codes, least, most), codes)


def _take_farther(quantiser: Quantiser, exact: Array, unit: float) -> Array:
    nearest, reach = quantiser.round(exact), (0.5 - _OFF_CODE) * quantiser.find_step(exact)
    margin = _CLEAR_ROUNDINGS * unit * np.abs(exact)
    is_clear = quantiser.round(exact - margin) == quantiser.round(exact + margin)
    below, above = quantiser.round(exact - reach), quantiser.round(exact + reach)
    return as_array(np.where(is_clear, np.where(below == nearest, above, below), nearest))
