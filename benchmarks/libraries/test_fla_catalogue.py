"""Kernels of fla-core 0.6.2 under `opcheck.check`. Each new head size costs a compilation."""

import pytest
import torch.nn.functional as F
from fla.modules.causal_conv1d import causal_conv1d
from fla.ops.gated_delta_rule import chunk_gated_delta_rule

import opcheck

pytestmark = pytest.mark.usefixtures("skip_autotuning")


@pytest.mark.slow
def test_chunk_gated_delta_rule():
    def has_usual_heads(case):
        shapes = [case.operands[name].shape[2:] for name in "qv"]
        return shapes[0] == (2, 8) and shapes[1] in ((2, 3), (2, 5))

    options = {"device": "cuda", "dtypes": "bfloat16", "where": has_usual_heads}
    opcheck.check("gated_delta_rule", chunk_gated_delta_rule, **options)


def convolve(
    x,
    weight,
    bias=None,
    seq_idx=None,
    initial_states=None,
    return_final_states=False,
    activation=None,
):
    """fla puts channels last, keeps one more step in a state, and packs sequences by bounds."""
    state = None if initial_states is None else F.pad(initial_states, (1, 0))
    rows, bounds = x.mT, None
    if seq_idx is not None:
        starts = F.pad(seq_idx.diff() != 0, (1, 0), value=True).flatten()
        rows, bounds = rows.flatten(0, 1)[None], F.pad(starts, (0, 1), value=True).nonzero()[:, 0]
    y, last = causal_conv1d(
        rows, weight, bias, None, state, return_final_states, activation, cu_seqlens=bounds
    )
    return y.reshape(x.mT.shape).mT, last[..., 1:] if return_final_states else None


@pytest.mark.slow
def test_causal_conv1d():
    def has_usual_filter(case):
        return case.operands["weight"].shape == (8, 4) and "bias" in case.operands

    options = {"device": "cuda", "dtypes": "bfloat16", "level": "quick", "where": has_usual_filter}
    opcheck.check("causal_conv1d", convolve, contract=opcheck.Contract(empty=False), **options)
