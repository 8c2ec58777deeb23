"""Single runs of a PyTorch reference, which show what it returns and where it must be judged."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from opcheck.api.torch.memory import MemoryEstimate
from opcheck.core.arrays import LARGE_ELEMENTS, Array, Device, Shape, move_to
from opcheck.core.case import find_leaves
from opcheck.core.dtypes import (
    FORMATS,
    HALF_DTYPES,
    all_finite,
    ignore_float_errors,
    max_magnitude,
    round_to,
)
from opcheck.core.operand import Operand
from opcheck.core.precision import Precision
from opcheck.core.torch.array import TorchDevice, to_tensor
from opcheck.reference.arithmetic import EXACT, Arithmetic, NeedsFloat64
from opcheck.reference.engine import Var, backpropagate, using
from opcheck.reference.frontends.aten.bridge import Pass
from opcheck.reference.frontends.aten.footprint import size_watcher
from opcheck.reference.frontends.aten.rules import RULES
from opcheck.reference.frontends.aten.shadow_storage import ShadowStorage
from opcheck.reference.rounding import Rounded
from opcheck.reference.width import fits_float32, to_samples

# A reference that ranks stays on the host for this many times longer, since ties are matched there.
_ROOM_FOR_TIES = 4
# A reference is large as well if its tensors add up to this many of the largest small one.
_MAX_HOST_TENSORS = 256
# A reference that makes more ATen calls is costly at any size, as a long recurrence is.
MANY_CALLS = 1000


class DryRun(NamedTuple):
    """What one run of the reference showed.

    dtypes, shapes: of its outputs. written: the inputs that it changed.
    seen: counts its ATen calls by name. fits: every input and output is finite in its own dtype.
    largest: the elements of its largest tensor. device: where to judge it, if it is large.
    samples_per_pass: how many noise samples to draw side by side there.
    has_finite_gradients: it is true as well for a run that takes none.
    packings: the format of each packed output by position, and of each such input that it wrote.
    values: if they were asked for, those of the outputs by position, and of the written inputs.
    """

    dtypes: list[str]
    shapes: list[Shape]
    written: list[str]
    seen: Counter[str]
    fits: bool
    largest: int
    device: Device | None
    samples_per_pass: int
    has_finite_gradients: bool
    packings: Mapping[int | str, str]
    values: Mapping[int | str, Tensor] = {}

    def place(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments of this run, each operand with the device to judge it on."""
        operands = find_leaves(arguments, Operand)
        return {**arguments, **{name: replace(x, device=self.device) for name, x in operands}}


class TooLarge(BaseException):
    """The reference passes one of the run's limits. No user's handler may catch this."""


class DryRunner:
    """Runs one reference, which takes its tensors by name. device: that of the user's inputs."""

    def __init__(self, function: Callable[..., list[Tensor]], device: torch.device) -> None:
        self._function = function
        # Other accelerators may lack float64 or the fused kernels, so the CPU judges for them.
        self._device = TorchDevice(device if device.type == "cuda" else torch.device("cpu"))

    def run(
        self,
        arguments: Mapping[str, Any],
        dtype: str,
        is_noisy: bool = False,
        with_gradients: bool = False,
        most: float = math.inf,
        keeps_values: bool = False,
        most_calls: float = math.inf,
    ) -> DryRun:
        """Run on the host, or on the device if that turns out to be too large.

        Raises TooLarge for a tensor of over `most` elements or for over `most_calls` ATen calls,
        DoesNotFit if the case could not be judged in the memory that is free, and whatever the
        reference raises.
        """
        operands = dict(find_leaves(arguments, Operand))
        inputs = max((x.size for x in operands.values()), default=0)
        if inputs > most:
            raise TooLarge
        function = partial(self._function, **{k: arguments[k] for k in arguments.keys() - operands})
        attempt = _Attempt(
            function, operands, dtype, is_noisy, with_gradients, keeps_values, most_calls
        )
        if inputs <= LARGE_ELEMENTS:
            with suppress(TooLarge):
                return attempt.run(None, min(most, LARGE_ELEMENTS))
        found = attempt.run(self._device, most)
        stays = _ranks(found.seen) and found.largest <= LARGE_ELEMENTS * _ROOM_FOR_TIES
        return found._replace(device=None) if stays else found


