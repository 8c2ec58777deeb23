"""Writes the call of an op, an identity or a block as the body of a function of its tensors `t`."""

import re
import sys
from typing import Any

from opcheck.backends.base import Kernel, get_form_kernels
from opcheck.backends.binding import arrange_form, bind_arguments
from opcheck.backends.handwritten import bind_backward
from opcheck.blocks.interpreter import Interpreter
from opcheck.blocks.layouts import Order
from opcheck.blocks.passes import Optimisations, optimise
from opcheck.core.call import Call
from opcheck.core.case import Arguments, substitute
from opcheck.core.graph import Graph, Node
from opcheck.core.identities import IDENTITIES
from opcheck.core.spec import OpSpec
from opcheck.tools.repro.libraries import Library, Torch, is_a
from opcheck.tools.repro.source import Code, Inexpressible, Namespace, is_shipped, quote
from opcheck.tools.repro.spec import NoScript

# It is loaded wherever a TorchBackend is, and this module must not import torch.
_TORCH_KERNELS = "opcheck.backends.torch.kernels"


class KernelWriter(Interpreter):
    """Writes calls of a backend's kernels. As a block's interpreter, its tensors are expressions.

    through_class: take the user's kernels from the backend's class, even if they can be imported.
    needs_class: whether the script must load that class as `backend`.
    """

    def __init__(self, library: Library, namespace: Namespace, through_class: bool) -> None:
        self._library, self._backend, self._namespace = library, library.backend, namespace
        self.needs_class = self._through_class = through_class
        self._is_torch = isinstance(library, Torch)
        self._lines: list[str] = []

    def get_kernel(self, call: Call) -> Kernel:
        kernels = self._backend.kernels(call.op.name)
        return kernels[call.kernel] if call.kernel else next(iter(kernels.values()))

    def write_forward(self, call: Call) -> str:
        if call.graph:
            return self._write_block(call.graph)
        if call.identity:
            return self._write_identity(call)
        if call.form:
            return self._write_form(call, call.form)
        return f"return {self._write_call(self.get_kernel(call), call.op, _name_tensors(call))}"

    def write_backward(self, call: Call) -> str:
        """Write the call of a hand-written backward pass, on `t`, `upstream` and `output`."""
        backward = self._backend.backward[call.op.name]
        function = self._express(backward, f"backward[{quote(call.op.name)}]")
        given = _name_tensors(call), Code("output"), Code("upstream")
        args, kwargs = bind_backward(backward, call.op, *given)
        return f"return {self._namespace.format_call(function, args, kwargs)}"

    def apply(self, node: Node, arguments: Arguments) -> list[Code]:
        if self._is_torch:
            kernel = self._backend.block_runner.kernels[node.op.name]
        else:
            *_, kernel = self._backend.kernels(node.op.name).values()
        call = self._write_call(kernel, node.op, arguments)
        call += ".contiguous()" if node.purpose not in (None, "casts") else ""
        outputs = [_name_tensor(value.name) for value in node.outputs]
        if len(outputs) == 1 and node.op.name != "split":
            self._lines.append(f"{outputs[0]} = {call}")
        else:
            self._lines.append(f"[{', '.join(outputs)}] = flatten({call})")
        return outputs

    def permute(self, x: Code, order: Order) -> Code:
        return Code(f"{x}.permute{tuple(order)}")

    def detach(self, x: Code) -> Code:
        return Code(self._library.detach.format(x))

    def _write_block(self, graph: Graph) -> str:
        chosen = (
            self._backend.block_runner.read_optimisations() if self._is_torch else Optimisations()
        )
        if chosen.capture or chosen.fusion:
            raise NoScript(
                "opcheck itself captures the block's CUDA graphs. Add --shrink, which drops that "
                "toggle if the fault does not need it, or else report the rerun command"
            )
        graph, self._lines = optimise(graph, chosen), ["t = dict(t)"]
        outputs = self.run(graph, [_name_tensor(value.name) for value in graph.inputs])
        return "\n".join([*self._lines, f"return {self._namespace.express(outputs)}"])

    def _write_identity(self, call: Call) -> str:
        route = self._namespace.express(IDENTITIES[str(call.identity)].route)
        used = re.findall(r"\bops\.(\w+)", "\n".join(self._namespace.definitions))
        stand_ins = sys.modules[_TORCH_KERNELS].MOVES if self._is_torch else {}
        ops = {}
        for op in sorted({*used, call.op.name}):
            # As in a run: the backend's last and most general kernel, or else PyTorch's.
            general = [stand_ins.get(op), *self._backend.kernels(op).values()][-1]
            if kernel := self.get_kernel(call) if op == call.op.name else general:
                ops[op] = self._express_kernel(_unwrap_variant(kernel, op), op)
        table = self._namespace.format_call("SimpleNamespace", [], ops)
        result = self._namespace.format_call(
            route, [Code("ops"), call.op.name], _name_tensors(call)
        )
        return f"ops = {table}\nreturn {result}"

    def _write_form(self, call: Call, form: str) -> str:
        kernel: Any = get_form_kernels(self._backend, form)[call.op.name]
        op, arguments, written = arrange_form(call, _name_tensors(call))
        member = f"{form}_ops[{quote(op.name)}]"
        function = kernel.path if is_a(kernel, "Native") else self._express(kernel, member)
        lines = [
            self._namespace.format_call(function, *bind_arguments(kernel, op.signature, arguments)),
            f"return {self._namespace.express(written)}",
        ]
        leaves = [n for n in call.into if self._is_torch and call.buffers[n].requires_grad]
        writable = (f"t = t | {{{quote(n)}: writable({_name_tensor(n)})}}" for n in leaves)
        return "\n".join([*writable, *lines])

    def _write_call(self, kernel: Kernel, op: OpSpec, arguments: Arguments) -> str:
        kernel = _unwrap_variant(kernel, op.name)
        args, kwargs = bind_arguments(kernel, op.signature, arguments)
        return self._namespace.format_call(self._express_kernel(kernel, op.name), args, kwargs)

    def _express_kernel(self, kernel: Kernel, op: str) -> Code:
        for name, listed in self._backend.kernels(op).items():
            if listed is kernel:
                return self._express(
                    kernel, f"ops[{quote(op)}]" + (f"[{quote(name)}]" if name else "")
                )
        return self._namespace.express(kernel)

    def _express(self, kernel: Kernel, member: str) -> Code:
        """Take a kernel from its own module if that needs no opcheck, or else from the class."""
        if not self._through_class or is_shipped(getattr(kernel, "func", kernel)):
            try:
                return self._namespace.express(kernel)
            except Inexpressible as error:
                if is_shipped(type(self._backend)):
                    raise NoScript(f"its kernel needs {error}. Report the rerun command") from None
        self.needs_class = True
        return Code(f"backend.{member}")


def _unwrap_variant(kernel: Any, op: str) -> Kernel:
    """Return PyTorch's own function for a shipped variant. The script sets the variant's flags."""
    if not is_a(kernel, "Variant"):
        return kernel
    # cuDNN's CTC takes its targets in another form.
    return kernel.function if op == "ctc_loss" else sys.modules[_TORCH_KERNELS].KERNELS[op]


def _name_tensors(call: Call) -> Arguments:
    return substitute(call.arguments, {name: _name_tensor(name) for name in call.buffers})


def _name_tensor(name: str) -> Code:
    return Code(f"t[{quote(name)}]")
