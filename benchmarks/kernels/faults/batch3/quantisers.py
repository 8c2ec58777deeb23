"""Faults in scaled quantisation. Each changes one step of a quantiser."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from benchmarks.kernels.fault import Fault, Kind, Witness
from benchmarks.kernels.witness import Probe, distance, randn, tensors_in
from opcheck.backends.torch.kernels import KERNELS
from opcheck.backends.torch.kernels.low_bit import expand_scales, quantize_scaled
from opcheck.core.scaling import E4M3, Block, get_scheme, resolve_block


def _round_to_float(name: str, x: Tensor) -> Tensor:
    return torch.from_numpy(np.array(x.numpy().astype(getattr(ml_dtypes, name)), np.float32))


def _round(codes: str, steps: Tensor) -> Tensor:
    return steps.round() if codes.startswith("int") else _round_to_float(codes, steps)


def _saturate(codes: str, steps: Tensor) -> Tensor:
    name = "int8" if codes == "int8" else getattr(ml_dtypes, codes)
    limits = (ml_dtypes.iinfo if codes.startswith("int") else ml_dtypes.finfo)(name)
    return steps.clamp(float(limits.min), float(limits.max))


def _find_amax(x: Tensor, block: Block, size: Callable[[Tensor], Tensor]) -> Tensor:
    rows, columns = resolve_block(x.shape, block)
    amax = torch.max_pool2d(size(x)[None], (rows, columns), ceil_mode=True)[0]
    return amax if block else amax[0, 0]


def _keep(x: Tensor) -> Tensor:
    return x


@dataclass(frozen=True)
class Quantiser:
    """Multiplies by the scale's reciprocal, and rounds with ml_dtypes."""

    size: Callable[[Tensor], Tensor] = torch.abs
    least: float = 1e-10
    largest: Callable[[float], float] = lambda largest: largest
    exponent: Callable[[Tensor], Tensor] = torch.floor
    narrows_scale: bool = False
    pick_scale: Callable[[Tensor], Tensor] = _keep
    saturate: Callable[[str, Tensor], Tensor] = _saturate
    round: Callable[[str, Tensor], Tensor] = _round
    low_nibble: int = 0

    def __call__(
        self, input: Tensor, format: str = E4M3, block: Block = None, scale: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        shipped = quantize_scaled(input, format, block, scale)  # which refuses invalid calls
        if not input.numel():
            return shipped
        scheme, x, rest = get_scheme(format, block), input.float(), []
        amax, largest = _find_amax(x, scheme.block, self.size), self.largest(scheme.largest)
        if format.startswith("mx"):
            power = self.exponent(amax.double().log2()) - np.floor(np.log2(largest))
            used = scale = power.clamp(-127).exp2().float()
        elif format == "nvfp4":
            overall = amax.max().clamp(self.least) / (448 * largest) if scale is None else scale
            scale = _round(E4M3, (amax / (largest * overall)).clamp(max=448))
            used, rest = (scale * overall).where(scale != 0, torch.inf), [overall.clone()]
        elif scale is None:
            scale = amax.clamp(self.least) / largest
            used = scale = scale.to(input.dtype).float() if self.narrows_scale else scale
        else:
            used = scale = scale.clone()
        steps = x * (1 / expand_scales(self.pick_scale(used), x.shape, scheme.block))
        values = self.round(scheme.codes, self.saturate(scheme.codes, steps))
        return (
            self._store(values, scheme.codes, shipped[0].dtype),
            scale.to(shipped[1].dtype),
            *rest,
        )

    def _store(self, values: Tensor, codes: str, dtype: torch.dtype) -> Tensor:
        if dtype is not torch.uint8:
            return (values.int() if codes == "int8" else values).to(dtype)
        bits = values.nan_to_num().numpy().astype(getattr(ml_dtypes, codes)).view(np.uint8) & 15
        low, high = bits[:, self.low_nibble :: 2], bits[:, 1 - self.low_nibble :: 2]
        return torch.from_numpy(low | high << 4)


def differs_on(draw: Callable[[], tuple[Any, ...]], **options: Any) -> Witness:
    """Compare with PyTorch's composed kernel on the same tensors, since codes cannot be widened."""

    def witness(probe: Probe) -> list[float]:
        args = draw()
        got, wanted = (tensors_in(f(*args, **options)) for f in (probe.kernel, KERNELS[probe.op]))
        return [distance(*pair) for pair in zip(got, wanted, strict=True)]

    return witness


def _plant(kind: Kind, witness: Witness, **changes: Any) -> Fault:
    return Fault(
        "quantize_scaled", kind, lambda faulty: Quantiser(**changes if faulty else {}), witness
    )


def _on(x: Callable[[], Tensor] = lambda: randn(4, 256), **options: Any) -> Witness:
    return differs_on(lambda: (x(),), **options)


def _round_half_away(codes: str, steps: Tensor) -> Tensor:
    return _round(codes, steps * (1 + 2.0**-22))


def _round_towards_zero(codes: str, steps: Tensor) -> Tensor:
    return steps.trunc() if codes.startswith("int") else _round(codes, steps)


def _flush_subnormal_codes(codes: str, steps: Tensor) -> Tensor:
    return _round(codes, steps.where((steps.abs() >= 2.0**-6) | (codes != E4M3) | steps.isnan(), 0))


def _round_through_bfloat16(codes: str, steps: Tensor) -> Tensor:
    return _round(codes, steps.bfloat16().float())


def _only_for(wanted: str) -> Callable[[str, Tensor], Tensor]:
    return lambda codes, steps: steps if codes == wanted else _saturate(codes, steps)


_SMALL, _ONE = torch.tensor(2.0**-10), torch.tensor(1.0)

quantize_scaled_uses_the_next_blocks_scale = _plant(
    Kind.FORMULA, _on(block=(1, 128)), pick_scale=lambda s: s.roll(-1, 1) if s.ndim else s
)
quantize_scaled_swaps_nibbles = _plant(Kind.FORMULA, _on(format="int4"), low_nibble=1)
quantize_scaled_lets_float8_overflow = _plant(
    Kind.RANGE, _on(scale=_SMALL), saturate=_only_for(E4M3)
)
quantize_scaled_lets_int8_wrap = _plant(
    Kind.RANGE, _on(format="int8", scale=_SMALL), saturate=_only_for("int8")
)
quantize_scaled_truncates_integers = _plant(
    Kind.FORMULA, _on(format="int8"), round=_round_towards_zero
)
quantize_scaled_rounds_ties_away = _plant(
    Kind.FORMULA,
    _on(lambda: torch.full((1, 2), 2.5), format="int8", scale=_ONE),
    round=_round_half_away,
)
quantize_scaled_flushes_subnormal_codes = _plant(
    Kind.RANGE, _on(lambda: randn(4, 32) / 100, scale=_ONE), round=_flush_subnormal_codes
)
quantize_scaled_rounds_twice = _plant(
    Kind.ACCUMULATOR, _on(format="int8"), round=_round_through_bfloat16
)
quantize_scaled_takes_the_signed_maximum = _plant(Kind.FORMULA, _on(block=(1, 32)), size=torch.relu)
quantize_scaled_divides_a_zero_row_by_zero = _plant(
    Kind.NONFINITE, _on(lambda: torch.zeros(2, 32), block=(1, -1)), least=0
)
quantize_scaled_scales_to_the_range_of_e4m3fnuz = _plant(
    Kind.DTYPE, _on(), largest=lambda largest: 240 if largest == 448 else largest
)
quantize_scaled_rounds_the_mx_exponent = _plant(
    Kind.FORMULA, _on(format="mxfp8"), exponent=torch.round
)
quantize_scaled_keeps_its_scale_in_16_bits = _plant(
    Kind.ACCUMULATOR, _on(lambda: randn(4, 256).bfloat16(), block=(1, 32)), narrows_scale=True
)
