"""The sound kernels, each in one dtype, and a sample of the planted faults.

benchmarks/soundness.py and detection.py run both sets in full.
"""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from random import Random

import pytest
import torch

import opcheck
from benchmarks.detection import caught_at
from benchmarks.kernels.fault import ALL_BLOCKS, Kind
from benchmarks.kernels.faults import batches, faults_in
from benchmarks.kernels.missed import MISSED
from benchmarks.kernels.mutation import Mutation
from benchmarks.kernels.natives import FLOAT64_FAULTS, TORCH_FUNCTIONS
from benchmarks.kernels.parts import one_percent_off, rounded_once
from benchmarks.kernels.sound import sound_kernels
from benchmarks.witnesses import errors_of, proof
from opcheck.backends.cupy import compiler
from opcheck.core.dtypes import DEFAULT_FLOATS
from opcheck.core.known.matching import apply_known_issues
from opcheck.reference.ops import OPS
from tests.support.sampling import mark_long_except

pytestmark = pytest.mark.usefixtures("undiagnosed")
SOUND = sound_kernels()
BATCH_OF = {name: batch for batch in batches() for name in faults_in(batch)}
FAULTS = {name: fault for batch in batches() for name, fault in faults_in(batch).items()}
CATCHABLE = [name for name, f in FAULTS.items() if f.device != "cuda" and name not in MISSED]


def sample(names, count, seed=0):
    return Random(seed).sample(list(names), min(count, len(names)))


@pytest.mark.parametrize("op", mark_long_except(12, TORCH_FUNCTIONS))
def test_float64_rounded_once_passes(op):
    kernel, dtypes = rounded_once(TORCH_FUNCTIONS[op]), sample(OPS[op].spec.dtypes, 1, op)
    try:
        results = opcheck.check(op, kernel, dtypes=dtypes, level="quick")
    except opcheck.CheckFailed as failure:
        results = [apply_known_issues(result, FLOAT64_FAULTS) for result in failure.results]
    assert [result.message for result in results if result.fails()] == []
    assert {result.dtype for result in results if result.status == "pass"} == set(dtypes)
    assert sum(result.status == "inconclusive" for result in results) <= len(results) / 20


@pytest.mark.parametrize("name", mark_long_except(8, SOUND))
def test_other_algorithms_pass(name):
    dtypes = ["float32"] if "TF32 products" in name else sample(DEFAULT_FLOATS, 1, name)
    results = opcheck.check(*SOUND[name], dtypes=dtypes, level="quick")
    assert {result.dtype for result in results if result.status == "pass"} == set(dtypes)


def test_winograds_transform_is_imprecise_at_worst():
    name = next(name for name in SOUND if "winograd" in name.lower() and SOUND[name][0] == "conv2d")
    results = opcheck.check(*SOUND[name], dtypes="float32", checks="parity", level="quick")
    assert {result.status for result in results} - {"unsupported"} == {"pass", "imprecise"}


@pytest.mark.parametrize(
    ("cut", "leak", "status"),
    [("tf32", 1e-4, "imprecise"), ("tf32", 0.05, "fail"), (None, 1e-3, "fail")],
)
def test_under_tf32_a_transform_may_leak_its_rounding_into_exact_zeros(cut, leak, status):
    def conv2d(x, *arguments, **options):
        y = torch.nn.functional.conv2d(x, *arguments, **options)
        signs = 1 - 2 * (torch.arange(y.numel()).view(y.shape) % 2)
        return y + leak * y.abs().mean() * signs * (y == 0)

    model = torch.nn.Conv2d(2, 8, 3, bias=False)
    model.weight.data = torch.linspace(-1, 1, 144).view(8, 2, 3, 3)
    x = torch.linspace(1, 9, 400).cos().view(2, 2, 10, 10) * torch.tensor([0, 1.0]).view(2, 1, 1, 1)
    options = {"precision": opcheck.Precision(matmul_input=cut), "gradients": False}
    try:
        results = opcheck.check_model(model, x, kernels={"conv2d": conv2d}, **options)
    except opcheck.CheckFailed as failure:
        results = failure.results
    assert [result.status for result in results if result.check == "parity"] == [status]


def prove_and_catch(name):
    if missing := FAULTS[name].missing():
        pytest.skip(f"needs {missing}")
    assert proof(*(errors_of(BATCH_OF[name], name, faulty) for faulty in (False, True)))[0]
    assert caught_at("quick", FAULTS[name]) or caught_at("standard", FAULTS[name])


@pytest.mark.parametrize("name", mark_long_except(8, sample(CATCHABLE, 40)))
def test_a_planted_fault_is_proven_and_caught_and_its_twin_is_not(name):
    if not isinstance(FAULTS[name], Mutation):
        return prove_and_catch(name)
    # A mutation loads the emulator, which changes its process for good.
    with ProcessPoolExecutor(1, get_context("spawn")) as child:
        return child.submit(prove_and_catch, name).result()


def test_each_mutation_finds_its_text_in_the_cuda_source():
    source = "".join(path.read_text() for path in compiler.FOLDER.iterdir())
    mutations = {name: fault for name, fault in FAULTS.items() if isinstance(fault, Mutation)}
    assert [name for name, fault in mutations.items() if fault.old not in source] == []


def test_the_faults_cover_every_kind_and_family():
    families = {OPS[fault.op].spec.family for fault in FAULTS.values() if fault.op != ALL_BLOCKS}
    assert families == {op.spec.family for op in OPS.values()}
    assert {fault.kind for fault in FAULTS.values()} == set(Kind)
    assert sum(isinstance(fault, Mutation) for fault in FAULTS.values()) >= 36
    assert (len(FAULTS) >= 286, len(SOUND) >= 70) == (True, True)
    assert MISSED.keys() <= FAULTS.keys()


@pytest.mark.parametrize("op", ["tanh", "gelu", "mul", "softmax", "matmul", "conv2d", "ctc_loss"])
def test_one_percent_on_a_gradient_fails_even_in_bfloat16(op, findings_of, failure_of):
    kernel = one_percent_off(rounded_once(TORCH_FUNCTIONS[op]))
    findings = findings_of(failure_of(op, kernel, dtypes="bfloat16", level="quick"))
    assert any(tensor.startswith("grad.") and symptom == "value" for tensor, symptom in findings)


def softsign_by_two_divisions(x):
    return x.detach() / (1 + x.detach().abs()) + (x - x.detach()) / (d := 1 + x.detach().abs()) / d


@pytest.mark.parametrize(
    ("kernel", "case"),
    [
        (softsign_by_two_divisions, "softsign:bfloat16:rows=144,cols=3,values=nan,input@expanded"),
        (SOUND["softmax by logsumexp"][1], "softmax:float32:length=2,rows=4097,values=offset"),
        (
            SOUND["attention of a scaled and rounded query"][1],
            "scaled_dot_product_attention:bfloat16:batch=1,queries=257,keys=2,dim=8,heads=3x1,"
            "scale=0.75,values=broad,key@stepped,upstream@transposed",
        ),
        (
            SOUND["int4_mm on unsigned codes"][1],
            "int4_mm:float32:m=2,k=1,n=256,group=64,zero=false,weight@unit_strides_large",
        ),
    ],
)
def test_errors_with_one_common_cause_raise_no_alarm(kernel, case):
    op, dtype, _ = case.split(":")
    assert {r.status for r in opcheck.check(op, kernel, dtypes=dtype, where=case)} == {"pass"}
