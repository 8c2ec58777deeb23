"""Stand-ins for machines with GPUs: their files under /dev and /sys, and their driver."""

import pytest

from opcheck.core import gpus


class Machine:
    """It starts with no GPU, whatever the real one has."""

    def __init__(self, root, monkeypatch):
        self.root, self.cuda, self.capabilities = root, None, None
        monkeypatch.setattr(gpus, "ROOT", root)
        monkeypatch.setattr(gpus, "cuda_version", lambda: self.cuda)
        monkeypatch.setattr(gpus, "compute_capabilities", lambda: self.capabilities)
        for name in (gpus.VISIBLE, "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
            monkeypatch.delenv(name, raising=False)

    def write(self, path, text=""):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(f"{text}\n")

    def add_pci(self, address, vendor, kind="0x030200", driver=None):
        folder = f"sys/bus/pci/devices/{address}"
        self.write(f"{folder}/vendor", vendor)
        self.write(f"{folder}/class", kind)
        if driver:
            (self.root / folder / "driver").symlink_to(f"../../drivers/{driver}")

    def add_nvidia(self, cuda="13.0", capabilities=(90,)):
        """With cuda=None, a card that has no driver."""
        self.add_pci("0000:01:00.0", "0x10de", driver=cuda and "nvidia")
        if cuda:
            self.write("dev/nvidia0")
            self.cuda, self.capabilities = cuda, list(capabilities)

    def add_amd(self, target=90402):
        self.write("dev/kfd")
        for node, version in enumerate((0, target)):
            properties = f"simd_count 0\ngfx_target_version {version}\nvendor_id 4098"
            self.write(f"sys/class/kfd/kfd/topology/nodes/{node}/properties", properties)

    def add_intel(self, address="0000:03:00.0"):
        self.add_pci(address, "0x8086", "0x030000", "xe")
        self.write(f"sys/bus/pci/devices/{address}/drm/renderD128")
        self.write("dev/dri/renderD128")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path / "machine", monkeypatch)
