"""One random call with PyTorch's answer in float64, and whether it tells two kernels apart."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import ml_dtypes
import numpy as np
import torch

from benchmarks.mutants.search.calls import list_generators
from benchmarks.mutants.search.fuzz import Fuzz
from opcheck.backends.binding import flatten, invoke
from opcheck.backends.torch.kernels import KERNELS
from opcheck.backends.torch.kernels.recurrent import LAYERS
from opcheck.backends.torch.kernels.unrolled import unroll_recurrent
from opcheck.core.arrays import Array
from opcheck.core.call import Buffer, Call, Outcome
from opcheck.core.case import find_leaves, substitute
from opcheck.core.dtypes import FLOAT_DTYPES
from opcheck.core.spec import OpSpec

Tensors = dict[str, Array]
# A mutant must err this many times as much as rounding explains.
FACTOR = 8
# The original is right while it errs less than this share of a tensor's greatest magnitude.
_RIGHT = {"float64": 1e-9, "float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}
# The ranges of some moves of all inputs, in roundings.
_NUDGES = ((0.5, 1), (-1, -0.5), *[(-1, 1)] * 4)
# PyTorch's own recurrent layers take no empty sequence, and no lone state of an LSTM.
_ANSWERS = KERNELS | {op: partial(unroll_recurrent, op, max_steps=np.inf) for op in LAYERS}


class InvalidCall(Exception):
    """PyTorch refuses it."""


class Probe:
    """The call that a seed draws. The same seed, dtypes and size give the same call anywhere."""

    def __init__(self, op: OpSpec, seed: str, dtypes: Sequence[str], most_elements: int) -> None:
        self._op, self._fuzz = op, Fuzz(seed, dtypes, most_elements)
        with np.errstate(all="ignore"):
            self._arguments = list_generators()[op.name](self._fuzz, op.name)
            self._buffers = dict(find_leaves(self._arguments, Buffer))
            self.call = Call(op, self._fuzz.dtype, self._arguments)
            self._passed = self._forward()
            if any(buffer.requires_grad for buffer in self._buffers.values()):
                self.call = replace(self.call, upstream=tuple(map(self._pull, self._passed[1])))

    def _pull(self, y: torch.Tensor) -> Buffer | None:
        if not y.is_floating_point():
            return None
        dtype = self._fuzz.upstream_dtype
        return self._fuzz.tensor(tuple(y.shape), dtype=dtype, learns=False, is_finite=True)

    def describe(self) -> str:
        def show(value: Any) -> str:
            if isinstance(value, list):
                return f"[{', '.join(map(show, value))}]"
            if not isinstance(value, Buffer):
                return repr(value)[:60]
            words = [self._fuzz.notes.get(id(value.base)), "learns" * value.requires_grad]
            return f"<{value.base.dtype}{list(value.shape)} {' '.join(filter(None, words))}>"

        given = self._arguments | (
            {"upstream": [*self.call.upstream]} if self.call.upstream else {}
        )
        return ", ".join(f"{name}={show(value)}" for name, value in given.items())

    def tell(self, mutant: Outcome | str, original: Outcome) -> str | None:
        """Say how the mutant is wrong, if the original is right. A string says how it died."""
        if original.error:
            return None
        if isinstance(mutant, Outcome) and mutant.error:
            if mutant.error.kind == "unsupported":
                return None
            mutant = f"raises {mutant.error.message[:100]}"
        with np.errstate(all="ignore"):
            good = self._read(original)
            if isinstance(mutant, str):
                return mutant if self._is_right(good) else None
            bad = self._read(mutant)
            changed = [name for name in good if not _is_same(good[name], bad.get(name))]
            if not changed:
                return self._find_stray_write(mutant, original)
            if not self._is_right(good):
                # Its forward pass may be right all the same.
                good = {name: x for name, x in good.items() if not name.startswith("gradient")}
                changed = [name for name in changed if name in good and self._is_right(good)]
            return next(
                filter(None, (self._compare(n, bad.get(n), good[n]) for n in changed)), None
            )

    def _find_stray_write(self, mutant: Outcome, original: Outcome) -> str | None:
        for name, buffer in self._buffers.items():
            strays = [buffer.find_writes_outside(x.state[name]).size for x in (mutant, original)]
            if strays[0] and not strays[1]:
                return f"writes into the gaps of {name}"
        return None

    def _read(self, outcome: Outcome) -> Tensors:
        found: dict[str, Any] = {f"output {n}": y for n, y in enumerate(outcome.outputs)}
        for name, buffer in self._buffers.items():
            found[f"{name} afterwards"] = buffer.view(outcome.state.get(name))
            if buffer.requires_grad and any(self.call.upstream):
                gradient = outcome.gradients.get(name)
                zeros = np.zeros(buffer.shape, buffer.base.dtype)
                found[f"gradient of {name}"] = zeros if gradient is None else gradient
        return found

    def _forward(self, nudge: int = 0, dtype: torch.dtype = torch.float64) -> tuple[Any, list[Any]]:
        def convert(buffer: Buffer, widens: bool = True) -> torch.Tensor:
            x = np.array(buffer.view(), order="C")
            if x.dtype.name not in FLOAT_DTYPES or not widens:
                bits = torch.from_numpy(x.view(f"i{x.itemsize}"))
                return bits.view(getattr(torch, x.dtype.name))
            wide = torch.from_numpy(self._nudge(x, nudge)).to(dtype)
            return wide.requires_grad_(buffer.requires_grad)

        inputs = {name: convert(buffer) for name, buffer in self._buffers.items()}
        replaced = {
            name: convert(value, widens=False) if isinstance(value, Buffer) else value
            for name, value in self._fuzz.in_float64.items()
        }
        arguments = substitute(self._arguments, inputs) | replaced
        try:
            returned = invoke(_ANSWERS[self._op.name], self._op.signature, arguments)
        except Exception as error:
            raise InvalidCall(f"{self._op.name}({self.describe()}): {error}") from None
        return inputs, [y for y in flatten(returned) if y is not None]

    def _nudge(self, x: Array, number: int) -> Array:
        """Widen, and move each element by up to one rounding."""
        wide = x.astype(float, order="C")
        if not number:
            return wide
        limits, numbers = ml_dtypes.finfo(x.dtype), self._fuzz.numbers
        step = _finite(wide) * float(limits.eps) + float(limits.smallest_subnormal)
        return np.asarray(wide + step * numbers.uniform(*_NUDGES[number - 1], x.shape))

    def _answer(self, passed: tuple[Any, list[Any]], nudge: int = 0) -> Tensors:
        inputs, outputs = passed
        found = {f"output {n}": y for n, y in enumerate(outputs)}
        found |= {f"{name} afterwards": x for name, x in inputs.items()}
        learning = {name: x for name, x in inputs.items() if x.requires_grad}
        found |= {f"gradient of {name}": torch.zeros_like(x) for name, x in learning.items()}
        pulls = zip(outputs, self.call.upstream, strict=False)
        pairs = [(y, self._nudge(g.view(), nudge)) for y, g in pulls if g and y.requires_grad]
        if pairs:
            ys, gs = [y for y, _ in pairs], [torch.from_numpy(g).to(y.dtype) for y, g in pairs]
            gradients = torch.autograd.grad(ys, [*learning.values()], gs, materialize_grads=True)
            found |= {f"gradient of {n}": g for n, g in zip(learning, gradients, strict=True)}
        plain = {n: x.detach().double() if x.is_floating_point() else x for n, x in found.items()}
        return {name: self._widen(name, x.numpy()) for name, x in plain.items()}

    def _widen(self, name: str, x: Array) -> Array:
        if x.dtype.kind in "iub":
            return x
        x = x.astype(float)
        return self._fuzz.change_gradient(x) if name.startswith("gradient") else x

    @cached_property
    def _exact(self) -> Tensors | None:
        try:
            return self._answer(self._passed)
        except RuntimeError:  # PyTorch lacks this gradient
            return None

    @cached_property
    def _nearby(self) -> list[Tensors]:
        """The answers for inputs that are one rounding away: what conditioning and ties explain."""
        return [self._answer(self._forward(n), n) for n in range(1, len(_NUDGES) + 1)]

    @cached_property
    def _in_float32(self) -> Tensors:
        """What the range and rounding of float32 explain, though an original may be free of it."""
        return self._answer(self._forward(dtype=torch.float32))

    @cached_property
    def _has_finite_inputs(self) -> bool:
        return all(np.isfinite(b.view().astype(float)).all() for b in self._buffers.values())

    def _errors(self, name: str, got: Array) -> Array:
        """By element. One that has no gradient has none, and an overflow may give inf or NaN."""
        exact, x = (self._exact or {})[name], self._widen(name, got)
        if x.dtype.kind in "iub":
            return np.asarray(x != exact, float)
        errors = np.where(_is_equal(x, exact.astype(got.dtype)), 0, abs(x - exact))
        if name.startswith("gradient") or self._has_finite_inputs:
            is_defined = np.isfinite(exact) | (np.isfinite(x) & (not name.startswith("gradient")))
            errors = np.where(is_defined, errors, 0)
        return np.nan_to_num(errors, nan=np.inf, posinf=np.inf)

    def _is_right(self, good: Tensors) -> bool:
        if not self._exact or any(
            x.shape != np.shape(self._exact.get(n, [[]])) for n, x in good.items()
        ):
            return False
        for name, x in good.items():
            if x.dtype.name not in FLOAT_DTYPES:
                allowed = 0.0
            else:
                share = max(_RIGHT[x.dtype.name], _RIGHT.get(self.call.dtype, 0))
                allowed = share * _finite(self._exact[name]).max(initial=0)
                allowed += float(ml_dtypes.finfo(x.dtype).tiny)
            if self._errors(name, x).max(initial=0) > allowed:
                return False
        return True

    def _compare(self, name: str, bad: Array | None, good: Array) -> str | None:
        if bad is None or (bad.shape, bad.dtype) != (good.shape, good.dtype):
            return f"{name} is {'missing' if bad is None else f'{bad.dtype}{list(bad.shape)}'}"
        errors = self._errors(name, bad)
        for excuse in self._list_excuses(name, good):
            is_alone = self._fuzz.is_elementwise
            excess = errors > FACTOR * (excuse if is_alone else np.max(excuse, initial=0))
            errors = np.where(excess, errors, 0)
            if not excess.any():
                return None
        at = np.unravel_index(errors.argmax(), errors.shape)
        values = (float(x[at]) for x in (bad, good, (self._exact or {})[name]))
        text = "is {:.9g}, the original's {:.9g} and PyTorch's {:.9g}".format(*values)
        return f"{name}{[*map(int, at)]} {text}; {np.count_nonzero(errors)} of {errors.size} differ"

    def _list_excuses(self, name: str, good: Array) -> Iterator[Array]:
        """Errors that rounding explains, the cheapest to work out first."""
        exact = (self._exact or {})[name]
        yield self._errors(name, good)
        if is_float := good.dtype.name in FLOAT_DTYPES:
            limits = ml_dtypes.finfo(good.dtype)
            yield _finite(exact) * float(limits.eps) / 2 + float(limits.tiny)
        if self._fuzz.is_exact and not name.startswith("gradient"):
            return
        if is_float and not self._fuzz.is_elementwise:
            # The error of a serial sum of equal terms. A call in float64 shows what this hides.
            terms = max(
                max((*b.shape, math.prod(b.shape) // good.size)) for b in self._buffers.values()
            )
            yield _finite(exact) * terms * float(np.finfo(self._fuzz.wide).eps) / 8 / FACTOR
        for answer in self._nearby:
            yield self._measure_gap(name, answer, is_float)
        if self.call.dtype != "float64":
            yield self._measure_gap(name, self._in_float32, is_float)
            for output in (own for own in self._in_float32 if own.startswith("output")):
                gap = self._measure_gap(output, self._in_float32, True).max(initial=0)
                is_lost = gap > _finite((self._exact or {})[output]).max(initial=0) / 2
                if is_lost and not self._fuzz.is_elementwise:
                    yield np.full(good.shape, np.inf)

    def _measure_gap(self, name: str, answer: Tensors, is_float: bool) -> Array:
        """An answer that leaves the domain, or passes a pole, excuses anything."""
        moved, exact = answer[name], (self._exact or {})[name]
        gap = (
            np.nan_to_num(abs(moved * 1.0 - exact), nan=np.inf, posinf=np.inf) if is_float else 1.0
        )
        return np.where(_is_equal(moved, exact), 0, gap)


def _finite(x: Array) -> Array:
    return np.nan_to_num(abs(x), posinf=0)


def _is_equal(a: Array, b: Array) -> Array:
    return np.asarray((a == b) | ((a != a) & (b != b)))


def _is_same(a: Array, b: Array | None) -> bool:
    return b is not None and (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()