class _Attempt(NamedTuple):
    function: Callable[..., list[Tensor]]
    operands: Mapping[str, Operand]
    dtype: str
    is_noisy: bool
    with_gradients: bool
    keeps_values: bool
    most_calls: float

    def run(self, device: TorchDevice | None, most: float) -> DryRun:
        estimate = MemoryEstimate(device, self.operands, self.dtype)
        with estimate.explaining_shortage():
            values = {name: _make_values(x, device) for name, x in self.operands.items()}
            if device and self.dtype in HALF_DTYPES and fits_float32(values.values()):
                with suppress(NeedsFloat64):
                    return copy_context().run(self._run_in, "float32", values, estimate, most)
            return copy_context().run(self._run_in, "float64", values, estimate, most)

    @ignore_float_errors
    def _run_in(
        self, width: str, values: Mapping[str, Array], estimate: MemoryEstimate, most: float
    ) -> DryRun:
        def watch(size: int, shadows: ShadowStorage) -> None:
            is_full = not estimate.device and shadows.created > LARGE_ELEMENTS * _MAX_HOST_TENSORS
            if size > most or is_full or run.seen.total() > self.most_calls:
                raise TooLarge
            estimate.add_tensor(size, shadows)

        size_watcher.set(watch)
        device, run = estimate.device, Pass(self.dtype)
        dtypes = {name: str(x.dtype) for name, x in self.operands.items()}
        with using(self._make_rounding(width, device)):
            inputs = {
                name: Var(
                    to_samples(values[name], device, width),
                    requires_grad=self.with_gradients and x.requires_grad,
                )
                for name, x in self.operands.items()
            }
            outputs = run(self.function, inputs, dtypes)
            estimate.add_outputs(sum(y.size for y in outputs))
            has_finite_gradients = True
            if tracked := [x for x in inputs.values() if x.requires_grad]:
                seeds = [(y, Var(np.ones_like(y.samples[:1]))) for y in outputs if y.requires_grad]
                has_finite_gradients = all(
                    all_finite(g.exact) for g in backpropagate(seeds, tracked)
                )
        every = zip([*inputs.values(), *outputs], [*dtypes.values(), *run.dtypes], strict=True)
        fits = all(max_magnitude(x.exact) <= FORMATS[d].largest for x, d in every if d in FORMATS)
        shapes = [y.shape for y in outputs]
        # Ties are ordered for one sample at a time.
        is_batched = run.seen.total() > MANY_CALLS and not _ranks(run.seen)
        count = estimate.count_samples_per_pass() if is_batched else 1
        results: dict[Any, Var] = dict(enumerate(outputs)) | {n: inputs[n] for n in run.written}
        kept = {key: to_tensor(y.exact) for key, y in results.items() if self.keeps_values}
        return DryRun(
            run.dtypes,
            shapes,
            run.written,
            run.seen,
            fits,
            estimate.largest,
            device,
            count,
            has_finite_gradients,
            run.packings,
            kept,
        )

    def _make_rounding(self, width: str, device: Device | None) -> Arithmetic:
        if not self.is_noisy:
            return EXACT
        samples, unit = 1 if device else 2, FORMATS[width].unit
        return Rounded.from_precision(Precision(), self.dtype, Random(0), samples, 1, unit)


def _ranks(seen: Counter[str]) -> bool:
    return any(RULES[name].ranks for name in RULES.keys() & seen)


def _make_values(operand: Operand, device: Device | None) -> Array:
    prepare: Any = operand.prepare
    return round_to(move_to(device, prepare()), str(operand.dtype))
