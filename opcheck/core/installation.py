"""Which builds of PyTorch and CuPy fit this machine, and why the installed ones do not.

It uses the standard library alone, since `make` runs it before anything is installed.
"""

import json
import os
import runpy
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, distribution, version
from importlib.util import find_spec
from pathlib import Path
from shlex import join
from urllib.parse import urlsplit
from urllib.request import url2pathname

from opcheck.core import gpus

CUPY_BUILDS = ("cupy-cuda12x", "cupy-cuda13x", "cupy")
# By the major version of CUDA.
_EXTRAS = {12: "cuda12", 13: "cuda13"}
_OLDEST_DRIVER = {12: 525, 13: 580}
_PYTORCH_INDEX = "https://download.pytorch.org/whl/"
# CUDA 13 drops the cards before Turing, and PyTorch's build for CUDA 12.8 those before Volta.
_TURING, _VOLTA = 75, 70
# The last release whose build on PyPI is for CUDA 12.
_LAST_FOR_CUDA_12 = "2.10.0"


@dataclass(frozen=True)
class Choice:
    """What to install for a machine.

    extra: opcheck's extra for the GPU. torch: PyTorch's version, if not the one in constraints.txt.
    build: the name of one of PyTorch's own indexes, if PyPI's build does not fit.
    """

    extra: str | None = None
    torch: str | None = None
    build: str | None = None

    @property
    def index(self) -> str | None:
        return self.build and _PYTORCH_INDEX + self.build


@dataclass(frozen=True)
class Torch:
    """The installed PyTorch, and the version of CUDA or ROCm that it was built for."""

    version: str
    cuda: str | None = None
    hip: str | None = None


def choose_packages() -> Choice:
    """Choose the PyTorch and the CuPy that this machine's GPU and driver can run."""
    vendor = gpus.find_gpu()
    if vendor == gpus.AMD:
        return Choice(torch="2.12.1", build="rocm7.1")
    if vendor == gpus.INTEL:
        return Choice(build="xpu")
    if vendor is None or not (cuda := _find_newest_cuda()):
        return Choice()
    if cuda >= 13:
        return Choice(_EXTRAS[13])
    is_old = min(gpus.read_compute_capabilities() or [_VOLTA]) < _VOLTA
    return Choice(_EXTRAS[12], _LAST_FOR_CUDA_12, "cu126" if is_old else None)


def read_torch() -> Torch | None:
    """Describe the installed PyTorch without importing it, which takes seconds."""
    spec, installed = find_spec("torch"), read_version("torch")
    if not (spec and spec.origin and installed):
        return None
    built = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return Torch(installed, built.get("cuda"), built.get("hip"))


def read_version(package: str) -> str | None:
    with suppress(PackageNotFoundError):
        return version(package)
    return None


def choose_extra() -> str | None:
    """Return the extra, cuda12 or cuda13, that fits both the installed PyTorch and the driver.

    A CUDA build of PyTorch pins NVIDIA's packages, so only the extra for its CUDA resolves.
    """
    newest, torch = _find_newest_cuda(), read_torch()
    wanted = _parse_major(torch.cuda) if torch and torch.cuda else min(newest, max(_EXTRAS))
    return _EXTRAS.get(wanted) if wanted <= newest else None


def format_install(*requirement: str) -> str:
    """Return a pip command that pins the installed PyTorch, so that pip cannot replace it."""
    pin = [f"torch=={torch.version}"] if (torch := read_torch()) else []
    return join([sys.executable, "-m", "pip", "install", *requirement, *pin])


def format_extra_install(extra: str) -> str:
    """Return the pip command that adds an extra, from wherever opcheck was installed."""
    with suppress(PackageNotFoundError, ValueError, KeyError):
        origin = json.loads(distribution("opcheck").read_text("direct_url.json") or "")
        if (url := urlsplit(origin["url"])).scheme == "file" and "vcs_info" not in origin:
            editable = ["-e"] if origin.get("dir_info", {}).get("editable") else []
            return format_install(*editable, f"{url2pathname(url.path)}[{extra}]")
        return format_install(
            f"opcheck[{extra}] @ {'git+' * ('vcs_info' in origin)}{origin['url']}"
        )
    return format_install(f"/path/to/opcheck[{extra}]")


