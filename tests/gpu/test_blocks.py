"""The planted faults of blocks, in real CUDA graphs and generated kernels."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import opcheck
from opcheck.backends.cupy.backend import Cupy
from opcheck.backends.torch.shipped import TorchCuda
from tests.support import single_nodes
from tests.support.blocks import stem
from tests.support.faulty_blocks import IN_CAPTURES, IN_CUPY, IN_PASSES, backend_text

pytestmark = pytest.mark.gpu("cupy")
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("module", "name", "faults"),
    [
        ("opcheck.backends.cupy.backend", "Cupy", IN_CAPTURES | IN_PASSES | IN_CUPY),
        ("opcheck.backends.torch.shipped", "TorchCuda", IN_CAPTURES | IN_PASSES),
    ],
    ids=["cupy", "torch-cuda"],
)
def test_each_planted_fault_is_caught(command, tmp_path, module, name, faults):
    def output(fault):
        (tmp_path / f"{fault}.py").write_text(backend_text(fault, module, name))
        words = ("repro", f"faulty:{faults[fault][0]}", "-b", f"{fault}.py:Faulty")
        return command("opcheck", *words, PYTHONPATH=str(ROOT)).output

    with ThreadPoolExecutor() as pool:
        for (_, words), text in zip(faults.values(), pool.map(output, faults), strict=True):
            verdict = text.partition("\nFAIL ")[2]
            assert (words in verdict, "Error" in verdict) == (True, False), text


def test_the_fault_of_graphed_callables_is_found(command):
    selection = (
        "--op=block_graphs_linear",
        "--dtype=float32",
        "--check=replay",
        "--level=standard",
    )
    run = command("opcheck", "run", "-b", "torch-cuda", *selection)
    known = {r["id"].partition("ordeal=")[2]: r["known"] for r in run.results if "known" in r}
    assert (run.status, known) == (
        0,
        {
            "micro_batches,+OPCHECK_CUDA_GRAPHS=callables": "graphed-callables-accumulation",
            "held_steps,+OPCHECK_CUDA_GRAPHS=callables": "graphed-callables-held-output",
        },
    )


@pytest.mark.parametrize("backend", [TorchCuda, Cupy], ids=lambda backend: backend.name)
def test_every_op_can_be_captured_or_is_left_out(command, tmp_path, backend):
    names = [f"only_{op}" for op in single_nodes.BLOCKS if op in backend.ops]
    (tmp_path / "own.py").write_text(f"from {single_nodes.__name__} import {', '.join(names)}")
    run = command("opcheck", "run", "-b", backend.name, "--block=own.py", PYTHONPATH=str(ROOT))
    assert (run.status, run.statuses <= {"pass", "imprecise"}) == (0, True), run.output


@pytest.mark.parametrize("backend", ["cupy", "torch-cuda"])
def test_a_loaded_block_gives_the_same_bits_with_every_optimisation(
    backend, tmp_path, monkeypatch, mixed, mixed_inputs, bits
):
    for name in ("FUSION", "LAYOUT", "CUDA_GRAPHS"):
        monkeypatch.setenv(f"OPCHECK_{name}", "1")
    block, x = mixed(), mixed_inputs(np.float16)
    block.run(*x, backend=backend)
    block.save(tmp_path / "mixed.json")
    loaded = opcheck.load_block(tmp_path / "mixed.json")
    for training in (True, False, True):
        ours, theirs = (b.run(*x, backend=backend, training=training) for b in (block, loaded))
        assert (bits(ours), bits(block.parameters)) == (bits(theirs), bits(loaded.parameters))


def test_a_block_is_checked_in_this_process():
    results = opcheck.check(stem(), device="cuda", dtypes="float32")
    assert {r.status for r in results if r.check == "replay"} == {"pass"}


def test_a_kernel_that_waits_within_a_capture_costs_only_its_own_cases(command, backend_file):
    ops = (
        "{'tanh': lambda x: (x.sum().item(), x.tanh())[1], 'dropout': torch.nn.functional.dropout}"
    )
    selection = ("--op=block_graphs_tanh", "--op=block_graphs_dropout", "--dtype=float32", "-n", 0)
    run = command("opcheck", "run", "-b", backend_file(ops, "device = 'cuda'"), *selection)
    wrong = {(r["op"], "GRAPHS" in r["id"]) for r in run.results if r["status"] != "pass"}
    assert (wrong, "in the node tanh_1" in run.output) == ({("block_graphs_tanh", True)}, True)
