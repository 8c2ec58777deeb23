"""Makes an op out of a PyTorch reference and the user's inputs."""

import math
import re
import traceback
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from opcheck.api.torch.arguments import FORM, FlatFunction
from opcheck.api.torch.dry_runs import MANY_CALLS, DryRun, DryRunner, TooLarge
from opcheck.api.torch.factories import FactoryInputs
from opcheck.api.torch.indices import TRUSTS_INDICES, IndexRules
from opcheck.backends.base import classify_exception, is_out_of_memory
from opcheck.cases.given import SCALES, Given, choose_main_dtype, find_activations
from opcheck.cases.given_space import MAX_SIZE, Aspect, GivenSpace, HardOption, LowBitSpace, is_far
from opcheck.cases.space import Option, Params, Point, Size
from opcheck.core.arrays import LARGE_ELEMENTS, Shape
from opcheck.core.case import Arguments, Case, format_value, name_outputs
from opcheck.core.dtypes import ALL_DTYPES, FORMATS, NARROW_DTYPES
from opcheck.core.errors import DoesNotFit, Unmodelled, UsageError
from opcheck.core.spec import OpSpec
from opcheck.reference.definition import Op, call_context, update_state
from opcheck.reference.engine import Var, arithmetic
from opcheck.reference.frontends.aten.bridge import Pass
from opcheck.reference.frontends.aten.operation import dtype_name, is_inexact
from opcheck.reference.frontends.aten.rules import RULES

# Sizes grow while no tensor passes this, which admits 1,025 squared, or twice the given one.
MAX_GROWN = 2**21
NO_ROOM = "it needs more memory than is free"
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]))


# The arguments of a case, and what the reference did with them.
Tried = tuple[Arguments, DryRun]


class Variations(Protocol):
    """Options that change the arguments of a call in ways other than their sizes and scale."""

    @property
    def options(self) -> Mapping[str, HardOption]: ...

    @property
    def added_names(self) -> list[str]: ...

    def apply(self, name: str, value: Any, dtype: str, arguments: Arguments) -> Tried | None:
        """Give an option another value, or return None if that makes no useful call."""


