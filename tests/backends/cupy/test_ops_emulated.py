"""The kernels of the backend `cupy`, run on the CPU by tests/emulator and judged as usual."""

import shutil

import pytest

from opcheck.backends.cupy import compiler
from opcheck.backends.cupy.ops import KERNELS
from opcheck.reference.ops import OPS
from tests.emulator.scripts import EMULATED, PRELUDE

FAMILIES = sorted({op.spec.family for name, op in OPS.items() if name in KERNELS})


def test_it_has_only_ops_of_the_catalogue():
    assert {"add", "matmul", "ctc_loss"} <= KERNELS.keys() <= OPS.keys()


def test_an_op_for_each_source_file_is_right(emulate):
    ops = {"mul", "sum", "cumsum", "softmax", "layer_norm", "matmul", "max_pool1d", "embedding"}
    ops |= {"ctc_loss", "dropout", "rotary_embedding", "add_rms_norm", "kv_cache_write"}
    ops |= {"paged_attention", "moe_topk", "quantize_scaled", "scaled_mm"}
    selection = [*(f"--op={name}" for name in ops), "--check=parity", "--check=random"]
    run = emulate(
        "run", "-b", EMULATED, *selection, "--dtype=float16", "--sample=2", "--strict", "-n", 0
    )
    assert run.status == 0, run.output
    assert {result["op"] for result in run.results if result["status"] == "pass"} == ops


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILIES)
def test_each_op_is_right(emulate, family):
    ops = [name for name in KERNELS if OPS[name].spec.family == family]
    dtypes = [
        "float16",
        *["float32"] * (family == "products"),
        *["int32"] * (family == "reductions"),
    ]
    selection = [f"--op={name}" for name in ops] + [f"--dtype={dtype}" for dtype in dtypes]
    run = emulate("run", "-b", EMULATED, *selection, "--sample=24", "--strict", "-n", 0)
    assert run.status == 0, run.output
    passed = {r["op"] for r in run.results if (r["check"], r["status"]) == ("parity", "pass")}
    assert passed == set(ops)
    declined = {
        r["check"] for r in run.results if r["status"] == "unsupported" and "spread" not in r["id"]
    }
    assert declined <= {"second", "jvp", "out", "inplace"}


@pytest.mark.long
@pytest.mark.parametrize(
    "case",
    [
        "parity:matmul:bfloat16:m=136,k=296,n=136,input@transposed",
        "parity:matmul:float32:m=129,k=1031,n=67",
        "toggles:matmul:float32:m=72,k=72,n=72,+OPCHECK_TF32=1",
        "parity:conv2d:float16:inputs=72,outputs=72,padding=1,input@channels_last",
        "parity:scaled_mm:float32:m=130,k=800,n=130,scales=group",
        "parity:quantize_scaled:float16:rows=130,cols=400,scales=block",
        "parity:sum:float32:length=40000,rows=8,axis=first",
        "parity:ctc_loss:float32:batch=1,labels=600,target=repeats",
    ],
)
def test_so_are_large_tiles_and_split_sums(emulate, case):
    run = emulate("repro", f"emulated:{case}", "-b", EMULATED, "--strict")
    assert run.status == 0, run.output


@pytest.mark.parametrize(
    ("case", "file", "sound", "faulty", "words"),
    [
        ("parity:cumsum:float32:length=999", "scan.cu", "__syncthreads();", "", "are wrong"),
        ("parity:matmul:float16:m=8,k=8,n=8", "product.cu", "<STAGES - 2>", "<STAGES - 1>", "nan"),
        ("memory:embedding:float16:ordeal=guards", "indexing.cu", "i < a.v", "i <= a.v", "wrote"),
    ],
)
def test_a_fault_in_a_kernel_shows(emulate, tmp_path, case, file, sound, faulty, words):
    path = shutil.copytree(compiler.FOLDER, tmp_path / "cuda") / file
    assert sound in path.read_text()
    path.write_text(path.read_text().replace(sound, faulty))
    (tmp_path / "faulty.py").write_text(
        f"{PRELUDE}compiler.FOLDER = Path({str(path.parent)!r})\n"
        "os.environ[compiler.CACHE_VARIABLE] = 'cache'"
    )
    run = emulate("repro", f"emulated:{case}", "-b", "faulty.py:Emulated")
    assert ("FAIL" in run.output, words in run.output) == (True, True), run.output


@pytest.mark.parametrize(
    ("kernel", "scenario"),
    [
        ("evaluate('-x + 0 * y', x.dtype, x=x, y=empty(x.shape, x.dtype))", "guards"),
        ("(assign('y = -x', {'y': y}, x=x), y)[1] if (y := kept(x.shape, x.dtype)) else 0", "held"),
        ("seen.setdefault((x.address, x.shape), evaluate('-x', x.dtype, x=x))", "after_data"),
    ],
)
def test_its_scenarios_catch_their_faults(emulate, tmp_path, kernel, scenario):
    body = f"class Faulty(Emulated):\n    ops = {{'neg': lambda x: {kernel}}}"
    (tmp_path / "faulty.py").write_text(f"{PRELUDE}kept, seen = cache(empty), {{}}\n{body}")
    case = f"emulated:memory:neg:float16:gradients=off,ordeal={scenario}"
    run = emulate("repro", case, "-b", "faulty.py:Faulty")
    assert "FAIL" in run.output, run.output
    assert "Error" not in run.output


def test_the_generator_is_philox_and_nothing_imports_torch(script):
    """The first of Random123's known answers, read off as the thresholds at which masks change."""
    run = script("""
        for n, word in enumerate((0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)):
            for threshold, is_kept in ((word, True), (word + 1, False)):
                generator.seed(0)
                assert staging.read(generator.draw_mask((4,), threshold / 2**32))[n] == is_kept
        print("torch" in sys.modules)
    """)
    assert (run.status, run.output) == (0, "False\n")


@pytest.mark.long
def test_tiled_cases_are_right_and_timed(emulate):
    arguments = ("--op", "batch_norm", "--op", "add", "--dtype", "float16", "--size", 1)
    run = emulate("bench", "-b", EMULATED, *arguments)
    assert (run.status, run.output.count(" ms")) == (0, 6), run.output


@pytest.mark.long
def test_repeats_on_a_diagonal_are_right(script):
    run = script("""
        from dataclasses import replace
        from opcheck.checks import large
        from opcheck.checks.trial import Trial
        from opcheck.reference.ops import OPS

        [case] = large.list_cases(OPS["lstm"], "float32", "full")
        few = replace(case.large, tiling=replace(case.large.tiling, counts=(3,)))
        point = {**few.point, "steps": 3, "large": few}
        case = OPS["lstm"].space.make_case("lstm", "float32", point)
        print(large.run(Trial(OPS["lstm"], case, 0), Emulated()).status)
    """)
    assert run.output == "pass\n"
