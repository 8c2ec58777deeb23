"""Makes an op out of a PyTorch reference and the user's inputs."""

import traceback
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from inspect import Parameter, Signature
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from opcheck.api.torch.arguments import FlatFunction
from opcheck.cases.given import SCALES, Given, choose_main_dtype, find_activations
from opcheck.cases.space import MAX_ELEMENTS, Option, Params, Size, Space
from opcheck.core.case import Arguments, Case
from opcheck.core.dtypes import (
    FLOAT_DTYPES,
    FORMATS,
    ignore_float_errors,
    max_or_zero,
    round_to,
    to_float64,
)
from opcheck.core.errors import Unmodelled, UsageError
from opcheck.core.operand import Operand
from opcheck.core.precision import Precision
from opcheck.core.spec import OpSpec
from opcheck.reference.arithmetic import EXACT, Arithmetic
from opcheck.reference.definition import Op, call_context
from opcheck.reference.engine import Var, as_var, backpropagate, using
from opcheck.reference.frontends.aten.bridge import Pass
from opcheck.reference.frontends.aten.rules import RULES
from opcheck.reference.rounding import Rounded
from opcheck.reference.size_limit import limit_sizes

_MAX_SIZE = 4097
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]))


class _DryRun(NamedTuple):
    """What one run of the reference showed.

    dtypes: of its outputs. written: the inputs that it changed. seen: the ATen calls that it made.
    fits: every input and output is finite in its own dtype.
    """

    dtypes: list[str]
    written: list[str]
    seen: set[str]
    fits: bool


