"""ROCm, XPU, MPS and systems without glibc, each through stand-ins."""

import ctypes
import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import opcheck
from opcheck.backends import heap
from opcheck.backends.discovery import load
from opcheck.backends.execution import settle
from opcheck.backends.torch import TorchBackend, devices, flags, streams
from opcheck.backends.torch.compiled import TorchCompile
from opcheck.backends.torch.kernels import libraries
from opcheck.backends.torch.shipped import TorchCuda
from opcheck.reference.ops import OPS
from opcheck.runner import sanitizer

GUARDS = {"checks": "memory", "dtypes": "float32", "level": "quick"}


def backend_on(device, kind=TorchBackend):
    backend = kind()
    backend.device = device
    return backend


def toggles_of(backend):
    return {toggle.name for toggle in backend.common_toggles()}


@pytest.fixture
def rocm(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.1.0")


@pytest.fixture
def xpu(monkeypatch):
    older = vars(type(torch.backends.mkldnn))["allow_tf32"]
    state = [False]
    monkeypatch.setattr(older, "getter", lambda: state[-1])
    monkeypatch.setattr(older, "setter", state.append)
    monkeypatch.setattr(torch.xpu, "get_device_name", lambda device: "Arc B580")
    return backend_on("xpu")


@pytest.fixture
def sanitized(monkeypatch):
    for name, value in sanitizer.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("kind", [TorchBackend, TorchCuda])
def test_no_capture_is_offered_under_the_sanitizer(request, kind):
    backend = backend_on("cuda:0", kind)
    assert backend.captures()
    assert "OPCHECK_CUDA_GRAPHS" in toggles_of(backend)
    request.getfixturevalue("sanitized")
    assert backend.captures() == []
    assert "OPCHECK_CUDA_GRAPHS" not in toggles_of(backend)


@pytest.mark.parametrize("device", ["xpu", "mps", "cuda:0"])
def test_the_sanitizer_is_refused_on_other_vendors_cards(rocm, sanitized, device):
    assert "only NVIDIA's GPUs" in backend_on(device).missing()


def test_torch_compile_takes_the_cpu_beside_a_gpu_only_when_told(machine, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(TorchCompile, "_explain_missing_tool", lambda self: None)
    assert TorchCompile().missing() is None
    machine.add_nvidia("12.4")
    assert "To check the CPU instead" in TorchCompile().missing()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert TorchCompile().missing() is None


def test_an_xpu_is_described_as_itself(xpu):
    assert (xpu.environment()["device"], xpu.card()) == ("Arc B580", "xpu:0")
    assert {"OPCHECK_TF32", "OPCHECK_DETERMINISTIC"} <= toggles_of(xpu)
    assert not toggles_of(xpu) & {"OMP_NUM_THREADS", "OPCHECK_CUDNN"}


def test_an_xpus_precision_follows_its_own_flag_and_not_the_cpus(xpu, monkeypatch):
    matmul = OPS["matmul"].spec
    monkeypatch.setattr(flags, "_flushes_subnormals", lambda: True)
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        assert xpu.precision(matmul, "float32") == opcheck.Precision()
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = "none"
    with xpu.switched("OPCHECK_TF32", "1"):
        assert xpu.precision(matmul, "float32") == opcheck.Precision(matmul_input="tf32")
        assert xpu.precision(OPS["exp"].spec, "float32") == opcheck.Precision()
        assert xpu.toggle_state("OPCHECK_TF32") == "tf32"
    assert xpu.toggle_state("OPCHECK_TF32") == "ieee"


def test_mps_is_described_as_itself(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "get_name", lambda: "Apple M4", raising=False)
    mps = backend_on("mps")
    assert (mps.environment()["device"], mps.card()) == ("Apple M4", "mps:0")
    assert mps.precision(OPS["matmul"].spec, "float32") == opcheck.Precision(flush_to_zero=True)
    assert not devices.has_float64(torch.device("mps"))
    with pytest.raises(NotImplementedError, match="only CUDA's streams"):
        streams.get_side_stream(torch.device("mps"))


def test_a_device_without_float64_declines_it(monkeypatch, failure_of):
    monkeypatch.setattr(devices, "has_float64", lambda device: False)
    options = {"checks": "parity", "level": "quick"}
    assert opcheck.check("exp", torch.exp, dtypes="float32", **options)
    assert "has no float64" in str(failure_of("exp", torch.exp, dtypes="float64", **options))


@pytest.mark.parametrize("device", ["xpu", "mps"])
def test_an_error_that_comes_with_the_wait_is_a_crash(monkeypatch, device):
    def fail(*arguments):
        assert len(arguments) == (device == "xpu")
        raise RuntimeError("page fault")

    monkeypatch.setattr(getattr(torch, device), "synchronize", fail)
    assert settle(backend_on(device)._adapter).message == "the device was lost: page fault"


def test_rocm_is_described_as_itself(rocm, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "MI300X")
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 3005000)
    backend = backend_on("cuda:0")
    assert backend.environment().items() >= {("rocm", "7.1.0"), ("miopen", "3005000")}
    assert not toggles_of(backend) & {"NVIDIA_TF32_OVERRIDE", "CUDA_LAUNCH_BLOCKING"}


@pytest.mark.parametrize(
    ("op", "chosen"),
    [
        ("conv2d", "Miopen"),
        ("conv2d", "MiopenDepthwise"),
        ("conv_transpose2d", "MiopenTranspose"),
        ("batch_norm", "Miopen"),
    ],
)
def test_miopens_kernels_take_what_pytorch_gives_them(rocm, monkeypatch, op, chosen):
    choice = SimpleNamespace(name=chosen)
    selectors = dict.fromkeys(
        ("_select_conv_backend", "_select_batch_norm_backend"), lambda *_: choice
    )
    monkeypatch.setattr(libraries, "_internals", SimpleNamespace(**selectors))
    kernels, x, one = libraries.list_gpu_kernels(), torch.ones(2, 1, 1, 1), torch.ones(1)
    assert list(kernels[op]) == ["miopen", "native"]
    assert "cudnn" not in kernels["scaled_dot_product_attention"]
    arguments = (x, one * 0, one) if op == "batch_norm" else (x, x[:1])
    options = {"weight": one, "bias": one} if op == "batch_norm" else {}
    assert kernels[op]["miopen"](*arguments, **options).shape == x.shape
    choice.name = "Native"
    with pytest.raises(NotImplementedError):
        kernels[op]["miopen"](*arguments, **options)


@pytest.mark.parametrize(("dtype", "takes"), [(torch.float16, True), (torch.float64, False)])
def test_miopens_recurrent_layers_take_their_dtypes(rocm, monkeypatch, dtype, takes):
    monkeypatch.setattr(libraries, "run_recurrent", lambda *_: "taken")
    kernel = libraries.list_gpu_kernels()["gru"]["miopen"]
    input = SimpleNamespace(is_cuda=True, dtype=dtype, numel=lambda: 1)
    if takes:
        assert kernel(input, []) == "taken"
    else:
        with pytest.raises(NotImplementedError):
            kernel(input, [])


@pytest.fixture(params=["win32", "darwin", "musl"])
def without_glibc(request, monkeypatch):
    def load(name):
        if request.param == "win32":
            raise TypeError("argument of type 'NoneType' is not iterable")
        return SimpleNamespace(**{"mallopt": lambda *_: 0} if request.param == "musl" else {})

    system = "linux" if request.param == "musl" else request.param
    monkeypatch.setattr(heap, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(heap, "ctypes", SimpleNamespace(CDLL=load))
    heap.can_poison_heap.cache_clear()
    yield
    heap.can_poison_heap.cache_clear()


def test_without_glibc_pytorchs_kernels_are_still_guarded(without_glibc, failure_of):
    def leaves_one_unwritten(input):
        output = torch.empty(input.numel(), dtype=input.dtype)
        output[1:] = -input.flatten()[1:]
        return output.view(input.shape)

    options = GUARDS | {"where": "*ordeal=guards*"}
    assert opcheck.check("neg", torch.neg, **options)
    assert "allocated and never wrote" in str(failure_of("neg", leaves_one_unwritten, **options))


def test_without_glibc_numpys_guards_are_refused(without_glibc, failure_of):
    options = GUARDS | {"where": "*ordeal=guards*", "arrays": "numpy", "gradients": False}
    assert "only under glibc's malloc" in str(failure_of("neg", np.negative, **options))


@pytest.mark.skipif(sys.platform != "linux" or "LD_PRELOAD" in os.environ, reason="needs glibc")
def test_glibcs_heap_is_found_to_be_poisoned():
    assert heap.can_poison_heap() == hasattr(ctypes.CDLL(None), "gnu_get_libc_version")


def test_jax_takes_the_cpu_beside_a_gpu_only_when_told(machine, monkeypatch):
    jax = pytest.importorskip("jax")
    monkeypatch.setattr(os, "environ", {})
    backend = load("jax")
    backend._device = jax.devices("cpu")[0]
    assert backend.missing() is None
    machine.add_nvidia()
    assert "JAX sees only the CPU" in backend.missing()
    os.environ["JAX_PLATFORMS"] = "cpu"
    assert backend.missing() is None
