"""Runs kernels on PyTorch tensors, with autograd for the backward pass."""

import platform
from typing import Any

import torch

from opcheck.backends.base import Backend, trouble_from
from opcheck.backends.binding import invoke
from opcheck.backends.torch import flags
from opcheck.backends.torch.tensors import download, upload
from opcheck.call import Call, Outcome, Trouble
from opcheck.case import substituted
from opcheck.precision import Precision
from opcheck.spec import OpSpec


class TorchBackend(Backend):
    """Give a subclass a `name`, a `device` and its `ops`."""

    device: str = "cpu"

    def missing(self) -> str | None:
        try:
            device = torch.device(self.device)
        except (RuntimeError, TypeError):
            return f"{self.device!r} is not a PyTorch device. Use one such as 'cpu' or 'cuda:0'"
        if device.type == "cuda" and torch.version.cuda is None and torch.version.hip is None:
            return f"torch {torch.__version__} was built without CUDA. Install a CUDA build"
        if device.type == "cuda" and torch.cuda.device_count() <= (device.index or 0):
            return f"PyTorch sees no GPU {device}. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
        try:
            torch.zeros(1, device=device).cpu()
        except Exception as error:
            return f"PyTorch cannot use {device}: {str(error).splitlines()[0]}"
        return None

    def setup(self) -> None:
        flags.set_strict()

    def environment(self) -> dict[str, str]:
        facts = {"torch": str(torch.__version__)}
        if self._device.type == "cuda":
            return facts | {
                "cuda": str(torch.version.cuda),
                "cudnn": str(torch.backends.cudnn.version()),
                "device": torch.cuda.get_device_name(self._device),
            }
        processor = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
        return facts | {
            "device": f"{self._device} ({processor}, {torch.get_num_threads()} threads)"
        }

    def precision(self, op: OpSpec, dtype: str) -> Precision:
        return flags.read(self._device.type, op.family, dtype)

    def execute(self, call: Call) -> Outcome:
        if call.two_devices and self._device.type == "cpu":
            return Outcome(trouble=Trouble("unsupported", "a CPU backend has no second device"))
        outcome = Outcome(self.precision(call.op, call.dtype))
        # The caller of `opcheck.check` may be inside no_grad or inference_mode.
        with torch.inference_mode(False), torch.set_grad_enabled(bool(call.upstream)):
            try:
                outcome.trouble = self._fill(outcome, call)
            except Exception as error:
                outcome.trouble = self._lost_device() or trouble_from(error, bool(outcome.outputs))
        return outcome

    @property
    def _device(self) -> torch.device:
        return torch.device(self.device)

    def _fill(self, outcome: Outcome, call: Call) -> Trouble | None:
        buffers = call.buffers
        uploaded = {name: upload(buffer, self._device) for name, buffer in buffers.items()}
        tensors = {name: view for name, (_, view) in uploaded.items()}
        arguments = substituted(call.arguments, tensors)
        returned = invoke(self.ops[call.op.name], call.op.signature, arguments)
        outputs = _flattened(returned)
        for output in outputs:
            if not isinstance(output, torch.Tensor):
                return Trouble("malformed", f"returned {type(output).__name__}, wanted a tensor")
            if output.device.type != self._device.type:
                return Trouble(
                    "malformed", f"returned a tensor on {output.device}, not {self.device}"
                )
        outcome.state = {n: download(uploaded[n][0]) for n, b in buffers.items() if b.is_state}
        outcome.outputs = [download(output) for output in outputs]

        # With a wrong shape, which parity reports, the upstream gradients would not fit.
        if call.upstream and [tuple(y.shape) for y in outputs] == [g.shape for g in call.upstream]:
            learning = {name: tensors[name] for name, b in buffers.items() if b.needs_gradient}
            seeds = [
                (output, upload(upstream, self._device)[1].to(output.dtype))
                for output, upstream in zip(outputs, call.upstream, strict=True)
                if output.requires_grad
            ]
            found = _gradients(seeds, list(learning.values()))
            outcome.gradients = {
                name: None if gradient is None else download(gradient)
                for name, gradient in zip(learning, found, strict=True)
            }
        return None

    def _lost_device(self) -> Trouble | None:
        """After an illegal access or a device-side assert, every later CUDA call fails."""
        if self._device.type == "cuda":
            try:
                torch.cuda.synchronize(self._device)
            except RuntimeError as error:
                return Trouble("crash", f"the device was lost: {str(error).splitlines()[0]}")
        return None


def _flattened(returned: Any) -> list[Any]:
    if isinstance(returned, tuple | list):
        return [leaf for item in returned for leaf in _flattened(item)]
    return [returned]


def _gradients(
    seeds: list[tuple[torch.Tensor, torch.Tensor]], inputs: list[torch.Tensor]
) -> list[torch.Tensor | None]:
    if not seeds:
        return [None] * len(inputs)
    outputs, upstream = zip(*seeds, strict=True)
    return list(torch.autograd.grad(outputs, inputs, upstream, allow_unused=True))