class TorchReference:
    """A PyTorch reference with its inputs. It is run once on construction.

    sizes: by name, a length. Cases vary every axis of that length.
    """

    def __init__(
        self, function: FlatFunction, tensors: Mapping[str, Given], sizes: Mapping[str, int] = {}
    ) -> None:
        self.function, self.tensors, self._sizes = function, dict(tensors), sizes
        self.dtype, self._scaled = choose_main_dtype(tensors), find_activations(tensors)
        self._try_cached = cache(self._try)
        first = self.try_out(self.dtype, with_gradients=False)
        if not (first.dtypes or first.written):
            raise UsageError("the reference returns no tensor and changes none of its inputs")
        for name in first.written:
            self.tensors[name] = replace(self.tensors[name], updated=True, requires_grad=False)
        self._first = first

    def try_out(self, dtype: str, with_gradients: bool) -> _DryRun:
        """Run the reference once with noise, so that its errors show before any case runs."""
        noisy = Rounded.from_precision(Precision(), dtype, Random(0), noise_samples=2)
        try:
            return self._run(self._make_operands(dtype, {}, "given"), dtype, noisy, with_gradients)
        except Unmodelled as error:
            raise UsageError(f"{error}{_locate_error(error)}") from None
        except UsageError:
            raise
        except Exception as error:
            text = f"{type(error).__name__}: {error}{_locate_error(error)}"
            raise UsageError(f"the reference fails on these inputs in {dtype}: {text}") from error

    def make_op(self, name: str, dtypes: tuple[str, ...]) -> Op:
        sizes = {key: Size(n, 1, max(n, _MAX_SIZE)) for key, n in self._sizes.items()}
        given, *others = SCALES
        options = {"scale": Option(given, apart=tuple(others))} if self._scaled else {}
        taken = Signature([Parameter(key, Parameter.KEYWORD_ONLY) for key in self.tensors])
        outputs = ("output",) if self._first.dtypes else ()
        return Op(
            OpSpec(name, _choose_family(self._first.seen), taken, dtypes, outputs),
            self._compute,
            Space(self._make_arguments, sizes, options, is_given=True),
            self._find_result_dtypes,
            has_torch_reference=True,
        )

    def accepts_sizes(self, **sizes: int) -> bool:
        return self._try_params(self.dtype, {**self._sizes, **sizes}) is not None

    def _compute(self, **inputs: Var) -> Var | list[Var]:
        dtypes = call_context.get().dtypes
        tested = next((dtypes[n] for n, x in self.tensors.items() if x.dtype == self.dtype), "")
        outputs = Pass(tested or self.dtype)(self._call_reference, inputs, dtypes)
        return outputs[0] if len(outputs) == 1 else outputs

    def _call_reference(self, **tensors: Tensor) -> list[Tensor]:
        outputs = self.function(**tensors)
        for y in outputs:
            if not isinstance(y, Tensor):
                raise UsageError(f"the reference returns a {type(y).__name__}. Return only tensors")
            if y.is_complex() or (y.is_floating_point() and y.itemsize == 1):
                raise UsageError(
                    f"the reference returns {y.dtype}. Convert it to a wider real type"
                )
        return outputs

    def _find_result_dtypes(self, case: Case) -> list[str]:
        tried = self._try_params(case.dtype, case.params)
        return tried.dtypes if tried and tried.dtypes else [case.dtype]

    def _make_arguments(self, p: Params) -> Arguments | None:
        params = vars(p)
        if self._try_params(p.dtype, params) is None:
            return None
        lengths = {n: params[key] for key, n in self._sizes.items()}
        return dict(self._make_operands(p.dtype, lengths, params.get("scale", "given")))

    def _try_params(self, dtype: str, params: Mapping[str, Any]) -> _DryRun | None:
        lengths = tuple((n, params[key]) for key, n in self._sizes.items())
        return self._try_cached(dtype, lengths, params.get("scale", "given"))

    def _try(self, dtype: str, lengths: tuple[tuple[int, int], ...], scale: str) -> _DryRun | None:
        """Return None if the reference refuses such inputs, or overflows once they are scaled."""
        operands = self._make_operands(dtype, dict(lengths), scale)
        if sum(operand.size for operand in operands.values()) > MAX_ELEMENTS:
            return None
        try:
            with limit_sizes(any(after > before for before, after in lengths)):
                tried = self._run(operands, dtype, EXACT, with_gradients=False)
        except Exception:
            return None
        return tried if tried.fits or scale == "given" else None

    def _make_operands(
        self, dtype: str, lengths: Mapping[int, int], scale: str
    ) -> dict[str, Operand]:
        return {
            name: x.vary(
                lengths,
                dtype if x.dtype == self.dtype else x.dtype,
                SCALES[scale] if name in self._scaled else 1,
            )
            for name, x in self.tensors.items()
        }

    @ignore_float_errors
    def _run(
        self, operands: Mapping[str, Operand], dtype: str, rules: Arithmetic, with_gradients: bool
    ) -> _DryRun:
        dtypes, run = {name: str(o.dtype) for name, o in operands.items()}, Pass(dtype)
        with using(rules):
            inputs = {name: _make_var(o, with_gradients) for name, o in operands.items()}
            outputs = run(self._call_reference, inputs, dtypes)
            if tracked := [x for x in inputs.values() if x.requires_grad]:
                backpropagate([(y, as_var(np.ones(y.shape))) for y in outputs], tracked)
        every = zip([*inputs.values(), *outputs], [*dtypes.values(), *run.dtypes], strict=True)
        fits = all(
            max_or_zero(np.abs(x.exact)) <= FORMATS[d].largest
            for x, d in every
            if d in FLOAT_DTYPES
        )
        return _DryRun(run.dtypes, run.written, run.seen, fits)


def _make_var(operand: Operand, with_gradients: bool) -> Var:
    prepare: Any = operand.prepare
    values = to_float64(round_to(prepare(), str(operand.dtype)))
    return Var(values[None], requires_grad=with_gradients and operand.requires_grad)


def _choose_family(seen: set[str]) -> str:
    """Return the op family whose precision flags govern these ATen calls."""
    if "convolution" in seen:
        return "convolution"
    has_products = any(RULES[name].is_product for name in seen & RULES.keys())
    return "products" if has_products else "compared"


def _locate_error(error: Exception) -> str:
    """Return the last line of the traceback that lies in the user's own code."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not (frame.filename.startswith(_LIBRARIES) or "numpy" in Path(frame.filename).parts):
            return f"\n  at {frame.filename}:{frame.lineno}: {frame.line}".rstrip(": ")
    return ""