def explain_torch() -> str | None:
    """Say why the installed PyTorch cannot use the device `cuda`, and what would help."""
    vendor, torch = gpus.find_gpu(), read_torch()
    if vendor == gpus.INTEL:
        return (
            "the GPU is Intel's, for which no backend is shipped. "
            'Derive one from TorchBackend, with device = "xpu", and name it with -b'
        )
    if vendor != gpus.AMD and (reason := _explain_driver(vendor)):
        return reason
    if torch is None:
        return None
    choice = choose_packages()
    kind = "ROCm" if vendor == gpus.AMD else "CUDA 13" if choice.torch is None else "CUDA 12"
    example = f", such as torch=={choice.torch}" if choice.torch else ""
    source = f" from {choice.index}" if choice.index else ""
    other = f"an environment whose torch is built for {kind}{example}{source}"
    if not (torch.hip if vendor == gpus.AMD else torch.cuda):
        lacks = kind.partition(" ")[0]
        return f"torch {torch.version} was built without {lacks}. Use {other}"
    needed, driver = _parse_major(torch.cuda), gpus.read_cuda_version()
    if vendor == gpus.NVIDIA and needed > _parse_major(driver):
        newer = _OLDEST_DRIVER.get(needed, f"one for CUDA {needed}")
        return (
            f"torch {torch.version} is built for CUDA {torch.cuda}, and the driver runs only "
            f"CUDA {driver}. Update the driver to {newer} or newer, or use {other}"
        )
    if needed >= 13 and choice.torch:
        return f"the GPU is too old for torch {torch.version} with CUDA {torch.cuda}. Use {other}"
    return None


def explain_cupy(has_nvrtc: bool = True) -> str | None:
    """Say why CuPy cannot use the GPU as things are installed, and what would help."""
    vendor = gpus.find_gpu()
    if vendor not in (gpus.NVIDIA, None):
        return f"it needs an NVIDIA GPU, and this machine's is {vendor}'s"
    if reason := _explain_driver(vendor):
        return reason
    if not (extra := choose_extra()):
        return explain_torch() or "opcheck has no extra for the CUDA that this torch is built for"
    builds = [name for name in CUPY_BUILDS if read_version(name)]
    install = format_extra_install(extra)
    if not builds:
        return f"CuPy is not installed. Run: {install}"
    anew = f"Run: {join([sys.executable, '-m', 'pip', 'uninstall', *builds])} && {install}"
    if len(builds) > 1:
        return f"CuPy's builds overwrite each other. {anew}"
    if builds != ["cupy"] and builds != [f"cupy-{extra}x"]:
        return f"{builds[0]} is for another CUDA than the driver or torch is. {anew}"
    return None if has_nvrtc else f"NVRTC cannot be loaded. Run: {install}"


def explain_gpu_error(library: str, error: BaseException) -> str:
    """Put the first error of a library on a GPU into words, with what would help."""
    text = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
    if "out of memory" in text.lower():
        return (
            f"the GPU has no memory left for another process ({text}). End a program that uses "
            f"it, run fewer workers with -n, or choose another card with {gpus.VISIBLE}"
        )
    if "busy or unavailable" in text:
        return (
            f"the GPU takes no further process ({text}). opcheck needs several, so choose a card "
            f"that is not in exclusive mode with {gpus.VISIBLE}"
        )
    tool = "rocm-smi" if gpus.find_gpu() == gpus.AMD else "nvidia-smi"
    return f"{library} cannot use the GPU: {text}. Check {tool} and {gpus.VISIBLE}"


def _explain_driver(vendor: str | None) -> str | None:
    if vendor is None and gpus.is_hidden(gpus.NVIDIA):
        return f"{gpus.VISIBLE}={os.environ[gpus.VISIBLE]!r} hides every GPU. Unset it"
    if vendor is None:
        return "no GPU was found. Check nvidia-smi, and that a container is given the GPU"
    cuda, oldest = gpus.read_cuda_version(), min(_EXTRAS)
    if _parse_major(cuda) >= oldest:
        return None
    cause = f"runs only CUDA {cuda}" if cuda else "library libcuda.so.1 cannot be loaded"
    return f"NVIDIA's driver {cause}. Install the driver {_OLDEST_DRIVER[oldest]} or newer"


def _find_newest_cuda() -> int:
    """Return the newest major version that the driver and all cards can run, or 0 if too old."""
    driver = _parse_major(gpus.read_cuda_version())
    if driver < min(_EXTRAS):
        return 0
    return 12 if min(gpus.read_compute_capabilities() or [_TURING]) < _TURING else driver


def _parse_major(cuda: str | None) -> int:
    return int(cuda.partition(".")[0]) if cuda else 0
