"""One case made concrete: the call that backends get, and the reference's answer to it."""

from functools import cached_property
from random import Random

import numpy as np

from opcheck.call import Buffer, Call
from opcheck.case import Case, substituted
from opcheck.cases.data import input_buffers, upstream_buffer
from opcheck.cases.space import TWO_DEVICES
from opcheck.dtypes import FLOATS, FORMATS, Array, widened
from opcheck.precision import Precision
from opcheck.reference.arithmetic import BRANCHED, EXACT, Arithmetic, Rounded
from opcheck.reference.definition import Op
from opcheck.reference.engine import Var, gradients, lift, using
from opcheck.result import GRADIENT


class Evaluation:
    """Tensors are named as the op's outputs, as its state arguments, or `grad.` and an input."""

    def __init__(self, op: Op, case: Case, seed: int) -> None:
        self.op, self.case, self.seed = op, case, seed
        self.inputs = input_buffers(case, seed)
        self._values = {name: widened(buffer.view()) for name, buffer in self.inputs.items()}
        self._learning = [name for name, buffer in self.inputs.items() if buffer.needs_gradient]
        self.has_branches = False
        self._upstream: dict[str, Buffer] = {}

    @cached_property
    def exact(self) -> dict[str, Array]:
        return {name: lanes[0, ...] for name, lanes in self._run(EXACT).items()}

    @cached_property
    def dtypes(self) -> dict[str, str]:
        outputs = dict.fromkeys(self.op.spec.outputs, self.op.result_dtype(self.case))
        inputs = {name: buffer.base.dtype.name for name, buffer in self.inputs.items()}
        return inputs | outputs | {GRADIENT + name: dtype for name, dtype in inputs.items()}

    @cached_property
    def call(self) -> Call:
        if not self.case.invalid:
            _ = self.exact  # upstream gradients take their shapes from the reference's outputs
        arguments = substituted(self.case.arguments, self.inputs)
        upstream, two_devices = tuple(self._upstream.values()), self.case.invalid == TWO_DEVICES
        return Call(self.op.spec, self.case.dtype, arguments, upstream, two_devices)

    def replay(self, precision: Precision, slack: float, batch: int, size: int) -> dict[str, Array]:
        """Each tensor's lanes: the exact value, then `size` replays if rounding touches it."""
        rng = Random(f"{self.case.id} {self.seed} {batch}")
        rules = Rounded.of(precision, self.case.dtype, rng, size, slack)
        tensors = self._run(rules)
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

    def _run(self, rules: Arithmetic) -> dict[str, Array]:
        with np.errstate(all="ignore"), using(rules):
            inputs = {
                name: Var(rules.load(values[None]), tracked=name in self._learning)
                for name, values in self._values.items()
            }
            returned = self.op.maths(**substituted(self.case.arguments, inputs))
            outputs = returned if isinstance(returned, tuple) else (returned,)
            tensors = dict(zip(self.op.spec.outputs, outputs, strict=True))
            if self._learning and self.op.result_dtype(self.case) in FLOATS:
                tensors |= self._gradients(tensors, inputs)
        tensors |= {name: inputs[name] for name, buffer in self.inputs.items() if buffer.is_state}
        return {name: tensor.lanes for name, tensor in tensors.items()}

    def _gradients(self, outputs: dict[str, Var], inputs: dict[str, Var]) -> dict[str, Var]:
        seeds = []
        for name, output in outputs.items():
            if name not in self._upstream:
                self._upstream[name] = upstream_buffer(
                    self.case, self.seed, name, output.shape, self.dtypes[name]
                )
            seeds.append((output, lift(widened(self._upstream[name].view()))))
        found = gradients(seeds, [inputs[name] for name in self._learning])
        return {
            GRADIENT + name: lens(g, inputs[name]) if (lens := self.op.lenses.get(name)) else g
            for name, g in zip(self._learning, found, strict=True)
        }
