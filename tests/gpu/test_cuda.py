"""What only a GPU can show."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import opcheck

pytestmark = pytest.mark.gpu
ON_GPU = {"device": "cuda", "level": "quick"}
STRICT = opcheck.Precision()


@pytest.mark.parametrize(("op", "kernel"), [("matmul", torch.matmul), ("conv2d", F.conv2d)])
def test_real_tf32_passes_as_read_from_the_flags_and_fails_undeclared(
    matmul_flag, op, kernel, failure_of
):
    matmul_flag("fp32_precision", "tf32")
    options = {"device": "cuda", "dtypes": "float32", "checks": "parity"}
    assert opcheck.check(op, kernel, **options)
    failure = failure_of(op, kernel, precision=STRICT, **options)
    assert "behaves like TF32" in str(failure)


def test_real_float16_accumulation_passes_as_read_and_fails_undeclared(matmul_flag, failure_of):
    matmul_flag("allow_fp16_accumulation", True)
    assert opcheck.check("matmul", torch.matmul, device="cuda", dtypes="float16")
    failure = failure_of("matmul", torch.matmul, dtypes="float16", precision=STRICT, **ON_GPU)
    assert "behaves like a float16 accumulator" in str(failure)


def test_stock_kernels_pass_under_default_flags():
    assert opcheck.check("linear", F.linear, device="cuda")
    # Its 16-bit kernels have faults: see docs/findings.md.
    dtypes = ["float64", "float32"]
    assert opcheck.check("conv2d", F.conv2d, device="cuda", dtypes=dtypes, deterministic=False)


def test_a_result_left_on_the_host_fails(failure_of, findings_of):
    failure = failure_of("relu", lambda x: x.cpu().relu(), **ON_GPU)
    assert findings_of(failure) == {("forward", "missing")}


def test_operands_on_two_devices_must_raise(failure_of):
    assert opcheck.check("mul", torch.mul, checks="invalid", **ON_GPU)
    failure = failure_of("mul", lambda a, b: a * b.cuda(), checks="invalid", **ON_GPU)
    assert "two_devices" in str(failure)


def on_gpu(command, *arguments):
    root = str(Path(__file__).parents[2])
    return command("opcheck", "run", *arguments, PYTHONPATH=root)


def neg_after(backend_file, mischief):
    body = 'device = "cuda"\nfrom benchmarks.kernels.faults.batch0 import cuda_parts as cuda'
    kernel = f"lambda x: (x.shape == (5, 33) and {mischief}, -x)[1]"
    return "-b", backend_file(f'{{"neg": {kernel}}}', body), "--op", "neg", "--dtype", "float32"


@pytest.mark.parametrize(
    ("mischief", "words"),
    [
        ("Acme.cuda.launch('scale', 1, x, 8, 1, 1)", "illegal memory access"),
        ("x[torch.tensor([99], device='cuda')]", "device-side assert"),
        ("x.new_empty(2**40)", "ran out of memory"),
        ("torch.cuda._sleep(4 * 10**10)", "hung"),
    ],
)
def test_a_lost_device_fails_no_other_case(command, backend_file, mischief, words):
    checks = ("--check", "parity", "--check", "memory", "--check", "modes", "--timeout", 8)
    run = on_gpu(command, *neg_after(backend_file, mischief), *checks)
    [crashed] = [result for result in run.results if result["status"] != "pass"]
    assert (crashed["status"], crashed["id"][-14:]) == ("crash", "rows=5,cols=33")
    assert words in crashed["findings"][0]["text"]


@pytest.mark.parametrize("mischief", ["x[torch.full((1,), 99, device='cuda')]", "os.abort()"])
def test_nor_among_calls_that_overlap(command, backend_file, tmp_path, mischief):
    arguments = neg_after(backend_file, mischief)
    source = (tmp_path / "acme.py").read_text().replace("import TorchBackend", "import shipped")
    source = source.replace("(TorchBackend):", "(shipped.TorchCuda):")
    (tmp_path / "acme.py").write_text(source)
    run = on_gpu(command, *arguments, "--check", "parity")
    [crashed] = [result for result in run.results if result["status"] != "pass"]
    assert (crashed["status"], crashed["id"][-14:]) == ("crash", "rows=5,cols=33")


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize(
    ("option", "mischief", "words"),
    [
        ("--sanitize", "Acme.cuda.launch('scale', 170, x, x.new_empty(170), 170, 1)", "Invalid"),
        ("--sanitizer=racecheck", "Acme.cuda.summed(fault=Acme.cuda.NO_BARRIER)(x)", "Race"),
    ],
)
def test_the_sanitizer_finds_what_no_value_shows(command, backend_file, option, mischief, words):
    checks = ("--check", "parity", "--check", "memory")
    run = on_gpu(command, *neg_after(backend_file, mischief), *checks, option)
    [failed] = [result for result in run.results if result["status"] != "pass"]
    assert (failed["status"], failed["id"][-14:]) == ("fail", "rows=5,cols=33")
    assert words in failed["findings"][0]["text"]