class TorchReference:
    """A PyTorch reference with its inputs. It is run once on construction.

    sizes: by name, a length. Cases vary every axis of that length, unless there is a `factory`.
    multiples: by size, what its lengths must be multiples of.
    limits: by size, where its ladder ends, if before `MAX_SIZE`. One case still goes that far.
    compiles_per_width: the kernel may be compiled for the length of its rows, which takes minutes
        far past the ladder's end.
    hard_inputs: further options, if any, with the arguments that they lead to.
    device: that of the user's tensors, on which large cases are judged.
    is_probe: it is run only to watch what it reads and writes, which takes no noise.
    max_grown: the most elements of a tensor, once a size has grown past the given one.
    left_out: the sizes that were asked for and did not fit the memory, as in `Results.not_run`.
    last_refusal: the latest error that the factory or the reference raised at another point.
    """

    def __init__(
        self,
        function: FlatFunction,
        tensors: Mapping[str, Given],
        device: torch.device,
        sizes: Mapping[str, int] = {},
        is_probe: bool = False,
        factory: FactoryInputs | None = None,
    ) -> None:
        self.factory, self.hard_inputs = factory, cast(Variations | None, None)
        self.function, self.tensors, self.sizes = function, dict(tensors), dict(sizes)
        self.multiples, self.limits = dict[str, int](), dict[str, int]()
        self.compiles_per_width = self._has_gradients = False
        self.dtype = choose_main_dtype(tensors)
        self.device, self.left_out, self.last_refusal = device, dict[str, str](), ""
        # By dtype and unusual values: each run, and each limit that one is known to pass.
        self._runs, self._passed = dict[object, Tried | None](), dict[object, float]()
        self._too_large: list[Point] = []
        self._runner = DryRunner(self._call_reference, device)
        first = self._run_given(self.dtype, not is_probe, with_gradients=False)
        if not (first.dtypes or first.written):
            raise UsageError("the reference returns no tensor and changes none of its inputs")
        for name in first.written:
            self.tensors[name] = replace(self.tensors[name], updated=True, requires_grad=False)
        self.tensors, self.first_run = first.place(self.tensors), first
        self._is_low_bit = any(
            x.dtype in NARROW_DTYPES or (self.has_products and x.holds_codes)
            for x in tensors.values()
        )
        if self._is_low_bit:
            self.tensors = {name: replace(x, keeps_order=True) for name, x in self.tensors.items()}
        self.max_grown: float = max(MAX_GROWN, 2 * first.largest)

    @cached_property
    def _scaled(self) -> set[str]:
        return find_activations(self.tensors)

    @property
    def has_products(self) -> bool:
        return _choose_family(self.first_run.seen) != "compared"

    def try_out(self, dtype: str, with_gradients: bool) -> DryRun:
        """Run the reference once, so that its errors show before any case runs."""
        self._has_gradients = with_gradients
        # A long loop's forward pass has had noise already, and would take three times as long.
        is_noisy = dtype != self.dtype or self.first_run.seen.total() <= MANY_CALLS
        return self._run_given(dtype, is_noisy, with_gradients)

    def _run_given(self, dtype: str, is_noisy: bool, with_gradients: bool) -> DryRun:
        try:
            run = self._runner.run(self.make_arguments(dtype, {}), dtype, is_noisy, with_gradients)
        except Unmodelled as error:
            raise UsageError(f"{error}{_locate_error(error)}") from None
        except UsageError:
            raise
        except Exception as error:
            if ran_out_of_memory(error):
                raise DoesNotFit(self.device) from None
            text = f"{type(error).__name__}: {error}{_locate_error(error)}"
            raise UsageError(f"the reference fails on these inputs in {dtype}: {text}") from error
        self._runs.setdefault((dtype, frozenset()), ({}, run))
        return run

    def make_op(self, name: str, dtypes: tuple[str, ...]) -> Op:
        sizes = {
            k: self.make_size(k, n, self.limits.get(k, MAX_SIZE)) for k, n in self.sizes.items()
        }
        given, *others = SCALES
        options = {"scale": Option(given, apart=tuple(others))} if self._scaled else {}
        options |= self.hard_inputs.options if self.hard_inputs else {}
        names = [*self.tensors, *(self.hard_inputs.added_names if self.hard_inputs else ()), FORM]
        taken = Signature([Parameter(key, Parameter.KEYWORD_ONLY) for key in dict.fromkeys(names)])
        outputs = ("output",) if self.first_run.dtypes else ()
        space = LowBitSpace if self._is_low_bit else GivenSpace
        return Op(
            OpSpec(name, _choose_family(self.first_run.seen), taken, dtypes, outputs),
            self._compute,
            space(self._build, sizes, options, is_given=True),
            self._find_result_dtypes,
            packed_results=self._find_packed_results,
            result_shapes=self._find_result_shapes,
            samples_per_pass=self._find_samples_per_pass,
            has_torch_reference=True,
        )

    def make_size(self, name: str, usual: int, most: int = MAX_SIZE) -> Size:
        multiple = self.multiples.get(name, 1)
        return Size(usual, 1, max(usual, most - most % multiple), multiple=multiple)

    def accepts_sizes(self, **sizes: int) -> bool:
        return self.try_sizes(self.dtype, self.sizes | sizes) is not None

    def try_sizes(
        self, dtype: str, params: Mapping[str, Any], most: float = math.inf
    ) -> DryRun | None:
        """Run the reference at a case's sizes and options, unless that has been done before.

        Return None if it refuses such inputs, overflows once they are scaled, does not fit the
        memory, or makes a tensor of over `most` elements.
        """
        tried = self._try_point(dtype, self._find_changes(params), most)
        return tried and tried[1]

    def make_arguments(self, dtype: str, params: Mapping[str, Any]) -> Arguments:
        """Return the arguments at a point's sizes and scale. Those that it omits are as given."""
        sizes = {name: params.get(name, n) for name, n in self.sizes.items()}
        scale = SCALES[params.get("scale", "given")]
        made = self.factory.describe(sizes) if self.factory and sizes != self.sizes else None
        lengths = {} if made else {n: sizes[k] for k, n in self.sizes.items() if sizes[k] != n}
        arguments: Arguments = {FORM: made.form} if made else {}
        for name, x in self.tensors.items():
            own = dtype if x.dtype == self.dtype else x.dtype
            factor = scale if scale != 1 and name in self._scaled else 1
            is_made = made and not x.is_captured
            vary = partial(made.vary, name, x) if made and is_made else partial(x.vary, lengths)
            arguments[name] = vary(own, factor)
        return arguments

    def evaluate(
        self,
        arguments: Arguments,
        dtype: str,
        with_gradients: bool = False,
        most_calls: float = math.inf,
    ) -> DryRun:
        """Run the reference without noise, and keep the values of its results."""
        most = self.max_grown
        return self._runner.run(arguments, dtype, False, with_gradients, most, True, most_calls)

    def _try_point(self, dtype: str, changes: Point, most: float = math.inf) -> Tried | None:
        if any(changes.get(name, n) > n for name, n in self.sizes.items()):
            most = min(most, self.max_grown)
        key = dtype, frozenset(changes.items())
        if key not in self._runs and self._passed.get(key, 0) < most:
            if self._is_past_a_limit(changes):
                return None
            try:
                self._runs[key] = self._run_point(dtype, changes, most)
            except TooLarge:
                self._passed[key] = most
                if most >= self.max_grown and changes.keys() <= self.sizes.keys():
                    self._too_large.append(self.sizes | changes)
            except Exception as error:
                self._runs[key], self.last_refusal = None, f"{type(error).__name__}: {error}"
                if ran_out_of_memory(error):
                    words = [f"{name}={format_value(value)}" for name, value in changes.items()]
                    self.left_out[f"{','.join(words)} in {dtype}"] = NO_ROOM
        found = self._runs.get(key)
        return found if found and found[1].largest <= most else None

    def _is_past_a_limit(self, changes: Point) -> bool:
        """True if smaller sizes were too large. A factory would make its inputs all the same."""
        sizes = self.sizes | changes
        return any(all(sizes[name] >= n for name, n in own.items()) for own in self._too_large)

    def _run_point(self, dtype: str, changes: Point, most: float) -> Tried | None:
        """Run at a point. Only hard inputs keep their arguments, which take runs to find."""
        options = self.hard_inputs.options if self.hard_inputs else {}
        plain = {k: v for k, v in changes.items() if k not in options}
        if not (self.hard_inputs and (hard := [name for name in options if name in changes])):
            return self._run_plain(dtype, plain, most)
        last = max(hard, key=lambda name: options[name].aspect)
        before = self._try_point(dtype, {k: v for k, v in changes.items() if k != last})
        if not before:
            return None
        arguments = before[0] or self.make_arguments(dtype, plain)
        tried = self.hard_inputs.apply(last, changes[last], dtype, arguments)
        if tried and hard[1:] and tried[1].device and not before[1].device:
            return None
        if tried and self._has_gradients and options[last].aspect is not Aspect.VALUES:
            self._runner.run(tried[0], dtype, with_gradients=True)  # its backward pass may refuse
        return tried and (tried[0], tried[1]._replace(values={}))

    def _run_plain(self, dtype: str, point: Point, most: float) -> Tried | None:
        is_empty = any(point.get(name) == 0 for name in self.sizes)
        if is_empty and re.search(TRUSTS_INDICES, " ".join(self.first_run.seen)):
            return None
        if not all(self._can_stretch(dtype, point, name) for name in self.sizes):
            return None
        arguments = self.make_arguments(dtype, point)
        if not self.keeps_indices_valid(arguments):
            return None
        run = self._runner.run(arguments, dtype, False, is_empty and self._has_gradients, most)
        return ({}, run) if run.fits or not (is_empty or "scale" in point) else None

    def _can_stretch(self, dtype: str, point: Point, name: str) -> bool:
        """False for a length far past the ladder's end that would cost too much.

        A shorter run tells, since the factory or the reference might exhaust the memory or loop.
        """
        usual, length = self.make_size(name, self.sizes[name]), point.get(name, 0)
        if not is_far(usual, length):
            return True
        shorter = point | {name: usual.round_up(MAX_SIZE // 4)}
        # Without a GPU, a large case takes longer than all the others together.
        room = MAX_GROWN if self.device.type == "cuda" else LARGE_ELEMENTS
        is_looped = name in self.limits
        tried = not is_looped and self._try_point(dtype, shorter, room * shorter[name] / length)
        if not tried or tried[1].seen.total() > 2 * self.first_run.seen.total():
            return False
        half = point | {name: usual.round_up(MAX_SIZE // 8)}
        earlier = self._try_point(dtype, half)
        if earlier and tried[1].largest > 3 * earlier[1].largest:  # it grows with the square
            return False
        before, after = (self.make_arguments(dtype, each) for each in (half, shorter))
        matrices = [key for key, x in self.tensors.items() if x.ndim > 1]
        is_width = any(before[key].shape[-1] != after[key].shape[-1] for key in matrices)
        return not (is_width and self.compiles_per_width)

    def keeps_indices_valid(self, arguments: Arguments) -> bool:
        return not (self.sizes and not self.factory and self.index_rules.find_broken(arguments))

    @cached_property
    def index_rules(self) -> IndexRules:
        return IndexRules(self.tensors, self.first_run.seen)

    def _compute(self, **inputs: Any) -> Var | list[Var]:
        dtypes = call_context.get().dtypes
        own = (dtypes[n] for n, x in self.tensors.items() if x.dtype == self.dtype and n in dtypes)
        extra = {FORM: inputs.pop(FORM)} if FORM in inputs else {}
        rounded = {n: _round_input(inputs[n], dtypes[n]) for f in extra.values() for n in f.rounded}
        run = Pass(next(own, self.dtype), self._returns_codes)
        outputs = run(partial(self._call_reference, **extra), inputs | rounded, dtypes)
        for name in rounded.keys() & run.written:
            update_state(inputs[name], rounded[name])
        return outputs[0] if len(outputs) == 1 else outputs

    def _call_reference(self, **tensors: Tensor) -> list[Tensor]:
        outputs = self.function(**tensors)
        for y in outputs:
            if not isinstance(y, Tensor):
                raise UsageError(f"the reference returns a {type(y).__name__}. Return only tensors")
            if dtype_name(y.dtype) not in ALL_DTYPES and is_inexact(y):
                raise UsageError(
                    f"the reference returns {y.dtype}. Convert it to a wider real type"
                )
        return outputs

    @cached_property
    def _returns_codes(self) -> bool:
        written = (self.tensors[name].dtype for name in self.first_run.written)
        return any(dtype not in FORMATS for dtype in (*self.first_run.dtypes, *written))

    def _find_packed_results(self, case: Case) -> dict[str, str]:
        run = self.first_run
        names = dict[int | str, str](enumerate(name_outputs(len(run.dtypes))))
        return {names.get(key, str(key)): form for key, form in run.packings.items()}

    def _find_result_dtypes(self, case: Case) -> list[str]:
        tried = self.try_sizes(case.dtype, case.params)
        return tried.dtypes if tried and tried.dtypes else [case.dtype]

    def _find_result_shapes(self, case: Case) -> dict[str, Shape] | None:
        if (tried := self.try_sizes(case.dtype, case.params)) is None:
            return None
        return dict(zip(name_outputs(len(tried.shapes)), tried.shapes, strict=True))

    def _find_samples_per_pass(self, case: Case) -> int:
        tried = self.try_sizes(case.dtype, case.params)
        return tried.samples_per_pass if tried else 1

    def _build(self, p: Params) -> Arguments | None:
        if (tried := self._try_point(p.dtype, self._find_changes(vars(p)))) is None:
            return None
        arguments, run = tried
        return run.place(arguments or self.make_arguments(p.dtype, vars(p)))

    def _find_changes(self, params: Mapping[str, Any]) -> Point:
        """Return the sizes and options of a point that are not as given."""
        options = self.hard_inputs.options if self.hard_inputs else {}
        usual = self.sizes | {"scale": "given"} | {k: o.usual for k, o in options.items()}
        return {name: params[name] for name, own in usual.items() if params.get(name, own) != own}


def _round_input(x: Var, dtype: str) -> Var:
    """Add one rounding's noise. Equal values stay equal, as they do in any kernel."""
    return Var(arithmetic().fix_grid().for_node(dtype).store(x.samples), (x, lambda g: g))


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
