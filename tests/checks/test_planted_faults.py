"""Each fault of memory, state, streams or repeatability is caught, and its sound twin passes."""

import subprocess
import sys
from contextlib import ExitStack, nullcontext
from typing import NamedTuple

import numpy as np
import pytest
import torch

import opcheck
from benchmarks.kernels.faults import faults_in
from opcheck.backends.torch.poison import poison_allocator
from opcheck.core.case import Case
from opcheck.core.torch.array import TorchDevice


class Caught(NamedTuple):
    """words: what the failure must say."""

    name: str
    check: str
    ordeal: str
    words: str
    gradients: bool = False


FAULTS = faults_in("batch0.memory") | faults_in("batch0.cuda")
ON_HOST = [
    Caught("relu_reads_past_its_input", "memory", "guards", "outside its inputs"),
    Caught("neg_writes_past_its_input", "memory", "guards", "1 elements past its"),
    Caught("neg_writes_past_its_output", "memory", "guards", "after its"),
    Caught("neg_writes_before_its_output", "memory", "guards", "before"),
    Caught("relu_leaves_zeros_unwritten", "memory", "guards", "never wrote"),
    Caught("neg_workspace_not_cleared", "memory", "guards", "never wrote"),
    Caught("relu_input_as_scratch", "memory", "guards", "input: the kernel c"),
    Caught("neg_changes_the_upstream_gradient", "memory", "guards", "upstream.0", True),
    Caught("neg_returns_a_static_buffer", "memory", "held", "a later call changed"),
    Caught("exp_shares_what_it_saves", "memory", "held", "comes between", True),
    Caught("linear_packs_its_weight_once", "memory", "after_data", "other data"),
    Caught("neg_keeps_its_strides", "memory", "after_strides", "other strides"),
    Caught("neg_keeps_its_dtype", "memory", "after_dtype", "another dtype"),
    Caught("leaky_relu_keeps_its_slope", "memory", "after_option", "another option"),
    Caught("sum_adds_in_any_order", "determinism", "repeats", "run to run"),
    Caught("dropout_seed_ignored", "determinism", "seeded", "the same seed"),
    Caught("dropout_one_mask_for_ever", "determinism", "seeded", "no new seed"),
]
ON_CUDA = [
    Caught("cuda_amax_reads_past_its_input", "memory", "guards", "outside its inputs"),
    Caught("cuda_relu_writes_past_its_output", "memory", "guards", "after its"),
    Caught("cuda_relu_leaves_zeros_unwritten", "memory", "guards", "never wrote"),
    Caught("cuda_sum_recycled_block_not_cleared", "memory", "guards", "never w"),
    Caught("cuda_relu_input_as_scratch", "memory", "guards", "changed it"),
    Caught("cuda_neg_changes_the_upstream_gradient", "memory", "guards", "upstream.0", True),
    Caught("cuda_exp_shares_what_it_saves", "memory", "held", "comes between", True),
    Caught("cuda_neg_graph_output_escapes", "memory", "held", "a later call changed"),
    Caught("cuda_neg_graph_gradient_escapes", "memory", "held", "grad.input", True),
    Caught("cuda_neg_graph_gradient_escapes", "modes", "", "gradients=repeat", True),
    Caught("cuda_neg_graph_keeps_its_input", "memory", "after_data", "other data"),
    Caught("cuda_neg_forward_on_the_default_stream", "memory", "side_stream", "output: got", True),
    Caught(
        "cuda_neg_backward_on_the_default_stream", "memory", "side_stream", "grad.input: got", True
    ),
    Caught("cuda_neg_own_stream_does_not_wait", "memory", "side_stream", "behind a slow producer"),
    Caught("cuda_neg_result_left_on_another_stream", "memory", "side_stream", "stream"),
    Caught("cuda_sum_by_atomics", "determinism", "repeats", "run to run"),
    Caught("cuda_sum_missing_barrier", "determinism", "repeats", "run to run"),
    Caught("cuda_sum_order_depends_on_load", "determinism", "busy", "device busy"),
    Caught("cuda_dropout_seed_ignored", "determinism", "seeded", "same seed"),
    Caught("cuda_dropout_one_mask_for_ever", "determinism", "seeded", "no new seed"),
]
TWINS = [pytest.param(caught, id=caught.name) for caught in ON_HOST]
TWINS += [pytest.param(c, id=f"{c.name}-{c.check}", marks=pytest.mark.gpu) for c in ON_CUDA]

# It keeps the card busy until its input is closed.
SPINNER = """
import select, sys, torch
torch.cuda._sleep(1)
print("spinning", flush=True)
while not select.select([sys.stdin], [], [], 0)[0]:
    torch.cuda._sleep(10**8)
    (done := torch.cuda.Event(blocking=True)).record()
    done.synchronize()
"""


