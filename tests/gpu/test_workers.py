"""Runs on a card that is nearly full, and captures under the sanitizer."""

import gc
import os
import shutil
import time
from contextlib import closing

import pytest
import torch

from opcheck.core.options import Options
from opcheck.runner import cards
from opcheck.runner.execution import run_cases
from opcheck.runner.handles import make_handles
from opcheck.runner.plan import make_plan
from opcheck.runner.pool import Pool
from opcheck.runner.units import PRIMARY, list_shared_cases
from opcheck.runner.workers import WORKING_BYTES

pytestmark = pytest.mark.gpu
alone = pytest.mark.skipif(
    "PYTEST_XDIST_WORKER" in os.environ, reason="needs the card to itself, so run it without -n"
)
FIRST_CARD = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
RUN = ("opcheck", "run", "--op", "s[ioq]*", "--dtype", "float64", "--sample", "1")
MIB = 2**20


def measure_settled_free():
    """The driver frees the memory of a process some time after its end."""
    gc.collect()
    torch.cuda.empty_cache()
    last = None
    while (free := torch.cuda.mem_get_info()[0]) != last:
        last = free
        time.sleep(1.5)
    return free


@pytest.fixture
def leave_room():
    """Fills the card with plain allocations, but for so many contexts."""
    held = []

    def fill(contexts):
        context = next(iter(cards.driver.measure_cards().values())).context
        measure_settled_free()
        while (excess := torch.cuda.mem_get_info()[0] - int(contexts * context)) > 32 * MIB:
            held.append(torch.empty(min(excess, 2**30), dtype=torch.uint8, device="cuda"))

    yield fill
    held.clear()
    torch.cuda.empty_cache()


@alone
def test_a_card_with_room_for_two_contexts_gets_one_worker(command, leave_room):
    leave_room(2.5)
    parity = (*RUN, "-b", "torch-cuda", "--check", "parity")
    run = command(*parity, **FIRST_CARD)
    assert (run.status, "running 1 of" in run.output) == (0, True), run.output
    run = command(*parity, "-n", 4, **FIRST_CARD)
    assert (run.status, "-n 4 does not fit" in run.output) == (2, True), run.output


@alone
def test_both_backends_and_their_further_processes_fit_a_small_card(command, leave_room):
    leave_room(20)
    run = command(*RUN, **FIRST_CARD)
    assert (run.status, "opcheck: running" in run.output) == (0, True), run.output
    assert {result["backend"] for result in run.results} == {"torch-cuda", "cupy"}


@alone
@pytest.mark.parametrize(("contexts", "words"), [(1.6, "no room for"), (0.3, "no memory left")])
def test_a_card_without_room_gives_the_cause_and_the_fix(command, leave_room, contexts, words):
    leave_room(contexts)
    run = command(*RUN, "-b", "torch-cuda", **FIRST_CARD)
    assert (run.status, words in run.output) == (2, True), run.output
    assert "End a program" in run.output


@alone
@pytest.mark.parametrize("backend", ["torch-cuda", "cupy"])
def test_a_process_takes_about_what_is_allowed_for(backend):
    ops = ["conv2d", "lstm", "matmul", "scaled_dot_product_attention", "sparse_dot", "lgamma"]
    # No sample: each thread and stream on which a case uses cuBLAS keeps a workspace for good.
    checks = ["parity", "determinism", "memory"]
    plan = make_plan(Options(ops=ops, checks=checks, dtypes=["float16", "float32"]))
    before = measure_settled_free()
    with closing(Pool(backend)) as pool:
        handles = make_handles([pool], plan)
        card = cards.measure_cards(pool.primary)[handles[0].description.card]
        bare = before - card.free
        for item in plan.items:
            assert list(run_cases(list_shared_cases(plan, item, PRIMARY), handles, plan))
        used = before - torch.cuda.mem_get_info()[0]
    print(f"{backend}: {bare // MIB} MiB at first, {used // MIB} in use, {card.context // MIB}")
    assert bare > 0.7 * card.context
    assert used < card.context + WORKING_BYTES


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("backend", ["torch-cuda", "cupy"])
def test_sound_blocks_pass_under_the_sanitizer(command, backend):
    words = ["opcheck", "run", "-b", backend, "--op", "block_graphs_tanh", "--dtype", "float32"]
    run = command(*words, "--sample", 2, "--sanitize", "-n", 1, **FIRST_CARD)
    assert run.status == 0, run.output
    has_captured = any("OPCHECK_CUDA_GRAPHS=1" in result["id"] for result in run.results)
    assert has_captured == (backend == "cupy")
