"""Compiles a program with Dynamo and Inductor, and refuses to run it in any other way."""

import re
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from opcheck.backends.base import Kernel
from opcheck.backends.torch.dynamo import NEVER_EAGER

# Every core has a worker already, and a pool of compilers would outlive a process that crashes.
_INDUCTOR = {"compile_threads": 1}
_RAISED = re.compile(r"Observed exception.*?raised exception (\w+)([^\n]*)", re.DOTALL)
_QUOTED = re.compile(r"""(['"])(.*)\1""")
_UNTRACEABLE = "Dynamo cannot trace it"
NOT_COMPILED = (
    "it did not run through Inductor. Unset TORCHDYNAMO_DISABLE, TORCH_COMPILE_DISABLE, "
    "TORCH_COMPILE_OVERRIDE_BACKENDS and TORCH_BISECT_BACKEND, and keep the default stance"
)


class Compiled:
    """A compiled program. One function serves all its calls, so Dynamo's guards are checked too."""

    def __init__(self, program: Kernel, device: str) -> None:
        from torch._dynamo.eval_frame import remove_from_cache

        self._program, self._device, self._inductor = program, device, _CountingInductor()
        # Dynamo keeps what it compiled with the code, so each program has its own.
        code = _entry.__code__.replace()
        weakref.finalize(self, remove_from_cache, code).atexit = False
        self._function = torch.compile(
            FunctionType(code, globals()), backend=self._inductor, fullgraph=True, dynamic=False
        )

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        from torch._dynamo import config, exc
        from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

        before = self._inductor.runs
        try:
            with config.patch(NEVER_EAGER):
                outputs, _ = self._function(self._program, self._device, *tensors)
        except (exc.Unsupported, exc.UserError) as error:
            raise _translate_error(str(error)) from None
        except exc.BackendCompilerFailed as error:
            # The backward pass is traced only there.
            if isinstance(error.inner_exception, GuardOnDataDependentSymNode):
                raise NotImplementedError(f"{_UNTRACEABLE}: a shape depends on the data") from None
            raise
        if self._inductor.runs != before + 1:
            raise RuntimeError(NOT_COMPILED)
        return outputs


class _CountingInductor:
    """A backend for Dynamo that counts the runs of what it has compiled."""

    runs = 0

    def __call__(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        from torch._inductor import metrics

        before = metrics.generated_kernel_count
        compiled = torch._inductor.compile(graph, list(inputs), dict(_INDUCTOR))
        if metrics.generated_kernel_count == before:
            print("Inductor generated no kernel for this forward pass: it is all ATen, or views.")

        def counted(*arguments: Any) -> Any:
            self.runs += 1
            return compiled(*arguments)

        return counted


def _entry(program: Kernel, device: str, *tensors: Tensor) -> tuple[list[Tensor], Tensor]:
    # With the empty tensor there is a graph to count even if the program only returns its input.
    return program(*tensors), torch.empty(0, device=device)


def _translate_error(message: str) -> Exception:
    """Tell a kernel's own error from untraceable code. Dynamo reports both as the latter."""
    if raised := _RAISED.match(message):
        kind, text = raised[1], quoted[2] if (quoted := _QUOTED.search(raised[2])) else raised[2]
        if kind == NotImplementedError.__name__:
            return NotImplementedError(text)
        return RuntimeError(f"the kernel raised {kind}: {text}")
    lines = [line.strip() for line in message.splitlines()]
    details = [line.partition(": ")[2] for line in lines if line.startswith("Explanation: ")]
    return NotImplementedError(f"{_UNTRACEABLE}: {'. '.join(lines[:1] + details[:1])}")
