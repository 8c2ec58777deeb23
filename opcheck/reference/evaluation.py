"""One case made concrete: the call that backends get, and the reference's answer to it."""

from collections.abc import Mapping
from contextvars import copy_context
from functools import cache, cached_property, reduce
from operator import add
from random import Random
from typing import NamedTuple

import numpy as np

from opcheck.cases.data import make_initial_gradient, make_inputs, make_upstream
from opcheck.cases.sparsity import make_entry_mask
from opcheck.core.call import Buffer, Call
from opcheck.core.case import (
    ACCUMULATE,
    REPEAT,
    REPEATED_CALLS,
    SECOND,
    TWO_DEVICES,
    UPSTREAM,
    Case,
    find_leaves,
    substitute,
)
from opcheck.core.dtypes import FLOAT_DTYPES, FORMATS, Array, Shape, ignore_float_errors, to_float64
from opcheck.core.precision import Precision
from opcheck.core.result import GRADIENT, SECOND_GRADIENT
from opcheck.reference.arithmetic import BRANCHED, EXACT, Arithmetic, Rounded
from opcheck.reference.definition import CallContext, Op, call_context
from opcheck.reference.engine import Var, arithmetic, as_var, backpropagate, using
from opcheck.reference.primitives.choices import store
from opcheck.reference.primitives.sparse import SparseVar
from opcheck.reference.ties import sites
from opcheck.reference.ties.matching import Following, follow
from opcheck.reference.ties.sites import Recorder


class _Pass(NamedTuple):
    rules: Arithmetic
    inputs: dict[str, Var]
    outputs: dict[str, Var]
    state: dict[str, Var]


