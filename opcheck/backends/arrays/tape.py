"""Gradients on any library's arrays, from its `vjp` or from a hand-written backward pass."""

from collections.abc import Sequence
from functools import partial
from typing import cast

from opcheck.backends.adapter import Gradients, SecondDerivatives, Tangents, Tape, Tensor, Upstream
from opcheck.backends.arrays.library import ArrayLibrary, Vjp
from opcheck.backends.base import Kernel, MalformedResult
from opcheck.backends.handwritten import call_backward
from opcheck.core.case import substitute
from opcheck.core.dtypes import FLOAT_DTYPES, get_dtype_name


class ArrayTape(Tape):
    """Gradients are plain values here, so the library's `+` accumulates them."""

    _vjp: Vjp | None = None
    _outputs: list[Tensor]

    @property
    def _library(self) -> ArrayLibrary:
        return cast(ArrayLibrary, self.adapter.backend)

    @property
    def _handwritten(self) -> Kernel | None:
        return None if self.call.identity else self._library.backward.get(self.call.op.name)

    def forward(self) -> list[Tensor]:
        outputs, self._vjp = self._trace(list(self.inputs.values()))
        for output in outputs:
            self._require_tensor(output, "returned")
        self._outputs = outputs
        return outputs

    def vjp(self, upstream: Upstream, keep_graph: bool = False) -> Gradients:
        matched = {i: self._match_dtype(g, self._outputs[i]) for i, g in upstream.items()}
        return self._name_gradients(self._pull_back(self._vjp, matched))

    def accumulate(self, upstream: Upstream, totals: Gradients, keep_graph: bool) -> Gradients:
        found = self.vjp(upstream)
        return totals | {
            name: totals[name] + g if name in totals else g for name, g in found.items()
        }

    def differentiate_twice(
        self, upstream: Upstream, directions: Gradients
    ) -> tuple[Gradients, SecondDerivatives]:
        """Trace the forward pass again, on copies of the state as it was at first."""
        if self._vjp is None:
            raise NotImplementedError("the kernel has no backward pass")
        for name, upload in self.uploads.items():
            if upload.buffer.is_state:
                self.tensors[name] = self.adapter.upload(upload.buffer).tensor
        count = len(self.inputs)

        def compute_gradients(*tensors: Tensor) -> list[Tensor]:
            vjp = self._trace(tensors[:count])[1]
            return list(self._pull_back(vjp, dict(zip(upstream, tensors[count:], strict=True))))

        sources = [*(self.tensors[name] for name in self.inputs), *upstream.values()]
        found = None if self._handwritten else self._library.vjp(compute_gradients, sources)
        if found is None:
            raise NotImplementedError("its gradients cannot be differentiated")
        gradients, second_vjp = found
        keys: list[str | int] = [*self.inputs, *upstream]
        second = zip(keys, second_vjp(list(directions.values())), strict=True)
        return self._name_gradients(gradients), {key: g for key, g in second if g is not None}

    def jvp(self, directions: Gradients) -> tuple[list[Tensor], Tangents]:
        if self._handwritten:  # the library's derivative of the forward pass is not the kernel's
            raise NotImplementedError("a hand-written backward pass has no forward mode")
        outputs, found = self._library.jvp(
            lambda *given: self.call_kernel(self._with_inputs(given)),
            list(self.inputs.values()),
            [directions[name] for name in self.inputs],
        )
        tangents = {index: tangent for index, tangent in enumerate(found) if tangent is not None}
        for tensor in (*outputs, *tangents.values()):
            self._require_tensor(tensor, "returned")
        return outputs, tangents

    def _trace(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Vjp | None]:
        """Call the kernel with these inputs. Return its outputs, and its backward pass if any."""

        def call_kernel(*given: Tensor) -> list[Tensor]:
            return self.call_kernel(self._with_inputs(given))

        if self.call.form:  # a backward pass would find its input overwritten
            return call_kernel(*inputs), None
        if self._handwritten:
            outputs = call_kernel(*inputs)
            return outputs, partial(self._call_backward, self._handwritten, inputs, outputs)
        if self.call.upstream and (found := self._library.vjp(call_kernel, inputs)):
            return found
        return call_kernel(*inputs), None

    def _match_dtype(self, gradient: Tensor, output: Tensor) -> Tensor:
        """Among mixed dtypes, an output may be wider than its upstream gradient."""
        if getattr(gradient, "dtype", None) == getattr(output, "dtype", None):
            return gradient
        library = self._library
        return library.upload(library.download(gradient).astype(library.download(output).dtype))

    def _with_inputs(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        return self.tensors | dict(zip(self.inputs, inputs, strict=True))

    def _pull_back(self, vjp: Vjp | None, upstream: Upstream) -> Sequence[Tensor | None]:
        if vjp is None:
            raise NotImplementedError("the kernel has no backward pass")
        return vjp([upstream.get(index) for index in range(len(self.call.upstream))])

    def _call_backward(
        self,
        backward: Kernel,
        inputs: Sequence[Tensor],
        outputs: list[Tensor],
        upstream: Sequence[Tensor | None],
    ) -> list[Tensor | None]:
        floats = [
            name
            for name, each in self.uploads.items()
            if get_dtype_name(each.buffer.base.dtype) in FLOAT_DTYPES and not each.buffer.is_state
        ]
        arguments = substitute(self.call.arguments, self._with_inputs(inputs))
        found = call_backward(backward, self.call.op, arguments, floats, outputs, upstream)
        return [found.get(name) for name in self.inputs]

    def _name_gradients(self, gradients: Sequence[Tensor | None]) -> Gradients:
        named = {n: g for n, g in zip(self.inputs, gradients, strict=True) if g is not None}
        for name, gradient in named.items():
            self._require_tensor(gradient, f"the gradient of {name} is")
        return named

    def _require_tensor(self, value: object, subject: str) -> None:
        if not self._library.is_tensor(value):
            kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
            raise MalformedResult(
                f"{subject} {kind}, wanted an array like its inputs, on their device"
            )
