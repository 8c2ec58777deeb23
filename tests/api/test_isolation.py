"""Kernels that would end the caller's process. A segfault stands in for a lost GPU."""

import ctypes
import importlib
import os
import sys
import threading
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.parametrize import register_parametrization
from torch.utils.cpp_extension import load_inline

import opcheck
from opcheck.api.isolation import IN_CHILD, NOT_ISOLATED
from opcheck.backends.torch import devices, transfer
from opcheck.runner import isolated
from opcheck.runner.pickling import dump
from tests.support.tensors import normal

QUICK = {"level": "quick", "checks": "parity"}
OFFSET = {"checks": "parity", "where": "*:x@offset"}
TESTS_PROCESS = os.getpid()
WEIGHT = normal(16, seed=1)
IS_VECTORISED = False


@pytest.fixture(scope="module", autouse=True)
def _close_the_child():
    yield
    isolated.close_idle_processes()


@pytest.fixture(autouse=True)
def _isolate(monkeypatch):
    monkeypatch.setenv("OPCHECK_ISOLATE", "1")


def crash():
    """Segfault, but raise in the tests' own process, so that a test fails and the rest go on."""
    if os.getpid() == TESTS_PROCESS:
        raise SystemExit("the kernel crashed in the caller's process")
    ctypes.string_at(0)


def aligned(x):
    if x.data_ptr() % 16:
        crash()
    return x


def double(x):
    return x + x


def vectorised(x):
    return aligned(x) * 2


def list_crashes(failure):
    crashes = [result for result in failure.results if result.status == "crash"]
    assert all(IN_CHILD in result.note for result in crashes)
    assert NOT_ISOLATED not in failure.results.not_run
    return [result.settings for result in crashes]


def test_a_crash_costs_one_case_and_shrinks(compare_failure):
    def kernel(x):
        return (aligned(x) if len(x) > 4 else x) * 2

    options = {"sizes": {"rows": 8}, "checks": "parity", "where": lambda c: c.params["rows"] <= 8}
    failure = compare_failure(kernel, double, normal(8, 16), **options)
    crashes, statuses = list_crashes(failure), [result.status for result in failure.results]
    assert crashes
    assert all("x@offset" in settings for settings in crashes)
    assert "pass" in statuses[statuses.index("crash") :]
    for words in ("Segmentation fault", "in aligned", "passes with 4 rows, fails with 5"):
        assert words in str(failure)
    assert "passes without x@offset" in str(failure)


def test_a_sound_kernel_gets_the_same_results_either_way(monkeypatch):
    def run():
        results = opcheck.compare(lambda x: x * 2, double, normal(8, 16), level="quick")
        return [result.to_json() for result in results], results.not_run

    isolated_results = run()
    monkeypatch.setenv("OPCHECK_ISOLATE", "0")
    assert isolated_results == run()


def test_a_cpu_starts_no_process_unasked(monkeypatch, compare_refusal):
    monkeypatch.delenv("OPCHECK_ISOLATE")
    monkeypatch.setattr(isolated.IsolatedBackend, "__init__", None)
    assert opcheck.compare(lambda x: x * 2, double, normal(8, 16), **OFFSET)
    monkeypatch.setenv("OPCHECK_ISOLATE", "yes")
    assert "OPCHECK_ISOLATE" in compare_refusal(double, double, normal(8, 16))


def test_no_pass_rests_on_the_child(compare_failure, findings_of):
    def kernel(x):
        return x * (3 if x.storage_offset() and os.getpid() == TESTS_PROCESS else 2)

    failure = compare_failure(kernel, double, normal(8, 16), gradients=False, **QUICK)
    assert findings_of(failure) == {("output", "value")}


def test_a_fault_of_the_first_call_is_not_lost(failure_of):
    calls = []

    def kernel(x):
        calls.append(None)
        return x.neg() * (2 if len(calls) == 1 else 1)

    failure = failure_of("neg", kernel, dtypes="float32", **QUICK)
    assert [result.status for result in failure.results][:2] == ["fail", "pass"]


