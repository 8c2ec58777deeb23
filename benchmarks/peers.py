"""The tests that people write by hand. Each says whether it rejects a backend on one call."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from benchmarks.kernels.adapter import tensor_of
from benchmarks.kernels.parts import Kernel
from opcheck.backends.base import Backend
from opcheck.backends.binding import flatten, invoke
from opcheck.backends.torch.function import FunctionBackend
from opcheck.backends.torch.kernels import KERNELS
from opcheck.backends.torch.tensors import upload
from opcheck.cases.generate import CaseGenerator, generate_parity_cases
from opcheck.cases.views import refill
from opcheck.core.call import Buffer, Call, Outcome
from opcheck.core.case import Case, substitute
from opcheck.core.dtypes import FLOAT_DTYPES, to_float64
from opcheck.reference.definition import Op
from opcheck.reference.evaluation import Evaluation
from opcheck.reference.ops import OPS

_MEDIUM_ELEMENTS = 4096


def our_cases(op: Op, dtype: str, level: str = "standard") -> list[Case]:
    """Those of parity that PyTorch takes, on one device."""
    return list(filter(is_plain, generate_parity_cases(op.space, op.spec.name, dtype, level)))


def is_plain(case: Case) -> bool:
    """True if PyTorch takes the case, on one device."""
    is_sharded = any(operand.shard for operand in case.operands.values())
    return not (case.extension or case.may_refuse or is_sharded)


def ordinary_cases(op: Op, dtype: str) -> list[Case]:
    """Contiguous normal numbers under the usual options: at small odd sizes, and at round ones."""
    points = [{}, CaseGenerator(op.space, dtype).grow({}, _MEDIUM_ELEMENTS, multiple=8)]
    return list(filter(None, (op.space.make_case(op.spec.name, dtype, point) for point in points)))


def list_ordinary_calls(name: str, seed: int = 0) -> list[Call]:
    """What a test by hand tries of an op, in each dtype that a run has."""
    op = OPS[name]
    cases = (case for dtype in op.spec.dtypes for case in ordinary_cases(op, dtype))
    return [Evaluation(op, case, seed).call for case in cases if is_plain(case)]


def is_not_close(backend: Backend, call: Call, **tolerances: float) -> bool:
    """Outputs, state and gradients against PyTorch in float64, or for a block against eager."""
    got = backend.execute(call)
    if got.error:
        return got.error.kind != "unsupported"
    exact = call if call.graph else _in_float64(call)
    wanted = FunctionBackend(call.op.name, KERNELS.get(call.op.name), "cpu", None).execute(exact)
    if wanted.error:
        return False
    try:
        for ours, theirs in zip(_tensors(got, call), _tensors(wanted, exact), strict=True):
            torch.testing.assert_close(ours, theirs.to(ours.dtype), equal_nan=True, **tolerances)
    except (AssertionError, ValueError):
        return True
    return False


class Comparison(NamedTuple):
    cases: Callable[[Op, str], list[Case]]
    rejects: Callable[[Backend, Call], bool]

    def calls(self, op: Op, dtypes: Sequence[str], seed: int = 0) -> Iterator[Call]:
        cases = (
            case for dtype in dtypes if dtype in op.spec.dtypes for case in self.cases(op, dtype)
        )
        return (Evaluation(op, case, seed).call for case in cases)


COMPARISONS = {
    "assert_close, ordinary inputs": Comparison(ordinary_cases, is_not_close),
    "assert_close, our cases": Comparison(our_cases, is_not_close),
    "1e-2, our cases": Comparison(our_cases, partial(is_not_close, rtol=1e-2, atol=1e-2)),
}


def gradcheck_rejects(kernel: Kernel, call: Call, device: str = "cpu") -> bool:
    """In its default mode. The call is in float64, as gradcheck needs."""
    learning = [name for name, b in call.buffers.items() if b.requires_grad and not b.entries]
    fixed = {
        name: upload(b, torch.device(device)).tensor.detach() for name, b in call.buffers.items()
    }

    def function(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        own = {name: x.clone() for name, x in fixed.items() if name not in learning}
        arguments = substitute(call.arguments, own | dict(zip(learning, tensors, strict=True)))
        return tuple(flatten(invoke(kernel, call.op.signature, arguments)))

    inputs: Any = [fixed[name].requires_grad_() for name in learning]
    try:
        return bool(inputs) and not torch.autograd.gradcheck(function, inputs)
    except NotImplementedError:
        return False
    except Exception:  # it raises to reject, and the kernel may raise on its odd calls
        return True


def _in_float64(call: Call) -> Call:
    def exact(buffer: Buffer) -> Buffer:
        values = (
            to_float64(buffer.view()) if buffer.base.dtype.name in FLOAT_DTYPES else buffer.view()
        )
        return refill(buffer, values)

    return call.with_buffers({name: exact(b) for name, b in call.all_buffers.items()})


def _tensors(outcome: Outcome, call: Call) -> list[torch.Tensor]:
    state = [call.buffers[name].view(base) for name, base in outcome.state.items()]
    gradients = [
        torch.zeros(call.buffers[name].shape) if g is None else tensor_of(g)
        for name, g in outcome.gradients.items()
    ]
    return [*map(tensor_of, [*outcome.outputs, *state]), *gradients]
