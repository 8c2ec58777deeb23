"""What differs between PyTorch's kinds of device: CPU, CUDA, ROCm, XPU, MPS and others."""

import os
import platform
import re
from collections.abc import Callable
from typing import Any

import torch

from opcheck.backends.base import HOST
from opcheck.backends.driver import SANITIZER_VARIABLE
from opcheck.backends.timing import measure_host_seconds, measure_median_seconds
from opcheck.core import gpus
from opcheck.core.errors import UsageError
from opcheck.core.installation import explain_gpu_error, explain_torch
from opcheck.core.toggles import ONEDNN_ISA

# CUDA's errors after which every later call of the process fails too.
_STICKY_ERROR = re.compile(
    "illegal memory access|misaligned address|device-side assert triggered|illegal instruction|"
    "unspecified launch failure|invalid program counter|hardware stack error"
)


def is_rocm() -> bool:
    """True if the device `cuda` is an AMD GPU."""
    return torch.version.hip is not None


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and not is_rocm()


def can_capture() -> bool:
    """False without the caching allocator, since a capture may neither allocate nor free."""
    return os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") == "0"


def explain_unusable(device: torch.device) -> str | None:
    """Say why PyTorch cannot compute on the device and what would help, or return None."""
    if SANITIZER_VARIABLE in os.environ and device.type != "cpu" and not is_nvidia(device):
        return "--sanitize watches only NVIDIA's GPUs. Leave it out"
    if device.type == "cuda" and (count := torch.cuda.device_count()) <= (device.index or 0):
        advice = f"Check that the driver lists it, and {gpus.VISIBLE}"
        return (not count and explain_torch()) or f"PyTorch sees no GPU {device}. {advice}"
    try:
        torch.zeros(1, device=device).cpu()
    except Exception as error:
        if device.type == "cuda":
            return _explain_loss(error) or explain_torch() or explain_gpu_error("PyTorch", error)
        return f"PyTorch cannot use {device}: {str(error).splitlines()[0]}"
    return None


def require_not_lost(device: torch.device) -> None:
    """Raise UsageError if an earlier kernel has left this process unable to use the device."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError as error:
        if reason := _explain_loss(error):
            raise UsageError(f"cannot check on {device}: {reason}") from None
        raise


def _explain_loss(error: Exception) -> str | None:
    found = _STICKY_ERROR.search(str(error))
    return found and (
        f"an earlier kernel in this process has lost the device ({found[0]}), which says nothing "
        "about this one. Mend the first test that failed, or run this one in a new process"
    )


def describe(device: torch.device) -> dict[str, str]:
    """Return the versions of the device's libraries, and its name."""
    if device.type == "cpu":
        processor = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
        # The capability does not show that oneDNN is held to other kernels.
        if limit := os.environ.get(ONEDNN_ISA.name):
            processor += f", oneDNN up to {limit}"
        return {"device": f"{device} ({processor}, {torch.get_num_threads()} threads)"}
    if device.type == "cuda":
        platform_name, library = ("rocm", "miopen") if is_rocm() else ("cuda", "cudnn")
        return {
            platform_name: str(torch.version.hip or torch.version.cuda),
            library: str(torch.backends.cudnn.version()),
            "device": torch.cuda.get_device_name(device),
        }
    if device.type == "xpu":
        return {"xpu": str(torch.version.xpu), "device": torch.xpu.get_device_name(device)}
    if device.type == "mps":
        return {"macos": platform.mac_ver()[0], "device": torch.backends.mps.get_name()}
    return {"device": str(device)}


def name_card(device: torch.device) -> str:
    if device.type == "cuda":
        return str(torch.cuda.get_device_properties(device).uuid)
    return HOST if device.type == "cpu" else f"{device.type}:{device.index or 0}"


def has_float64(device: torch.device) -> bool:
    if device.type == "xpu":
        return torch.xpu.get_device_properties(device).has_fp64
    return device.type != "mps"


def synchronize(device: torch.device) -> None:
    """Wait for all of an accelerator's streams."""
    module: Any = torch.get_device_module(device)
    module.synchronize(*[] if device.type == "mps" else [device])


def measure_free_memory(device: torch.device) -> int | None:
    """Return the bytes that other processes could still take, where PyTorch can tell."""
    module: Any = torch.get_device_module(device)
    return module.mem_get_info(device)[0] if hasattr(module, "mem_get_info") else None


def measure_seconds(device: torch.device, work: Callable[[], object]) -> float:
    if device.type == "cpu":
        return measure_host_seconds(work)

    def record_event() -> torch.Event:
        event = torch.Event(device, enable_timing=True)
        event.record(torch.accelerator.current_stream(device))
        return event

    def seconds_between(start: torch.Event, end: torch.Event) -> float:
        end.synchronize()
        return start.elapsed_time(end) / 1000

    return measure_median_seconds(work, record_event, seconds_between)
