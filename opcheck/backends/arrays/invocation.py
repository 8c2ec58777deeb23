"""One run of a call on a library's arrays: forward, backward in each mode, and the results."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from operator import add
from typing import TYPE_CHECKING, Any, NamedTuple

from opcheck.backends.base import MalformedResult, classify_exception
from opcheck.backends.binding import Function, flatten
from opcheck.backends.handwritten import call_backward
from opcheck.core.call import Buffer, Call, ExecutionError, Outcome
from opcheck.core.case import (
    ACCUMULATE,
    REPEAT,
    REPEATED_CALLS,
    SECOND,
    UPSTREAM,
    WRITE,
    substitute,
)
from opcheck.core.dtypes import FLOAT_DTYPES, get_dtype_name

if TYPE_CHECKING:
    from opcheck.backends.arrays.backend import ArrayBackend, Pull

Tensor = Any


class Uploaded(NamedTuple):
    """memory: the flat array that the tensor views, if the library has views."""

    buffer: Buffer
    memory: Tensor | None
    tensor: Tensor


def uploaded(backend: "ArrayBackend", buffer: Buffer, last: Uploaded | None = None) -> Uploaded:
    """last: an earlier one, whose memory is used again if it fits."""
    base, memory = buffer.base, backend.upload(buffer.base)
    fits = last and (last.buffer.base.dtype, last.buffer.base.size) == (base.dtype, base.size)
    if fits and last and last.memory is not None:
        last.memory[...], memory = memory, last.memory
    view = backend.view(memory, buffer.shape, buffer.strides, buffer.offset)
    if view is not None:
        return Uploaded(buffer, memory, view)
    upload = backend.upload_state if buffer.is_state else backend.upload
    return Uploaded(buffer, None, upload(buffer.view().copy()))


class Run:
    """It is made in steps, between which an ordeal may do other things. An error ends it early."""

    def __init__(
        self, backend: "ArrayBackend", function: Function, call: Call, given: dict[str, Uploaded]
    ) -> None:
        self._backend, self._function, self._call, self._given = backend, function, call, given
        self._buffers = call.buffers
        self._tensors = {name: given[name].tensor for name in self._buffers}
        self._learning = [name for name, b in self._buffers.items() if b.needs_gradient]
        self._outputs: list[Tensor] | None = None
        self._pull: Pull | None = None
        self._gradients: dict[str, Tensor] = {}
        self._second: dict[str | int, Tensor] = {}
        self._error: ExecutionError | None = None

    def memory(self, of_upstream: bool) -> list[Tensor]:
        own = (x for name, x in self._given.items() if (name not in self._buffers) == of_upstream)
        return [x.memory for x in own if x.memory is not None]

    def forward(self) -> "Run":
        with self._ending_on_error():
            outputs, self._pull = self._differentiated([self._tensors[n] for n in self._learning])
            self._outputs = [self._checked(output, "returned") for output in outputs]
        return self

    def backward(self) -> "Run":
        wanted = self._call.upstream
        if self._outputs is None or not wanted or len(wanted) != len(self._outputs):
            return self
        upstream = [b and self._given[f"{UPSTREAM}.{i}"].tensor for i, b in enumerate(wanted)]
        # With a wrong shape, which parity reports, the upstream gradients would not fit.
        pairs = zip(upstream, self._outputs, strict=True)
        if all(g is None or tuple(g.shape) == tuple(y.shape) for g, y in pairs):
            with self._ending_on_error():
                found = zip(self._learning, self._in_mode(upstream), strict=True)
                self._gradients = {
                    name: self._checked(g, f"the gradient of {name} is")
                    for name, g in found
                    if g is not None
                }
        return self

    def read(self) -> Outcome:
        outcome, download = Outcome(error=self._error), self._backend.download
        if self._outputs is None:
            return outcome
        for name, (buffer, memory, tensor) in self._given.items():
            if buffer.is_state and memory is None:
                outcome.state[name] = buffer.base.copy()
                buffer.view(outcome.state[name])[...] = download(tensor)
            elif buffer.is_state or self._call.poison is not None:
                (outcome.state if buffer.is_state else outcome.memory)[name] = download(memory)
        outcome.outputs = [download(output) for output in self._outputs]
        outcome.gradients = {name: download(g) for name, g in self._gradients.items()}
        outcome.second = {key: download(g) for key, g in self._second.items() if g is not None}
        return outcome

    def _arguments(self, inputs: Sequence[Tensor]) -> dict[str, Any]:
        tensors = self._tensors | dict(zip(self._learning, inputs, strict=True))
        return substitute(self._call.arguments, tensors)

    def _called(self, *inputs: Tensor) -> list[Tensor]:
        returned = self._function(self._arguments(inputs))
        return flatten(returned) if self._call.op.outputs else []

    def _differentiated(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], "Pull | None"]:
        backward = self._by_hand
        is_automatic = self._call.upstream and not backward
        if is_automatic and (found := self._backend.vjp(self._called, inputs)):
            return found
        outputs = self._called(*inputs)
        return outputs, backward and partial(backward, inputs, outputs)

    @property
    def _by_hand(self) -> Callable[..., list[Tensor | None]] | None:
        call = self._call
        backward = None if call.identity else self._backend.backward.get(call.op.name)
        floats = [
            name
            for name, buffer in self._buffers.items()
            if get_dtype_name(buffer.base.dtype) in FLOAT_DTYPES and not buffer.is_state
        ]

        def pull(inputs: Sequence[Tensor], outputs: list[Tensor], upstream: Any) -> list[Any]:
            assert backward is not None
            returned, arguments = outputs if outputs[1:] else outputs[0], self._arguments(inputs)
            found = call_backward(backward, call.op, arguments, floats, returned, upstream)
            return [found.get(name) for name in self._learning]

        return pull if backward else None

    def _in_mode(self, upstream: list[Tensor | None]) -> Sequence[Tensor | None]:
        """Gradients are values here, so where they add up, the library's `+` adds them."""
        mode, pull, backend = self._call.mode, self._pull, self._backend
        if pull is None:
            raise NotImplementedError("the kernel has no backward pass")
        inputs = [self._tensors[name] for name in self._learning]
        initial_gradients = [
            uploaded(backend, b).tensor for b in self._call.initial_gradients.values()
        ]
        if mode == SECOND:
            return self._twice(upstream, initial_gradients)
        if mode == ACCUMULATE:
            return _totals([initial_gradients, pull(upstream), pull(upstream)])
        if mode == REPEAT:
            later = (self._differentiated(inputs)[1] or pull for _ in range(REPEATED_CALLS - 1))
            return _totals([pull(upstream), *(again(upstream) for again in later)])
        if mode == WRITE:
            pull([None if g is None else g + g for g in upstream])
        return pull(upstream)

    def _twice(
        self, upstream: list[Tensor | None], initial_gradients: list[Tensor]
    ) -> Sequence[Tensor | None]:
        """The forward pass is made again, on copies of the state as it was at first."""
        states = (item for item in self._buffers.items() if item[1].is_state)
        self._tensors |= {name: uploaded(self._backend, b).tensor for name, b in states}
        inputs = [self._tensors[name] for name in self._learning]
        live = [index for index, g in enumerate(upstream) if g is not None]

        def first(*tensors: Tensor) -> list[Tensor]:
            given = dict(zip(live, tensors[len(inputs) :], strict=True))
            pull = self._differentiated(tensors[: len(inputs)])[1]
            assert pull is not None
            return list(pull([given.get(index) for index in range(len(upstream))]))

        sources = [*inputs, *(upstream[index] for index in live)]
        found = None if self._by_hand else self._backend.vjp(first, sources)
        if found is None:
            raise NotImplementedError("its gradients cannot be differentiated")
        keys: list[str | int] = [*self._learning, *live]
        self._second = dict(zip(keys, found[1](initial_gradients), strict=True))
        return found[0]

    def _checked(self, value: object, words: str) -> Tensor:
        if not self._backend.is_tensor(value):
            kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
            raise MalformedResult(
                f"{words} {kind}, wanted an array like its inputs, on their device"
            )
        return value

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._error = classify_exception(error, in_backward=self._outputs is not None)


def _totals(rounds: list[Sequence[Tensor | None]]) -> list[Tensor | None]:
    present = ([g for g in parts if g is not None] for parts in zip(*rounds, strict=True))
    return [reduce(add, parts) if parts else None for parts in present]
