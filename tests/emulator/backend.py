"""Stand-ins for CuPy and NVRTC. Loading this file changes the process, so only children do."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
import time
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from opcheck.backends import driver
from opcheck.backends.cupy import adapter, compiler, device
from opcheck.backends.cupy.backend import Cupy

HERE = Path(__file__).parent
ENTRY = """
extern "C" void entry(const void* arguments) {{ call({0}, arguments); }}
extern "C" int size() {{ return size_of({0}); }}
"""
# A misaligned vector is fatal on a GPU too.
CHECKS = ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]


def built(text, *options):
    with tempfile.NamedTemporaryFile() as library:
        command = ["g++", "-std=c++20", "-w", "-shared", "-fPIC", "-pipe", *options, "-xc++", "-"]
        done = subprocess.run(
            [*command, "-o", library.name], input=text, text=True, capture_output=True
        )
        if done.returncode:
            raise compiler.CompileError(done.stderr)
        return Path(library.name).read_bytes()


def compiled(source, architecture):
    if source.file == "runtime.cpp":
        text = (HERE / source.file).read_text()
        return compiler.Binary("", built(text, "-O3", "-fno-semantic-interposition"))
    options = [f"-I{HERE}", f"-I{compiler.FOLDER}", "-fno-gnu-unique", *CHECKS]
    options += ["-O1"] if source.file == "product.cu" else []
    text = source.text + ENTRY.format(source.entry)
    return compiler.Binary("", built(text, *options, "-nostdlib", "-fno-exceptions"))


def loaded(data, mode=ctypes.RTLD_LOCAL):
    with tempfile.NamedTemporaryFile(suffix=hashlib.md5(data).hexdigest()) as file:
        file.write(data)
        file.flush()
        return ctypes.CDLL(file.name, mode)


@cache
def runtime():
    ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)
    binary = compiler.load_binary(compiler.Source("runtime.cpp", "runtime"), "")
    return loaded(binary.cubin, ctypes.RTLD_GLOBAL)


class Module:
    """It is its own function too."""

    ptr = None

    def load(self, data):
        self.launch, self.library = runtime().launch, loaded(data)

    def get_function(self, symbol):
        return self

    def __call__(self, grid, block, arguments, shared):
        packed = arguments[0].tobytes()
        assert len(packed) == self.library.size(), "the arguments do not fit the kernel's struct"
        launch = partial(self.launch, self.library.entry, packed, *grid, *block, shared)
        launch() if Stream.captured is None else Stream.captured.append(launch)


class Stream(nullcontext):
    ptr, done, captured = 0, True, None

    def __init__(self, **_):
        super().__init__()

    def record(self, *_):
        self.time = time.perf_counter()

    def begin_capture(self):
        Stream.captured = []

    def end_capture(self):
        launches, Stream.captured = Stream.captured, None
        return SimpleNamespace(launch=lambda: [launch() for launch in launches])

    def synchronize(self):
        assert Stream.captured is None, "a capture cannot wait for the device"

    def wait_event(self, *_):
        pass


def allocated(size):
    memory = np.full(size + 256, 0xFF, np.uint8)
    return memory[-memory.ctypes.data % 256 :][:size]


def nothing(*_, **__):
    return 0


def files_digest():
    text = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.*")))
    return "emulated-" + hashlib.md5(text).hexdigest()[:8]


card = SimpleNamespace(
    id=0,
    compute_capability="90",
    attributes={"MaxSharedMemoryPerBlockOptin": 227 * 1024},
    synchronize=nothing,
)
pool = SimpleNamespace(
    free_all_blocks=nothing, get_limit=nothing, set_limit=nothing, total_bytes=nothing
)
device.cupy = SimpleNamespace(
    __version__="emulated",
    get_default_memory_pool=lambda: pool,
    cuda=SimpleNamespace(
        alloc=lambda size: SimpleNamespace(own=(own := allocated(size)), ptr=own.ctypes.data),
        alloc_pinned_memory=allocated,
        Device=lambda: card,
        Module=Module,
        Stream=Stream,
        Event=Stream,
        get_current_stream=Stream,
        get_elapsed_time=lambda start, end: 1000 * (end.time - start.time),
        driver=SimpleNamespace(funcSetAttribute=nothing),
        runtime=SimpleNamespace(
            getDeviceProperties=lambda _: {"name": b"emulator"},
            memGetInfo=lambda: (5 * 2**30, 0),
        ),
    ),
)
compiler.compile_source, compiler.get_nvrtc_version = compiled, files_digest
driver.hold_up, adapter.LOAD_SIZE = nothing, 8
device.read_card_uuid = lambda: os.urandom(16).hex()


class Emulated(Cupy):
    name = "emulated"
