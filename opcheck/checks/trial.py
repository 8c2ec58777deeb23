"""A case with its data, its reference answer and its judge, which all backends share."""

from collections.abc import Mapping
from copy import copy

from opcheck.cases.stretching import shorten_case
from opcheck.cases.values import PAST_53_BITS, UNUSED_NAN
from opcheck.checks.long_integers import widen_call
from opcheck.checks.unused import poison_unused
from opcheck.core.arrays import Array
from opcheck.core.call import Buffer
from opcheck.core.case import JVP, SECOND, UPSTREAM, Case
from opcheck.core.dtypes import FLOAT_DTYPES
from opcheck.core.result import GRADIENT, SECOND_GRADIENT, TANGENT
from opcheck.judge.verdict import Judge
from opcheck.reference.definition import Op
from opcheck.reference.evaluation import Evaluation


class Trial:
    """One case, ready to be run and judged. The reference is computed only when it is needed.

    kept: the dropout mask that the reference is to use. given: inputs that are not drawn.
    The data and the reference of a long case are those of its short one.
    """

    def __init__(
        self,
        op: Op,
        case: Case,
        seed: int,
        kept: Array | None = None,
        given: Mapping[str, Buffer] = {},
    ) -> None:
        self.case = case
        if case.values == UNUSED_NAN and not given:
            given = poison_unused(op, case.bare, seed)
        self.evaluation = Evaluation(op, shorten_case(op.space, case.bare), seed, kept, given)
        if case.values == PAST_53_BITS:
            self.evaluation.call = widen_call(self.evaluation)
        self.judge = Judge(self.evaluation, case.dtype)

    def with_case(self, case: Case) -> "Trial":
        """Share the data and the reference with a case that differs in scenario or setting."""
        trial = copy(self)
        trial.case = case
        return trial


def list_due_tensors(reference: Evaluation, with_gradients: bool = True) -> list[str]:
    """List what the call must return, so that a backend cannot pass by leaving something out."""
    outputs, upstream = reference.outputs, reference.call.upstream
    names = [*outputs, *(name for name, buffer in reference.inputs.items() if buffer.is_state)]
    if upstream and with_gradients:
        inputs = reference.case.grad_operands
        names += [GRADIENT + name for name in inputs]
        if reference.case.gradients == SECOND:
            given = [f"{UPSTREAM}.{name}" for i, name in enumerate(outputs) if upstream[i]]
            names += [SECOND_GRADIENT + name for name in (*inputs, *given)]
    if reference.case.mode == JVP and with_gradients:
        names += [TANGENT + name for name in outputs if reference.dtype(name) in FLOAT_DTYPES]
    return names
