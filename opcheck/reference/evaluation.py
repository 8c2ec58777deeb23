"""One case made concrete: the call that backends get, and the reference's answer to it."""

from functools import cached_property
from random import Random
from typing import NamedTuple

import numpy as np

from opcheck.call import Buffer, Call
from opcheck.case import Case, substituted
from opcheck.cases.data import input_buffers, upstream_buffer
from opcheck.cases.space import TWO_DEVICES
from opcheck.dtypes import FLOATS, FORMATS, Array, Shape, widened
from opcheck.precision import Precision
from opcheck.reference.arithmetic import BRANCHED, EXACT, Arithmetic, Rounded
from opcheck.reference.definition import Op
from opcheck.reference.engine import Var, gradients, lift, using
from opcheck.result import GRADIENT


class _Pass(NamedTuple):
    rules: Arithmetic
    inputs: dict[str, Var]
    tensors: dict[str, Var]


class Evaluation:
    """Tensors are named as the op's outputs, as its state arguments, or `grad.` and an input."""

    def __init__(self, op: Op, case: Case, seed: int) -> None:
        self.op, self.case, self.seed = op, case, seed
        self.inputs = input_buffers(case, seed)
        self._values = {name: widened(buffer.view()) for name, buffer in self.inputs.items()}
        self._learning = [name for name, buffer in self.inputs.items() if buffer.needs_gradient]
        self.has_branches = False

    def exact(self, tensor: str) -> Array:
        """The backward pass waits until it is asked for, since a replay includes it anyway."""
        is_gradient = tensor.startswith(GRADIENT)
        return (self._exact_gradients if is_gradient else self._exact_pass.tensors)[tensor].exact

    def shape(self, tensor: str) -> Shape:
        name = tensor.removeprefix(GRADIENT)
        return self.inputs[name].shape if name in self.inputs else self.exact(tensor).shape

    @cached_property
    def dtypes(self) -> dict[str, str]:
        outputs = dict.fromkeys(self.op.spec.outputs, self.op.result_dtype(self.case))
        inputs = {name: buffer.base.dtype.name for name, buffer in self.inputs.items()}
        return inputs | outputs | {GRADIENT + name: dtype for name, dtype in inputs.items()}

    @cached_property
    def call(self) -> Call:
        arguments = substituted(self.case.arguments, self.inputs)
        two_devices = self.case.invalid == TWO_DEVICES
        return Call(self.op.spec, self.case.dtype, arguments, self._upstream, two_devices)

    def replay(self, precision: Precision, slack: float, batch: int, size: int) -> dict[str, Array]:
        """Each tensor's lanes: the exact value, then `size` replays if rounding touches it."""
        rng = Random(f"{self.case.id} {self.seed} {batch}")
        rules = Rounded.of(precision, self.case.dtype, rng, size, slack)
        forward = self._forward(rules)
        tensors = {name: x.lanes for name, x in (forward.tensors | self._backward(forward)).items()}
        self.has_branches |= BRANCHED in rules.events
        with np.errstate(all="ignore"):
            for name, lanes in tensors.items():
                form = FORMATS.get(self.dtypes[name])
                if form and form.unit > rules.storage.unit and (len(lanes) > 1 or GRADIENT in name):
                    last = Rounded.of(Precision(), self.dtypes[name], rng, size)
                    tensors[name] = last.store(lanes)
        return tensors

    def through_lens(self, tensor: str, got: Array) -> Array:
        """A backend's tensor as it is to be compared. Most ops have no lens."""
        name = tensor.removeprefix(GRADIENT)
        if name == tensor or name not in self.op.lenses:
            return got
        with np.errstate(all="ignore"):
            return self.op.lenses[name](lift(got), lift(self._values[name])).exact

    @cached_property
    def _exact_pass(self) -> _Pass:
        return self._forward(EXACT)

    @cached_property
    def _exact_gradients(self) -> dict[str, Var]:
        return self._backward(self._exact_pass)

    @cached_property
    def _upstream(self) -> tuple[Buffer, ...]:
        dtype = self.op.result_dtype(self.case)
        if self.case.invalid or not self._learning or dtype not in FLOATS:
            return ()
        return tuple(
            upstream_buffer(self.case, self.seed, name, self.shape(name), dtype)
            for name in self.op.spec.outputs
        )

    def _forward(self, rules: Arithmetic) -> _Pass:
        with np.errstate(all="ignore"), using(rules):
            inputs = {
                name: Var(rules.load(values[None]), tracked=name in self._learning)
                for name, values in self._values.items()
            }
            returned = self.op.maths(**substituted(self.case.arguments, inputs))
        outputs = returned if isinstance(returned, tuple) else (returned,)
        tensors = dict(zip(self.op.spec.outputs, outputs, strict=True))
        tensors |= {name: inputs[name] for name, buffer in self.inputs.items() if buffer.is_state}
        return _Pass(rules, inputs, tensors)

    def _backward(self, forward: _Pass) -> dict[str, Var]:
        if not self._upstream:
            return {}
        seeds = [
            (forward.tensors[name], lift(widened(upstream.view())))
            for name, upstream in zip(self.op.spec.outputs, self._upstream, strict=True)
        ]
        inputs = {name: forward.inputs[name] for name in self._learning}
        with np.errstate(all="ignore"), using(forward.rules):
            found = dict(zip(inputs, gradients(seeds, list(inputs.values())), strict=True))
            found |= {
                name: lens(found[name], inputs[name]) for name, lens in self.op.lenses.items()
            }
        return {GRADIENT + name: gradient for name, gradient in found.items()}
