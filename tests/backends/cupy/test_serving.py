"""The kernels of `cupy` for transformer layers, paged caches and routing, on the emulator."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from benchmarks.detection import caught_at
from benchmarks.kernels.faults import faults_in
from benchmarks.witnesses import errors_of, proof
from opcheck.backends.cupy import compiler
from opcheck.core.case import LEVELS
from tests.emulator.scripts import EMULATED

MODULE = "batch3.mutations_serving"
FAULTS = faults_in(MODULE)


def list_unproven_and_missed():
    unproven = [
        name
        for name in FAULTS
        if not proof(*(errors_of(MODULE, name, faulty) for faulty in (False, True)))[0]
    ]
    missed = [n for n, f in FAULTS.items() if not any(caught_at(at, f) for at in LEVELS[:2])]
    return unproven, missed


@pytest.mark.long
def test_each_mutation_is_proven_and_caught_and_its_twin_is_not(kernel_cache, monkeypatch):
    if missing := next(iter(FAULTS.values())).missing():
        pytest.skip(f"needs {missing}")
    monkeypatch.setenv(compiler.CACHE_VARIABLE, str(kernel_cache))
    # A mutation loads the emulator, which changes its process for good.
    with ProcessPoolExecutor(1, get_context("spawn")) as child:
        assert child.submit(list_unproven_and_missed).result() == ([], [])


def test_experts_come_in_order_with_nan_first_and_the_lower_index_at_a_tie(script):
    run = script("""
        from opcheck.backends.cupy.ops.routing import moe_topk

        pool = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 2.0]
        for dtype, shape in (("float32", (70, 40)), ("float64", (3, 4099))):
            x = np.random.default_rng(0).choice(pool, shape).astype(dtype)
            _, ids = moe_topk(staging.upload(x), shape[1], scoring="sigmoid")
            wanted = np.lexsort((-np.nan_to_num(x), ~np.isnan(x)))
            print(np.array_equal(staging.read(ids), wanted))
        moe_topk(empty((1, 2**16), "float32"), 1)
    """)
    assert run.output.startswith("True\nTrue\n"), run.output
    assert "65,536 logits do not fit into shared memory" in run.output


@pytest.mark.parametrize(
    "case",
    [
        "moe_topk:bfloat16:tokens=2,experts=532,topk=all,renormalize=true,values=ties",
        "paged_attention:float32:batch=2,length=300,dim=136,cache=e4m3,group=7",
    ],
)
def test_long_sums_and_ragged_vectors_are_accurate(emulate, case):
    run = emulate("repro", f"emulated:parity:{case}", "-b", EMULATED, "--strict")
    assert run.status == 0, run.output


def test_a_sequence_gets_the_same_bits_in_any_batch_and_from_any_pages(script):
    run = script("""
        from opcheck.backends.cupy.ops.paged import paged_attention

        rng = np.random.default_rng(0)
        query = rng.normal(size=(2, 4, 64)).astype(np.float16)
        caches = rng.normal(size=(2, 64, 16, 1, 64)).astype(np.float16)
        tables, lengths = np.arange(64, dtype=np.int32).reshape(2, 32), np.int32([500, 300])
        order = rng.permutation(64)
        both, alone = (
            staging.read(paged_attention(*map(staging.upload, given)))
            for given in (
                (query, *caches, tables, lengths),
                (query[1:], *caches[:, order], order.argsort()[tables[1:, :19]], lengths[1:]),
            )
        )
        print(np.array_equal(both[1:], alone), np.abs(alone).max() > 0.1)
    """)
    assert run.output == "True True\n"


@pytest.mark.parametrize(
    "call",
    [
        "kv_cache_write(tokens, tokens, cache, cache, up(np.int32([8])))",
        "paged_attention(tokens, cache, cache, up(np.int32([[2]])), up(np.int32([1])))",
        "paged_attention(tokens, cache, cache, up(np.int32([[0]])), up(np.int32([5])))",
    ],
)
def test_a_slot_a_page_or_a_length_out_of_range_ends_the_kernel(script, call):
    run = script(f"""
        from opcheck.backends.cupy.ops.paged import kv_cache_write, paged_attention

        up, tokens = staging.upload, empty((1, 1, 8), "float16")
        cache = empty((2, 4, 1, 8), "float16")
        {call}
    """)
    assert "the kernel trapped" in run.output


def test_float8_pages_compile_for_a_card_that_cannot_convert_them():
    entry = "attend_to_part<bfloat16, float8_e4m3fn, OnTensorCores<8, 64>>"
    assert compiler.compile_source(compiler.Source("paged_attention.cu", entry), "sm_80").cubin
