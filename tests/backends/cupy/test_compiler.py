"""Every kernel compiles with NVRTC, and its cache serves many processes."""

import re
import subprocess
import sys
from itertools import groupby

import pytest
from packaging.version import Version

from opcheck.backends.cupy import compiler
from opcheck.backends.cupy.compiler import Source
from opcheck.backends.cupy.ops import KERNELS
from opcheck.core.dtypes import DEFAULT_DTYPES
from opcheck.reference.evaluation import Evaluation
from opcheck.reference.frontends.blocks import load_shipped_blocks
from opcheck.reference.ops import OPS
from tests.emulator.census import KERNEL_NAMES, launched

SMALL = Source("indexing.cu", "count_up")
# These reach the large tiles, in whole chunks and not.
PRODUCTS = [{"m": 128, "k": 64, "n": 128}, {"m": 129, "k": 33, "n": 65, "@input": "transposed"}]
FORMULAS_A_PROGRAM = 32
LANGUAGE_OPS = [
    *("rotary_embedding", "add_rms_norm", "kv_cache_write", "paged_attention", "moe_topk"),
    *("quantize_scaled", "scaled_mm"),
]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(compiler.CACHE_VARIABLE, str(tmp_path))
    return tmp_path / "kernels"


@pytest.fixture
def hasty(monkeypatch):
    """With fewer optimisations and no line numbers, it takes under half the time."""
    options = [option for option in compiler._OPTIONS if option != "--generate-line-info"]
    if Version(compiler.get_nvrtc_version()) >= Version("12.9"):
        options.append("--Ofast-compile=mid")
    monkeypatch.setattr(compiler, "_OPTIONS", tuple(options))


@pytest.fixture(scope="module")
def done():
    """The sources that have compiled. Some are the same in several dtypes."""
    return set()


def calls(op, chosen):
    return [Evaluation(op, case, 0).call for case in chosen]


def joined(formulas):
    """One program with all their kernels, since starting NVRTC costs as much as a formula."""
    parts = [
        f"namespace n{n} {{\n{source.generated}\n__device__ auto* kernel = &{source.entry};\n}}"
        for n, source in enumerate(formulas[1:])
    ]
    return formulas[0]._replace(generated="\n".join([*parts, formulas[0].generated]))


def kernels_in(source):
    cubin = compiler.compile_source(source, "sm_90").cubin
    assert cubin.startswith(b"\x7fELF")
    return len(set(re.findall(rb"\.text\.(_Z\d+%b\w+)" % source.name.encode(), cubin)))


def test_each_source_file_compiles_for_sm_90(hasty, op_cases):
    names = ["mul", "sum", "cumsum", "softmax", "layer_norm", "matmul", "max_pool1d", "embedding"]
    first = [op_cases(name, "float16")[0] for name in [*names, "ctc_loss"]]
    first += [op_cases(name, "float16")[0] for name in LANGUAGE_OPS]
    first.append(OPS["scaled_mm"].space.make_case("scaled_mm", "float16", {"operands": "mxfp4"}))
    first.append(OPS["dropout"].mask_probes.make_case("dropout", "float16", {}))
    sources = launched(Evaluation(OPS[case.op], case, 0).call for case in first)
    by_file = {source.file: source for source in sorted(sources)}
    assert by_file.keys() == {path.name for path in compiler.FOLDER.glob("*.cu")} - {"fused.cu"}
    assert all(kernels_in(source) == 1 for source in by_file.values())


