"""The shipped toggles on PyTorch: which apply, the flags behind them, and their state read back."""

import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from opcheck.backends.torch import devices, flags
from opcheck.backends.torch.variants import override_attribute
from opcheck.blocks.passes import parse_block_toggle
from opcheck.core import toggles
from opcheck.core.errors import require
from opcheck.core.toggles import Toggle
from opcheck.core.torch.tf32 import hold_tf32

_backends: Any = torch.backends
_FLAGS = {
    toggles.TRUE_FP16.name: (_backends.cuda.matmul, "allow_fp16_accumulation"),
    toggles.AUTOTUNE.name: (_backends.cudnn, "benchmark"),
    toggles.CUDNN.name: (_backends.cudnn, "enabled"),
}
_NVIDIA_ONLY = (toggles.TF32_OVERRIDE, toggles.LAUNCH_BLOCKING)
_SLEEP_CYCLES = 2**20


def list_toggles(device: torch.device) -> tuple[Toggle, ...]:
    """List the toggles for a device. Instruction sets are only lowered, as raising one crashes."""
    for_blocks = (toggles.LAYOUT, toggles.AMP)
    if device.type == "cuda":
        for_ops = [t for t in toggles.FOR_GPUS if not (devices.is_rocm() and t in _NVIDIA_ONLY)]
        return (*for_ops, *for_blocks, *[toggles.CUDA_GRAPHS] * devices.can_capture())
    if device.type == "xpu":
        return (toggles.TF32, toggles.DETERMINISTIC, *for_blocks)
    if device.type != "cpu":
        return (toggles.DETERMINISTIC, *for_blocks)
    lower = {
        "AVX512": (toggles.CPU_CAPABILITY, replace(toggles.ONEDNN_ISA, values=["AVX2"])),
        "AVX2": (
            replace(toggles.CPU_CAPABILITY, values=["default"]),
            replace(toggles.ONEDNN_ISA, values=["AVX"]),
        ),
    }
    capability = torch.backends.cpu.get_cpu_capability()
    return (toggles.DETERMINISTIC, *lower.get(capability, ()), toggles.THREADS, *for_blocks)


def hold_toggle(name: str, value: str, device_type: str) -> AbstractContextManager[object]:
    holders: dict[str, Callable[[bool], AbstractContextManager[object]]] = {
        toggles.TF32.name: flags.hold_xpu_tf32 if device_type == "xpu" else hold_tf32,
        toggles.DETERMINISTIC.name: _hold_deterministic,
        **{name: partial(override_attribute, *flag) for name, flag in _FLAGS.items()},
    }
    if name not in holders:
        return nullcontext(name in toggles.FOR_BLOCKS and parse_block_toggle(name, value))
    return holders[name](require(f"value of {name}", value, ("0", "1")) == "1")


def read_state(name: str, device: torch.device) -> str | None:
    if name in _FLAGS:
        return _format_flag(getattr(*_FLAGS[name]))
    readers: dict[str, Callable[[], object]] = {
        toggles.DETERMINISTIC.name: lambda: _format_flag(torch.get_deterministic_debug_mode() == 2),
        toggles.TF32.name: partial(flags.describe_tf32, device.type),
        toggles.CPU_CAPABILITY.name: torch.backends.cpu.get_cpu_capability,
        toggles.ONEDNN_ISA.name: _probe_onednn_isa,
        toggles.THREADS.name: torch.get_num_threads,
    }
    if device.type == "cuda":
        readers |= {
            toggles.TF32_OVERRIDE.name: lambda: _probe_tf32(device),
            toggles.CUBLAS_WORKSPACE.name: lambda: _probe_cublas_workspace(device),
            toggles.LAUNCH_BLOCKING.name: lambda: _probe_launch_mode(device),
        }
    found = readers[name]() if name in readers else None
    return None if found is None else str(found)


def _format_flag(on: bool) -> str:
    return "on" if on else "off"


@contextmanager
def _hold_deterministic(on: bool) -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    # The public function would import the compiler, which takes seconds, and overwrite its flag.
    use: Any = torch._C._set_deterministic_algorithms
    inductor = sys.modules.get("torch._inductor.config")
    with ExitStack() as restore:
        if hasattr(inductor, "deterministic"):
            restore.enter_context(override_attribute(inductor, "deterministic", on))
        restore.callback(use, before, warn_only=only_warned)
        use(on, warn_only=False)
        yield


# The libraries have no getters for the rest, so each is tried out, once in a process.


@cache
def _probe_onednn_isa() -> str | None:
    """Read oneDNN's instruction set from what it prints the first time that it is verbose."""
    if not _backends.mkldnn.is_available():
        return None
    with tempfile.TemporaryFile() as log, ExitStack() as restore:
        restore.callback(os.close, stdout := os.dup(1))
        restore.callback(os.dup2, stdout, 1)
        os.dup2(log.fileno(), 1)
        with _backends.mkldnn.verbose(1):
            torch.ones(2, 2, dtype=torch.float32, device="cpu").to_mkldnn()
        log.seek(0)
        found = re.search(rb",isa:(.*)", log.read())
    return found[1].decode(errors="replace") if found else None


@cache
def _probe_tf32(device: torch.device) -> str:
    x = torch.full((256, 256), 1 + 2.0**-15, dtype=torch.float32, device=device)
    with hold_tf32(on=True):
        return "TF32 on request" if (x @ x)[0, 0].item() == 256 else "no TF32"


@cache
def _probe_cublas_workspace(device: torch.device) -> str:
    """Measure the cuBLAS workspace that PyTorch allocates for a new stream."""
    with torch.cuda.stream(torch.cuda.Stream(device)):
        x = torch.ones(2, 2, device=device)
        before = torch.cuda.memory_allocated(device)
        torch.mm(x, x).cpu()
        return f"{(torch.cuda.memory_allocated(device) - before) // 1024:,} KiB"


@cache
def _probe_launch_mode(device: torch.device) -> str:
    with torch.cuda.device(device):
        for _ in range(8):
            torch.cuda._sleep(_SLEEP_CYCLES)
            if not torch.cuda.current_stream().query():
                return "asynchronous"
    return "blocking"
