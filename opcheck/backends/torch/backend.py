"""Runs kernels on PyTorch tensors, with autograd for the backward pass."""

import gc
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch

from opcheck.backends.base import Backend, Kernel, classify_exception
from opcheck.backends.binding import Function, bind_kernel
from opcheck.backends.driver import sleep_while_waiting
from opcheck.backends.programs import Programs, has_compiler
from opcheck.backends.steps import combine_extremes, play
from opcheck.backends.torch import devices, flags, switches
from opcheck.backends.torch.blocks import TorchBlocks
from opcheck.backends.torch.dynamo import compile_watch
from opcheck.backends.torch.invocation import run_tiled
from opcheck.backends.torch.kernels.shapes import MOVES
from opcheck.backends.torch.rig import TorchRig
from opcheck.backends.torch.staging import staging
from opcheck.backends.torch.streams import wait_for
from opcheck.backends.torch.tiles import room_for
from opcheck.backends.torch.variants import Variant
from opcheck.core.call import Call, ExecutionError, Outcome
from opcheck.core.precision import Precision
from opcheck.core.spec import OpSpec
from opcheck.core.tiling import Tiling
from opcheck.core.toggles import FOR_BLOCKS, Toggle


class TorchBackend(Backend):
    """Give a subclass a `name`, a `device` and its `ops`."""

    device: str = "cpu"

    def missing(self) -> str | None:
        try:
            device = torch.device(self.device)
        except (RuntimeError, TypeError):
            return f"{self.device!r} is not a PyTorch device. Use one such as 'cpu' or 'cuda:0'"
        return devices.explain_unusable(device)

    def setup(self) -> None:
        flags.set_strict()
        if devices.is_nvidia(self._device):
            sleep_while_waiting(self._device.index)

    def environment(self) -> dict[str, str]:
        return {"torch": str(torch.__version__)} | devices.describe(self._device)

    def precision(self, op: OpSpec, dtype: str) -> Precision:
        return flags.read(self._device.type, op.family, dtype)

    def common_toggles(self) -> Sequence[Toggle]:
        """A compiler optimises blocks in its own way."""
        toggles = switches.toggles_for(self._device)
        return [t for t in toggles if t.name not in FOR_BLOCKS] if has_compiler(self) else toggles

    def switched(self, name: str, value: str) -> AbstractContextManager[object]:
        return switches.held(name, value, self._device.type)

    def toggle_state(self, name: str) -> str | None:
        return switches.state(name, self._device)

    def captures(self) -> Sequence[str]:
        return ["1"] if devices.can_capture() and not has_compiler(self) else []

    def card(self) -> str:
        return devices.name_card(self._device)

    def measure_free_memory(self) -> int | None:
        """Return the bytes that are free on its card, from which the number of workers follows."""
        return devices.measure_free_memory(self._device)

    def execute(self, call: Call) -> Outcome:
        outcome = compile_watch.run(lambda: self._launched(call))
        lost = self._settled(spread=call.is_spread)
        if self._device.type == "cuda" and call.tiling and call.tiling.is_large and not lost:
            gc.collect()  # an exception's frames hold the tensors
            torch.cuda.empty_cache()
        return Outcome(error=lost) if lost else outcome

    def _launched(self, call: Call) -> Outcome:
        """On a GPU, its arrays are filled by `_settled`."""
        device = self._device
        if call.two_devices and device.type == "cpu":
            return Outcome(
                error=ExecutionError("unsupported", "a CPU backend has no second device")
            )
        if call.is_spread and (device.type != "cuda" or torch.cuda.device_count() < 2):
            return Outcome(error=ExecutionError("unsupported", "the shards need a second GPU"))
        if not devices.has_float64(device) and _uses_float64(call):
            return Outcome(error=ExecutionError("unsupported", f"{device} has no float64"))
        precision = (
            self.block_runner.precision(call) if call.graph else self.precision(call.op, call.dtype)
        )
        # The caller of `opcheck.check` may be inside no_grad or inference_mode. Handing the
        # backward pass to autograd's own thread is slow, so the many plain calls go without.
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(bool(call.upstream)),
            torch.autograd.set_multithreading_enabled(not call.is_plain),
            _own_generator(device) if call.is_seeded else nullcontext(),
        ):
            outcome = self._block_runs(call, precision) if call.graph else self._runs(call, device)
        outcome.set_precision(precision)
        return outcome

    @cached_property
    def _device(self) -> torch.device:
        device = torch.device(self.device)
        if device.type == "cuda" and device.index is None:
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu") if device.type == "cpu" else device

    @cached_property
    def block_runner(self) -> TorchBlocks:
        return TorchBlocks(self, self._node_kernels())

    @cached_property
    def _programs(self) -> Programs | None:
        return Programs(self, torch.is_tensor) if has_compiler(self) else None

    def _node_kernels(self) -> Mapping[str, Kernel]:
        """Of an op's kernels the last, which is the most general."""
        return {op: [*self.kernels(op).values()][-1] for op in self.ops}

    def _block_runs(self, call: Call, precision: Precision) -> Outcome:
        try:
            function = self.block_runner.function_for(call, precision)
            if self._programs:
                function = self._programs.of_block(call.op.name, self._node_kernels(), torch.detach)
            outcome = play(TorchRig(function, self._device), call)
        except Exception as error:
            return Outcome(error=classify_exception(error, in_backward=False))
        outcome.counts = dict(+self.block_runner.counts)
        return outcome

    def _runs(self, call: Call, device: torch.device) -> Outcome:
        kernels = self.kernels(call.op.name)
        kernel = kernels[call.kernel] if call.kernel else next(iter(kernels.values()))
        variant = kernel if isinstance(kernel, Variant) else Variant(kernel)
        invoker = self._programs.invoke if self._programs else None
        function = bind_kernel(self, call, kernel, MOVES, invoker)
        try:
            with variant.settings():
                if call.tiling:
                    return _tiled(function, variant, call, call.tiling, device)
                return play(TorchRig(function, device), call)
        except Exception as error:
            return Outcome(error=classify_exception(error, in_backward=False))

    def _settled(self, spread: bool) -> ExecutionError | None:
        """Waits for the results. After an illegal access or an assert, every CUDA call fails."""
        try:
            if self._device.type == "cuda":
                wait_for(torch.cuda.current_stream(self._device))
                for device in range(torch.cuda.device_count()) if spread else [self._device]:
                    torch.cuda.synchronize(device)
            elif self._device.type != "cpu":
                devices.synchronize(self._device)
        except RuntimeError as error:
            return ExecutionError("crash", f"the device was lost: {str(error).splitlines()[0]}")
        finally:
            if self._device.type == "cuda":
                staging.release()
        return None


def _uses_float64(call: Call) -> bool:
    buffers = call.all_buffers.values()
    return call.dtype == "float64" or any(buffer.base.dtype == "float64" for buffer in buffers)


def _tiled(
    function: Function, variant: Variant, call: Call, tiling: Tiling, device: torch.device
) -> Outcome:
    if tiling.is_large and variant.no_large:
        raise NotImplementedError(variant.no_large)
    with room_for(call, tiling, device) if tiling.is_large else nullcontext():
        return combine_extremes(tiling.counts, lambda n: run_tiled(function, call, n, device))


def _own_generator(device: torch.device) -> AbstractContextManager[Any]:
    """Leaves the caller's random state as it was."""
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)
