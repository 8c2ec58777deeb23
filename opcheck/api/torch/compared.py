"""Makes an op out of a PyTorch reference and the user's inputs."""

import math
import traceback
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opcheck.api.torch.arguments import FlatFunction
from opcheck.api.torch.dry_runs import MANY_CALLS, DryRun, DryRunner, TooLarge
from opcheck.backends.base import classify_exception, is_out_of_memory
from opcheck.cases.given import SCALES, Given, choose_main_dtype, find_activations
from opcheck.cases.space import Option, Params, Size, Space
from opcheck.core.arrays import Shape
from opcheck.core.case import Arguments, Case
from opcheck.core.errors import DoesNotFit, Unmodelled, UsageError
from opcheck.core.operand import Operand
from opcheck.core.spec import OpSpec
from opcheck.reference.definition import Op, call_context
from opcheck.reference.engine import Var
from opcheck.reference.frontends.aten.bridge import Pass
from opcheck.reference.frontends.aten.rules import RULES

MAX_SIZE = 4097
# Sizes grow while no tensor passes this, which admits 1,025 squared, or twice the given one.
MAX_GROWN = 2**21
NO_ROOM = "it needs more memory than is free"
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]))


class TorchReference:
    """A PyTorch reference with its inputs. It is run once on construction.

    sizes: by name, a length. Cases vary every axis of that length.
    device: that of the user's tensors, on which large cases are judged.
    is_probe: it is run only to watch what it reads and writes, which takes no noise.
    max_grown: the most elements of a tensor, once a size has grown past the given one.
    left_out: the sizes that were asked for and did not fit the memory, as in `Results.not_run`.
    """

    def __init__(
        self,
        function: FlatFunction,
        tensors: Mapping[str, Given],
        device: torch.device,
        sizes: Mapping[str, int] = {},
        is_probe: bool = False,
    ) -> None:
        self.function, self.tensors, self.sizes = function, dict(tensors), dict(sizes)
        self.dtype = choose_main_dtype(tensors)
        self.device, self.left_out = device, dict[str, str]()
        # By dtype, lengths and scale: each run, and each limit that one is known to pass.
        self._runs, self._passed = dict[object, DryRun | None](), dict[object, float]()
        self._runner = DryRunner(self._call_reference, device)
        first = self._run_given(self.dtype, not is_probe, with_gradients=False)
        if not (first.dtypes or first.written):
            raise UsageError("the reference returns no tensor and changes none of its inputs")
        for name in first.written:
            self.tensors[name] = replace(self.tensors[name], updated=True, requires_grad=False)
        self.tensors, self.first_run = first.place(self.tensors), first
        self.max_grown: float = max(MAX_GROWN, 2 * first.largest)

    @cached_property
    def _scaled(self) -> set[str]:
        return find_activations(self.tensors)

    @property
    def has_products(self) -> bool:
        return _choose_family(self.first_run.seen) != "compared"

    def try_out(self, dtype: str, with_gradients: bool) -> DryRun:
        """Run the reference once, so that its errors show before any case runs."""
        # A long loop's forward pass has had noise already, and would take three times as long.
        is_noisy = dtype != self.dtype or self.first_run.seen.total() <= MANY_CALLS
        return self._run_given(dtype, is_noisy, with_gradients)

    def _run_given(self, dtype: str, is_noisy: bool, with_gradients: bool) -> DryRun:
        operands = self.make_operands(dtype, {})
        try:
            run = self._runner.run(operands, dtype, is_noisy, with_gradients)
        except Unmodelled as error:
            raise UsageError(f"{error}{_locate_error(error)}") from None
        except UsageError:
            raise
        except Exception as error:
            if ran_out_of_memory(error):
                raise DoesNotFit(self.device) from None
            text = f"{type(error).__name__}: {error}{_locate_error(error)}"
            raise UsageError(f"the reference fails on these inputs in {dtype}: {text}") from error
        self._runs.setdefault((dtype, frozenset(), "given"), run)
        return run

    def make_op(self, name: str, dtypes: tuple[str, ...]) -> Op:
        sizes = {key: Size(n, 1, max(n, MAX_SIZE)) for key, n in self.sizes.items()}
        given, *others = SCALES
        options = {"scale": Option(given, apart=tuple(others))} if self._scaled else {}
        taken = Signature([Parameter(key, Parameter.KEYWORD_ONLY) for key in self.tensors])
        outputs = ("output",) if self.first_run.dtypes else ()
        return Op(
            OpSpec(name, _choose_family(self.first_run.seen), taken, dtypes, outputs),
            self._compute,
            Space(self._make_arguments, sizes, options, is_given=True),
            self._find_result_dtypes,
            result_shapes=self._find_result_shapes,
            samples_per_pass=self._find_samples_per_pass,
            has_torch_reference=True,
        )

    def accepts_sizes(self, **sizes: int) -> bool:
        return self.try_sizes(self.dtype, self.sizes | sizes) is not None

    def try_sizes(
        self, dtype: str, params: Mapping[str, Any], most: float = math.inf
    ) -> DryRun | None:
        """Run the reference at a case's sizes and scale, unless that has been done before.

        Return None if it refuses such inputs, overflows once they are scaled, does not fit the
        memory, or makes a tensor of over `most` elements.
        """
        lengths, scale = self._find_lengths(params), params.get("scale", "given")
        if any(after > before for before, after in lengths.items()):
            most = min(most, self.max_grown)
        key = dtype, frozenset(lengths.items()), scale
        if key not in self._runs and self._passed.get(key, 0) < most:
            try:
                run = self._runner.run(self.make_operands(dtype, lengths, scale), dtype, most=most)
                self._runs[key] = run if run.fits or scale == "given" else None
            except TooLarge:
                self._passed[key] = most
            except Exception as error:
                self._runs[key] = None
                if ran_out_of_memory(error):
                    words = [f"{k}={params[k]}" for k, n in self.sizes.items() if n in lengths]
                    words += [f"scale={scale}"] * (scale != "given")
                    self.left_out[f"{','.join(words)} in {dtype}"] = NO_ROOM
        found = self._runs.get(key)
        return found if found and found.largest <= most else None

    def make_operands(
        self, dtype: str, lengths: Mapping[int, int], scale: str = "given"
    ) -> dict[str, Operand]:
        return {
            name: x.vary(
                lengths,
                dtype if x.dtype == self.dtype else x.dtype,
                SCALES[scale] if scale != "given" and name in self._scaled else 1,
            )
            for name, x in self.tensors.items()
        }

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
        tried = self.try_sizes(case.dtype, case.params)
        return tried.dtypes if tried and tried.dtypes else [case.dtype]

    def _find_result_shapes(self, case: Case) -> dict[str, Shape] | None:
        if (tried := self.try_sizes(case.dtype, case.params)) is None:
            return None
        if len(tried.shapes) == 1:
            return {"output": tried.shapes[0]}
        return {f"output.{index}": shape for index, shape in enumerate(tried.shapes)}

    def _find_samples_per_pass(self, case: Case) -> int:
        tried = self.try_sizes(case.dtype, case.params)
        return tried.samples_per_pass if tried else 1

    def _make_arguments(self, p: Params) -> Arguments | None:
        params = vars(p)
        if (tried := self.try_sizes(p.dtype, params)) is None:
            return None
        lengths = self._find_lengths(params)
        return tried.place(self.make_operands(p.dtype, lengths, params.get("scale", "given")))

    def _find_lengths(self, params: Mapping[str, Any]) -> dict[int, int]:
        """Map each of the user's lengths that these sizes change to its new length."""
        return {n: params[key] for key, n in self.sizes.items() if params[key] != n}


def ran_out_of_memory(error: Exception) -> bool:
    return isinstance(error, DoesNotFit) or is_out_of_memory(classify_exception(error, False))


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
