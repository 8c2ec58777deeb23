"""`opcheck doctor`: what is installed, what works, and how to get the rest."""

import os
import platform
from contextlib import ExitStack, closing
from shlex import quote
from typing import NamedTuple

from opcheck.backends.cupy import compiler
from opcheck.backends.discovery import SHIPPED, describe_hidden, list_installed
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
from opcheck.runner import sanitizer
from opcheck.runner.process import BackendProcess

READY, MISSING, BROKEN = "ready", "missing", "broken"
_JAX_PACKAGES = ("jax", "jax-cuda12-plugin", "jax-cuda13-plugin")
_GPU_BACKENDS = ("torch-cuda", "cupy")

# A component's name, its state, and its version or what is wrong with it.
Row = tuple[str, str, str]


class Diagnosis(NamedTuple):
    """The machine's state. It is healthy if a backend can run, and can use any GPU present."""

    rows: list[Row]
    advice: list[str]
    is_healthy: bool


def examine_machine() -> Diagnosis:
    vendor, cuda, backends = gpus.find_gpu(), gpus.read_cuda_version(), probe_backends()
    cupy, jax = _read_versions(CUPY_BUILDS), _read_versions(_JAX_PACKAGES)
    versions = {
        "python": platform.python_version(),
        **{name: read_version(name) for name in ("opcheck", "numpy", "scipy")},
        "torch": _describe_torch(),
        "CuPy": ", ".join(map(" ".join, cupy.items())),
        "JAX": ", ".join(map(" ".join, jax.items())),
    }
    rows = [
        *(_make_row(name, version) for name, version in versions.items()),
        _make_row("GPU", vendor, "present"),
        _make_row("NVIDIA driver", cuda and f"for CUDA {cuda}"),
        _probe_nvrtc(),
        _probe_sanitizer(),
        _probe_kernel_cache(),
        *((f"backend {name}", state, text) for name, state, text in backends),
    ]
    ready = {name for name, state, _ in backends if state == READY}
    broken = [name for name, state, _ in backends if state == BROKEN and name not in SHIPPED]
    advice = _advise_on_jax(list(jax))
    advice += [f"For all that is wrong with {b}, run: opcheck doctor -b {quote(b)}" for b in broken]
    if is_gpu_idle := vendor and not ready.intersection(_GPU_BACKENDS):
        advice.append(f"Neither {' nor '.join(_GPU_BACKENDS)} can use the GPU. Their rows say why.")
    return Diagnosis(rows, advice, bool(ready) and not is_gpu_idle)


def probe_backends() -> list[Row]:
    """Load each installed backend in a process of its own, so that none can harm another."""
    names = list_installed()
    with ExitStack() as cleanup:
        processes = [cleanup.enter_context(closing(BackendProcess(name))) for name in names]
        rows = list(map(_probe_backend, processes))
    return rows + [(name, BROKEN, text) for name in names if (text := describe_hidden(name))]


def _probe_backend(process: BackendProcess) -> Row:
    source = process.source
    if refusal := process.refusal:
        return source, MISSING if refusal.is_missing else BROKEN, refusal.reason.splitlines()[0]
    description = process.description
    alias = "" if description.name == source else f"named {description.name} in results"
    return source, READY, ", ".join(filter(None, [alias, description.facts]))


def _advise_on_jax(packages: list[str]) -> list[str]:
    advice = [] if "jax" in packages else [f"For jax, run: {format_extra_install('jax')}"]
    if (extra := choose_extra()) and set(packages) <= {"jax"}:
        advice.append(f"For jax on the GPU, run: {format_install(f'jax[{extra}]')}")
    return advice


def _describe_torch() -> str | None:
    if (torch := read_torch()) is None:
        return None
    build = f"ROCm {torch.hip}" if torch.hip else torch.cuda and f"CUDA {torch.cuda}"
    return f"{torch.version}, built for {build}" if build else torch.version


def _read_versions(packages: tuple[str, ...]) -> dict[str, str]:
    return {name: found for name in packages if (found := read_version(name))}


def _make_row(name: str, found: str | None, state: str = "installed") -> Row:
    return (name, state, found) if found else (name, MISSING, "")


def _probe_nvrtc() -> Row:
    try:
        compiler.compile_source(compiler.Source("indexing.cu", "count_up"), "sm_90")
    except (ImportError, RuntimeError) as error:
        return "NVRTC", MISSING, str(error).splitlines()[0]
    return "NVRTC", READY, f"{compiler.get_nvrtc_version()}, and it compiles a kernel"


def _probe_sanitizer() -> Row:
    try:
        return "compute-sanitizer", "installed", sanitizer.make_command(sanitizer.TOOLS[0])[0]
    except UsageError as error:
        return "compute-sanitizer", MISSING, str(error)


def _probe_kernel_cache() -> Row:
    folder = compiler.get_cache_folder().absolute()
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if existing.is_dir() and os.access(existing, os.W_OK | os.X_OK):
        return "kernel cache", READY, str(folder)
    advice = f"so each process compiles anew. Set {compiler.CACHE_VARIABLE} to another folder"
    return "kernel cache", MISSING, f"{folder} cannot be written, {advice}"
