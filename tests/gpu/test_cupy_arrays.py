"""Kernels on CuPy's arrays: planted faults in RawKernels, beside their sound twins."""

from functools import cache

import numpy as np
import pytest

import opcheck
from opcheck.backends.cupy import device

pytestmark = pytest.mark.gpu("cupy")
cp = device.cupy
OPTIONS = {"arrays": "cupy", "device": "cuda", "dtypes": "float32"}
SOURCE = """
extern "C" __global__ void neg(float* y, const float* x, long long first, long long end) {
    long long i = first + (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < end) y[i] = -x[i];
}
"""


@cache
def kernel():
    return cp.RawKernel(SOURCE, "neg")


def launch(y, x, first=0, more=0):
    if y.size:
        kernel()((y.size // 256 + 2,), (256,), (y, x, np.int64(first), np.int64(y.size + more)))
    return y


def neg(x, **fault):
    return launch(cp.empty(x.shape, x.dtype), cp.ascontiguousarray(x), **fault)


def sound(x):
    return neg(x)


def backward(grad, x):
    return neg(grad)


def ignoring_strides(x):
    return launch(cp.empty(x.shape, x.dtype), x)


def on_default_stream(x, waits, is_awaited):
    y, dense = cp.empty(x.shape, x.dtype), cp.ascontiguousarray(x)
    current, default = cp.cuda.get_current_stream(), cp.cuda.Stream.null
    if waits:
        default.wait_event(current.record())
    with default:
        launch(y, dense)
    if is_awaited:
        current.wait_event(default.record())
    return y


@pytest.fixture(scope="module")
def failures(failure_of):
    def run(kernel, **options):
        failure = failure_of("neg", kernel, **{"backward": backward} | OPTIONS | options)
        return [result for result in failure.results if result.fails()], failure

    return run


def test_a_sound_kernel_passes_every_scenario():
    results = opcheck.check("neg", sound, backward=backward, strict=True, **OPTIONS)
    for words in ("=guards", "=side_stream", "=busy", "=held", "=after_data", "input@stepped"):
        own = [result for result in results if words in result.id and result.check != "jvp"]
        assert {result.status for result in own} == {"pass"}, words


def test_a_kernel_that_orders_another_stream_passes():
    def ordered(x):
        return on_default_stream(x, waits=True, is_awaited=True)

    results = opcheck.check("neg", ordered, backward=backward, checks="memory", **OPTIONS)
    assert {result.status for result in results if "=side_stream" in result.id} == {"pass"}


def test_ignored_strides_fail_on_views_alone(failures):
    failed, _ = failures(ignoring_strides, checks="parity", level="quick")
    assert all("input@" in result.id for result in failed)
    assert any("input@transposed" in result.id for result in failed)


def test_an_unwritten_tail_is_traced_to_the_allocation(failures):
    _, failure = failures(lambda x: neg(x, more=-1), checks="memory", where="*=guards")
    assert "memory that it allocated and never wrote" in str(failure)


@pytest.mark.parametrize(("fault", "side"), [({"more": 1}, "after"), ({"first": -1}, "before")])
def test_a_write_outside_the_output_is_seen_though_the_answer_is_right(
    fault, side, findings_of, failures
):
    _, failure = failures(lambda x: neg(x, **fault), checks="memory", where="*=guards")
    assert findings_of(failure) == {("allocation", "out-of-bounds")}
    assert f"bytes {side} its own" in str(failure)


def test_a_write_past_the_end_of_a_gradient_is_seen(findings_of, failures):
    wild = {"backward": lambda grad, x: neg(grad, more=1)}
    _, failure = failures(sound, checks="memory", where="*=guards", **wild)
    assert findings_of(failure) == {("allocation", "out-of-bounds")}


@pytest.mark.parametrize(
    ("waits", "is_awaited", "cause"),
    [(False, True, "slow producer"), (True, False, "default stream is held up")],
)
def test_work_on_the_wrong_stream_fails(waits, is_awaited, cause, failures):
    def astray(x):
        return on_default_stream(x, waits, is_awaited)

    _, failure = failures(astray, checks="memory", where="*=side_stream")
    assert cause in str(failure)


@pytest.mark.long
def test_an_offset_of_32_bits_fails_only_past_its_range(failure_of):
    source = SOURCE.replace("float", "short").replace("-x[i]", "x[(unsigned)i] ^ 0x8000")
    narrow = cp.RawKernel(source, "neg")

    def wrapping(x):
        y = cp.empty(x.shape, x.dtype)
        narrow((y.size // 256 + 1,), (256,), (y, x, np.int64(0), np.int64(y.size)))
        return y

    options = {"dtypes": "float16", "checks": "large", "level": "full"}
    results = failure_of(
        "neg", wrapping, backward=lambda grad, x: -grad, **OPTIONS | options
    ).results
    assert {r.id.rpartition("large=")[2][:7]: r.status for r in results} == {
        "31_bits": "pass",
        "32_bits": "fail",
    }


def test_a_wrong_backward_pass_fails_on_the_gradient_alone(findings_of, failures):
    _, failure = failures(sound, backward=lambda grad, x: neg(x), checks="parity", level="quick")
    assert {tensor for tensor, _ in findings_of(failure)} == {"grad.input"}


def test_a_result_on_the_host_is_refused(failures):
    _, failure = failures(lambda x: -x.get(), checks="parity", level="quick")
    assert "on their device" in str(failure)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "int64"])
def test_cupys_own_functions_pass_in_each_dtype(dtype):
    options = OPTIONS | {"dtypes": dtype, "level": "quick"}
    results = opcheck.check("neg", cp.negative, backward=lambda grad, x: -grad, **options)
    assert {result.status for result in results if result.check == "memory"} == {"pass"}


def test_subnormals_may_be_flushed(failure_of):
    options = OPTIONS | {"gradients": False, "checks": "parity", "where": "*values=*"}
    assert opcheck.check("square", cp.square, **options)
    assert failure_of("square", cp.square, precision=opcheck.Precision(), **options)


def test_masks_follow_the_seed_and_the_callers_generator_is_kept():
    def dropout(x, p=0.5, training=True):
        if not training:
            return x.copy()
        return cp.where(cp.random.random(x.shape) >= p, x / np.float32(1 - p), np.float32(0))

    cp.random.seed(5)
    wanted = cp.random.random(3).get()
    cp.random.seed(5)
    options = OPTIONS | {"gradients": False, "checks": "random", "level": "quick"}
    results = opcheck.check("dropout", dropout, **options)
    assert {r.note for r in results if r.status != "pass"} <= {"the masks are too small to tell"}
    assert np.array_equal(cp.random.random(3).get(), wanted)


def test_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(opcheck.UsageError, match="sees no GPU cuda:99"):
        opcheck.check("neg", sound, backward=backward, **OPTIONS | {"device": "cuda:99"})


def test_a_lost_device_costs_its_own_case(command, tmp_path):
    (tmp_path / "wild.py").write_text(
        "import cupy as cp\n"
        "from opcheck.backends.cupy import CupyBackend\n"
        "wild = cp.RawKernel('extern \"C\" __global__ void f(int* p) { *p = 1; }', 'f')\n"
        "def neg(x):\n"
        "    x.shape == (5, 33) and wild((1,), (1,), (cp.int64(8),))\n"
        "    return -x\n"
        "class Wild(CupyBackend):\n"
        "    name, ops, backward = 'wild', {'neg': neg}, {'neg': lambda grad, x: -grad}\n"
    )
    selection = ("--op=neg", "--dtype=float32", "--check=parity")
    run = command("opcheck", "run", "-b", "wild.py:Wild", *selection)
    [crashed] = [result for result in run.results if result["status"] != "pass"]
    assert (crashed["status"], crashed["id"][-14:]) == ("crash", "rows=5,cols=33")
    assert "the device was lost" in crashed["findings"][0]["text"]


def test_a_new_backend_on_cupy_passes(command):
    assert command("opcheck", "new-backend", "mine", "--arrays", "cupy").status == 0
    source = "mine/src/mine/__init__.py:MineBackend"
    for words in (["doctor"], ["run", "--op=silu", "-n", 4]):
        run = command("opcheck", *words, "-b", source)
        assert run.status == 0, run.output
    assert {result["status"] for result in run.results if "=guards" in result["id"]} == {"pass"}
