"""The adapter for PyTorch."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property

import torch
from torch import Tensor

from opcheck.backends.adapter import Adapter, Upload
from opcheck.backends.arena import Arena
from opcheck.backends.base import Backend, Kernel
from opcheck.backends.blocks import BlockRunner
from opcheck.backends.programs import has_compiler
from opcheck.backends.repeats import CHUNK, RepeatLayout
from opcheck.backends.torch import devices, poison, streams, tensors
from opcheck.backends.torch.kernels.shapes import MOVES
from opcheck.backends.torch.staging import staging
from opcheck.backends.torch.tape import TorchTape
from opcheck.backends.torch.variants import Variant, override_attribute
from opcheck.core.arrays import Array, Device, Shape, get_device
from opcheck.core.call import Buffer, Call, Returned
from opcheck.core.case import ACCUMULATE, JVP, SECOND, WRITE
from opcheck.core.tiling import Tiling


class TorchAdapter(Adapter):
    tape_type = TorchTape
    device: torch.device
    stand_ins = MOVES
    is_tensor, detach = staticmethod(torch.is_tensor), staticmethod(torch.detach)
    overwrite = staticmethod(tensors.overwrite)

    def __init__(self, backend: Backend, device: torch.device, block_runner: BlockRunner) -> None:
        super().__init__(backend)
        self.device, self.block_runner = device, block_runner
        self._is_on_cuda = device.type == "cuda"
        self._has_used_other_gpus = False
        # Of a large call that is being made: where its results go, and the size of its buffers.
        self._download_target: Device | None = None
        self._large_bytes = 0

    def find_obstacle(self, call: Call) -> str | None:
        if call.two_devices and self.device.type == "cpu":
            return "a CPU backend has no second device"
        if call.is_multi_device and not (self._is_on_cuda and torch.cuda.device_count() > 1):
            return "the shards need a second GPU"
        if not devices.has_float64(self.device) and _uses_float64(call):
            return f"{self.device} has no float64"
        if call.mode == JVP and has_compiler(self.backend):
            return "compiled programs have no forward mode"
        return None

    @contextmanager
    def scope(self, call: Call) -> Iterator[None]:
        self._download_target = call.device
        large = call.all_buffers.values() if self._download_target else ()
        self._large_bytes = sum(buffer.base.nbytes for buffer in large)
        # The caller of `opcheck.check` may be inside no_grad or inference_mode. Handing the
        # backward pass to autograd's own thread is slow, so the many plain calls go without.
        # So do those that keep the graph: that thread would not see the setting which keeps a
        # compiled backward pass from donating its buffers.
        uses_threads = not (call.is_plain or call.mode in (WRITE, ACCUMULATE, SECOND))
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(bool(call.upstream) or call.mode == JVP),
            torch.autograd.set_multithreading_enabled(uses_threads),
            self._fork_generators() if call.is_seeded else nullcontext(),
        ):
            yield

    def select_kernel(self, kernel: Kernel, call: Call) -> AbstractContextManager[object]:
        if not isinstance(kernel, Variant):
            return nullcontext()
        if kernel.no_large and call.tiling and call.tiling.is_large:
            raise NotImplementedError(kernel.no_large)
        return kernel.settings()

    def seed(self, number: int) -> None:
        torch.default_generator.manual_seed(number)
        if self.device.type != "cpu":
            with torch.accelerator.device_index(self.device.index):
                torch.get_device_module(self.device).manual_seed(number)

    def synchronize(self, after_exception: bool) -> None:
        if not self._is_on_cuda:
            if self.device.type != "cpu":
                devices.synchronize(self.device)
            return
        used = range(torch.cuda.device_count()) if self._has_used_other_gpus else [self.device]
        self._has_used_other_gpus = False
        try:
            streams.wait_for(torch.cuda.current_stream(self.device))
            for device in used:
                torch.cuda.synchronize(device)
        finally:
            staging.release()

    def upload(self, buffer: Buffer, slot: Tensor | None = None) -> Upload:
        self._has_used_other_gpus |= bool(buffer.shard)
        return tensors.upload(buffer, self.device, slot)

    def upload_view(self, owner: Upload, buffer: Buffer) -> Upload:
        view = owner.memory.as_strided(buffer.shape, buffer.strides, buffer.offset)
        return Upload(buffer, owner.memory, view.detach().requires_grad_(buffer.requires_grad))

    def reserve(self, buffer: Buffer, size: int) -> Tensor:
        device = tensors.choose_device(buffer, self.device)
        return torch.empty(size, dtype=torch.uint8, device=device)

    def download(self, tensor: Tensor) -> Returned:
        return tensors.download(tensor, self._download_target)

    def download_memory(self, upload: Upload) -> Array:
        is_sparse_state = upload.buffer.entries and upload.buffer.is_state
        memory = upload.tensor.to_dense().flatten() if is_sparse_state else upload.memory
        return tensors.download_dense(memory, get_device(upload.buffer.base))

    @contextmanager
    def poison_allocations(self, arena: Arena, resizable: bool) -> Iterator[None]:
        with (
            poison.poison_allocator(arena.poison, self.device, self._large_bytes),
            nullcontext() if resizable else poison.guard_allocations(arena, self.device),
        ):
            yield

    def count_unequal(self, bands: Sequence[Tensor], poison: int) -> Array:
        return tensors.download_dense((torch.stack(list(bands)) != poison).sum(1))

    @cached_property
    def streams(self) -> streams.TorchStreams:
        return streams.TorchStreams(self.device)

    def upload_tiled(self, buffer: Buffer, layout: RepeatLayout) -> Upload:
        small = self.upload(buffer).tensor.detach()
        memory = small.new_zeros(layout.size) if layout.has_gaps else small.new_empty(layout.size)
        memory.as_strided(*layout.places).copy_(small.reshape(layout.single))
        large = memory.as_strided(*layout.large).detach()
        return Upload(buffer, memory, large.requires_grad_(buffer.requires_grad))

    def download_extremes(self, large: Tensor, split: Shape, axes: Shape) -> Sequence[Array]:
        chunks = large.detach().reshape(split).chunk(large.numel() // CHUNK + 1, axes[0])
        ordered = (_swap_with_ranks(chunk, large.dtype) for chunk in chunks)
        lows, highs = zip(*((chunk.amin(axes), chunk.amax(axes)) for chunk in ordered), strict=True)
        ends = torch.stack(lows).amin(0), torch.stack(highs).amax(0)
        return [
            tensors.download_dense(_swap_with_ranks(end, large.dtype).view(large.dtype))
            for end in ends
        ]

    def measure_free_memory(self) -> int | None:
        if not self._is_on_cuda:
            return None
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    @contextmanager
    def limit_memory(self, limit: int, tiling: Tiling) -> Iterator[None]:
        with ExitStack() as stack:
            if self._is_on_cuda:
                index, total = self.device.index, torch.cuda.mem_get_info(self.device)[1]
                before = torch.cuda.get_per_process_memory_fraction(index)
                allowed = (limit + torch.cuda.memory_reserved(index)) / total
                stack.callback(self._free_cached_memory)
                stack.callback(torch.cuda.set_per_process_memory_fraction, before, index)
                torch.cuda.set_per_process_memory_fraction(min(before, allowed), index)
                stack.enter_context(
                    override_attribute(torch.backends.cudnn, "benchmark", tiling.autotune)
                )
            yield

    def measure_seconds(self, work: Callable[[], object]) -> float:
        return devices.measure_seconds(self.device, work)

    def _free_cached_memory(self) -> None:
        torch.cuda.synchronize(self.device)  # raises if the device is lost, before any freeing
        gc.collect()
        torch.cuda.empty_cache()

    def _fork_generators(self) -> AbstractContextManager[object]:
        if self.device.type == "cpu":
            return torch.random.fork_rng(devices=[])
        return torch.random.fork_rng(devices=[self.device], device_type=self.device.type)


def _uses_float64(call: Call) -> bool:
    buffers = call.all_buffers.values()
    return call.dtype == "float64" or any(buffer.base.dtype == "float64" for buffer in buffers)


def _swap_with_ranks(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn float8 codes, which PyTorch cannot reduce, into integers in the same order, or back."""
    if not (dtype.is_floating_point and dtype.itemsize == 1):
        return x
    if dtype is torch.float8_e8m0fnu:
        return x.view(torch.uint8)
    bits = x.view(torch.int8)
    return bits ^ (bits >> 7 & 127)