def test_a_case_that_overruns_its_memory_stays_in_the_child(compare_failure):
    def spoil(grad):
        assert 0 not in grad.stride() or os.getpid() != TESTS_PROCESS
        return grad * 3 if 0 in grad.stride() else grad

    def kernel(x):
        y = x * 2
        if y.requires_grad:
            y.register_hook(spoil)
        return y

    options = {"checks": "parity", "where": "compare_kernel:float32:upstream@expanded"}
    [result] = compare_failure(kernel, double, normal(8, 16), **options).results
    assert (result.findings[0].symptom, IN_CHILD in result.note) == ("value", True)


def test_hard_inputs_and_other_flags_are_tried_in_the_child(compare_failure):
    def reference(table, ids, negate=False):
        return table[ids.clamp(min=0)] * (ids >= 0)[:, None] * (-1 if negate else 1)

    def kernel(table, ids, negate=False):
        if negate or (ids < 0).any():
            crash()
        return table[ids]

    arguments = kernel, reference, normal(8, 16), torch.tensor([1, 5, 2, 7, 0])
    crashes = " ".join(list_crashes(compare_failure(*arguments, negate=False, **QUICK)))
    assert "inputs=sentinels" in crashes
    assert "negate=true" in crashes


def test_check_survives_a_kernel_that_crashes_on_its_first_case(failure_of):
    def kernel(x):
        if x.shape[-1] % 4:
            crash()
        return np.negative(x)

    options = {"arrays": "numpy", "dtypes": "float32", "gradients": False, "checks": "parity"}
    failure = failure_of("neg", kernel, where="*:rows=5,cols=19,gradients=off", **options)
    assert list_crashes(failure) == ["rows=5,cols=19,gradients=off"]


@pytest.mark.parametrize("where", [None, "compare_kernel:float32:x@padded"])
def test_a_large_case_is_tried_in_the_child_on_a_sample(monkeypatch, compare_failure, where):
    def kernel(x):
        if x.stride(0) % 4 or x.isnan().any() or len(x.unique()) == 1:
            crash()
        return x * 2

    for module in ("dry_runs", "smaller_versions"):
        monkeypatch.setattr(f"opcheck.api.torch.{module}.LARGE_ELEMENTS", 100)
    monkeypatch.setattr(transfer, "MAX_SENT", 100)
    monkeypatch.setattr(transfer, "_SAMPLE", 50)
    failure = compare_failure(kernel, double, normal(8, 16), where=where, **QUICK)
    assert list_crashes(failure)[0] == "x@padded"


def test_a_large_float8_call_reaches_the_child_in_its_own_layout(monkeypatch, compare_failure):
    def kernel(x):
        if x.stride(0) == 19:
            crash()
        assert x.stride(0) == 1
        return x.float()

    for module in ("dry_runs", "smaller_versions"):
        monkeypatch.setattr(f"opcheck.api.torch.{module}.LARGE_ELEMENTS", 100)
    x = normal(16, 8, dtype=torch.float8_e4m3fn, requires_grad=False).T
    failure = compare_failure(kernel, lambda x: x.float(), x, where="*:x@padded", **QUICK)
    assert list_crashes(failure) == ["x@padded"]


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float4_e2m1fn_x2], ids=str)
@pytest.mark.parametrize("most", [20, 100])
def test_codes_can_be_sent(monkeypatch, dtype, most):
    monkeypatch.setattr(transfer, "MAX_SENT", most)
    monkeypatch.setattr(transfer, "_SAMPLE", 12)
    bits = torch.arange(12, dtype=torch.uint8).repeat(2).view(4, 6).T
    y = dump(nn.Parameter(bits.view(dtype), False), transfer.TorchTransfer()).load()
    assert (type(y), y.dtype, y.stride()) == (nn.Parameter, dtype, (1, 6))
    assert y.view(torch.uint8).equal(bits)


