"""What `make` installs for each kind of machine, and what is said where an install does not fit."""

import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from packaging.requirements import Requirement

import bootstrap
from opcheck.core import installation
from opcheck.core.installation import Torch
from opcheck.reference.primitives import functions
from opcheck.tools import doctor

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
CPU, CUDA_12, CUDA_13 = Torch("2.13.0+cpu"), Torch("2.9.1", "12.8"), Torch("2.13.0", "13.0")
ROCM = Torch("2.12.1+rocm7.1", hip="7.1")


@pytest.fixture
def install(monkeypatch):
    """Sets the torch and the builds of CuPy that seem to be installed."""

    def pretend(torch, *builds):
        monkeypatch.setattr(installation, "read_torch", lambda: torch)
        monkeypatch.setattr(installation, "read_version", dict.fromkeys(builds, "14.2").get)

    return pretend


@pytest.fixture
def make(here, monkeypatch):
    """Sets up a clone with a stand-in for pip, and gives pip's arguments and its pin of torch."""
    (here / "constraints.txt").write_text((ROOT / "constraints.txt").read_text())

    def set_up():
        commands = []
        (here / ".venv").mkdir(exist_ok=True)
        runner = SimpleNamespace(run=lambda command, check: commands.append(command[2:]))
        monkeypatch.setattr(bootstrap, "subprocess", runner)
        choice = installation.choose_packages()
        bootstrap.set_up(choice)
        assert (here / f".venv/ready{bootstrap.format_suffix(choice)}").exists()
        lines = (here / ".venv/constraints.txt").read_text().splitlines()
        [pin] = [line for line in lines if line.startswith("torch")]
        assert commands.pop()[0] == "compileall"
        return [" ".join(command) for command in commands[1:]], pin

    return set_up


def test_without_a_gpu_make_installs_the_pinned_torch(machine, make, here):
    commands, pin = make()
    assert commands == ["pip install --quiet --no-compile -c .venv/constraints.txt -e .[dev,nvrtc]"]
    assert (here / ".venv/constraints.txt").read_text() == (ROOT / "constraints.txt").read_text()
    assert pin == "torch==2.13.0"


@pytest.mark.parametrize(
    ("cuda", "cards", "extra", "pin", "index"),
    [
        ("13.0", [90], "cuda13", "2.13.0", None),
        ("14.1", [120], "cuda13", "2.13.0", None),
        ("12.4", [80], "cuda12", "2.10.0", None),
        ("13.0", [90, 70], "cuda12", "2.10.0", None),
        ("13.0", [61], "cuda12", "2.10.0", "/cu126 torch"),
        ("11.8", [80], "nvrtc", "2.13.0", None),
        (None, [], "nvrtc", "2.13.0", None),
    ],
)
def test_make_installs_what_driver_and_card_can_run(machine, make, cuda, cards, extra, pin, index):
    machine.add_nvidia(cuda, cards)
    (*first, last), pinned = make()
    assert (last.endswith(f"-e .[dev,{extra}]"), pinned) == (True, f"torch=={pin}")
    assert [command.endswith(index) for command in first] == [True] * bool(index)


@pytest.mark.parametrize(("add", "index"), [("add_amd", "/rocm7.1"), ("add_intel", "/xpu")])
def test_make_takes_torch_for_other_vendors_from_its_own_index(machine, make, add, index):
    getattr(machine, add)()
    (torch, rest), _ = make()
    assert torch.endswith(f"{index} torch")
    assert "--index-url" not in rest


def test_make_replaces_gpu_packages_only_when_the_build_changes(machine, make, here):
    make()
    for name in ("torch", "nvidia-cuda-nvrtc", "cupy-cuda13x", "torchao", "numpy"):
        folder = here / f".venv/lib/python3.11/site-packages/{name.replace('-', '_')}-1.dist-info"
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    machine.add_nvidia("13.0")
    assert "uninstall" not in " ".join(make()[0])
    machine.cuda = "12.8"
    assert make()[0][0] == "pip uninstall --quiet --yes cupy-cuda13x nvidia-cuda-nvrtc torch"
    assert not (here / ".venv/ready-cuda13").exists()


def test_the_set_up_needs_only_the_standard_library():
    command = [sys.executable, "-S", "bootstrap.py", "--suffix"]
    done = subprocess.run(command, cwd=ROOT, env={"CUDA_VISIBLE_DEVICES": ""}, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"\n", b"")


@pytest.mark.parametrize(
    ("extra", "pins"),
    [
        ("cuda12", {"torch": "2.9.0", "nvidia-cuda-nvrtc-cu12": "12.8.93"}),
        ("cuda12", {"torch": "2.10.0", "cuda-bindings": "12.9.4"}),
        ("cuda12", {"torch": "2.10.0+cu126", "nvidia-cuda-nvrtc-cu12": "12.6.77"}),
        ("cuda13", {"torch": "2.11.0", "cuda-bindings": "13.0.3", "nvidia-cuda-nvrtc": "13.0.88"}),
    ],
)
def test_the_requirements_admit_what_torchs_builds_pin(extra, pins):
    extras = PROJECT["optional-dependencies"]
    wanted = list(map(Requirement, PROJECT["dependencies"] + extras["dev"] + extras[extra]))
    assert all(pins[r.name] in r.specifier for r in wanted if r.name in pins)
    assert ("nvidia-cuda-nvrtc" in {r.name for r in wanted}) == (extra == "cuda13")


