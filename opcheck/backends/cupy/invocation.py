"""One run of a call: forward, backward in each mode, and the results on their way back."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce

from opcheck.backends.base import classify_exception
from opcheck.backends.binding import Function, flatten
from opcheck.backends.cupy import device
from opcheck.backends.cupy.autograd import Gradient, add_gradients, backpropagate
from opcheck.backends.cupy.formulas import computed
from opcheck.backends.cupy.sparse import SparseTensor, densely
from opcheck.backends.cupy.staging import staging
from opcheck.backends.cupy.tensor import Tensor
from opcheck.backends.cupy.transfers import Uploaded, download, upload
from opcheck.core.call import Call, ExecutionError, Outcome
from opcheck.core.case import (
    ACCUMULATE,
    MICRO_BATCHES,
    REPEAT,
    REPEATED_CALLS,
    SECOND,
    UPSTREAM,
    WRITE,
    substitute,
)

Found = dict[str, Gradient]


class Run:
    """It is made in steps, between which an ordeal may do other things. An error ends it early."""

    def __init__(self, function: Function, call: Call, uploads: Mapping[str, Uploaded]) -> None:
        self._function, self._call, self._buffers = function, call, call.buffers
        self._uploads = uploads
        self._initial_gradients = {
            name: upload(b).values for name, b in call.initial_gradients.items()
        }
        self._upstream = [uploads.get(f"{UPSTREAM}.{i}") for i in range(len(call.upstream))]
        self.outputs: Sequence[Tensor | SparseTensor] | None = None
        self.gradients: Found = {}
        self.error: ExecutionError | None = None
        self._launches = 0

    @classmethod
    def of(cls, function: Function, call: Call, slots: Mapping[str, Tensor] = {}) -> "Run":
        uploads = {name: upload(b, slots.get(name)) for name, b in call.all_buffers.items()}
        return cls(function, call, uploads)

    def memory(self, of_upstream: bool) -> list[Tensor]:
        uploads = self._uploads.items()
        return [own.memory for name, own in uploads if (name not in self._buffers) == of_upstream]

    def forward(self) -> "Run":
        with self._ending_on_error():
            self.outputs = self._called()
        return self

    def backward(self) -> "Run":
        # With a wrong shape, which parity reports, the upstream gradients would not fit.
        outputs, upstream = self.outputs, self._upstream
        if outputs is None or not upstream or len(outputs) != len(upstream):
            return self
        if all(y.shape == g.operand.shape for y, g in zip(outputs, upstream, strict=True) if g):
            with self._ending_on_error():
                self.gradients = self._in_mode(self._call.mode, outputs)
        return self

    def read(self) -> Outcome:
        """An error in the backward pass still leaves the outputs in the outcome."""
        outcome = Outcome(error=self.error)
        outcome.counts = {"kernels": self._launches} if self._call.graph else {}
        if self.outputs is None:
            return outcome
        for name, own in self._uploads.items():
            if name in self._buffers and self._buffers[name].is_state:
                outcome.state[name] = own.state()
            elif self._call.poison is not None:
                outcome.memory[name] = staging.download(own.memory)
        outcome.outputs = list(map(download, self.outputs))
        outcome.gradients = {name: download(g) for name, g in self.gradients.items()}
        return outcome

    def _called(self) -> list[Tensor | SparseTensor]:
        operands = {name: self._uploads[name].operand for name in self._buffers}
        returned = self._function(substitute(self._call.arguments, operands))
        return flatten(returned) if self._call.op.outputs else []

    def _in_mode(self, mode: str, outputs: Sequence[Tensor | SparseTensor]) -> Found:
        if mode == SECOND:
            raise NotImplementedError("its backward kernels have no derivatives of their own")
        if mode == WRITE:
            self._pulled(outputs, factor=-3)
        if mode == ACCUMULATE:
            return self._pulled(outputs, onto=self._pulled(outputs, onto=self._initial_gradients))
        if mode == MICRO_BATCHES:
            return self._added(outputs)
        passes = [self._pulled(outputs)]
        for _ in range(REPEATED_CALLS - 1 if mode == REPEAT else 0):
            self.outputs = self._called()
            passes.append(self._pulled(self.outputs))
        return {
            name: self._placed(name, reduce(add_gradients, [p[name] for p in passes]))
            for name in passes[0]
        }

    def _added(self, outputs: Sequence[Tensor | SparseTensor]) -> Found:
        """To the gradients that earlier runs left with the same uploads."""
        uploads = self._uploads
        found = self._pulled(outputs, onto={k: u.total[0] for k, u in uploads.items() if u.total})
        for name, gradient in found.items():
            uploads[name].total[:] = [gradient]
        return {name: self._placed(name, gradient) for name, gradient in found.items()}

    def _pulled(
        self,
        outputs: Sequence[Tensor | SparseTensor],
        factor: int = 1,
        onto: Mapping[str, Gradient] = {},
    ) -> Found:
        seeds, totals = [], [(self._uploads[name].values, g) for name, g in onto.items()]
        for y, upstream in zip(outputs, self._upstream, strict=True):
            if upstream:
                g = upstream.values
                g = g if factor == 1 else computed("a * b", g.dtype, a=g, b=factor)
                seeds.append((y, g) if isinstance(y, Tensor) else (y.values, y.picked_from(g)))
        names = [name for name, buffer in self._buffers.items() if buffer.needs_gradient]
        found = backpropagate(seeds, [self._uploads[name].values for name in names], totals)
        return {name: g for name, g in zip(names, found, strict=True) if g}

    def _placed(self, name: str, gradient: Gradient) -> Gradient:
        """That of a sparse operand's values goes where they are."""
        operand = self._uploads[name].operand
        return operand.holding(densely(gradient)) if isinstance(operand, SparseTensor) else gradient

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        before = device.launches
        try:
            yield
        except Exception as error:
            self.error = classify_exception(error, in_backward=self.outputs is not None)
        self._launches += device.launches - before
