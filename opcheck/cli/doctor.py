"""`opcheck doctor`: what is installed, what works, and how to get the rest."""

import os
import platform
from shlex import quote

from opcheck.backends.cupy import compiler
from opcheck.backends.discovery import SHIPPED
from opcheck.cli.listing import BROKEN, MISSING, READY, Rows, list_backends, print_rows
from opcheck.core import gpus
from opcheck.core.errors import UsageError
from opcheck.core.installation import (
    CUPY_BUILDS,
    choose_extra,
    format_extra_install,
    format_install,
    read_torch,
    read_version,
)
from opcheck.report.summary import CLEAN, WRONG
from opcheck.runner import sanitizer

_JAX_PARTS = ("jax", "jax-cuda12-plugin", "jax-cuda13-plugin")
_FOR_GPUS = ("torch-cuda", "cupy")


def examine() -> int:
    """Something is wrong if no backend can run, or if a GPU is present that none can use."""
    vendor, cuda, backends = gpus.find_gpu(), gpus.cuda_version(), list_backends()
    cupy, jax = _versions(CUPY_BUILDS), _versions(_JAX_PARTS)
    rows: Rows = [("python", "installed", platform.python_version())]
    rows += [_state(name, read_version(name)) for name in ("opcheck", "numpy", "scipy")]
    rows += [_state("torch", _describe_torch())]
    for name, parts in (("CuPy", cupy), ("JAX", jax)):
        rows += [_state(name, ", ".join(f"{part} {found}" for part, found in parts.items()))]
    rows += [("GPU", "present", vendor) if vendor else ("GPU", MISSING, "")]
    rows += [_state("NVIDIA driver", cuda and f"for CUDA {cuda}"), _nvrtc(), _sanitizer(), _cache()]
    print_rows(rows + [(f"backend {name}", *rest) for name, *rest in backends])
    ready = {name for name, state, _ in backends if state == READY}
    broken = [name for name, state, _ in backends if state == BROKEN and name not in SHIPPED]
    advice = _jax_advice(list(jax))
    advice += [f"For all that is wrong with {b}, run: opcheck doctor -b {quote(b)}" for b in broken]
    if is_gpu_idle := vendor and not ready.intersection(_FOR_GPUS):
        advice.append(f"Neither {' nor '.join(_FOR_GPUS)} can use the GPU. Their rows say why.")
    for text in advice:
        print(f"\n{text}")
    return CLEAN if ready and not is_gpu_idle else WRONG


def _jax_advice(parts: list[str]) -> list[str]:
    advice = [] if "jax" in parts else [f"For jax, run: {format_extra_install('jax')}"]
    if (extra := choose_extra()) and set(parts) <= {"jax"}:
        advice.append(f"For jax on the GPU, run: {format_install(f'jax[{extra}]')}")
    return advice


def _describe_torch() -> str | None:
    if (torch := read_torch()) is None:
        return None
    build = f"ROCm {torch.hip}" if torch.hip else torch.cuda and f"CUDA {torch.cuda}"
    return f"{torch.version}, built for {build}" if build else torch.version


def _versions(packages: tuple[str, ...]) -> dict[str, str]:
    return {name: found for name in packages if (found := read_version(name))}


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
