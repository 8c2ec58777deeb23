"""The test that people write by hand: PyTorch in float64, then assert_close with its defaults."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch

from benchmarks.kernels.parts import Kernel
from opcheck.backends.torch.function import FunctionBackend
from opcheck.backends.torch.kernels import KERNELS
from opcheck.call import Buffer, Call, Outcome, Returned, Sparse
from opcheck.case import Case, substituted
from opcheck.cases.generate import cases_of
from opcheck.cases.sparsity import densified
from opcheck.cases.views import refilled
from opcheck.dtypes import FLOATS, widened
from opcheck.reference.evaluation import Evaluation
from opcheck.reference.ops import OPS


def calls_of(op: str, dtype: str, seed: int, where: Callable[[Case], bool]) -> Iterator[Call]:
    for case in cases_of(OPS[op].space, op, dtype, "standard"):
        if where(case) and not (case.extension or case.may_refuse):
            yield Evaluation(OPS[op], case, seed).call


def assert_close_rejects(
    op: str, kernel: Kernel, dtype: str, seed: int, device: str, where: Callable[[Case], bool]
) -> bool:
    return any(differs(call, kernel, device) for call in calls_of(op, dtype, seed, where))


def differs(call: Call, kernel: Kernel, device: str) -> bool:
    op = call.op.name
    got = FunctionBackend(op, kernel, device, None).execute(call)
    if got.trouble:
        return got.trouble.kind != "unsupported"
    exact_call = replace(
        call,
        arguments=substituted(
            call.arguments, {name: _exact(b) for name, b in call.buffers.items()}
        ),
        upstream=tuple(g and _exact(g) for g in call.upstream),
    )
    wanted = FunctionBackend(op, KERNELS[op], "cpu", None).execute(exact_call)
    try:
        for ours, theirs in zip(_tensors(got, call), _tensors(wanted, exact_call), strict=True):
            dtype = getattr(torch, getattr(ours, "values", ours).dtype.name)
            dense = (densified(x) if isinstance(x, Sparse) else widened(x) for x in (ours, theirs))
            pair = (torch.from_numpy(np.array(x)).to(dtype) for x in dense)
            torch.testing.assert_close(*pair, equal_nan=True)
    except (AssertionError, ValueError):
        return True
    return False


def _exact(buffer: Buffer) -> Buffer:
    values = widened(buffer.view()) if buffer.base.dtype.name in FLOATS else buffer.view()
    return refilled(buffer, values)


def _tensors(outcome: Outcome, call: Call) -> list[Returned | None]:
    state = [call.buffers[name].view(base) for name, base in outcome.state.items()]
    return [*outcome.outputs, *state, *outcome.gradients.values()]
