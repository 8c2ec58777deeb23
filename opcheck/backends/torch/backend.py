"""Runs kernels on PyTorch tensors, with autograd for the backward pass."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property

import torch

from opcheck.backends.base import Backend, Kernel, list_general_kernels
from opcheck.backends.driver import sleep_while_waiting
from opcheck.backends.execution import execute
from opcheck.backends.programs import has_compiler
from opcheck.backends.torch import devices, flags, switches
from opcheck.backends.torch.adapter import TorchAdapter
from opcheck.backends.torch.blocks import TorchBlocks
from opcheck.backends.torch.dynamo import compile_watch, explain_disabled
from opcheck.core.call import Call, Outcome
from opcheck.core.precision import Precision
from opcheck.core.spec import OpSpec
from opcheck.core.toggles import FOR_BLOCKS, Toggle


class TorchBackend(Backend):
    """Give a subclass a `name`, a `device` and its `ops`."""

    device: str = "cpu"
    takes_torch_arrays = True

    def missing(self) -> str | None:
        try:
            device = torch.device(self.device)
        except (RuntimeError, TypeError):
            return f"{self.device!r} is not a PyTorch device. Use one such as 'cpu' or 'cuda:0'"
        return devices.explain_unusable(device) or explain_disabled()

    def setup(self) -> None:
        flags.set_strict()
        if devices.is_nvidia(self._device):
            sleep_while_waiting(self._device.index)

    def environment(self) -> dict[str, str]:
        return {"torch": str(torch.__version__)} | devices.describe(self._device)

    def precision(self, op: OpSpec, dtype: str) -> Precision:
        return flags.read_precision(self._device.type, op.family, dtype)

    def common_toggles(self) -> Sequence[Toggle]:
        """Leave out the blocks' optimisations if a compiler makes its own."""
        toggles = switches.list_toggles(self._device)
        return [t for t in toggles if t.name not in FOR_BLOCKS] if has_compiler(self) else toggles

    def switched(self, name: str, value: str) -> AbstractContextManager[object]:
        return switches.hold_toggle(name, value, self._device.type)

    def toggle_state(self, name: str) -> str | None:
        return switches.read_state(name, self._device)

    def captures(self) -> Sequence[str]:
        return ["1"] if devices.can_capture() and not has_compiler(self) else []

    def card(self) -> str:
        return devices.name_card(self._device)

    def measure_free_memory(self) -> int | None:
        return devices.measure_free_memory(self._device)

    def execute(self, call: Call) -> Outcome:
        return compile_watch.run(lambda: execute(self._adapter, call))

    @cached_property
    def block_runner(self) -> TorchBlocks:
        return TorchBlocks(self, self._list_block_kernels())

    @cached_property
    def _adapter(self) -> TorchAdapter:
        return TorchAdapter(self, self._device, self.block_runner)

    @cached_property
    def _device(self) -> torch.device:
        device = torch.device(self.device)
        if device.type == "cuda" and device.index is None:
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu") if device.type == "cpu" else device

    def _list_block_kernels(self) -> Mapping[str, Kernel]:
        return list_general_kernels(self)
