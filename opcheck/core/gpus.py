"""Finds the machine's GPUs with the standard library alone, so it works before any install.

As a script, it prints the compute capability of each NVIDIA GPU that CUDA shows.
"""

import ctypes
import os
import re
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

NVIDIA, AMD, INTEL = "NVIDIA", "AMD", "Intel"
VISIBLE = "CUDA_VISIBLE_DEVICES"
ROOT = Path("/")

_HIDING_VARIABLES = {NVIDIA: (), AMD: ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"), INTEL: ()}
_PCI_VENDORS = {"0x10de": NVIDIA, "0x8086": INTEL}
_DISPLAY_CLASS = "0x03"
# Graphics built into Ryzen processors, by `gfx_target_version`. ROCm's PyTorch is not meant for
# them, nor for anything before gfx900.
_RYZEN_GRAPHICS = {90002, 90009, 90012, 100103, 100303, 100305, 100306, 100307, 110003}
_RYZEN_GRAPHICS |= {110500, 110502, 110503}
_OLDEST_GFX = 90000
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


def find_gpu() -> str | None:
    """Return the vendor of a GPU that is present, whether or not any library can use it.

    None if there is none, or if the user has hidden it, as with `CUDA_VISIBLE_DEVICES=""`.
    A processor's built-in graphics do not count, nor does a card that a container was not given.
    """
    for vendor, is_present in ((NVIDIA, _has_nvidia), (AMD, _has_amd), (INTEL, _has_intel)):
        if not is_hidden(vendor) and is_present():
            return vendor
    return None


def is_hidden(vendor: str) -> bool:
    """True if the environment hides all of the vendor's GPUs on purpose."""
    values = (os.environ.get(name) for name in (VISIBLE, *_HIDING_VARIABLES[vendor]))
    return any(value is not None and value.strip()[:1] in ("", "-") for value in values)


def read_cuda_version() -> str | None:
    """Return the newest CUDA that NVIDIA's driver can run, or None without a driver."""
    version = ctypes.c_int()
    with suppress(OSError):
        load_driver().cuDriverGetVersion(ctypes.byref(version))
    return f"{version.value // 1000}.{version.value % 1000 // 10}" if version.value else None


def read_compute_capabilities() -> list[int] | None:
    """Return each visible NVIDIA GPU's compute capability, such as 90. None without a driver.

    Another process asks, since one that has started the driver cannot fork.
    """
    if not read_cuda_version():
        return None
    answer = subprocess.run([sys.executable, "-I", "-S", __file__], capture_output=True, text=True)
    return None if answer.returncode else [int(word) for word in answer.stdout.split()]


@cache
def load_driver() -> ctypes.CDLL:
    """Load NVIDIA's driver library. Raises OSError where there is none."""
    return ctypes.CDLL("libcuda.so.1")


def _has_nvidia() -> bool:
    if any(ROOT.glob("dev/nvidia[0-9]*")):
        return True
    # A card that NVIDIA's driver or VFIO holds, with no device file here, is somebody else's.
    drivers = [(card / "driver").resolve().name for card in _list_pci_cards(NVIDIA)]
    if any(name not in ("nvidia", "vfio-pci") for name in drivers):
        return True
    return bool(read_compute_capabilities())  # WSL and Jetson have no such files


def _has_amd() -> bool:
    nodes = ROOT.glob("sys/class/kfd/kfd/topology/nodes/*/properties")
    found = (re.search(r"^gfx_target_version (\d+)", _read(node), re.MULTILINE) for node in nodes)
    targets = {int(match[1]) for match in found if match} - _RYZEN_GRAPHICS
    return (ROOT / "dev/kfd").exists() and max(targets, default=0) >= _OLDEST_GFX


def _has_intel() -> bool:
    """True for a discrete card. Intel's built-in graphics are always on PCI bus 0."""
    cards = [card for card in _list_pci_cards(INTEL) if not card.name.startswith("0000:00:")]
    nodes = (node for card in cards for node in card.glob("drm/renderD*"))
    return any((ROOT / "dev/dri" / node.name).exists() for node in nodes)


def _list_pci_cards(vendor: str) -> list[Path]:
    return [
        device
        for device in ROOT.glob("sys/bus/pci/devices/*")
        if _read(device / "class").startswith(_DISPLAY_CLASS)
        and _PCI_VENDORS.get(_read(device / "vendor")) == vendor
    ]


def _read(path: Path) -> str:
    with suppress(OSError):  # a container may not read another's device
        return path.read_text().strip()
    return ""


def _print_capabilities() -> None:
    driver, count, major, minor = load_driver(), ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    driver.cuInit(0)
    driver.cuDeviceGetCount(ctypes.byref(count))
    for device in range(count.value):
        driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        print(10 * major.value + minor.value)


if __name__ == "__main__":
    _print_capabilities()