@pytest.fixture
def crowded_card():
    """So many time slices take longer than the least time for which a stream is held up."""
    command, pipe = [sys.executable, "-c", SPINNER], subprocess.PIPE
    with ExitStack() as stack:
        crowd = [
            stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe))
            for _ in range(16)
        ]
        assert all(process.stdout.readline() for process in crowd)
        yield


@pytest.fixture(params=["small", "large"])
def either_size(request, monkeypatch, caught):
    """With "large", every case keeps its data and its judge on the kernel's device."""
    if request.param == "large":
        device = TorchDevice(torch.empty(0, device=FAULTS[caught.name].device).device)
        monkeypatch.setattr(Case, "device", property(lambda _: device))


def options(caught):
    dtypes = ["float32", "float16"] if caught.ordeal == "after_dtype" else "float32"
    return {"device": FAULTS[caught.name].device, "dtypes": dtypes, "gradients": caught.gradients}


@pytest.fixture(scope="module")
def results_of_faulty(failure_of):
    def run(caught):
        fault = FAULTS[caught.name]
        return failure_of(
            fault.op,
            fault.kernel(True),
            checks=caught.check,
            where=lambda case: (case.ordeal or "").startswith(caught.ordeal),
            **options(caught),
        ).results

    return run


def test_every_fault_has_a_scenario():
    assert {caught.name for caught in ON_HOST + ON_CUDA} == FAULTS.keys()


@pytest.mark.parametrize("caught", TWINS)
def test_the_fault_fails_its_scenario(caught, results_of_faulty, either_size):
    assert any(caught.words in r.message for r in results_of_faulty(caught) if r.fails())


@pytest.mark.gpu
def test_stream_faults_fail_every_case_on_a_crowded_card(crowded_card, results_of_faulty):
    for caught in [c for c in ON_CUDA if c.ordeal == "side_stream"] * 8:
        for result in results_of_faulty(caught):
            assert result.fails(), caught.name
            assert caught.words in result.message


@pytest.mark.parametrize("caught", TWINS)
def test_its_twin_passes_every_scenario(caught, either_size):
    fault, checks = FAULTS[caught.name], {"determinism", "memory", caught.check}
    results = opcheck.check(fault.op, fault.kernel(False), checks=checks, **options(caught))
    assert any(r.status == "pass" and caught.ordeal in r.id for r in results)


@pytest.mark.parametrize(
    "caught", [c for c in ON_HOST if c.ordeal not in ("guards", "seeded")], ids=lambda c: c.name
)
def test_comparing_values_once_misses_it(caught):
    fault = FAULTS[caught.name]
    assert opcheck.check(fault.op, fault.kernel(True), checks="parity", **options(caught))


def grows_its_output(x):
    return torch.neg(x, out=torch.empty(1, dtype=x.dtype).resize_(x.shape))


def test_guard_bands_let_an_allocation_grow():
    options = {"checks": "memory", "dtypes": "float32", "gradients": False, "level": "quick"}
    assert {result.status for result in opcheck.check("neg", grows_its_output, **options)} == {
        "pass"
    }


def test_a_kernel_is_called_in_no_dtype_that_was_left_out():
    seen = set()
    results = opcheck.check(
        "neg", lambda x: seen.add(x.dtype) or -x, checks="memory", dtypes=["float64", "float16"]
    )
    assert seen == {torch.float64, torch.float16}
    assert sum("after_dtype" in result.id for result in results) == 2


@pytest.mark.parametrize("is_faulty", [False, True])
def test_another_librarys_backend_gets_a_large_case_on_the_host(
    is_faulty, monkeypatch, findings_of
):
    def neg(x):
        assert type(x) is np.ndarray
        return np.negative(x, out=x if is_faulty and x.flags.c_contiguous else None).copy()

    monkeypatch.setattr(Case, "device", property(lambda _: TorchDevice(torch.device("cpu"))))
    options = {"checks": ["parity", "memory"], "dtypes": "float32", "level": "quick"}
    with pytest.raises(opcheck.CheckFailed) if is_faulty else nullcontext() as raised:
        opcheck.check("neg", neg, arrays="numpy", gradients=False, **options)
    assert not is_faulty or ("input", "side-effect") in findings_of(raised.value)


@pytest.mark.gpu
def test_a_large_call_finds_poison_though_nothing_was_cached():
    device, size = torch.device("cuda", torch.cuda.current_device()), 2**29
    torch.cuda.empty_cache()
    with poison_allocator(0xFB, device, large_bytes=size):
        assert torch.empty(size, dtype=torch.uint8, device=device).eq(0xFB).all()
