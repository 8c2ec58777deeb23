"""Puts NaN into every element of a call that the reference's answer does not depend on."""

from dataclasses import replace

import numpy as np

from opcheck.core.call import Buffer
from opcheck.core.case import ON, Case
from opcheck.core.dtypes import to_float64
from opcheck.core.result import GRADIENT
from opcheck.reference.definition import Op
from opcheck.reference.evaluation import Evaluation


def poison_unused(op: Op, case: Case, seed: int) -> dict[str, Buffer]:
    """Return those of the case's inputs that have such elements, with NaN in them.

    A zero gradient only suggests that an element is unused, since a ReLU gives one too. So an
    input counts only if the exact outputs stay as they are with NaN there.
    """
    plain = Evaluation(op, case, seed)
    traced = Evaluation(op, replace(case, gradients=ON), seed, given=plain.inputs)
    poisoned: dict[str, Buffer] = {}
    for name in traced.case.grad_operands if traced.call.upstream else ():
        buffer, is_unused = plain.inputs[name], traced.exact(GRADIENT + name) == 0
        # References say what a NaN may do only in data. Masks may be added to a key's scores.
        if case.operands[name].role != "data" or buffer.entries or buffer.is_state:
            continue
        if not is_unused.any():
            continue
        spoilt = replace(buffer, base=buffer.base.copy())
        spoilt.write(np.where(is_unused, np.nan, to_float64(buffer.view())))
        other = Evaluation(op, case, seed, given=poisoned | {name: spoilt})
        if all(np.array_equal(other.exact(y), plain.exact(y)) for y in plain.outputs):
            poisoned[name] = spoilt
    return poisoned