class Evaluation:
    """Tensors are named as the op's outputs, as its state arguments, or `grad.` and an input.

    Second derivatives are `grad.grad.` and an input, or `upstream.` and an output.
    """

    def __init__(
        self,
        op: Op,
        case: Case,
        seed: int,
        kept: Array | None = None,
        given: Mapping[str, Buffer] = {},
    ) -> None:
        """given: inputs that are not drawn."""
        self.op, self.case, self.seed = op, case, seed
        self.inputs = {**make_inputs(case, seed), **given}
        self._values = {name: to_float64(buffer.view()) for name, buffer in self.inputs.items()}
        self._stored = {
            n: make_entry_mask(b.entries, b.shape) for n, b in self.inputs.items() if b.entries
        }
        dtypes = {name: o.dtype or case.dtype for name, o in case.operands.items()}
        self._circumstances = CallContext(dtypes, kept)
        self.has_branches, self.is_block = False, case.graph is not None
        self._ties: dict[Precision, Recorder] = {}

    @cached_property
    def outputs(self) -> list[str]:
        return list(self._exact_pass.outputs)

    def exact(self, tensor: str) -> Array:
        """The backward pass waits until it is asked for, since a replay includes it anyway."""
        if tensor.startswith(GRADIENT):
            return self._exact_gradients[tensor].exact
        return (self._exact_pass.outputs.get(tensor) or self._exact_pass.state[tensor]).exact

    def initial_value(self, tensor: str) -> Array | None:
        """What a tensor held before the call, unless the call makes it."""
        filled = self._initial_gradients.get(tensor.removeprefix(GRADIENT))
        if filled and tensor.startswith(GRADIENT) and self.case.mode == ACCUMULATE:
            return to_float64(filled.view())
        return self._values.get(tensor)

    def shape(self, tensor: str) -> Shape:
        name = _subject(tensor)
        return (self.inputs.get(name) or self._exact_pass.outputs[name]).shape

    def dtype(self, tensor: str) -> str:
        return self._dtypes[_subject(tensor)]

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
        """Each tensor's lanes: the exact value, then `size` replays if rounding touches it.

        recorder: imposes choices at ties. Without one, each replay makes its own.
        """
        if recorder is None and (slack, batch) == (1, 0):
            recorder = self._ties[precision] = Recorder(None, None, self.is_block)
        rng = Random(f"{self.case.data_id} {self.seed} {batch}")
        rules = Rounded.from_precision(precision, self.case.dtype, rng, size, slack)
        forward = self._forward(rules, recorder)
        found = forward.outputs | forward.state | self._backward(forward)
        tensors = {name: x.samples for name, x in found.items()}
        self.has_branches |= BRANCHED in rules.events
        for name, samples in tensors.items():
            form = FORMATS.get(self.dtype(name))
            if form and form.unit > rules.storage.unit and (len(samples) > 1 or GRADIENT in name):
                last = Rounded.from_precision(Precision(), self.dtype(name), rng, size)
                tensors[name] = last.store(samples)
        return tensors

    def run(self, recorder: Recorder, with_gradients: bool) -> dict[str, Array]:
        """Return each tensor's lanes, computed exactly under the recorder's choices."""
        forward = self._forward(EXACT, recorder)
        gradients = self._backward(forward) if with_gradients else {}
        return {
            name: x.samples for name, x in (forward.outputs | forward.state | gradients).items()
        }

    def follow(self, answer: Mapping[str, Array], precision: Precision) -> Following | None:
        """Return the reference under the answer's choices, if the first replay has met ties."""
        return follow(self, self._ties[precision], answer, precision)

    def project(self, tensor: str, got: Array) -> Array:
        """A backend's tensor as it is to be compared. Most ops have no lens."""
        name = tensor.removeprefix(GRADIENT)
        if name != tensor and name in self._stored:
            return np.where(self._stored[name], got, 0)
        if name == tensor or name not in self.op.gradient_projections:
            return got
        with np.errstate(all="ignore"):
            return self.op.gradient_projections[name](as_var(got), as_var(self._values[name])).exact

    @cached_property
    def _dtypes(self) -> dict[str, str]:
        declared = self.op.result_dtype(self.case)
        each = [declared] * len(self.outputs) if isinstance(declared, str) else declared
        outputs = dict(zip(self.outputs, each, strict=False))
        return {**self._circumstances.dtypes, **outputs}

    @cached_property
    def _exact_pass(self) -> _Pass:
        return self._forward(EXACT)

    @cached_property
    def _exact_gradients(self) -> dict[str, Var]:
        return self._backward(self._exact_pass)

    @cached_property
    def _upstream(self) -> tuple[Buffer | None, ...]:
        if self.case.invalid or not self.case.grad_operands:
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
        names = self.case.grad_operands if self.case.mode in (ACCUMULATE, SECOND) else []
        return {name: make_initial_gradient(self.case, self.seed, name) for name in names}

    @ignore_float_errors
    def _forward(self, rules: Arithmetic, recorder: Recorder | None = None) -> _Pass:
        with using(rules):
            inputs = {
                name: Var(rules.load(values[None]), requires_grad=name in self.case.grad_operands)
                for name, values in self._values.items()
            }
            passed = inputs | {n: SparseVar(inputs[n], mask) for n, mask in self._stored.items()}
            context = copy_context()
            context.run(call_context.set, self._circumstances)
            context.run(sites.recorder.set, recorder)
            returned = context.run(self.op.maths, **substitute(self.case.arguments, passed))
        several = returned if isinstance(returned, tuple) else (returned,)
        outputs = dict(find_leaves(dict(zip(self.op.spec.outputs, several, strict=False)), Var))
        state = {name: passed[name] for name, buffer in self.inputs.items() if buffer.is_state}
        return _Pass(rules, inputs, outputs, state)

    @ignore_float_errors
    def _backward(self, forward: _Pass) -> dict[str, Var]:
        if not self._upstream:
            return {}
        mode = self.case.mode
        upstream = {
            name: Var(to_float64(buffer.view())[None], requires_grad=mode == SECOND)
            for name, buffer in zip(forward.outputs, self._upstream, strict=True)
            if buffer
        }
        seeds = [(forward.outputs[name], gradient) for name, gradient in upstream.items()]
        inputs = {name: forward.inputs[name] for name in self.case.grad_operands}
        initial_gradients = {
            name: as_var(to_float64(b.view())) for name, b in self._initial_gradients.items()
        }
        with using(forward.rules):
            first = _by_name(seeds, inputs, differentiable=mode == SECOND)
            second = {}
            if mode == SECOND:
                sources = inputs | {f"{UPSTREAM}.{name}": g for name, g in upstream.items()}
                # Each is rounded, since some formulas scale them before they combine them.
                second = _by_name(
                    [(g, store(initial_gradients[n])) for n, g in first.items()], sources
                )
            elif mode == ACCUMULATE:
                first = {n: self._added(n, [initial_gradients[n], g, g]) for n, g in first.items()}
            elif mode == REPEAT:
                first = {n: self._added(n, [g] * REPEATED_CALLS) for n, g in first.items()}
            first |= {
                name: lens(first[name], inputs[name])
                for name, lens in self.op.gradient_projections.items()
            }
        return {GRADIENT + name: g for name, g in first.items()} | {
            SECOND_GRADIENT + name: g for name, g in second.items()
        }

    def _added(self, name: str, terms: list[Var]) -> Var:
        """A gradient is added up in its own type, which may not be the case's."""
        if self.dtype(name) == self.case.dtype:
            return reduce(add, terms)
        with using(arithmetic().for_node(self.dtype(name))):
            return reduce(add, map(store, terms))


def _by_name(
    seeds: list[tuple[Var, Var]], inputs: dict[str, Var], differentiable: bool = False
) -> dict[str, Var]:
    return dict(
        zip(inputs, backpropagate(seeds, list(inputs.values()), differentiable), strict=True)
    )


@cache
def _subject(tensor: str) -> str:
    """The input or output whose shape and dtype a tensor has."""
    return tensor.removeprefix(GRADIENT).removeprefix(GRADIENT).removeprefix(f"{UPSTREAM}.")
