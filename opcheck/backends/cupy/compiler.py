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
_OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--generate-line-info")
# From this version on, NVRTC keeps a cache of its own. Older ones refuse the option against it.
_CACHING_NVRTC = [12, 9]


class Source(NamedTuple):
    """file: one in `cuda/`. entry: a kernel with its template arguments. generated: more code."""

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
def nvrtc_version() -> str:
    """Raises ImportError or RuntimeError if NVRTC is not installed."""
    return "{}.{}".format(*_checked(_nvrtc().nvrtcVersion()))


def cache_folder() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "opcheck"


def binary_of(source: Source, architecture: str) -> Binary:
    """One process compiles while the others wait. A folder that cannot be written keeps nothing."""
    key = _digest(repr((source, architecture, _toolchain())).encode()).decode()
    path = cache_folder() / "kernels" / f"{source.name}-{key}"
    if binary := _read(path):
        return binary
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f"{key[:2]}.lock")):
            if not (binary := _read(path)):
                binary = compiled(source, architecture)
                _write(path, binary)
    return binary or compiled(source, architecture)


def compiled(source: Source, architecture: str) -> Binary:
    nvrtc, files, entry = _nvrtc(), _files(), source.entry.encode()
    [program] = _checked(
        nvrtc.nvrtcCreateProgram(
            source.text.encode(), b"generated.cu", len(files), list(files.values()), list(files)
        )
    )
    try:
        _checked(nvrtc.nvrtcAddNameExpression(program, entry))
        options = [option.encode() for option in (*_OPTIONS, f"--gpu-architecture={architecture}")]
        if _checked(nvrtc.nvrtcVersion()) >= _CACHING_NVRTC:
            options.append(b"--no-cache")
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = _fetched(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise CompileError(f"{source.entry} does not compile for {architecture}:\n{log}")
        [symbol] = _checked(nvrtc.nvrtcGetLoweredName(program, entry))
        return Binary(symbol.decode(), _fetched(program, "CUBIN"))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _nvrtc() -> Any:
    return import_module("cuda.bindings.nvrtc")


def _checked(returned: tuple[Any, ...]) -> list[Any]:
    status, *values = returned
    if status:
        raise CompileError(f"NVRTC failed: {status.name}")
    return values


def _fetched(program: object, what: str) -> bytes:
    [size] = _checked(getattr(_nvrtc(), f"nvrtcGet{what}Size")(program))
    data = bytearray(size)
    _checked(getattr(_nvrtc(), f"nvrtcGet{what}")(program, data))
    return bytes(data)


@cache
def _files() -> dict[bytes, bytes]:
    return {path.name.encode(): path.read_bytes() for path in sorted(FOLDER.glob("*.cu*"))}


@cache
def _toolchain() -> bytes:
    return _digest(repr((_files(), _OPTIONS, nvrtc_version())).encode())


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).hexdigest().encode()


def _read(path: Path) -> Binary | None:
    """None too if the file is damaged, or is still being written."""
    with suppress(OSError):
        digest, _, content = path.read_bytes().partition(b"\n")
        if digest == _digest(content):
            symbol, _, cubin = content.partition(b"\n")
            return Binary(symbol.decode(), cubin)
    return None


def _write(path: Path, binary: Binary) -> None:
    content = binary.symbol.encode() + b"\n" + binary.cubin
    path.write_bytes(_digest(content) + b"\n" + content)
