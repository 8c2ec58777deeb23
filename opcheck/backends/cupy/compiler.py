"""Compiles kernels with NVRTC, which needs no GPU, and keeps them on disk for all processes."""

import hashlib
import os
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

FOLDER = Path(__file__).with_name("cuda")
CACHE_VARIABLE = "OPCHECK_CACHE_DIR"
# NVRTC's defaults round division and square roots correctly, and keep subnormal numbers.
_OPTIONS = (
    "--std=c++17",
    "--device-as-default-execution-space",
    "--generate-line-info",
    "--minimal",  # spares each compile the declarations of textures and of the device's runtime
)
# From this version on, NVRTC keeps a cache of its own. Older ones refuse the option against it.
_CACHING_NVRTC = [12, 9]
# Only this target has wgmma. Its binaries run on no other card, and none is asked to.
_WITH_OWN_INSTRUCTIONS = {"sm_90": "sm_90a"}


class Source(NamedTuple):
    """A file in `cuda/`, a kernel in it with its template arguments, and code to append."""

    file: str
    entry: str
    generated: str = ""

    @property
    def text(self) -> str:
        return f'#include "{self.file}"\n{self.generated}\n'

    @property
    def name(self) -> str:
        return self.entry.partition("<")[0]


class Binary(NamedTuple):
    symbol: str
    cubin: bytes


class CompileError(RuntimeError):
    pass


@cache
def get_nvrtc_version() -> str:
    """Return NVRTC's version, or raise ImportError or RuntimeError if it is not installed."""
    return "{}.{}".format(*_check_status(_import_nvrtc().nvrtcVersion()))


def get_cache_folder() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "opcheck"


def load_binary(source: Source, architecture: str) -> Binary:
    """Read a kernel from the disk cache, or compile it while other processes wait.

    If the cache cannot be written, the kernel is compiled each time.
    """
    key = _hash(repr((source, architecture, _hash_toolchain())).encode()).decode()
    path = get_cache_folder() / "kernels" / f"{source.name}-{key}"
    if binary := _read(path):
        return binary
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f"{key[:2]}.lock")):
            if not (binary := _read(path)):
                binary = compile_source(source, architecture)
                _write(path, binary)
    return binary or compile_source(source, architecture)


def compile_source(source: Source, architecture: str) -> Binary:
    nvrtc, files, entry = _import_nvrtc(), _read_sources(), source.entry.encode()
    architecture = _WITH_OWN_INSTRUCTIONS.get(architecture, architecture)
    [program] = _check_status(
        nvrtc.nvrtcCreateProgram(
            source.text.encode(), b"generated.cu", len(files), list(files.values()), list(files)
        )
    )
    try:
        _check_status(nvrtc.nvrtcAddNameExpression(program, entry))
        options = [option.encode() for option in (*_OPTIONS, f"--gpu-architecture={architecture}")]
        if _check_status(nvrtc.nvrtcVersion()) >= _CACHING_NVRTC:
            options.append(b"--no-cache")
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = _fetch_bytes(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise CompileError(f"{source.entry} does not compile for {architecture}:\n{log}")
        [symbol] = _check_status(nvrtc.nvrtcGetLoweredName(program, entry))
        return Binary(symbol.decode(), _fetch_bytes(program, "CUBIN"))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _import_nvrtc() -> Any:
    return import_module("cuda.bindings.nvrtc")


def _check_status(returned: tuple[Any, ...]) -> list[Any]:
    status, *values = returned
    if status:
        raise CompileError(f"NVRTC failed: {status.name}")
    return values


def _fetch_bytes(program: object, what: str) -> bytes:
    [size] = _check_status(getattr(_import_nvrtc(), f"nvrtcGet{what}Size")(program))
    data = bytearray(size)
    _check_status(getattr(_import_nvrtc(), f"nvrtcGet{what}")(program, data))
    return bytes(data)


@cache
def _read_sources() -> dict[bytes, bytes]:
    return {path.name.encode(): path.read_bytes() for path in sorted(FOLDER.glob("*.cu*"))}


@cache
def _hash_toolchain() -> bytes:
    return _hash(repr((_read_sources(), _OPTIONS, get_nvrtc_version())).encode())


def _hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).hexdigest().encode()


def _read(path: Path) -> Binary | None:
    """Return a cached binary, or None if the file is absent, damaged or still being written."""
    with suppress(OSError):
        digest, _, content = path.read_bytes().partition(b"\n")
        if digest == _hash(content):
            symbol, _, cubin = content.partition(b"\n")
            return Binary(symbol.decode(), cubin)
    return None


def _write(path: Path, binary: Binary) -> None:
    content = binary.symbol.encode() + b"\n" + binary.cubin
    path.write_bytes(_hash(content) + b"\n" + content)
