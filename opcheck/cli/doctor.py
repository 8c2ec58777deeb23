"""`opcheck doctor`: what is installed, what works, and how to get the rest."""

import json
import os
import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution, version
from shlex import quote
from urllib.parse import urlsplit
from urllib.request import url2pathname

from opcheck.backends import driver
from opcheck.backends.cupy import compiler
from opcheck.cli.listing import Rows, backend_rows, print_rows
from opcheck.errors import UsageError
from opcheck.report.summary import CLEAN, WRONG
from opcheck.runner import sanitizer

_CUPY_BUILDS = ("cupy-cuda12x", "cupy-cuda13x", "cupy")
_EXTRAS = {"12": "cuda12", "13": "cuda13"}


def examine() -> int:
    """Something is wrong only if no backend can run."""
    cuda, backends = driver.cuda_version(), backend_rows()
    builds = {name: found for name in _CUPY_BUILDS if (found := _version(name))}
    rows: Rows = [("python", "installed", platform.python_version())]
    rows += [_state(name, _version(name)) for name in ("opcheck", "numpy", "torch")]
    rows += [_state("CuPy", ", ".join(f"{name} {found}" for name, found in builds.items()))]
    rows += [_state("NVIDIA driver", cuda and f"for CUDA {cuda}"), _nvrtc(), _sanitizer(), _cache()]
    print_rows(rows + [(f"backend {name}", *rest) for name, *rest in backends])
    lacking = {name for name, state, _ in backends if state != "ready"}
    for advice in _advice(cuda, list(builds), lacking):
        print(f"\n{advice}")
    return WRONG if len(lacking) == len(backends) else CLEAN


def _advice(cuda: str | None, builds: list[str], lacking: set[str]) -> list[str]:
    advice = []
    if cuda is None:
        advice.append("The GPU backends need an NVIDIA GPU and its driver, which nvidia-smi shows.")
    elif "torch-cuda" in lacking:
        advice.append(f"For torch-cuda, install a build of PyTorch for CUDA {cuda} or older.")
    major = min((cuda or "13").partition(".")[0], max(_EXTRAS), key=int)
    if len(builds) > 1:
        advice.append(f"CuPy's builds overwrite each other. Run: pip uninstall {' '.join(builds)}")
    if major not in _EXTRAS:
        advice.append("For cupy, update the driver to one for CUDA 12 or newer.")
    elif "cupy" in lacking or len(builds) > 1:
        advice.append(f"For cupy, run: pip install {quote(_requirement(_EXTRAS[major]))}")
    return advice


def _requirement(extra: str) -> str:
    """From wherever opcheck was installed."""
    with suppress(PackageNotFoundError, ValueError, KeyError):
        origin = json.loads(distribution("opcheck").read_text("direct_url.json") or "")
        if (url := urlsplit(origin["url"])).scheme == "file" and "vcs_info" not in origin:
            return f"{url2pathname(url.path)}[{extra}]"
        return f"opcheck[{extra}] @ {'git+' * ('vcs_info' in origin)}{origin['url']}"
    return f"/path/to/opcheck[{extra}]"


def _version(package: str) -> str | None:
    with suppress(PackageNotFoundError):
        return version(package)
    return None


def _state(name: str, found: str | None) -> tuple[str, ...]:
    return (name, "installed", found) if found else (name, "missing", "")


def _nvrtc() -> tuple[str, ...]:
    try:
        compiler.compiled(compiler.Source("indexing.cu", "count_up"), "sm_90")
    except (ImportError, RuntimeError) as error:
        return "NVRTC", "missing", str(error).splitlines()[0]
    return "NVRTC", "ready", f"{compiler.nvrtc_version()}, and it compiles a kernel"


def _sanitizer() -> tuple[str, ...]:
    try:
        return "compute-sanitizer", "installed", sanitizer.command(sanitizer.TOOLS[0])[0]
    except UsageError as error:
        return "compute-sanitizer", "missing", str(error)


def _cache() -> tuple[str, ...]:
    folder = compiler.cache_folder().absolute()
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if existing.is_dir() and os.access(existing, os.W_OK | os.X_OK):
        return "kernel cache", "ready", str(folder)
    advice = f"so each process compiles anew. Set {compiler.CACHE_VARIABLE} to another folder"
    return "kernel cache", "missing", f"{folder} cannot be written, {advice}"