@pytest.mark.parametrize(
    ("cuda", "torch", "extra"),
    [
        ("13.0", CUDA_12, "cuda12"),
        ("12.4", CUDA_12, "cuda12"),
        ("13.0", CUDA_13, "cuda13"),
        ("14.1", CUDA_13, "cuda13"),
        ("12.4", CPU, "cuda12"),
        ("14.1", CPU, "cuda13"),
    ],
)
def test_advice_follows_torchs_cuda_and_pins_torch(machine, install, cuda, torch, extra):
    machine.add_nvidia(cuda)
    install(torch)
    for advice in (installation.explain_cupy(), doctor._advise_on_jax([])[1]):
        *start, requirement, pin = shlex.split(advice.partition("un: ")[2])
        assert start[:4] == [sys.executable, "-m", "pip", "install"]
        assert (requirement.endswith(f"[{extra}]"), pin) == (True, f"torch=={torch.version}")
    assert doctor._advise_on_jax([])[0].endswith(f"[jax]' torch=={torch.version}")
    assert doctor._advise_on_jax(["jax", "jax-cuda13-plugin"]) == []


def test_no_extra_is_offered_beside_a_torch_that_the_driver_cannot_run(machine, install):
    machine.add_nvidia("12.8")
    install(CUDA_13)
    for reason in (installation.explain_torch(), installation.explain_cupy()):
        assert "built for CUDA 13.0, and the driver runs only CUDA 12.8" in reason
        assert "Update the driver to 580" in reason
        assert "torch==2.10.0" in reason
        assert "pip" not in reason


@pytest.mark.parametrize(
    ("add", "torch", "for_torch", "for_cupy"),
    [
        (lambda m: None, CUDA_13, "no GPU was found", "no GPU was found"),
        (lambda m: m.add_nvidia(None), CUDA_13, "Install the driver", "Install the driver"),
        (lambda m: m.add_nvidia("11.8"), CUDA_12, "only CUDA 11.8", "only CUDA 11.8"),
        (lambda m: m.add_nvidia(), CPU, "built without CUDA", "CuPy is not installed"),
        (lambda m: m.add_nvidia("13.0", [70]), CUDA_13, "too old", "too old"),
        (lambda m: m.add_amd(), CUDA_13, "built without ROCm", "needs an NVIDIA GPU"),
        (lambda m: m.add_intel(), CPU, 'device = "xpu"', "needs an NVIDIA GPU"),
    ],
)
def test_each_reason_names_its_cause(machine, install, add, torch, for_torch, for_cupy):
    add(machine)
    install(torch)
    assert for_torch in installation.explain_torch()
    assert for_cupy in installation.explain_cupy()


def test_what_fits_gets_no_blame(machine, install):
    machine.add_amd()
    install(ROCM)
    assert installation.explain_torch() is None
    machine.add_nvidia()
    for torch, build in ((CUDA_13, "cupy-cuda13x"), (CUDA_12, "cupy-cuda12x"), (CPU, "cupy")):
        install(torch, build)
        assert installation.explain_cupy() is None
        assert "NVRTC cannot be loaded" in installation.explain_cupy(has_nvrtc=False)
        assert (installation.explain_torch() is None) == (torch is not CPU)


@pytest.mark.parametrize("builds", [["cupy-cuda13x"], ["cupy-cuda12x", "cupy-cuda13x"]])
def test_a_wrong_cupy_is_removed_first(machine, install, builds):
    machine.add_nvidia("12.4")
    install(CUDA_12, *builds)
    removal, then = installation.explain_cupy().split(" && ")
    assert removal.endswith(f"pip uninstall {' '.join(builds)}")
    assert "[cuda12]" in then


def test_a_hidden_gpu_is_said_to_be_hidden(machine, monkeypatch):
    machine.add_nvidia()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES='' hides every GPU" in installation.explain_torch()


@pytest.mark.parametrize(
    ("error", "words"),
    [
        ("CUDA error: out of memory\nSearch for it", "no memory left"),
        ("CUDA-capable device(s) is/are busy or unavailable", "exclusive mode"),
        ("unknown error", "PyTorch cannot use the GPU: unknown error"),
    ],
)
def test_a_first_error_on_the_gpu_is_explained(machine, error, words):
    assert words in installation.explain_gpu_error("PyTorch", RuntimeError(error))


def test_the_reference_of_gamma_is_right_at_its_poles():
    poles = np.array([0.0, -0.0, -1.0, -2.0, -170.0, -np.inf])
    wanted = [np.inf, -np.inf, np.nan, np.nan, np.nan, np.nan]
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(functions._gamma(poles), wanted)


@pytest.mark.parametrize(("version", "is_refused"), [("1.14.1", True), ("1.15.0rc1", False)])
def test_an_older_scipy_is_refused(version, is_refused):
    program = f"import scipy; scipy.__version__ = '{version}'; import {functions.__name__}"
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert (bool(done.returncode), "scipy>=1.15" in done.stderr) == (is_refused, is_refused)


def test_the_installed_torch_is_read_as_it_describes_itself():
    import torch

    found = installation.read_torch()
    assert (found.cuda, found.hip) == (torch.version.cuda, torch.version.hip)
    assert str(torch.__version__).startswith(found.version)


@pytest.mark.parametrize(("state", "is_healthy"), [("missing", False), ("ready", True)])
def test_the_doctor_fails_if_no_backend_can_use_the_gpu(machine, monkeypatch, state, is_healthy):
    rows = [("torch-cpu", "ready", ""), ("torch-cuda", state, ""), ("cupy", "missing", "")]
    monkeypatch.setattr(doctor, "probe_backends", lambda: rows)
    assert doctor.examine_machine().is_healthy
    machine.add_amd()
    assert doctor.examine_machine().is_healthy == is_healthy
