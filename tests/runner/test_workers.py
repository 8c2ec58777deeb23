"""The number of workers follows from the free memory of the cards."""

import os
from contextlib import closing
from types import SimpleNamespace
from uuid import UUID

import pytest

from opcheck import UsageError
from opcheck.backends import driver
from opcheck.backends.cupy import device
from opcheck.backends.cupy.backend import Cupy
from opcheck.backends.driver import CardMemory
from opcheck.core.options import Options
from opcheck.runner import cards
from opcheck.runner.plan import make_plan
from opcheck.runner.pool import Pool
from opcheck.runner.workers import WORKING_BYTES, fit_workers

CONTEXT = 2**29
PROCESS = CONTEXT + WORKING_BYTES
ALL, PARITY = make_plan(Options()), make_plan(Options(checks=["parity"]))


@pytest.fixture
def fit(machine, monkeypatch):
    """Fits workers to cards with so many bytes free. backends: the card that each one is on."""
    machine.add_nvidia()
    monkeypatch.setattr(os, "environ", {})

    def fit(text, free, plan=ALL, backends=("0",)):
        memory = {str(place): CardMemory(size, CONTEXT) for place, size in enumerate(free)}
        processes = (
            SimpleNamespace(
                refusal=None, description=SimpleNamespace(card=card), ask=lambda _: memory
            )
            for card in backends
        )
        pools = [SimpleNamespace(primary=process) for process in processes]
        return fit_workers(16 if text == "auto" else int(text), text, plan, pools)

    return fit


@pytest.mark.parametrize(
    ("room", "plan", "backends", "workers"),
    [
        (78, ALL, "00", 16),
        (12, ALL, "00", 3),
        (12, ALL, "0", 6),
        (12, PARITY, "0", 12),
        (12, ALL, ["0", "host"], 6),
        (1, ALL, "00", 1),
        (0, PARITY, "00", 1),
        (0, ALL, ["host"], 16),
    ],
)
def test_auto_counts_each_process_on_the_card(fit, capsys, room, plan, backends, workers):
    assert fit("auto", [room * PROCESS], plan, backends) == workers
    assert (f"running {workers} of 16 workers" in capsys.readouterr().err) == (workers < 16)


def test_a_number_that_cannot_fit_is_refused_with_one_that_can(fit):
    with pytest.raises(UsageError, match=r"-n 8 does not fit: .* 3,072 MiB free.* at most 3$"):
        fit("8", [6 * CONTEXT])
    assert fit("3", [6 * CONTEXT]) == 3


@pytest.mark.parametrize("text", ["auto", "0", "1"])
def test_a_card_with_no_room_for_one_worker_is_refused(fit, text):
    with pytest.raises(UsageError, match=r"no room for this run: .* End a program"):
        fit(text, [CONTEXT - 1])
    assert fit(text, [CONTEXT]) <= 1


@pytest.mark.parametrize(
    ("rooms", "backends", "firsts"),
    [([4, 0, 6], "0", "02022"), ([99, 99], "0", "01" * 8), ([4, 0, 6], "1", "12121")],
)
def test_workers_go_to_the_cards_that_have_room(fit, monkeypatch, rooms, backends, firsts):
    monkeypatch.setattr(cards, "_count_cards", lambda: len(rooms))
    assert fit("auto", [room * PROCESS for room in rooms], ALL, backends) == len(firsts)
    for worker, first in enumerate(firsts):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        cards.select_card(worker)
        assert os.environ["CUDA_VISIBLE_DEVICES"][0] == first


def test_without_a_gpu_no_backend_is_waited_for(machine):
    assert fit_workers(5, "auto", ALL, [None]) == 5


def test_the_driver_is_asked_about_each_card(monkeypatch):
    def write(pointer, value):
        pointer._obj.value = value

    contexts = []
    stand_in = SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDeviceGetCount=lambda count: write(count, 2),
        cuDeviceGetUuid=lambda uuid, device: setattr(uuid, "raw", bytes([device]) * 16),
        cuDeviceGetAttribute=lambda value, name, device: write(value, {16: 132, 39: 2048}[name]),
        cuDevicePrimaryCtxRetain=lambda context, device: 2 if device else contexts.append(device),
        cuDevicePrimaryCtxRelease_v2=contexts.remove,
        cuCtxPushCurrent_v2=lambda context: 0,
        cuCtxPopCurrent_v2=lambda context: 0,
        cuMemGetInfo_v2=lambda free, total: write(free, 2**35),
    )
    monkeypatch.setattr(driver, "load_driver", lambda: stand_in)
    names = [str(UUID(bytes=bytes([device]) * 16)) for device in (0, 1)]
    wanted = {names[0]: (2**35, 520 * 2**20), names[1]: (0, 520 * 2**20)}
    assert (driver.measure_cards(), contexts) == (wanted, [])


@pytest.mark.parametrize(("is_crowded", "alive"), [(True, 1), (False, 3)])
def test_a_crowded_card_keeps_one_further_process(monkeypatch, is_crowded, alive):
    started = []

    def start(*_, **__):
        started.append(process := SimpleNamespace(close=lambda: started.remove(process)))
        return process

    monkeypatch.setattr("opcheck.runner.pool.BackendProcess", start)
    monkeypatch.setattr("opcheck.runner.pool.is_crowded", lambda process: is_crowded)
    pool = Pool("any")
    for value in "123":
        pool.get_secondary((("A", value),))
    assert len(started) == 1 + alive


def test_cupy_names_a_card_by_its_whole_uuid(monkeypatch):
    uuid = UUID("e22d0e00-1111-2222-0033-444444444444")
    stand_in = SimpleNamespace(cuDeviceGetUuid=lambda out, _: setattr(out, "raw", uuid.bytes))
    cuda = SimpleNamespace(
        Device=lambda: SimpleNamespace(id=0),
        runtime=SimpleNamespace(getDeviceProperties=lambda _: {"uuid": uuid.bytes[:3]}),
    )
    monkeypatch.setattr(driver, "load_driver", lambda: stand_in)
    monkeypatch.setattr(device, "cupy", SimpleNamespace(cuda=cuda))
    assert Cupy().card() == str(uuid)


@pytest.mark.parametrize(("gib", "workers", "is_crowded"), [(4, 2, True), (64, 16, False)])
def test_a_backend_on_another_vendors_card_is_asked(
    machine, monkeypatch, numpy_backend, gib, workers, is_crowded
):
    machine.add_amd()
    monkeypatch.setattr(os, "environ", os.environ.copy())
    body = f"def card(self): return 'a'\ndef measure_free_memory(self): return {gib} * 2**30"
    no_driver = "from opcheck.backends import driver\ndriver.load_driver = lambda: open('')"
    with closing(Pool(numpy_backend("{'neg': np.negative}", body, no_driver))) as pool:
        assert fit_workers(16, "auto", ALL, [pool]) == workers
        assert cards.is_crowded(pool.primary) == is_crowded
