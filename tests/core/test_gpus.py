"""Finding the machine's GPUs."""

import pytest

from opcheck.core import gpus

VENDORS = {"add_nvidia": "NVIDIA", "add_amd": "AMD", "add_intel": "Intel"}


@pytest.mark.parametrize(("add", "vendor"), VENDORS.items())
def test_each_vendors_card_is_found(machine, add, vendor):
    assert gpus.find_gpu() is None
    getattr(machine, add)()
    assert gpus.find_gpu() == vendor


@pytest.mark.parametrize(("add", "vendor"), VENDORS.items())
@pytest.mark.parametrize(("value", "hides"), [("", True), ("-1", True), ("0", False), ("7", False)])
def test_only_hiding_all_cards_is_on_purpose(machine, monkeypatch, add, vendor, value, hides):
    getattr(machine, add)()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert gpus.find_gpu() == (None if hides else vendor)


def test_rocms_own_variable_hides_only_its_cards(machine, monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")
    machine.add_amd()
    assert gpus.find_gpu() is None
    machine.add_nvidia()
    assert gpus.find_gpu() == "NVIDIA"


@pytest.mark.parametrize("driver", [None, "nouveau"])
def test_a_card_without_its_driver_is_present(machine, driver):
    machine.add_pci("0000:01:00.0", "0x10de", driver=driver)
    assert gpus.find_gpu() == "NVIDIA"


def test_a_card_that_only_the_driver_shows_is_present(machine):
    machine.cuda, machine.capabilities = "13.0", []
    assert gpus.find_gpu() is None
    machine.capabilities = [89]
    assert gpus.find_gpu() == "NVIDIA"


def test_built_in_graphics_and_other_chips_do_not_count(machine):
    machine.add_intel("0000:00:02.0")
    machine.add_amd(110003)
    machine.add_pci("0000:05:00.0", "0x10de", kind="0x068000")
    assert gpus.find_gpu() is None


def test_cards_that_a_container_was_not_given_do_not_count(machine):
    machine.add_pci("0000:01:00.0", "0x10de", driver="nvidia")
    machine.add_amd()
    machine.add_intel()
    for name in ("dev/kfd", "dev/dri/renderD128"):
        (machine.root / name).unlink()
    assert gpus.find_gpu() is None
