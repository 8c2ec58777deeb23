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
from opcheck.backends.discovery import SHIPPED
from opcheck.cli.listing import BROKEN, MISSING, READY, Rows, backend_rows, print_rows
from opcheck.errors import UsageError
from opcheck.report.summary import CLEAN, WRONG
from opcheck.runner import sanitizer

_CUPY_BUILDS = ("cupy-cuda12x", "cupy-cuda13x", "cupy")
_JAX_PARTS = ("jax", "jax-cuda12-plugin", "jax-cuda13-plugin")
_EXTRAS = {"12": "cuda12", "13": "cuda13"}


def examine() -> int:
    """Something is wrong only if no backend can run."""
    cuda, backends = driver.cuda_version(), backend_rows()
    cupy, jax = _versions(_CUPY_BUILDS), _versions(_JAX_PARTS)
    rows: Rows = [("python", "installed", platform.python_version())]
    rows += [_state(name, _version(name)) for name in ("opcheck", "numpy", "torch")]
    for name, parts in (("CuPy", cupy), ("JAX", jax)):
        rows += [_state(name, ", ".join(f"{part} {found}" for part, found in parts.items()))]
    rows += [_state("NVIDIA driver", cuda and f"for CUDA {cuda}"), _nvrtc(), _sanitizer(), _cache()]
    print_rows(rows + [(f"backend {name}", *rest) for name, *rest in backends])
    lacking = {name for name, state, _ in rows + backends if state == MISSING}
    broken = [name for name, state, _ in backends if state == BROKEN and name not in SHIPPED]
    advice = _advice(cuda, list(cupy), lacking) + _jax_advice(cuda, list(jax))
    advice += [f"For all that is wrong with {b}, run: opcheck doctor -b {quote(b)}" for b in broken]
    for text in advice:
        print(f"\n{text}")
    return CLEAN if any(state == READY for _, state, _ in backends) else WRONG


def _advice(cuda: str | None, builds: list[str], lacking: set[str]) -> list[str]:
    advice = []
    if len(builds) > 1:
        advice.append(f"CuPy's builds overwrite each other. Run: pip uninstall {' '.join(builds)}")
    if cuda is None:
        then = "" if builds else " With a driver, `opcheck doctor` says which CuPy fits it."
        needs = "The GPU backends need an NVIDIA GPU and its driver, which nvidia-smi shows."
        return [*advice, needs + then]
    if "torch-cuda" in lacking:
        advice.append(f"For torch-cuda, install a build of PyTorch for CUDA {cuda} or older.")
    if not (extra := _extra_for(cuda)):
        return [*advice, "For cupy, update the driver to one for CUDA 12 or newer."]
    is_too_new = extra == "cuda12" and builds == ["cupy-cuda13x"]
    if is_too_new:
        advice.append(f"{builds[0]} needs a newer driver. Run: pip uninstall {builds[0]}")
    if len(builds) != 1 or is_too_new or {"cupy", "NVRTC"} <= lacking:
        advice.append(f"For cupy, run: pip install {quote(_requirement(extra))}")
    return advice


def _jax_advice(cuda: str | None, parts: list[str]) -> list[str]:
    advice = [] if "jax" in parts else [f"For jax, run: pip install {quote(_requirement('jax'))}"]
    if cuda and (extra := _extra_for(cuda)) and set(parts) <= {"jax"}:
        advice.append(f"For jax on the GPU, run: pip install 'jax[{extra}]'")
    return advice


def _extra_for(cuda: str) -> str | None:
    return _EXTRAS.get(min(cuda.partition(".")[0], max(_EXTRAS), key=int))


def _requirement(extra: str) -> str:
    """From wherever opcheck was installed."""
    with suppress(PackageNotFoundError, ValueError, KeyError):
        origin = json.loads(distribution("opcheck").read_text("direct_url.json") or "")
        if (url := urlsplit(origin["url"])).scheme == "file" and "vcs_info" not in origin:
            return f"{url2pathname(url.path)}[{extra}]"
        return f"opcheck[{extra}] @ {'git+' * ('vcs_info' in origin)}{origin['url']}"
    return f"/path/to/opcheck[{extra}]"


def _versions(packages: tuple[str, ...]) -> dict[str, str]:
    return {name: found for name in packages if (found := _version(name))}


def _version(package: str) -> str | None:
    with suppress(PackageNotFoundError):
        return version(package)
    return None


def _state(name: str, found: str | None) -> tuple[str, ...]:
    return (name, "installed", found) if found else (name, MISSING, "")


def _nvrtc() -> tuple[str, ...]:
    try:
        compiler.compiled(compiler.Source("indexing.cu", "count_up"), "sm_90")
    except (ImportError, RuntimeError) as error:
        return "NVRTC", MISSING, str(error).splitlines()[0]
    return "NVRTC", READY, f"{compiler.nvrtc_version()}, and it compiles a kernel"


def _sanitizer() -> tuple[str, ...]:
    try:
        return "compute-sanitizer", "installed", sanitizer.command(sanitizer.TOOLS[0])[0]
    except UsageError as error:
        return "compute-sanitizer", MISSING, str(error)


def _cache() -> tuple[str, ...]:
    folder = compiler.cache_folder().absolute()
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if existing.is_dir() and os.access(existing, os.W_OK | os.X_OK):
        return "kernel cache", READY, str(folder)
    advice = f"so each process compiles anew. Set {compiler.CACHE_VARIABLE} to another folder"
    return "kernel cache", MISSING, f"{folder} cannot be written, {advice}"
