"""Fused kernels and captures of the backend `cupy`, run on the CPU by tests/emulator."""

import pytest

from opcheck.reference.frontends.blocks import load_shipped_blocks
from tests.emulator.scripts import EMULATED
from tests.support.faulty_blocks import IN_CAPTURES, IN_CUPY, backend_text
from tests.support.sampling import mark_long_except

FAULTS = IN_CAPTURES | IN_CUPY


@pytest.mark.long
@pytest.mark.parametrize("group", ["fusion", "layout", "mixed", "near", "usage", "graphs", "model"])
def test_each_block_is_right_eager_optimised_and_replayed(emulate, group):
    dtype = "float16" if group == "mixed" else "float32"
    selection = (f"--op=block_{group}_*", f"--dtype={dtype}", "--sample=6")
    run = emulate("run", "-b", EMULATED, *selection, "--strict", "-n", 0)
    assert run.status == 0, run.output
    wanted = {name for name in load_shipped_blocks() if name.startswith(f"block_{group}_")}
    for check in ("parity", "toggles", "replay"):
        assert {
            r["op"] for r in run.results if (r["check"], r["status"]) == (check, "pass")
        } == wanted


@pytest.mark.long
def test_so_is_each_gradient_mode_and_sequence(emulate):
    names = ("fusion_slices", "fusion_order", "usage_twice", "graphs_dropout")
    selection = [*(f"--op=block_{name}" for name in names), "--dtype=float32", "--level=standard"]
    run = emulate("run", "-b", EMULATED, *selection, "--check=toggles", "--check=replay", "-n", 0)
    assert (run.status, run.statuses) == (0, {"pass"}), run.output


@pytest.mark.parametrize("fault", mark_long_except(3, FAULTS))
def test_a_planted_fault_is_caught(emulate, tmp_path, fault):
    case, words = FAULTS[fault]
    (tmp_path / "faulty.py").write_text(backend_text(fault, "tests.emulator.backend", "Emulated"))
    run = emulate("repro", f"faulty:{case}", "-b", "faulty.py:Faulty")
    verdict = run.output.partition("\nFAIL ")[2]
    assert (words in verdict, "Error" in verdict) == (True, False), run.output


def test_a_group_is_one_kernel_each_way_and_its_second_use_compiles_nothing(script):
    run = script("""
        from dataclasses import replace
        from opcheck.backends.base import execute_call
        from opcheck.reference.frontends.blocks import load_shipped_blocks
        from opcheck.reference.evaluation import Evaluation

        built, real = [], compiler.load_binary
        compiler.load_binary = lambda source, card: (built.append(source), real(source, card))[1]
        for name in ("block_fusion_order", "block_fusion_slices"):
            op = load_shipped_blocks()[name]
            for point in ({}, {}, {"batch": 5, "width": 11}, {"gradients": "accumulate"}):
                call = Evaluation(op, op.space.make_case(name, "float32", point), 0).call
                before = len(built)
                fusing = replace(call, setting={"OPCHECK_FUSION": "1"})
                counts = execute_call(Emulated(), fusing).counts
                print(counts["kernels"], sum("v0" in source.generated for source in built[before:]))
    """)
    assert run.output.splitlines() == ["2 2", "2 0", "2 0", "3 1"] * 2


@pytest.mark.long
def test_generated_kernels_are_right_on_random_graphs(script):
    run = script("""
        from dataclasses import replace
        from random import Random
        from hypothesis import given, settings, strategies as st
        import opcheck
        from opcheck.backends.base import execute_call
        from opcheck.reference.frontends.blocks import make_block_op, trace_block
        from opcheck.blocks.shipped.random_graphs import random_graph
        from opcheck.checks import parity
        from opcheck.checks.trial import Trial

        @settings(derandomize=True, database=None, deadline=None, max_examples=25)
        @given(st.lists(st.sampled_from([3, 1, 2, 17]), min_size=1, max_size=2), st.integers())
        def check(shape, seed):
            inputs = {"row": shape[-1:], "column": (*shape[:-1], 1), "x": shape}
            block = opcheck.block(inputs)(lambda b, *xs: random_graph(b, xs, Random(seed), 14))
            op = make_block_op(block)
            trial = Trial(op, op.space.make_case("block", "float32", {"@x": "stepped"}), 0)
            call = replace(trial.evaluation.call, setting={"OPCHECK_FUSION": "1"})
            outcome = execute_call(Emulated(), call)
            verdict = parity.judge_outcome(trial, outcome)
            assert not verdict.findings, (verdict, block.summary(setting=call.setting))
            print(verdict.status, "fused" in outcome.counts)

        check()
    """)
    assert (run.status, run.output.count("pass True") > 15) == (0, True), run.output