def test_a_sample_keeps_the_layout_and_leaves_out_the_gaps(monkeypatch):
    monkeypatch.setattr(transfer, "MAX_SENT", 100)
    monkeypatch.setattr(transfer, "_SAMPLE", 50)
    x = nn.Parameter(torch.full((40, 19), torch.nan)[:, :16].copy_(normal(40, 16).detach()))
    indices = torch.arange(200)
    y, same = dump((x, indices), transfer.TorchTransfer()).load()
    assert (type(y), y.shape, y.stride(), y.requires_grad) == (nn.Parameter, x.shape, (19, 1), True)
    assert torch.isin(y, x[:3]).all()
    assert same.equal(indices)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return vectorised(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class Scaling(nn.Module):
    def __init__(self, prepare):
        super().__init__()
        self.weight, self.prepare = nn.Parameter(torch.ones(16)), prepare
        self.shift = normal(16, seed=2)

    def forward(self, x):
        return self.prepare(x) * self.weight + self.shift


@torch.library.custom_op("isolation_test::double", mutates_args=())
def double_op(x: torch.Tensor) -> torch.Tensor:
    return vectorised(x)


double_op.register_autograd(lambda ctx, grad: grad * 2)
double_op.register_fake(torch.empty_like)


def make_closures():
    weight, holder = normal(16, seed=3), SimpleNamespace(bias=normal(16, seed=4))
    return lambda x: aligned(x) * weight + holder.bias, lambda x: holder.bias + weight * x


def make_parametrized():
    modules = Scaling(aligned), Scaling(torch.clone)
    return [register_parametrization(module, "weight", nn.Tanh()) for module in modules]


@cache
def get_kernel():
    return vectorised


KINDS = {
    "parametrized module": make_parametrized,
    "behind a cache": lambda: (lambda x: get_kernel()(x), double),
    "function": lambda: (vectorised, double),
    "autograd Function": lambda: (Doubling.apply, double),
    "module": lambda: (Scaling(aligned), Scaling(torch.clone)),
    "global weight": lambda: (lambda x: aligned(x) * WEIGHT, lambda x: WEIGHT * x),
    "closure": make_closures,
    "custom op": lambda: (double_op, double),
    "op": lambda: (torch.ops.isolation_test.double, double),
    "op by name": lambda: (lambda x: torch.ops.isolation_test.double(x), double),
    "compiled": lambda: (torch.compile(lambda x: double_op(x) + 0, backend="eager"), double),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_kernel_reaches_the_child(kind, compare_failure):
    failure = compare_failure(*KINDS[kind](), normal(8, 16), **OFFSET)
    assert list_crashes(failure) == ["x@offset"]


@pytest.mark.long
def test_an_inline_extension_reaches_the_child(tmp_path, compare_failure):
    source = """
    #include <Python.h>
    static PyObject* require_aligned(PyObject*, PyObject* address) {
        if (PyLong_AsLongLong(address) % 16) abort();
        Py_RETURN_NONE;
    }
    static PyMethodDef functions[] = {{"require_aligned", require_aligned, METH_O}, {}};
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "inline_test", nullptr, 0, functions};
    PyMODINIT_FUNC PyInit_inline_test() { return PyModuleDef_Init(&module); }
    """
    built = load_inline("inline_test", source, build_directory=tmp_path, no_implicit_headers=True)
    function = built.require_aligned
    for kernel in (
        lambda x: built.require_aligned(x.data_ptr()) or x * 2,
        lambda x: function(x.data_ptr()) or x * 2,
    ):
        assert list_crashes(compare_failure(kernel, double, normal(8, 16), **OFFSET))


def test_the_child_has_the_callers_settings_and_no_earlier_ones(monkeypatch, compare_failure):
    def kernel(x):
        flags = torch.is_autocast_enabled("cpu"), torch.backends.cudnn.benchmark, IS_VECTORISED
        settings = {*flags, "FAST_PATH" in os.environ}
        assert len(settings) == 1
        return (aligned(x) if True in settings else x) * 2

    with monkeypatch.context() as patch, torch.autocast("cpu"):
        patch.setenv("FAST_PATH", "1")
        patch.setattr(torch.backends.cudnn, "benchmark", True)
        patch.setitem(globals(), "IS_VECTORISED", True)
        assert list_crashes(compare_failure(kernel, double, normal(8, 16), **OFFSET))
        assert opcheck.compare(lambda x: x * 2, double, normal(8, 16), **OFFSET)
    assert NOT_ISOLATED not in opcheck.compare(kernel, double, normal(8, 16), **OFFSET).not_run


def test_a_library_is_neither_stale_nor_unpatched(tmp_path, monkeypatch, compare_failure):
    source = (
        "import os\nWIDTH = 1\ndef kernel(x):\n    if x.storage_offset() % {}: os.abort()\n"
        "    return x * 2\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "acme_kernels.py").write_text(source.format(1))
    library = importlib.import_module("acme_kernels")
    monkeypatch.setitem(sys.modules, "acme_kernels", sys.modules.pop("acme_kernels"))
    assert opcheck.compare(library.kernel, double, normal(8, 16), **OFFSET)
    (tmp_path / "acme_kernels.py").write_text(source.format("WIDTH"))
    importlib.reload(library).WIDTH = 4
    assert list_crashes(compare_failure(library.kernel, double, normal(8, 16), **OFFSET))


LOCK = threading.Lock()


def make_locked():
    lock = threading.Lock()
    return lambda x: lock and x * 2


def test_a_test_module_is_imported_if_it_cannot_be_sent_by_value():
    results = opcheck.compare(lambda x: LOCK and x * 2, double, normal(8, 16), **OFFSET)
    assert NOT_ISOLATED not in results.not_run


def make_different():
    parent = os.getpid()
    return lambda x: x * (2 if os.getpid() == parent else 3)


@pytest.mark.parametrize(
    ("make_kernel", "reason"),
    [(make_locked, "cannot pickle '_thread.lock'"), (make_different, "does not do there")],
)
def test_without_a_child_risky_cases_come_last_and_that_is_said(make_kernel, reason):
    results = opcheck.compare(make_kernel(), double, normal(8, 16), level="quick")
    assert reason in results.not_run[NOT_ISOLATED]
    is_risky = [any(word in r.id for word in ("@", "inputs=", "after_dtype")) for r in results]
    assert is_risky == sorted(is_risky)
    assert set(is_risky) == {False, True}


def test_a_crash_in_the_caller_says_why_no_child_took_it(compare_failure):
    locked = make_locked()

    def kernel(x):
        if x.storage_offset():
            raise MemoryError
        return locked(x)

    message = str(compare_failure(kernel, double, normal(8, 16), **OFFSET))
    assert "it ran in this process" in message
    assert "the kernel cannot be pickled" in message


def test_a_hang_ends(monkeypatch, compare_failure):
    def kernel(x):
        if x.storage_offset():
            assert os.getpid() != TESTS_PROCESS
            threading.Event().wait()
        return x * 2

    monkeypatch.setattr(isolated, "CALL_TIMEOUT", 2)
    options = {"gradients": False, "where": lambda case: case.layouts == {"x": "offset"}}
    failure = compare_failure(kernel, double, normal(8, 16), checks="parity", **options)
    assert "it gave no answer within 2 s" in str(failure)


def test_a_later_call_says_that_the_device_was_lost_before(monkeypatch):
    def fail(device):
        raise RuntimeError("CUDA error: misaligned address\nCUDA kernel errors might be")

    monkeypatch.setattr(torch.cuda, "synchronize", fail)
    with pytest.raises(opcheck.UsageError, match=r"an earlier kernel .* \(misaligned address\)"):
        devices.require_not_lost(torch.device("cuda"))


def test_a_full_card_is_not_taken_for_a_lost_one(monkeypatch):
    def fail(device):
        raise RuntimeError("CUDA error: out of memory\nCompile it to enable device-side assertions")

    monkeypatch.setattr(torch.cuda, "synchronize", fail)
    with pytest.raises(RuntimeError, match="out of memory"):
        devices.require_not_lost(torch.device("cuda"))