@pytest.mark.long
@pytest.mark.parametrize("dtype", DEFAULT_DTYPES)
def test_every_kernel_compiles_for_sm_90(dtype, monkeypatch, done, hasty, op_cases):
    ops = {name: op for name, op in OPS.items() if name in KERNELS and dtype in op.spec.dtypes}
    sources = launched(
        call for name, op in ops.items() for call in calls(op, op_cases(name, dtype))
    )
    if op := ops.get("matmul"):
        products = calls(op, [op.space.make_case("matmul", dtype, point) for point in PRODUCTS])
        sources |= launched(products)
        monkeypatch.setenv("OPCHECK_TF32", "1")
        monkeypatch.setenv("OPCHECK_TRUE_FP16", "1")
        sources |= launched(products)
        unused = {"fused", "wgmma_product"} if dtype == "float64" else {"fused"}
        assert {source.name for source in sources} == KERNEL_NAMES - unused

    # A formula is compiled once for each type that it computes in, whatever it loads and stores.
    formulas = {re.sub("Types<.*>", "", s.generated): s for s in sorted(sources) if s.generated}
    step = 20 if dtype in ("float32", "bfloat16") else 1  # float16's compute in float32 too
    due = {*(s for s in sources if not s.generated), *list(formulas.values())[::step]} - done
    for (_, is_formula), group in groupby(sorted(due), lambda s: (s.file, bool(s.generated))):
        group, size = list(group), FORMULAS_A_PROGRAM if is_formula else 1
        for batch in (group[n : n + size] for n in range(0, len(group), size)):
            assert kernels_in(joined(batch)) == len(batch)
    done |= due


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_the_kernels_of_fused_groups_compile(dtype, monkeypatch, hasty):
    monkeypatch.setenv("OPCHECK_FUSION", "1")
    blocks = {name: op for name, op in load_shipped_blocks().items() if "_fusion_" in name}
    sources = launched(
        call
        for name, op in blocks.items()
        for call in calls(op, [op.space.make_case(name, dtype, {})])
    )
    for file in ("fused.cu", "map.cu"):
        own = sorted(source for source in sources if source.file == file)
        assert kernels_in(joined(own)) == len(own) > 10


@pytest.mark.parametrize(
    ("file", "entry"),
    [
        (
            "product.cu",
            "product<TensorCores<bfloat16,64,0>, Operand<0,1,1>, Operand<1,0,0>, 65536>",
        ),
        ("quantize.cu", "quantize_groups<float16, Float8Codes<float8_e5m2>, NvScales, 16, 1>"),
        ("scaled_product.cu", "scaled_product<float8_e4m3fn, float8_e5m2, float16>"),
    ],
)
def test_they_compile_for_the_oldest_architecture_too(file, entry):
    assert compiler.compile_source(Source(file, entry), "sm_80").cubin


def test_no_kernel_uses_an_atomic():
    code = "".join(re.sub("//.*", "", path.read_text()) for path in compiler.FOLDER.iterdir())
    assert ("__syncthreads" in code, re.search(r"atom|\bred\.", code)) == (True, None)


def test_a_mistake_is_shown_with_its_line():
    with pytest.raises(compiler.CompileError, match=r'generated.cu\(2\).*"nothing" is undefined'):
        compiler.load_binary(SMALL._replace(generated="int x = nothing;"), "sm_90")


def test_processes_that_start_together_compile_once():
    program = (
        "import time; from opcheck.backends.cupy import compiler as c; real = c.compile_source\n"
        "c.compile_source = lambda *a: (print('compiled'), time.sleep(1), real(*a))[2]\n"
        "print(len(c.load_binary(c.Source('indexing.cu', 'count_up'), 'sm_90').cubin))"
    )
    command = [sys.executable, "-c", program]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    words = [word for process in processes for word in process.communicate()[0].split()]
    assert sorted(words) == [str(len(compiler.compile_source(SMALL, "sm_90").cubin))] * 3 + [
        "compiled"
    ]


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"", bytes.swapcase])
def test_a_damaged_file_is_compiled_anew(cache, damage):
    binary = compiler.load_binary(SMALL, "sm_90")
    [path] = cache.glob("count_up-*")
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert (compiler.load_binary(SMALL, "sm_90"), path.read_bytes()) == (binary, whole)


def test_each_architecture_has_its_own_file():
    assert compiler.load_binary(SMALL, "sm_80") != compiler.load_binary(SMALL, "sm_90")


def test_a_folder_that_cannot_be_written_costs_only_time(cache):
    cache.write_text("a file in the folder's place")
    assert compiler.load_binary(SMALL, "sm_90") == compiler.compile_source(SMALL, "sm_90")
