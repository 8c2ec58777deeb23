"""What is asked of CuPy: memory, streams, and loading and launching kernels."""

import os
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import NoneType
from typing import Any, TypeVar

import numpy as np

from opcheck.backends import driver
from opcheck.backends.base import POOL_VARIABLE
from opcheck.backends.cupy import compiler
from opcheck.backends.cupy.compiler import Source
from opcheck.backends.timing import measure_median_seconds
from opcheck.core.installation import explain_cupy, explain_gpu_error
from opcheck.core.tiling import Tiling

cupy: Any = None
try:
    cupy = import_module("cupy")
except ImportError as error:
    _IMPORT_ERROR = str(error).strip().splitlines()[0]

T = TypeVar("T")

THREADS = 256
_MOST_BLOCKS = 2**31 - 1
_MAX_DYNAMIC_SHARED_BYTES = 8
_USUAL_SHARED_BYTES = 48 * 1024
_pack_int, _pack_float = struct.Struct("q").pack, struct.Struct("d").pack

# Takes a size in bytes. Returns an address, and the object that keeps it valid.
Allocator = Callable[[int], tuple[int, object]]


def allocate_from_pool(size: int) -> tuple[int, object]:
    memory = cupy.cuda.alloc(size)
    return memory.ptr, memory


_allocators: list[Allocator] = [allocate_from_pool]
launches, is_capturing = 0, False


def allocate(size: int) -> tuple[int, object]:
    return _allocators[-1](size) if size else (0, None)


@contextmanager
def use_allocator(allocator: Allocator) -> Iterator[None]:
    _allocators.append(allocator)
    try:
        yield
    finally:
        _allocators.pop()


@cache
def get_architecture() -> str:
    return f"sm_{cupy.cuda.Device().compute_capability}"


@cache
def get_max_shared_bytes() -> int:
    return cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"]


def get_properties() -> dict[str, Any]:
    return cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)


def read_card_uuid() -> str:
    """Return the current card's UUID. CuPy's own ends at its first zero byte."""
    return driver.read_uuid(cupy.cuda.Device().id)


def set_up() -> None:
    driver.sleep_while_waiting(cupy.cuda.Device().id)
    if os.environ.get(POOL_VARIABLE) == "0":
        cupy.cuda.set_allocator(None)


def explain_absence() -> str:
    """Say why CuPy could not be imported, and what would help."""
    return explain_cupy() or f"CuPy cannot be imported ({_IMPORT_ERROR}). Install it anew"


def explain_unusable(error: Exception) -> str:
    return explain_cupy() or explain_gpu_error("CuPy", error)


def measure_free_memory() -> int:
    cupy.get_default_memory_pool().free_all_blocks()
    return cupy.cuda.runtime.memGetInfo()[0]


@contextmanager
def limit_memory(limit: int, tiling: Tiling) -> Iterator[None]:
    """Let CuPy's pool take at most `limit` more bytes, and give them back afterwards."""
    pool = cupy.get_default_memory_pool()
    before = pool.get_limit()
    pool.set_limit(size=limit + pool.total_bytes())
    try:
        yield
    finally:
        pool.set_limit(size=before)
        pool.free_all_blocks()


def measure_seconds(work: Callable[[], object]) -> float:
    def seconds_between(start: Any, end: Any) -> float:
        end.synchronize()
        return cupy.cuda.get_elapsed_time(start, end) / 1000

    return measure_median_seconds(work, record_event, seconds_between)


def get_stream() -> Any:
    return cupy.cuda.get_current_stream()


def record_event() -> Any:
    """Return an event at the present end of the current stream."""
    marker = cupy.cuda.Event()
    marker.record()
    return marker


def wait() -> None:
    """Wait for the current stream. Unlike `synchronize`, this leaves the core to other workers."""
    done = cupy.cuda.Event(block=True, disable_timing=True)
    done.record()
    done.synchronize()


def finish() -> None:
    """Wait for all streams. After an illegal access or a bad index, this raises RuntimeError."""
    wait()
    cupy.cuda.Device().synchronize()


@contextmanager
def pause_launch_count() -> Iterator[None]:
    global launches
    before = launches
    try:
        yield
    finally:
        launches = before


def capture_graph(work: Callable[[], T], keep: list[object]) -> tuple[Any, T]:
    """Record the launches of `work` without running them. keep: gets the graph's memory."""
    global is_capturing

    def allocate_and_keep(size: int) -> tuple[int, object]:
        address, memory = allocate_from_pool(size)
        keep.append(memory)
        return address, memory

    own = _get_capture_stream()
    with own, use_allocator(allocate_and_keep):
        own.begin_capture()
        is_capturing = True
        try:
            result = work()
        finally:
            is_capturing = False
            graph = own.end_capture()
    return graph, result


@cache
def _get_capture_stream() -> Any:
    return cupy.cuda.Stream(non_blocking=True)


def launch(
    source: Source,
    blocks: int,
    *arguments: Any,
    parts: int = 1,
    threads: int = THREADS,
    shared: int = 0,
) -> None:
    """Launch a kernel on the current stream.

    parts: the grid's second axis. shared: bytes of shared memory.
    The arguments become the members of the kernel's struct: a tensor its address, None a null
    pointer, and a list its items.
    """
    if blocks > _MOST_BLOCKS:
        raise NotImplementedError(f"{source.name} would need {blocks:,} blocks of threads")
    global launches
    packed = np.void(pack(arguments))
    if blocks:
        launches += 1
        _load_function(source, shared > _USUAL_SHARED_BYTES)(
            (blocks, parts), (threads,), (packed,), shared
        )


def launch_each(source: Source, count: int, *arguments: Any) -> None:
    """Launch a kernel with one thread for each of `count` items."""
    launch(source, -(-count // THREADS), *arguments)


def pack(arguments: Iterable[Any]) -> bytes:
    return b"".join(map(_pack_one, arguments))


def _pack_one(argument: Any) -> bytes:
    if packer := _PACKERS.get(type(argument)):
        return packer(argument)
    if isinstance(argument, tuple):
        return pack(argument)
    if argument.on_host:
        raise ValueError("a tensor is on the host, and the others are on the GPU")
    return _pack_int(argument.address)


_PACKERS: dict[type, Callable[[Any], bytes]] = {
    bytes: bytes,
    int: _pack_int,
    bool: _pack_int,
    float: _pack_float,
    list: pack,
    NoneType: lambda _: _pack_int(0),
}


@cache
def _load_function(source: Source, needs_much_shared: bool) -> Any:
    binary, module = compiler.load_binary(source, get_architecture()), cupy.cuda.Module()
    module.load(binary.cubin)
    function = module.get_function(binary.symbol)
    if needs_much_shared:
        cupy.cuda.driver.funcSetAttribute(
            function.ptr, _MAX_DYNAMIC_SHARED_BYTES, get_max_shared_bytes()
        )
    return function
