"""A toggle whose name is mistyped changes nothing, and must not pass for that."""

import os

import pytest

import opcheck
from opcheck import UsageError
from opcheck.core.toggles import KNOWN_VARIABLES
from opcheck.runner.settings import resolve_options
from opcheck.runner.spelling import find_read_variables, require_spelling

DECLARED = ["ACME_FAST_PATH", "ACME_TILE_M", "ACME_SM80", "PATH"]


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("ACME_FAST_PTH", "ACME_FAST_PATH"),
        ("ACME_FASTPATH", "ACME_FAST_PATH"),
        ("ACME_FAST_PATTH", "ACME_FAST_PATH"),
        ("ACME_FSAT_PATH", "ACME_FAST_PATH"),
        ("OPCHECK_AUTOTUME", "OPCHECK_AUTOTUNE"),
        ("OPCHEK_TF32", "OPCHECK_TF32"),
        ("acme_fast_path", "ACME_FAST_PATH"),
        ("OPCHECK_TF23", "OPCHECK_TF32"),
        ("OMP_NUM_THREAD", "OMP_NUM_THREADS"),
    ],
)
def test_a_near_miss_is_refused_unless_both_are_given_together(name, nearest):
    with pytest.raises(UsageError, match=f"unknown toggle '{name}'. Nearest: {nearest}"):
        require_spelling([name], DECLARED)
    require_spelling([name, nearest], DECLARED)
    require_spelling([name], DECLARED, find_read=lambda: {name})


@pytest.mark.parametrize(
    "name",
    ["ACME_TILE_N", "ACME_SM90", "ACME_FAST_PATH2", "MATH", "MKL_NUM_THREADS", *KNOWN_VARIABLES],
)
def test_a_sibling_is_no_typo(name):
    require_spelling([name], DECLARED)


@pytest.mark.parametrize(
    "pair",
    [
        ("MY_KERNEL_V1", "MY_KERNEL_V2"),
        ("MY_KERNEL_V12", "MY_KERNEL_V21"),
        ("MY_FUSED_FWD", "MY_FUSED_BWD"),
        ("MY_FAST_GEMM", "MY_FAST_GEMV"),
        ("MY_FAST_GELU", "MY_FAST_RELU"),
        ("MY_USE_MMA", "MY_USE_WMMA"),
        ("MY_FUSED_ADAM", "MY_FUSED_ADAMW"),
        ("MY_GEMM_NT", "MY_GEMM_TN"),
        ("MY_BSHD_LAYOUT", "MY_BHSD_LAYOUT"),
        ("NCCL_DEBUG", "RCCL_DEBUG"),
        ("OMP_NUM_THREADS", "KMP_NUM_THREADS"),
    ],
)
def test_a_real_variable_is_taken_beside_its_sibling(pair):
    for name, declared in (pair, pair[::-1]):
        require_spelling([name], [declared])


def test_the_libraries_variables_are_no_typos_of_those_that_pytorch_reads():
    names = """
        CUDA_LAUNCH_BLOCKING MKL_NUM_THREADS NVIDIA_TF32_OVERRIDE OPENBLAS_NUM_THREADS CUPY_TF32
        HIP_LAUNCH_BLOCKING TORCH_CUDNN_V8_API_ENABLED TRITON_INTERPRET XLA_FLAGS NCCL_ALGO
        CUDA_DEVICE_MAX_CONNECTIONS CUDNN_CONV_WSCAP_DBG MKL_DYNAMIC OMP_DYNAMIC
    """
    for name in names.split():
        require_spelling([name], find_read=find_read_variables)


def test_a_flag_is_held_against_the_settings(here):
    (here / "pyproject.toml").write_text("[tool.opcheck.toggles]\nACME_FAST_PATH = [1]")
    with pytest.raises(UsageError, match="Nearest: ACME_FAST_PATH"):
        resolve_options({"toggles": ["ACME_FAST_PTH=0"]})


def test_check_knows_the_variables_that_the_kernel_reads():
    def wrong_when_on(x):
        return x.clone() if os.environ.get("ACME_SHORT_CUT") else -x

    def check(name):
        toggles = [opcheck.Toggle(name, fresh=False)]
        opcheck.check("neg", wrong_when_on, toggles=toggles, level="quick", dtypes="float32")

    with pytest.raises(UsageError, match="Nearest: ACME_SHORT_CUT"):
        check("ACME_SHORTCUT")
    with pytest.raises(opcheck.CheckFailed):
        check("ACME_SHORT_CUT")


@pytest.mark.parametrize(
    ("body", "flags"),
    [
        ("", ["--toggle", "OWN_FAST_PTH=1"]),
        ("toggles = [opcheck.Toggle('OWN_FAST_PTH')]", []),
        ("toggles = [opcheck.Toggle('OWN_TRACING')]", ["--toggle", "OWN_TRACNG=1"]),
    ],
)
def test_a_run_knows_what_the_backend_reads_and_declares(command, signs_backend, body, flags):
    source = signs_backend("{'neg': lambda x: x if 'OWN_FAST_PATH' in os.environ else -x}", body)
    done = command("opcheck", "run", "-n", "0", "-b", source, "--op", "neg", *flags)
    assert (done.status, "unknown toggle 'OWN_" in done.output) == (2, True)
