"""One run of a call on any library: upload, forward, backward in each gradient mode, download."""

from dataclasses import replace
from typing import Self

from opcheck.backends.adapter import Adapter, Gradients, SecondDerivatives, Tangents, Tensor, Upload
from opcheck.backends.arena import NAN_BYTE, Arena
from opcheck.backends.base import classify_exception
from opcheck.backends.binding import Function
from opcheck.backends.uploads import Uploader
from opcheck.cases.data import scale_to
from opcheck.core.call import Buffer, Call, ExecutionError, Outcome
from opcheck.core.case import (
    ACCUMULATE,
    INPLACE,
    JVP,
    MICRO_BATCHES,
    OUT,
    REPEAT,
    REPEATED_CALLS,
    SECOND,
    UPSTREAM,
    WRITE,
)
from opcheck.core.dtypes import get_dtype_name

# The mode WRITE first runs backward on the upstream gradients times this. Whatever is left over
# from that pass then has the wrong sign, size and mantissa.
_DECOY_FACTOR = -3
_LATER_PASSES = {WRITE: 1, ACCUMULATE: 1, REPEAT: REPEATED_CALLS - 1}


class Run:
    """A call's tensors on the device, and its passes, between which a scenario may do other things.

    An exception ends the run early and is kept in `error`. All uploads come first and all downloads
    last: a copy between two kernels would end the process's time slice on a shared card.
    """

    def __init__(
        self, adapter: Adapter, function: Function, call: Call, uploader: Uploader | None = None
    ) -> None:
        """uploader: places the call's buffers. By default each gets fresh memory."""
        upload = uploader or (lambda name, buffer: adapter.upload(buffer))
        self._adapter, self._call = adapter, call
        self.uploads: dict[str, Upload] = {}
        owners = {} if uploader else call.find_owners()
        for name, buffer in call.buffers.items():
            owner = self.uploads[owners[name]] if name in owners else None
            self.uploads[name] = _share(adapter, owner, buffer) if owner else upload(name, buffer)
        self._upstream_uploads = {
            index: upload(f"{UPSTREAM}.{index}", buffer)
            for index, buffer in enumerate(call.upstream)
            if buffer
        }
        self.upstream = {index: each.tensor for index, each in self._upstream_uploads.items()}
        self._initial = {n: adapter.upload(b).tensor for n, b in call.initial_gradients.items()}
        self._decoys = {
            index: adapter.upload(_make_decoy(each.buffer)).tensor
            for index, each in self._upstream_uploads.items()
            if call.mode == WRITE
        }
        self._function = function
        self.tape = adapter.tape_type(adapter, function, call, self.uploads)
        self._keeps_graph = _may_keep_graph(call)
        self._spares = [self._upload_spares() for _ in range(_LATER_PASSES.get(call.mode, 0))]
        self.outputs: list[Tensor] | None = None
        self.gradients: Gradients = {}
        self._second: SecondDerivatives = {}
        self._tangents: Tangents = {}
        self.error: ExecutionError | None = None

    def forward(self) -> Self:
        try:
            if self._call.mode == JVP:
                self.outputs, self._tangents = self.tape.jvp(self._initial)
            else:
                self.outputs = self.tape.forward()
        except Exception as error:
            self.error = classify_exception(error, in_backward=False)
        return self

    def backward(self) -> Self:
        """Take the gradients in the call's mode, if it has upstream gradients."""
        if self.outputs is None:
            return self
        try:
            if self._upstream_fits(self.outputs):
                self.gradients = _MODES.get(self._call.mode, Run._take_once)(self)
            self.gradients |= self.tape.find_frozen_gradients()
        except Exception as error:
            self.error = classify_exception(error, in_backward=True)
        return self

    def read(self) -> Outcome:
        """Download the results. After an error in the backward pass there are still outputs."""
        adapter, outcome = self._adapter, Outcome(error=self.error)
        if self.outputs is None:
            return outcome
        is_poisoned = self._call.poison is not None
        for name, upload in self.uploads.items():
            if upload.buffer.is_state:
                outcome.state[name] = adapter.download_memory(upload)
            elif is_poisoned:
                outcome.memory[name] = adapter.download_memory(upload)
        if is_poisoned:
            for index, upload in self._upstream_uploads.items():
                outcome.memory[f"{UPSTREAM}.{index}"] = adapter.download_memory(upload)
        outcome.outputs = [adapter.download(output) for output in self.outputs]
        outcome.gradients = {name: adapter.download(g) for name, g in self.gradients.items()}
        outcome.second = {key: adapter.download(g) for key, g in self._second.items()}
        outcome.tangents = {index: adapter.download(t) for index, t in self._tangents.items()}
        return outcome

    def finish(self) -> Outcome:
        return self.forward().backward().read()

    def _upstream_fits(self, outputs: list[Tensor]) -> bool:
        """False without upstream gradients, or for a wrong output shape, which fails anyway."""
        if not self.upstream or len(outputs) != len(self._call.upstream):
            return False
        return all(tuple(g.shape) == tuple(outputs[i].shape) for i, g in self.upstream.items())

    # Streams

    def delay_inputs(self, seconds: float, upstream: bool = False) -> None:
        """Until the current stream has waited that long, the inputs hold NaN, or integer zeros.

        upstream: delay the upstream gradients instead, if there are any.
        """
        if upstream and not self.upstream:
            return
        streams = self._adapter.streams
        uploads = self._upstream_uploads.values() if upstream else self.uploads.values()
        local = [each for each in uploads if not (each.buffer.on_host or each.buffer.shard)]
        restorers = [streams.blank(each.memory) for each in local if each.buffer.base.size]
        streams.hold_up(seconds)
        for restore in restorers:
            restore()

    def finish_stalled(self, seconds: float) -> Outcome:
        """Finish in poisoned memory while the default stream is held up."""
        with self._adapter.poison_allocations(Arena(NAN_BYTE), resizable=True):
            self._adapter.streams.hold_up(seconds, default_stream=True)
            return self.finish()

    # Gradient modes

    def _upload_spares(self) -> tuple[dict[str, Upload], dict[int, Tensor]]:
        """Upload, for a later pass, the inputs and upstream gradients that a pass may write."""
        upload, contract = self._adapter.upload, self._call.contract
        inputs = {
            name: upload(buffer)
            for name, buffer in self._call.buffers.items()
            if contract.may_overwrite(name) or (buffer.is_state and not self._keeps_graph)
        }
        upstream = self._upstream_uploads if contract.may_overwrite(UPSTREAM) else {}
        return inputs, {index: upload(each.buffer).tensor for index, each in upstream.items()}

    def _begin_pass(self, forward: bool) -> None:
        """Move on to fresh copies. Restoring the old ones would spoil gradients that lie there."""
        inputs, upstream = self._spares.pop()
        self.upstream |= upstream
        if inputs:
            self.uploads = self.uploads | inputs
            self.tape = type(self.tape)(self._adapter, self._function, self._call, self.uploads)
        if forward:
            self.outputs = self.tape.forward()

    def _take_once(self) -> Gradients:
        return self.tape.vjp(self.upstream)

    def _take_after_decoy(self) -> Gradients:
        """Run backward twice: the second pass must write its gradients, not add to the first."""
        self.tape.vjp(self._decoys, self._keeps_graph)
        self._begin_pass(forward=not self._keeps_graph)
        return self.tape.vjp(self.upstream)

    def _accumulate_twice(self) -> Gradients:
        """Run backward twice, onto gradients that already hold something."""
        totals = self.tape.accumulate(self.upstream, self._initial, self._keeps_graph)
        self._begin_pass(forward=not self._keeps_graph)
        return self.tape.accumulate(self.upstream, totals, self._keeps_graph)

    def _accumulate_over_calls(self) -> Gradients:
        """Run forward and backward several times, onto gradients that start empty."""
        totals = self.tape.accumulate(self.upstream, {}, keep_graph=False)
        for _ in range(REPEATED_CALLS - 1):
            self._begin_pass(forward=True)
            totals = self.tape.accumulate(self.upstream, totals, keep_graph=False)
        return totals

    def _accumulate_over_runs(self) -> Gradients:
        """Run backward onto the gradients that earlier runs left on the same uploads."""
        earlier = {
            n: each.gradient for n, each in self.uploads.items() if each.gradient is not None
        }
        totals = self.tape.accumulate(self.upstream, earlier, keep_graph=False)
        for name, total in totals.items():
            self.uploads[name].gradient = total
        return totals

    def _differentiate_twice(self) -> Gradients:
        gradients, self._second = self.tape.differentiate_twice(self.upstream, self._initial)
        return gradients


