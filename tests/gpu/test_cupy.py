"""What only a GPU can show of the backend `cupy`."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opcheck.backends.cupy import device, generator
from opcheck.backends.cupy.ops import KERNELS
from opcheck.backends.cupy.staging import staging
from tests.emulator.census import KERNEL_NAMES

pytestmark = pytest.mark.gpu("cupy")
WITH_EVERY_KERNEL = """
    add sum cumsum softmax layer_norm batch_norm matmul conv2d conv_transpose1d max_pool2d
    avg_pool2d embedding embedding_bag ctc_loss dropout gru rotary_embedding add_rms_norm
    kv_cache_write paged_attention moe_topk quantize_scaled scaled_mm
""".split()  # noqa: SIM905
LARGE_TILES_AND_GROUPS = [
    "parity:matmul:float16:m=136,k=296,n=136",
    "parity:matmul:float32:m=129,k=70,n=67",
    "parity:conv2d:float16:inputs=72,outputs=72,padding=1",
    "parity:scaled_mm:float16:m=130,k=800,n=130,scales=group",
    "parity:paged_attention:float16:batch=2,length=300,dim=128,group=4",
    "parity:paged_attention:bfloat16:batch=2,length=300,dim=64,cache=e4m3",
    "parity:moe_topk:float16:tokens=70,experts=256,topk=8",
    "toggles:block_fusion_views:float16:batch=33,+OPCHECK_FUSION=1",
    "toggles:block_fusion_ranks:float32:+OPCHECK_FUSION=1",
]


def test_a_captured_product_and_mask_follow_new_data():
    x, weight = (staging.upload(np.ones((72, 72), np.float16)) for _ in range(2))

    def step():
        return KERNELS["dropout"](KERNELS["matmul"](x, weight))

    step()
    generator.seed(7)
    eager = [staging.read(step()) for _ in range(2)]
    generator.seed(7)
    device.wait()
    with device.cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        y = step()
        graph = stream.end_capture()
        for factor, wanted in enumerate(eager, start=2):
            staging.upload(np.full(x.shape, factor, np.float16), x)
            graph.launch()
            assert np.array_equal(staging.read(y), factor * wanted)
    assert not np.array_equal(*eager)


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_every_kernel_is_clean_under_the_sanitizer(command, tmp_path, tool):
    """Only a kernel that is launched is compiled, so an empty cache lists them afterwards."""
    selection = [f"--op={op}" for op in WITH_EVERY_KERNEL]
    selection += ["--dtype=float16", "--dtype=float32", "--check=parity", "--check=random"]
    commands = [["run", "-b", "cupy", *selection]] + [
        ["repro", f"cupy:{c}"] for c in LARGE_TILES_AND_GROUPS
    ]

    def sanitized(words):
        variables = {"OPCHECK_CACHE_DIR": str(tmp_path)}
        return command("opcheck", *words, "--strict", "--sanitizer", tool, **variables)

    with ThreadPoolExecutor() as pool:
        for run in pool.map(sanitized, commands):
            assert run.status == 0, run.output
            print(run.output)
    assert {path.name.split("-")[0] for path in tmp_path.glob("kernels/*-*")} == KERNEL_NAMES


def test_a_bad_index_costs_its_own_case(command, tmp_path):
    (tmp_path / "wild.py").write_text(
        "from opcheck.backends.cupy.backend import Cupy, KERNELS\n"
        "from opcheck.backends.cupy.indexing import arange, take_slices\n"
        "def neg(x):\n"
        "    x.shape == (5, 33) and take_slices(x, arange(6))\n"
        "    return KERNELS['neg'](x)\n"
        "class Wild(Cupy):\n    name, ops = 'wild', {'neg': neg}\n"
    )
    selection = ("--op=neg", "--dtype=float32", "--check=parity")
    run = command("opcheck", "run", "-b", "wild.py:Wild", *selection)
    [crashed] = [result for result in run.results if result["status"] != "pass"]
    assert (crashed["status"], crashed["id"][-14:]) == ("crash", "rows=5,cols=33")
