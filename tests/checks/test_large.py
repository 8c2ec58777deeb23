"""The check `large`, scaled down: here an offset wraps round at 2**16 elements."""

import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import opcheck
from opcheck.backends.torch.function import FunctionBackend
from opcheck.backends.torch.kernels import KERNELS
from opcheck.checks import CHECKS, large
from opcheck.checks.trial import Trial
from opcheck.core.call import ExecutionError, Outcome
from opcheck.core.options import Options
from opcheck.reference.ops import OPS
from opcheck.runner.child import describe
from opcheck.runner.execution import run_cases
from opcheck.runner.handles import BackendHandle
from opcheck.runner.plan import make_plan

LIMIT = 2**16
LARGE = [
    case
    for op in {op.space: op for op in OPS.values()}.values()
    for dtype in op.spec.dtypes
    for case in CHECKS["large"].list_cases(op, dtype, "full")
]


def verdict_scaled_down(case, kernel):
    tiling = case.large.tiling
    tiling = replace(
        tiling, elements=(LIMIT,) * len(tiling.elements[:2]), counts=(3,) * len(tiling.counts)
    )
    # PyTorch's 16-bit CPU kernels have faults that would hide the large case.
    case = replace(case, dtype="float32", large=replace(case.large, tiling=tiling))
    return large.run(Trial(OPS[case.op], case, 0), FunctionBackend(case.op, kernel, "cpu", None))


@pytest.mark.parametrize(
    "case", [c for c in LARGE if c.large.name != "31_bits"], ids=lambda c: c.id
)
def test_every_repeat_has_the_small_cases_answer(case):
    verdict = verdict_scaled_down(case, KERNELS[case.op])
    assert verdict.status in ("pass", "imprecise"), verdict


FULLER = [
    case
    for case in LARGE
    if case.operands.keys()
    - OPS[case.op].space.build_at(case.dtype, case.large.point).operands.keys()
]


@pytest.mark.parametrize("case", FULLER, ids=lambda c: c.id)
def test_optional_operands_repeat_with_the_others(case):
    assert verdict_scaled_down(case, KERNELS[case.op]).status in ("pass", "imprecise")


def test_an_offset_that_overflows_in_an_optional_operand_fails():
    def loss(input, target, weight=None, reduction="mean"):
        return F.l1_loss(input, target, reduction="none") * wrapped(weight.expand_as(input))

    [case] = [case for case in FULLER if case.op == "l1_loss"]
    assert "right by itself" in verdict_scaled_down(case, loss).note


def wrapped(x):
    return x.flatten()[torch.arange(x.numel()) % LIMIT].view(x.shape)


def last_row_unwritten(x, *args, **kwargs):
    y = F.layer_norm(x, *args, **kwargs)
    return torch.cat([y[:-1], y[-1:] * (x.numel() < LIMIT)])


def wrapped_backward(x):
    y = x.tanh()
    y.register_hook(wrapped)
    return y


@pytest.mark.parametrize(
    ("op", "kernel", "tensor"),
    [
        ("tanh", lambda x: wrapped(x).tanh(), "output"),
        ("tanh", wrapped_backward, "grad.input"),
        ("layer_norm", last_row_unwritten, "output"),
    ],
)
def test_an_offset_that_overflows_fails(op, kernel, tensor):
    both = CHECKS["large"].list_cases(OPS[op], "float16", "full")
    assert len(both) == 2
    for case in both:
        verdict = verdict_scaled_down(case, kernel)
        assert (verdict.status, verdict.findings[0].tensor) == ("fail", tensor)
        assert "right by itself" in verdict.note


def test_a_source_that_is_smaller_than_its_result_passes_the_limit_too():
    [case] = CHECKS["large"].list_cases(OPS["index_select"], "float16", "full")
    verdict = verdict_scaled_down(case, lambda x, dim, index: wrapped(x).index_select(dim, index))
    assert "right by itself" in verdict.note


def test_they_skip_visibly_where_memory_is_short(failure_of):
    failure = failure_of("tanh", torch.tanh, checks="large", level="full", dtypes="float16")
    assert [result.status for result in failure.results] == ["unsupported"] * 2
    assert "memory is short" in str(failure)


def test_they_need_the_level_full():
    with pytest.raises(opcheck.UsageError, match="raise the level"):
        opcheck.check("tanh", torch.tanh, checks="large")


@pytest.mark.parametrize(("cards", "together"), [("aa", False), ("ab", True)])
def test_they_take_turns_on_a_card(tmp_path, cards, together):
    backend, meeting, met = (
        FunctionBackend("tanh", torch.tanh, "cpu", None),
        threading.Barrier(2),
        [],
    )

    def execute(call):
        if call.tiling is None:
            return backend.execute(call)
        try:
            met.append(meeting.wait(30 if together else 2) >= 0)
        except threading.BrokenBarrierError:
            met.append(False)
        return Outcome(error=ExecutionError("unsupported", "only a rehearsal"))

    def work(card):
        description = replace(describe(backend), card=f"{tmp_path} {card}")
        handle = BackendHandle(
            description, SimpleNamespace(execute=execute, forward_only=()), [], str
        )
        case = CHECKS["large"].list_cases(OPS["tanh"], "float16", "full")[0]
        list(run_cases([("large", case)], [handle], make_plan(Options())))

    threads = [threading.Thread(target=work, args=card) for card in cards]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert met == [together] * 2
