"""What only a GPU can show."""

import pytest
import torch
import torch.nn.functional as F

import opcheck
from tests.helpers import failure_of, findings_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
ON_GPU = {"device": "cuda", "level": "quick"}
STRICT = opcheck.Precision()


@pytest.mark.parametrize(("op", "kernel"), [("matmul", torch.matmul), ("conv2d", F.conv2d)])
def test_real_tf32_passes_as_read_from_the_flags_and_fails_undeclared(matmul_flag, op, kernel):
    matmul_flag("fp32_precision", "tf32")
    assert opcheck.check(op, kernel, device="cuda", dtypes="float32")
    failure = failure_of(op, kernel, device="cuda", dtypes="float32", precision=STRICT)
    assert "behaves like TF32" in str(failure)


def test_real_float16_accumulation_passes_as_read_and_fails_undeclared(matmul_flag):
    matmul_flag("allow_fp16_accumulation", True)
    assert opcheck.check("matmul", torch.matmul, device="cuda", dtypes="float16")
    failure = failure_of("matmul", torch.matmul, dtypes="float16", precision=STRICT, **ON_GPU)
    assert "behaves like a float16 accumulator" in str(failure)


@pytest.mark.parametrize(("op", "kernel"), [("linear", F.linear), ("conv2d", F.conv2d)])
def test_stock_kernels_pass_under_default_flags(op, kernel):
    assert opcheck.check(op, kernel, device="cuda")


def test_a_result_left_on_the_host_fails():
    failure = failure_of("relu", lambda x: x.cpu().relu(), **ON_GPU)
    assert findings_of(failure) == {("forward", "missing")}


def test_operands_on_two_devices_must_raise():
    assert opcheck.check("mul", torch.mul, checks="invalid", **ON_GPU)
    failure = failure_of("mul", lambda a, b: a * b.cuda(), checks="invalid", **ON_GPU)
    assert "two_devices" in str(failure)


def test_a_lost_device_costs_one_case(command, backend_file):
    kernel = "lambda x: x[torch.tensor([99], device='cuda')] if x.shape == (5, 33) else -x"
    source = backend_file(f'{{"neg": {kernel}}}', 'device = "cuda"')
    selection = ("--op", "neg", "--dtype", "float32")
    run = command("opcheck", "run", "-b", source, *selection, CUDA_VISIBLE_DEVICES="0")
    assert [r["status"] for r in run.results if r["status"] != "pass"] == ["crash"]