# Any other mode differs from ON only in which inputs require a gradient.
_MODES = {
    WRITE: Run._take_after_decoy,
    ACCUMULATE: Run._accumulate_twice,
    REPEAT: Run._accumulate_over_calls,
    MICRO_BATCHES: Run._accumulate_over_runs,
    SECOND: Run._differentiate_twice,
}


def run_poisoned(adapter: Adapter, function: Function, call: Call, poison: int) -> Outcome:
    """Make a whole run with poison in what it allocates, and guard bands around that.

    The outcome has no `bands` if the adapter cannot reach the library's allocations.
    """

    def attempt(resizable: bool) -> Outcome:
        run, arena = Run(adapter, function, call), Arena(poison)
        # A form's results show without bands too, but such a library has no aliases.
        is_form = call.form == INPLACE or (call.form and OUT in call.arguments)
        if not is_form and any(upload.memory is None for upload in run.uploads.values()):
            raise NotImplementedError("its arrays have no strides, and so no guard bands")
        with adapter.poison_allocations(arena, resizable):
            run.forward().backward()
        outcome = run.read()
        if adapter.poisons_allocations:
            outcome.bands = arena.inspect(adapter.count_unequal)
        return outcome

    outcome = attempt(resizable=False)
    # An allocation between bands cannot grow, which a kernel has every right to ask of it.
    if outcome.error and "not resizable" in outcome.error.message:
        return attempt(resizable=True)
    return outcome


def _share(adapter: Adapter, owner: Upload, buffer: Buffer) -> Upload:
    """Return a view of the owner's memory, or its very tensor if no gradients tell them apart."""
    one, other = ((b.shape, b.strides, b.offset) for b in (owner.buffer, buffer))
    if one == other and not (owner.buffer.requires_grad or buffer.requires_grad):
        return Upload(buffer, owner.memory, owner.tensor)
    return adapter.upload_view(owner, buffer)


def _may_keep_graph(call: Call) -> bool:
    """False if each backward pass needs its own forward pass, as when saved inputs get spoilt."""
    contract = call.contract
    return not (contract.backward_once or any(map(contract.may_overwrite, call.buffers)))


def _make_decoy(upstream: Buffer) -> Buffer:
    """Scale the buffer, so that the layout stays and the library needs no product."""
    base = upstream.base
    return replace(upstream, base=scale_to(base, get_dtype_name(base.dtype), _DECOY_FACTOR))
