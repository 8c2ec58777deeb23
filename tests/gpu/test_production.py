"""Five workloads and a Llama-style layer at the sizes that people ship."""

import pytest
import torch

import opcheck
from benchmarks import production_parts as parts
from benchmarks.kernels.fused import LAYERS
from benchmarks.kernels.production import MODEL_FAULTS, MODELS, make_workloads

pytestmark = [pytest.mark.gpu, pytest.mark.long]

WORKLOADS = make_workloads()
FAULTS = [(name, fault) for name, workload in WORKLOADS.items() for fault in workload.faults]
BYTES_PER_ELEMENT = 100


@pytest.fixture(autouse=True)
def free_memory():
    yield
    parts.free_memory("cuda")


def find_workload(name):
    """Skip a workload that this card could not hold even at the promised cost."""
    if torch.cuda.mem_get_info()[1] < BYTES_PER_ELEMENT * WORKLOADS[name].elements:
        pytest.skip("needs a GPU with more memory")
    return WORKLOADS[name]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", WORKLOADS)
def test_pytorchs_kernels_pass(name, seed):
    workload, before = find_workload(name), torch.cuda.memory_allocated()
    call = parts.compare_given(workload, "cuda", seed)
    assert call.verdict == parts.PASSES, call.message
    assert len(call.results[0].judged) > 2
    assert call.peak - before <= BYTES_PER_ELEMENT * workload.elements


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_whole_call_passes(name):
    call = parts.compare_whole(find_workload(name), "cuda")
    assert call.verdict == parts.PASSES, call.message
    assert {result.check for result in call.results} >= {"parity", "modes", "determinism", "memory"}


@pytest.mark.parametrize("name", ["rms_norm", "swiglu", "matmul", "attention"])
def test_16_gb_are_enough_for_a_verdict(name):
    with parts.limit_memory(16e9):
        call = parts.compare_whole(WORKLOADS[name], "cuda")
    assert call.verdict == parts.PASSES, call.message


@pytest.mark.parametrize(("name", "fault"), FAULTS)
def test_each_planted_fault_fails(name, fault):
    [result] = parts.compare_given(find_workload(name), "cuda", fault=fault).results
    assert {finding.symptom for finding in result.findings} == {"value"}
    assert result.fails()


@pytest.mark.parametrize(
    "name", ["llama", pytest.param("transformers", marks=pytest.mark.gpu("transformers"))]
)
def test_a_llama_layer_is_checked_whole(name, model_failure):
    model, inputs, keywords = MODELS[name]("cuda")
    results = opcheck.check_model(model, *inputs, **keywords)
    assert "<bfloat16 [1, 2048, 4096]>, weight=<bfloat16 [14336, 4096]>" in str(results)
    assert "scaled_dot_product_attention(query=<bfloat16 [1, 32, 2048, 128]" in str(results)
    failure = model_failure(model, *inputs, kernels=MODEL_FAULTS["stale_row"], **keywords)
    assert [r.op for r in failure.results if r.fails()] == ["scaled_dot_product_attention"]


@pytest.mark.parametrize(("name", "label"), parts.list_fused_kernels())
def test_the_two_judges_agree(name, label):
    host, device = parts.compare_on_both_judges(name, label, "bfloat16", "cuda")
    wanted = parts.FAILS if label in LAYERS[name].faults else parts.PASSES
    assert (host.verdict, device.verdict) == (wanted, wanted)
    pairs = parts.pair_results(host, device)
    assert pairs
    assert [a.id for a, b in pairs if a.status != b.status and not parts.is_close_call(a, b)] == []
