"""A call of an op, an identity or a block as the body of a function of its tensors, `t`."""

import re
import sys
from collections.abc import Sequence
from inspect import Parameter
from pathlib import Path
from typing import Any

from opcheck.backends.base import Kernel
from opcheck.backends.binding import bind_arguments, get_parameters
from opcheck.blocks.interpreter import Interpreter
from opcheck.blocks.layouts import Order
from opcheck.blocks.passes import Optimisations, optimise
from opcheck.core.call import Call
from opcheck.core.case import Arguments, substitute
from opcheck.core.dtypes import FLOAT_DTYPES, get_dtype_name
from opcheck.core.graph import Node
from opcheck.core.identities import IDENTITIES
from opcheck.tools.repro.libraries import PARTS, Library, Torch, is_a
from opcheck.tools.repro.source import Code, Inexpressible, Source, quoted
from opcheck.tools.repro.spec import NoScript

BACKEND = "backend"
_TORCH_KERNELS = "opcheck.backends.torch.kernels"


class Kernels:
    """through_class: the user's kernels come from the backend's class, wherever they live."""

    def __init__(self, library: Library, source: Source, through_class: bool) -> None:
        self._library, self._backend, self._source = library, library.backend, source
        self.needs_class = self._through_class = through_class

    def loading(self) -> str:
        """The line that makes the user's backend."""
        kind = type(self._backend)
        file, module = Path(str(sys.modules[kind.__module__].__file__)), kind.__module__
        # A file after -b is loaded under a name of opcheck's.
        module = file.stem if module.startswith("opcheck_backend_") else module
        self._source.make_importable(module, file)
        load = self._source.copied(PARTS + "stand_in", "backend_from")
        return f"{BACKEND} = {load}({quoted(module)}, {quoted(kind.__name__)})"

    def own(self, call: Call) -> Kernel:
        kernels = self._backend.kernels(call.op.name)
        return kernels[call.kernel] if call.kernel else next(iter(kernels.values()))

    def body(self, call: Call) -> str:
        if call.graph:
            return self._block(call)
        arguments = substitute(call.arguments, {name: slot(name) for name in call.buffers})
        if call.identity:
            return self._identity(call, arguments)
        return f"return {self.called(self.own(call), call.op, arguments)}"

    def backward_body(self, call: Call) -> str:
        """Of a hand-written pass. Its arguments are `t`, `upstream` and `output`."""
        backward, name = self._backend.backward[call.op.name], call.op.name
        ours = [Parameter("_gradient", Parameter.POSITIONAL_ONLY)]
        ours += call.op.signature.parameters.values()
        given = substitute(call.arguments, {name: slot(name) for name in call.buffers})
        given |= {"_gradient": Code("upstream")}
        if any(parameter.name == "output" for parameter in get_parameters(backward)):
            ours.append(Parameter("output", Parameter.KEYWORD_ONLY))
            given["output"] = Code("output")
        args, kwargs = bind_arguments(backward, call.op.signature.replace(parameters=ours), given)
        found = self._source.call(self._either(backward, f"backward[{quoted(name)}]"), args, kwargs)
        buffers = call.buffers.items()
        floats = [
            n for n, b in buffers if get_dtype_name(b.base.dtype) in FLOAT_DTYPES and not b.is_state
        ]
        by_name = self._source.copied(PARTS + "on_arrays", "gradients_of")
        return f"found = {found}\nreturn {by_name}(found, {self._source.of(floats)})"

    def called(self, kernel: Kernel, op: Any, arguments: Arguments) -> Code:
        kernel = self._plain(kernel, op.name)
        return self._source.call(
            self._named(kernel, op.name), *bind_arguments(kernel, op.signature, arguments)
        )

    def node_kernel(self, op: str) -> Kernel:
        if isinstance(self._library, Torch):
            return self._backend.block_runner.kernel(op)
        return [*self._backend.kernels(op).values()][-1]

    def _plain(self, kernel: Any, op: str) -> Kernel:
        """A shipped variant is its flags, which the script sets, and PyTorch's own function."""
        if not is_a(kernel, "Variant"):
            return kernel
        # cuDNN's takes its targets in another form.
        return kernel.function if op == "ctc_loss" else sys.modules[_TORCH_KERNELS].KERNELS[op]

    def _named(self, kernel: Kernel, op: str) -> str:
        names = [name for name, own in self._backend.kernels(op).items() if own is kernel]
        member = f"ops[{quoted(op)}]" + "".join(f"[{quoted(n)}]" for n in names[:1] if n)
        return self._either(kernel, member) if names else self._source.of(kernel)

    def _either(self, kernel: Kernel, member: str) -> str:
        """From its own module if that needs no opcheck, and else from the backend's class."""
        is_shipped = type(self._backend).__module__.startswith("opcheck.")
        owner = getattr(getattr(kernel, "func", kernel), "__module__", None) or ""
        if is_shipped or owner.startswith("opcheck.") or not self._through_class:
            try:
                return self._source.of(kernel)
            except Inexpressible as error:
                if is_shipped:
                    raise NoScript(f"its kernel needs {error}. Report the rerun command") from None
        self.needs_class = True
        return f"{BACKEND}.{member}"

    def _identity(self, call: Call, arguments: Arguments) -> str:
        source = self._source
        route = source.of(IDENTITIES[str(call.identity)].route)
        needed = {
            *re.findall(r"\bops\.(\w+)", "\n".join([route, *source.definitions])),
            call.op.name,
        }
        moves = sys.modules[_TORCH_KERNELS].MOVES if isinstance(self._library, Torch) else {}
        ops = {}
        for op in sorted(needed):
            kernels = [moves.get(op), *self._backend.kernels(op).values()]
            if kernel := self.own(call) if op == call.op.name else kernels[-1]:
                ops[op] = Code(self._named(self._plain(kernel, op), op))
        namespace = source.call(source.imported("types", "SimpleNamespace"), [], ops)
        called = source.call(route, [Code("ops"), call.op.name], arguments)
        return f"ops = {namespace}\nreturn {called}"

    def _block(self, call: Call) -> str:
        assert call.graph is not None
        runner = self._backend.block_runner if isinstance(self._library, Torch) else None
        chosen = runner.chosen if runner else Optimisations()
        if chosen.capture or chosen.fusion:
            raise NoScript(
                "opcheck itself captures the block's CUDA graphs. Add --shrink, which drops that "
                "toggle if the fault does not need it, or else report the rerun command"
            )
        graph = optimise(call.graph, chosen)
        lines = _Lines(self, self._library, self._source)
        outputs = lines.run(graph, [slot(value.name) for value in graph.inputs])
        return "\n".join(["t = dict(t)", *lines.lines, f"return {self._source.of(outputs)}"])


class _Lines(Interpreter):
    """Its tensors are expressions, and each node adds a line."""

    def __init__(self, kernels: Kernels, library: Library, source: Source) -> None:
        self._kernels, self._library, self._source = kernels, library, source
        self.lines: list[str] = []

    def apply(self, node: Node, arguments: Arguments) -> list[Code]:
        called = str(
            self._kernels.called(self._kernels.node_kernel(node.op.name), node.op, arguments)
        )
        called += ".contiguous()" if node.purpose not in (None, "casts") else ""
        slots: Sequence[Code] = [slot(value.name) for value in node.outputs]
        if len(slots) == 1 and node.op.name != "split":
            self.lines.append(f"{slots[0]} = {called}")
        else:
            flat = self._source.copied(PARTS + "common", "flat")
            self.lines.append(f"[{', '.join(slots)}] = {flat}({called})")
        return list(slots)

    def permute(self, x: Code, order: Order) -> Code:
        return Code(f"{x}.permute{tuple(order)}")

    def detach(self, x: Code) -> Code:
        return Code(self._library.detached(self._source, x))


def slot(name: str) -> Code:
    return Code(f"t[{quoted(name)}]")
