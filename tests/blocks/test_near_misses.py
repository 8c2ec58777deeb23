"""Each near-miss block fails under a rewrite rule that fires on too much."""

import pytest

from benchmarks.harness import Harness
from benchmarks.kernels.fault import ALL_BLOCKS, Fault, Kind
from benchmarks.kernels.faults import faults_in
from benchmarks.kernels.faults.batch1.peephole import compiler, fused
from opcheck.runner.catalogue import load_catalogue


def merge_softmax_and_log(faulty):
    def rule(call, made):
        softmax = made(call.input, "softmax")
        return softmax and fused(
            lambda x: x.log_softmax(-1 if faulty else softmax.dim), softmax.input
        )

    return compiler("log", rule)


WRITTEN = faults_in("batch1.fusion")
ANY_SOFTMAX = WRITTEN["block_attention_takes_any_softmax_for_one_over_keys"]
FAULTS = {
    "block_near_activations": WRITTEN["block_silu_takes_another_slice_for_its_operand"],
    "block_near_attention": WRITTEN["block_attention_assumes_the_usual_scale"],
    "block_near_norms": Fault(ALL_BLOCKS, Kind.FUSION, merge_softmax_and_log, witness=None),
    **{f"block_near_rank{rank}": ANY_SOFTMAX for rank in (2, 3, 4)},
    "block_near_epilogues": WRITTEN["block_epilogue_scales_the_wrong_operand_of_an_add"],
    "block_near_moves": WRITTEN["block_cancels_a_cat_of_slices_in_another_order"],
    "block_near_folding": WRITTEN["block_folds_any_mode_of_padding_into_a_convolution"],
}


@pytest.mark.parametrize("block", [name for name in load_catalogue() if "block_near_" in name])
def test_the_rule_fails_and_its_twin_passes(block):
    harness = Harness(block, ["float32"], sample=1, level="quick", checks="parity")
    for faulty, status in ((True, "fail"), (False, "pass")):
        assert [r.status for _, r in harness.results(FAULTS[block].backend(faulty))] == [status]
