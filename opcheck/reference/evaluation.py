"""One case made concrete: the call that backends get, and the reference's answer to it."""

from collections.abc import Callable, Mapping
from contextvars import copy_context
from dataclasses import replace
from functools import cache, cached_property, partial, reduce
from operator import add
from random import Random
from typing import NamedTuple

import numpy as np

from opcheck.cases.data import make_initial_gradient, make_inputs, make_upstream
from opcheck.cases.exact_sums import has_exact_sums
from opcheck.cases.sparsity import make_entry_mask
from opcheck.core.arrays import Array, Shape, move_to
from opcheck.core.call import Buffer, Call
from opcheck.core.case import (
    ACCUMULATE,
    JVP,
    REPEAT,
    REPEATED_CALLS,
    SECOND,
    TWO_DEVICES,
    UPSTREAM,
    Case,
    find_leaves,
    substitute,
)
from opcheck.core.dtypes import FLOAT_DTYPES, FORMATS, HALF_DTYPES, ignore_float_errors, to_float64
from opcheck.core.precision import Inside, Precision
from opcheck.core.result import GRADIENT, SECOND_GRADIENT, TANGENT
from opcheck.reference.arithmetic import EXACT, Arithmetic, NeedsFloat64
from opcheck.reference.definition import CallContext, Op, call_context
from opcheck.reference.engine import Var, arithmetic, as_var, backpropagate, using
from opcheck.reference.exactness import Exactness
from opcheck.reference.primitives.allowances import store
from opcheck.reference.primitives.sparse import SparseVar
from opcheck.reference.rounding import (
    BRANCHED,
    FLOAT8_PRODUCT,
    FLOAT_OPERAND,
    NARROWED,
    QUANTISED,
    TEXTBOOK,
    Rounded,
)
from opcheck.reference.ties.large.matching import LargeMatch, SiteKind, match_large_ties
from opcheck.reference.ties.large.sites import Imposed, LargePass, LargeSite, current_pass
from opcheck.reference.ties.matching import TieMatch, match_ties
from opcheck.reference.ties.sites import Recorder, current_recorder
from opcheck.reference.width import fits_float32, to_samples


class _Pass(NamedTuple):
    rounding: Arithmetic
    inputs: dict[str, Var]
    outputs: dict[str, Var]
    state: dict[str, Var]
    width: str


