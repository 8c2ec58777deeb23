"""Makes an op out of a PyTorch reference and the user's inputs."""

import math
import traceback
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opcheck.api.torch.arguments import FlatFunction
from opcheck.api.torch.dry_runs import DryRun, DryRunner, TooLarge
from opcheck.cases.given import SCALES, Given, choose_main_dtype, find_activations
from opcheck.cases.space import Option, Params, Size, Space
from opcheck.core.arrays import Shape
from opcheck.core.case import Arguments, Case
from opcheck.core.errors import Unmodelled, UsageError
from opcheck.core.operand import Operand
from opcheck.core.spec import OpSpec
from opcheck.reference.definition import Op, call_context
from opcheck.reference.engine import Var
from opcheck.reference.frontends.aten.bridge import Pass
from opcheck.reference.frontends.aten.rules import RULES

_MAX_SIZE = 4097
# Sizes grow while no tensor passes this, which admits 1,025 squared, or twice the given one.
_MAX_GROWN = 2**21
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]))


class TorchReference:
    """A PyTorch reference with its inputs. It is run once on construction.

    sizes: by name, a length. Cases vary every axis of that length.
    device: that of the user's tensors, on which large cases are judged.
    """

    def __init__(
        self,
        function: FlatFunction,
        tensors: Mapping[str, Given],
        device: torch.device,
        sizes: Mapping[str, int] = {},
    ) -> None:
        self.function, self.tensors, self._sizes = function, dict(tensors), sizes
        self.dtype, self._scaled = choose_main_dtype(tensors), find_activations(tensors)
        self.device, self._try_cached = device, cache(self._try)
        self._runner = DryRunner(self._call_reference, device)
        first = self.try_out(self.dtype, with_gradients=False)
        if not (first.dtypes or first.written):
            raise UsageError("the reference returns no tensor and changes none of its inputs")
        for name in first.written:
            self.tensors[name] = replace(self.tensors[name], updated=True, requires_grad=False)
        self.tensors, self._first = first.place(self.tensors), first

    def try_out(self, dtype: str, with_gradients: bool) -> DryRun:
        """Run the reference once with noise, so that its errors show before any case runs."""
        operands = self._make_operands(dtype, {}, "given")
        try:
            return self._runner.run(operands, dtype, is_noisy=True, with_gradients=with_gradients)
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
            result_shapes=self._find_result_shapes,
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

    def _find_result_shapes(self, case: Case) -> dict[str, Shape] | None:
        if (tried := self._try_params(case.dtype, case.params)) is None:
            return None
        if len(tried.shapes) == 1:
            return {"output": tried.shapes[0]}
        return {f"output.{index}": shape for index, shape in enumerate(tried.shapes)}

    def _make_arguments(self, p: Params) -> Arguments | None:
        params = vars(p)
        if (tried := self._try_params(p.dtype, params)) is None:
            return None
        lengths = {n: params[key] for key, n in self._sizes.items()}
        return tried.place(self._make_operands(p.dtype, lengths, params.get("scale", "given")))

    def _try_params(self, dtype: str, params: Mapping[str, Any]) -> DryRun | None:
        lengths = tuple((n, params[key]) for key, n in self._sizes.items())
        return self._try_cached(dtype, lengths, params.get("scale", "given"))

    def _try(self, dtype: str, lengths: tuple[tuple[int, int], ...], scale: str) -> DryRun | None:
        """Return None if the reference refuses such inputs, or overflows once they are scaled."""
        operands = self._make_operands(dtype, dict(lengths), scale)
        has_grown = any(after > before for before, after in lengths)
        most = max(_MAX_GROWN, self._first.largest * 2) if has_grown else math.inf
        try:
            tried = self._runner.run(operands, dtype, most=most)
        except (Exception, TooLarge):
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


def _choose_family(seen: Mapping[str, int]) -> str:
    """Return the op family whose precision flags govern these ATen calls."""
    if "convolution" in seen:
        return "convolution"
    has_products = any(RULES[name].is_product for name in RULES.keys() & seen)
    return "products" if has_products else "compared"


def _locate_error(error: Exception) -> str:
    """Return the last line of the traceback that lies in the user's own code."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not (frame.filename.startswith(_LIBRARIES) or "numpy" in Path(frame.filename).parts):
            return f"\n  at {frame.filename}:{frame.lineno}: {frame.line}".rstrip(": ")
    return ""
