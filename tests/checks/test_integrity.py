"""A kernel that shares its device with the oracle cannot damage it unseen, nor be crowded out."""

import ctypes
import gc
import threading
import weakref

import pytest
import torch

import opcheck
from opcheck.core.case import Case
from opcheck.core.checksums import Checksums, list_live_arrays
from opcheck.core.collector import gc_disabled
from opcheck.core.errors import DoesNotFit
from opcheck.core.torch.array import TorchArray, TorchDevice, to_tensor, wrap
from opcheck.judge.verdict import Judge
from opcheck.reference.evaluation import Evaluation

ROWS, COLS = 520, 512
USUAL, GUARDS = "*:float32:", "*:gradients=off,ordeal=guards"
WRITES = {
    "one bit": lambda x: x[-1, -1:].view(torch.uint8)[0].bitwise_xor_(1),
    "a round number": lambda x: x[:64].fill_(1),
    "signs": lambda x: x.neg_(),
    "an exchange": lambda x: x[-1].copy_(x[-1].flip(0)),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def x(request):
    torch.manual_seed(0)
    return torch.randn(ROWS, COLS, device=request.param)


@pytest.fixture(autouse=True)
def hide_earlier_objects():
    """Keep what other tests have left alive out of `gc.get_objects`."""
    gc.collect()
    gc.freeze()


def double(x):
    return x * 2


def scribble_at(address, device):
    """Flip a bit through a pointer, as a stray write would."""
    if device.type == "cpu":
        ctypes.c_uint8.from_address(address).value ^= 1
    else:
        from opcheck.backends.torch.staging import view_bytes_at

        view_bytes_at(address, 1, device).bitwise_xor_(1)


def find_arrays(root):
    """Follow references from an object to the large arrays that it holds."""
    waiting, seen, found = [root], set(), []
    while waiting:
        if id(each := waiting.pop()) in seen or callable(each) or isinstance(each, Evaluation):
            continue
        seen.add(id(each))
        found += [each] if isinstance(each, TorchArray) and each.size >= ROWS * COLS else []
        waiting += gc.get_referents(each)
    return found


def list_instances(kind):
    return [each for each in gc.get_objects() if type(each) is kind]


def make_scribbler(find_targets, after=0):
    """Return a right kernel that once damages an array, when it has seen one `after` times."""
    seen = []

    def kernel(x):
        if len(seen) <= after and (targets := find_targets(x)):
            seen.append(None)
            if len(seen) > after:
                scribble_at(to_tensor(targets[-1]).data_ptr(), x.device)
        return x * 2

    return kernel


def assert_stopped_by_a_stray_write(results):
    *before, last = results
    assert all(result.status == "pass" for result in before)
    assert (last.status, last.findings[0].kind) == ("crash", ("device", "out-of-bounds"))
    assert "wrote memory that it was not given" in last.message


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("write", WRITES)
def test_a_checksum_notices(x, write, dtype):
    x = x.to(dtype)
    x[:64] = 0
    arrays = [wrap(x), wrap(x.T), wrap(x[1:, 1:]), wrap(x.clone())]
    checksums = Checksums()
    assert not checksums.find_changed()
    WRITES[write](x)
    assert set(map(id, checksums.find_changed())) == set(map(id, arrays[:3]))


def test_the_gaps_of_a_view_are_not_opchecks(x):
    arrays = [wrap(x[:, 1:]), wrap(x[0, 1]), wrap(x[:0]), wrap(x > 0)]
    checksums = Checksums()
    x[:, 0] = 7
    assert not checksums.find_changed()
    x[0, 1] = 7
    assert len(checksums.find_changed()) == len(arrays[:2])


def test_garbage_and_other_threads_arrays_may_change(x):
    theirs = []
    with gc_disabled():
        cycle = [wrap(x)]
        cycle.append(cycle)
        del cycle
        thread = threading.Thread(target=lambda: theirs.append(wrap(x)))
        thread.start()
        thread.join()
        checksums = Checksums()
        x.neg_()
        assert not checksums.find_changed()


def find_in_judges(_):
    return [array for judge in list_instances(Judge) for array in find_arrays(judge)]


def find_upstream(_):
    calls = [vars(each).get("call") for each in list_instances(Evaluation)]
    return find_arrays([call.upstream for call in calls if call])


def find_copied_inputs(x):
    inputs = [each.inputs for each in list_instances(Evaluation)]
    return [] if x.is_contiguous() else find_arrays(inputs)


@pytest.mark.parametrize("find", [find_in_judges, find_upstream, find_copied_inputs])
def test_a_write_to_the_oracle_fails_its_case_and_ends_the_call(x, find, compare_failure):
    gc.collect()
    options = {"checks": "parity", "dtypes": ["float32", "float16"], "level": "quick"}
    failure = compare_failure(make_scribbler(find), double, x.requires_grad_(), **options)
    assert_stopped_by_a_stray_write(failure.results)
    assert failure.results[-1].dtype == "float32"


def test_a_write_to_an_earlier_answer_is_found(x, compare_failure):
    def find_answer(_):
        return [
            a for a in list_live_arrays() if a.shape == x.shape and torch.equal(a.tensor, 2 * x)
        ]

    kernel, where = make_scribbler(find_answer), GUARDS
    failure = compare_failure(kernel, double, x, where=where, gradients=False)
    assert_stopped_by_a_stray_write(failure.results)


def test_a_write_to_the_users_tensor_is_found(x, compare_failure):
    address = x.data_ptr()

    def kernel(own):
        if list_instances(Judge):
            scribble_at(address, own.device)
        return own * 2

    assert_stopped_by_a_stray_write(compare_failure(kernel, double, x, where=USUAL).results)


@pytest.mark.parametrize("call", [1, 2])
def test_a_write_in_a_trial_run_is_found(x, call, compare_failure):
    address, calls = x.data_ptr(), []

    def kernel(own):
        calls.append(None)
        if len(calls) == call:
            scribble_at(address, own.device)
        return own * 2

    assert "in a trial run" in str(compare_failure(kernel, double, x, where=USUAL))


def test_a_write_in_a_small_case_is_found(x, compare_failure):
    address, calls = x.data_ptr(), []

    def kernel(own):
        if len(own) == 2 and list_instances(Judge) and not calls:
            calls.append(scribble_at(address + 4 * COLS * 9, own.device))
        return own * 2

    gc.collect()
    options = {"sizes": {"rows": ROWS}, "checks": "parity", "gradients": False}
    failure = compare_failure(kernel, double, x, **options, where=lambda case: not case.device)
    assert_stopped_by_a_stray_write(failure.results)


def test_functions_that_work_in_place_leave_the_users_tensor_alone(x):
    before = x.clone()
    results = opcheck.compare(torch.relu_, torch.relu_, x, level="quick", gradients=False)
    assert {result.status for result in results} == {"pass"}
    assert torch.equal(x, before)


def run_out_of_memory(*args, **kwargs):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize(
    "place",
    [
        "opcheck.reference.evaluation.make_inputs",
        "opcheck.checks.guards._add_bands",
        "opcheck.backends.torch.tensors.upload",
        "opcheck.backends.torch.tensors.download_dense",
        "opcheck.core.checksums._compute_checksum",
    ],
)
def test_a_lack_of_memory_is_no_verdict(x, place, monkeypatch):
    monkeypatch.setattr(Case, "device", property(lambda _: TorchDevice(x.device)))
    monkeypatch.setattr(place, run_out_of_memory)
    gc.collect()
    with pytest.raises(DoesNotFit, match="ran out of memory") as kept:
        opcheck.check("neg", torch.neg, device=str(x.device), checks="memory", dtypes="float32")
    assert "out of memory. Tried" in str(kept.value.__cause__)
    assert not list_instances(Judge)


def test_only_one_large_case_is_alive_at_a_time(x):
    counts = []

    def kernel(x):
        counts.append(sum(bool(each.device) for each in list_instances(Evaluation)))
        return x * 2

    gc.collect()
    with gc_disabled():
        results = opcheck.compare(kernel, double, x, level="quick", checks="parity")
    assert len(results) > 3
    # Layouts share a judge, which holds the data of the first of them.
    assert max(counts) == 2


@pytest.mark.parametrize("factor", [2, 2.5])
def test_no_array_outlives_the_call(x, factor):
    gc.collect()
    before = {id(array) for array in list_live_arrays()}
    x, kept = x.clone().requires_grad_(), []
    storage = weakref.ref(x.untyped_storage())
    with gc_disabled():
        try:
            kept.append(opcheck.compare(lambda x: x * factor, double, x, level="quick"))
        except opcheck.CheckFailed as failure:
            assert not list_instances(Judge)
            kept.append(failure.results)
        del x
        assert any(result.fails() for result in kept[0]) == (factor != 2)
        assert [array for array in list_live_arrays() if id(array) not in before] == []
        assert storage() is None


def test_a_lost_device_is_a_crash_that_no_judge_looks_at(x, compare_failure, monkeypatch):
    def lose_device(*args):
        monkeypatch.setattr(Evaluation, "draw_sample", None)
        monkeypatch.setattr(Evaluation, "exact", None)
        raise RuntimeError("an illegal memory access was encountered")

    monkeypatch.setattr("opcheck.backends.torch.adapter.TorchAdapter.synchronize", lose_device)
    [result] = compare_failure(double, double, x).results
    assert result.status == "crash"
    assert "the device was lost" in result.message