class Evaluation:
    """The reference for one case and seed. Each part is computed when it is first asked for.

    Tensors are named as the op's outputs, as its state arguments, or `grad.` and an input.
    Second derivatives are `grad.grad.` and an input, or `grad.grad.upstream.` and an output.
    Forward-mode derivatives are `grad.jvp.` and an output.

    kept: the random mask that the kernel drew. given: inputs to use in place of generated ones.

    A large case has a `device`. It keeps no values but its inputs, so each answer costs a pass.
    """

    def __init__(
        self,
        op: Op,
        case: Case,
        seed: int,
        kept: Array | None = None,
        given: Mapping[str, Buffer] = {},
    ) -> None:
        self.op, self.case, self.seed = op, case, seed
        self.inputs = {**make_inputs(case, seed), **given}
        self.device = case.device
        self._entry_masks = {
            n: make_entry_mask(b.entries, b.shape) for n, b in self.inputs.items() if b.entries
        }
        dtypes = {name: o.dtype or case.dtype for name, o in case.operands.items()}
        self._context = CallContext(dtypes, kept, has_tangents=case.mode == JVP)
        self.has_branches, self.has_many_near_ties = False, op.has_many_near_ties
        self.has_float8_products = self.has_float_operands = self.has_quantised = False
        self.has_textbook_steps = self.has_narrow_steps = False
        self._recorders: dict[Precision, Recorder] = {}
        # A large case's last pass, while some of its noise samples have not been asked for.
        self._batch: dict[object, dict[str, Array]] = {}
        self._sites: dict[int, SiteKind] = {}

    @cached_property
    def outputs(self) -> list[str]:
        return list(self._output_shapes)

    def exact(self, tensor: str) -> Array:
        """Return an exact value in float64. The backward pass is lazy, as samples include it."""
        if self.device:
            return self.compute_exact(tensor, Imposed())
        if tensor.startswith(GRADIENT):
            return self._exact_gradients[tensor].exact
        return (self._exact_pass.outputs.get(tensor) or self._exact_pass.state[tensor]).exact

    def compute_exact(self, tensor: str, imposed: Imposed) -> Array:
        """Return a large case's exact value in float64, under these choices at ties."""
        return self.run(EXACT, imposed, tensor.startswith(GRADIENT))[tensor][0, ...]

    def set_upstream(self, upstream: tuple[Buffer | None, ...]) -> None:
        """Use these upstream gradients in place of drawn ones. No gradient may be known yet."""
        self._upstream = upstream

    def initial_value(self, tensor: str) -> Array | None:
        """Return what a tensor held before the call, or None if the call creates it."""
        filled = self._initial_gradients.get(tensor.removeprefix(GRADIENT))
        if filled and tensor.startswith(GRADIENT) and self.case.mode == ACCUMULATE:
            return self._widen(filled.view())
        return self._widen(self.inputs[tensor].view()) if tensor in self.inputs else None

    def shape(self, tensor: str) -> Shape:
        name = _strip_gradient_prefix(tensor)
        return self.inputs[name].shape if name in self.inputs else self._output_shapes[name]

    def dtype(self, tensor: str) -> str:
        return self._dtypes[_strip_gradient_prefix(tensor)]

    def packing(self, tensor: str) -> str | None:
        """Return the 4-bit format of a tensor whose bytes hold pairs of codes."""
        return self.op.packed_results(self.case).get(tensor)

    @cached_property
    def call(self) -> Call:
        case = self.case
        return Call(
            self.op.spec,
            case.dtype,
            substitute(case.arguments, self.inputs),
            self._upstream,
            two_devices=case.invalid == TWO_DEVICES,
            mode=case.mode,
            initial_gradients=self._initial_gradients,
            identity=case.identity,
        )

    @ignore_float_errors
    def draw_samples(
        self,
        precision: Precision,
        slack: float,
        batch: int,
        size: int,
        recorder: Recorder | None = None,
    ) -> dict[str, Array]:
        """Return each tensor's exact value, then `size` noise samples if rounding touches it.

        batch: selects the random stream.
        recorder: imposes choices at ties. Without one, each noise sample makes its own.
        """
        if recorder is None and (slack, batch) == (1, 0):
            recorder = self._recorders[precision] = Recorder(None, None, self.has_many_near_ties)
        rounding = self._make_rounding(precision, slack, batch, size, "float64")
        return self._store_narrower(self.run(rounding, recorder, with_gradients=True), rounding)

    def draw_sample(
        self, precision: Precision, slack: float, number: int, imposed: Imposed | None = None
    ) -> dict[str, Array]:
        """Return each tensor's exact value and one noise sample, for a large case."""
        choices = imposed or Imposed(observe=partial(_note_site, self._sites))
        count = self.op.samples_per_pass(self.case)
        first, row = number - number % count, 1 + number % count

        @ignore_float_errors
        def draw(width: str) -> dict[str, Array]:
            noisy = self._make_rounding(precision, slack, first, count, width)
            return self._store_narrower(self.run(noisy, choices, True, width), noisy)

        if count == 1:
            return self._run_narrowest(draw, precision)
        key = precision, slack, first, imposed
        tensors = self._batch.get(key) or self._run_narrowest(draw, precision)
        self._batch = {key: tensors} if row < count else {}
        return {name: x[: row + 1 : row].copy() for name, x in tensors.items()}

    def run(
        self,
        rounding: Arithmetic,
        recorder: Recorder | Imposed | None,
        with_gradients: bool,
        width: str = "float64",
    ) -> dict[str, Array]:
        """Run the reference once, and return each tensor's samples, in the dtype `width`."""
        forward = self._forward(rounding, recorder, width)
        found = forward.outputs | forward.state
        found |= self._backward(forward) if with_gradients else {}
        return {name: move_to(self.device, x.samples) for name, x in found.items()}

    @ignore_float_errors
    def run_large(
        self, precision: Precision, imposed: Imposed, with_gradients: bool, sample: int | None
    ) -> dict[str, Array]:
        """Make one pass of a large case: an exact one, or that of one noise sample."""

        def run(width: str) -> dict[str, Array]:
            if sample is None:
                return self.run(EXACT, imposed, with_gradients, width)
            noisy = self._make_rounding(precision, 1, sample, 1, width)
            return self.run(noisy, imposed, with_gradients, width)

        return self._run_narrowest(run, precision)

    def match_ties(
        self, answer: Mapping[str, Array], precision: Precision, fits: Callable[[], bool]
    ) -> TieMatch | LargeMatch | None:
        """Guess the answer's choices at the ties that the first noise samples met."""
        if self.device:
            return match_large_ties(self, dict(self._sites), answer, precision, fits)
        return match_ties(self, self._recorders[precision], answer, precision, fits)

    def project(self, tensor: str, got: Array) -> Array:
        """Return a backend's tensor as it is to be compared. Most tensors stay as they are."""
        name = tensor.removeprefix(GRADIENT)
        if name != tensor and name in self._entry_masks:
            return np.where(self._entry_masks[name], got, 0)
        if name == tensor or not (projection := self.op.gradient_projections.get(name)):
            return got
        with np.errstate(all="ignore"):
            return projection(as_var(got), as_var(self._widen(self.inputs[name].view()))).exact

    def is_projected(self, tensor: str) -> bool:
        """True if `project` computes on the tensor, and so mixes its elements' rounding errors."""
        name = tensor.removeprefix(GRADIENT)
        return name != tensor and name in self.op.gradient_projections

    def _make_rounding(
        self, precision: Precision, slack: float, first: int, count: int, width: str
    ) -> Rounded:
        rng, unit = Random(f"{self.case.data_id} {self.seed} {first}"), FORMATS[width].unit
        first = first if self.device else 0  # a small case numbers its batches
        rounded = Rounded.from_precision(precision, self.case.dtype, rng, count, slack, unit, first)
        return replace(rounded, exactness=self._exactness) if self._exactness else rounded

    @cached_property
    def _exactness(self) -> Exactness | None:
        """Whether the sums are exact, for a case whose data are meant to make them so."""
        if not has_exact_sums(self.case):
            return None
        found, dtype = Exactness(), self.case.dtype

        def probe(width: str) -> dict[str, Array]:
            noisy = Rounded.from_precision(Precision(), dtype, Random(0), 1, 1, FORMATS[width].unit)
            return self.run(replace(noisy, exactness=found), None, True, width)

        if self.device:
            self._run_narrowest(probe, Precision())
        else:
            probe("float64")
        return found

    def _run_narrowest(
        self, run: Callable[[str], dict[str, Array]], precision: Precision
    ) -> dict[str, Array]:
        """Make a pass in float32 if that is wide enough, and else in float64."""
        if precision.storage_type(self.case.dtype) in HALF_DTYPES and self._fits_float32:
            try:
                return run("float32")
            except NeedsFloat64:
                self._fits_float32 = False
        return run("float64")

    @cached_property
    def _fits_float32(self) -> bool:
        return fits_float32(buffer.view() for buffer in self.inputs.values())

    def _store_narrower(self, tensors: dict[str, Array], rounding: Rounded) -> dict[str, Array]:
        """Round the tensors whose own dtype is narrower than the pass's, and note its branches."""
        self.has_branches |= BRANCHED in rounding.events
        self.has_float8_products |= FLOAT8_PRODUCT in rounding.events
        self.has_float_operands |= FLOAT_OPERAND in rounding.events
        self.has_quantised |= QUANTISED in rounding.events
        self.has_textbook_steps |= TEXTBOOK in rounding.events
        self.has_narrow_steps |= NARROWED in rounding.events
        if isinstance(rounding.precision, Inside):
            return tensors
        for name, samples in tensors.items():
            form = FORMATS.get(self.dtype(name))
            is_narrower = form and form.unit > rounding.storage.unit
            if is_narrower and (len(samples) > 1 or GRADIENT in name):
                own = replace(rounding, precision=Precision(), slack=1).for_node(self.dtype(name))
                tensors[name] = own.store(samples)
        return tensors

    def _widen(self, values: Array) -> Array:
        """Convert a small tensor to float64. The judge converts a large one piece by piece."""
        return self.device.put(values) if self.device else to_float64(values)

    def _to_var(self, buffer: Buffer, width: str, requires_grad: bool = False) -> Var:
        return Var(to_samples(buffer.view(), self.device, width), requires_grad=requires_grad)

    @cached_property
    def _output_shapes(self) -> Mapping[str, Shape]:
        if not self.device:
            return {name: y.shape for name, y in self._exact_pass.outputs.items()}
        if (known := self.op.result_shapes(self.case)) is not None:
            return known
        found = self._run_narrowest(partial(self.run, EXACT, None, False), Precision())
        return {name: y.shape[1:] for name, y in found.items() if name not in self.inputs}

    @cached_property
    def _dtypes(self) -> dict[str, str]:
        declared = self.op.result_dtype(self.case)
        each = [declared] * len(self.outputs) if isinstance(declared, str) else declared
        outputs = dict(zip(self.outputs, each, strict=False))
        return {**self._context.dtypes, **outputs}

    @cached_property
    def _exact_pass(self) -> _Pass:
        return self._forward(EXACT)

    @cached_property
    def _exact_gradients(self) -> dict[str, Var]:
        return self._backward(self._exact_pass)

    @cached_property
    def _upstream(self) -> tuple[Buffer | None, ...]:
        if self.case.invalid or self.case.mode == JVP or not self.case.grad_operands:
            return ()
        buffers = tuple(
            make_upstream(self.case, self.seed, name, self.shape(name), self.dtype(name))
            if self.dtype(name) in FLOAT_DTYPES
            else None
            for name in self.outputs
        )
        return buffers if any(buffers) else ()

    @cached_property
    def _initial_gradients(self) -> dict[str, Buffer]:
        names = self.case.grad_operands if self.case.mode in (ACCUMULATE, SECOND, JVP) else []
        return {name: make_initial_gradient(self.case, self.seed, name) for name in names}

    @ignore_float_errors
    def _forward(
        self,
        rounding: Arithmetic,
        recorder: Recorder | Imposed | None = None,
        width: str = "float64",
    ) -> _Pass:
        with using(rounding):
            inputs = {
                name: Var(
                    rounding.load(to_samples(buffer.view(), self.device, width)),
                    requires_grad=name in self.case.grad_operands,
                )
                for name, buffer in self.inputs.items()
            }
            passed = inputs | {
                n: SparseVar(inputs[n], mask) for n, mask in self._entry_masks.items()
            }
            context = copy_context()
            context.run(call_context.set, self._context)
            if isinstance(recorder, Imposed):
                context.run(current_pass.set, LargePass(recorder))
            else:
                context.run(current_recorder.set, recorder)
            returned = context.run(self.op.maths, **substitute(self.case.arguments, passed))
        several = returned if isinstance(returned, tuple) else (returned,)
        outputs = dict(find_leaves(dict(zip(self.op.spec.outputs, several, strict=False)), Var))
        state = {name: passed[name] for name, buffer in self.inputs.items() if buffer.is_state}
        return _Pass(rounding, inputs, outputs, state, width)

    @ignore_float_errors
    def _backward(self, forward: _Pass) -> dict[str, Var]:
        if self.case.mode == JVP:
            return self._push_forward(forward)
        if not self._upstream:
            return {}
        mode = self.case.mode
        upstream = {
            name: self._to_var(buffer, forward.width, requires_grad=mode == SECOND)
            for name, buffer in zip(forward.outputs, self._upstream, strict=True)
            if buffer
        }
        seeds = [(forward.outputs[name], gradient) for name, gradient in upstream.items()]
        inputs = {name: forward.inputs[name] for name in self.case.grad_operands}
        initial = {n: self._to_var(b, forward.width) for n, b in self._initial_gradients.items()}
        with using(forward.rounding):
            first, second = _differentiate(seeds, inputs, differentiable=mode == SECOND), {}
            if mode == SECOND:
                sources = inputs | {f"{UPSTREAM}.{name}": g for name, g in upstream.items()}
                # Each weight is rounded, since some formulas scale them before they combine them.
                second = _differentiate([(g, store(initial[n])) for n, g in first.items()], sources)
            elif mode == ACCUMULATE:
                first = {n: self._add_up(n, [initial[n], g, g]) for n, g in first.items()}
            elif mode == REPEAT:
                first = {n: self._add_up(n, [g] * REPEATED_CALLS) for n, g in first.items()}
            for name, projection in self.op.gradient_projections.items():
                first[name] = projection(first[name], inputs[name])
        found = {GRADIENT + name: g for name, g in first.items()}
        return found | {SECOND_GRADIENT + name: g for name, g in second.items()}

    def _push_forward(self, forward: _Pass) -> dict[str, Var]:
        """Return the outputs' tangents, as the derivative of the backward pass by its upstream.

        That pass is linear, so this runs it transposed: the tangents go through the op's steps in
        their own order, and are rounded at each, as in a forward-mode kernel.
        """
        floats = {n: y for n, y in forward.outputs.items() if self.dtype(n) in FLOAT_DTYPES}
        upstream = {
            name: Var(np.ones_like(y.samples[:1]), requires_grad=True) for name, y in floats.items()
        }
        seeds = [(y, upstream[name]) for name, y in floats.items()]
        inputs = {name: forward.inputs[name] for name in self.case.grad_operands}
        with using(forward.rounding):
            first, *others = (
                (gradient, self._load_tangent(name, forward.width))
                for name, gradient in _differentiate(seeds, inputs, differentiable=True).items()
            )
            # Kernels add up a term for each input, and those may cancel where the tangents do.
            terms = [_differentiate(part, upstream) for part in ([first], others) if part]
            return {TANGENT + name: reduce(add, [t[name] for t in terms]) for name in upstream}

    def _load_tangent(self, name: str, width: str) -> Var:
        """Return an input's tangent. Its term may be formed in its own, narrower, dtype."""
        tangent = self._to_var(self._initial_gradients[name], width)
        if FORMATS[self.dtype(name)].unit <= FORMATS[self.case.dtype].unit:
            # Terms may be added in any order, and a broadcast one may be rounded once for all.
            return store(tangent) if len(self._initial_gradients) > 1 else tangent
        with using(arithmetic().for_node(self.dtype(name))):
            return store(tangent)

    def _add_up(self, name: str, terms: list[Var]) -> Var:
        """Add up an input's gradients in its own dtype, which may not be the case's."""
        if self.dtype(name) == self.case.dtype:
            return reduce(add, terms)
        with using(arithmetic().for_node(self.dtype(name))):
            return reduce(add, map(store, terms))


def _note_site(kinds: dict[int, SiteKind], number: int, site: LargeSite) -> None:
    kinds[number] = SiteKind(site.has_index, site.is_rounded)


def _differentiate(
    seeds: list[tuple[Var, Var]], inputs: dict[str, Var], differentiable: bool = False
) -> dict[str, Var]:
    gradients = backpropagate(seeds, list(inputs.values()), differentiable)
    return dict(zip(inputs, gradients, strict=True))


@cache
def _strip_gradient_prefix(tensor: str) -> str:
    """Return the name of the input or output whose shape and dtype a tensor has."""
    tensor = tensor.removeprefix(TANGENT)
    return tensor.removeprefix(GRADIENT).removeprefix(GRADIENT).removeprefix(f"{UPSTREAM}.")
