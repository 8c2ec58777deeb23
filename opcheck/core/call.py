"""What goes to a backend and what comes back. Both cross process boundaries."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

import numpy as np

from opcheck.core.arrays import Array, Device, DeviceArray, Shape, get_device, move_to
from opcheck.core.bits import have_same_bits, mark_changes
from opcheck.core.case import GRAPH, ON, UPSTREAM, Arguments, find_leaves, substitute
from opcheck.core.contract import NO_CONTRACT, Contract
from opcheck.core.graph import Graph
from opcheck.core.precision import Precision
from opcheck.core.spec import OpSpec
from opcheck.core.steps import Seed, Steps
from opcheck.core.tiling import Tiling
from opcheck.core.toggles import Toggle

# The keys of `Outcome.timings`.
FORWARD, BOTH = "forward", "both"


@dataclass(frozen=True)
class Entries:
    """A sparse tensor's indices: row numbers, then column numbers unless `storage` is ROWS."""

    storage: str
    indices: tuple[Array, ...]


@dataclass(frozen=True)
class Sparse:
    """A sparse result. An entry may occur several times, and then its values add up."""

    shape: Shape
    entries: Entries
    values: Array


Returned = Array | Sparse


@dataclass(frozen=True)
class Buffer:
    """A tensor as a view of flat memory. Strides and offset count elements.

    base: in a large case it lies on the case's device, and may be the user's own memory.
        Arguments of a plain call with the very same `base` share their memory on the device too.
    is_state: the op updates it in place. shard: which device holds it.
    is_captured: the kernel holds it, as a module does its parameters, and it is no argument.
    entries: the backend is to make a sparse tensor of these elements. The others are zero.
    """

    base: Array
    shape: Shape
    strides: Shape
    offset: int = 0
    requires_grad: bool = False
    is_state: bool = False
    on_host: bool = False
    shard: int = 0
    entries: Entries | None = None
    is_captured: bool = False

    def view(self, base: Array | None = None) -> Array:
        """Return the tensor's elements, in its own memory or in a copy of that memory."""
        base = self.base if base is None else base
        if 0 in self.shape:
            return np.empty_like(base, shape=self.shape)
        if isinstance(base, DeviceArray):
            return base.as_strided(self.shape, self.strides, self.offset)
        size = base.itemsize
        strides = [stride * size for stride in self.strides]
        return np.ndarray(self.shape, base.dtype, base, self.offset * size, strides)

    def write(self, values: Array, base: Array | None = None) -> None:
        """Set the elements that `view` gives. Along an axis of stride 0, the first value wins."""
        first = (..., *[slice(None) if stride else slice(1) for stride in self.strides])
        self.view(base)[first] = values[first]

    def find_writes_outside(self, after: Array) -> Array:
        """Return the indices at which a later copy of the memory differs outside the tensor."""
        if have_same_bits(after, self.base):
            return np.empty(0, np.intp)
        restored = move_to(get_device(self.base), after).copy()
        self.write(self.view(), restored)
        return np.flatnonzero(mark_changes(restored, self.base))


@dataclass(frozen=True)
class Call:
    """An op with its arguments, and how to run it.

    upstream: if gradients are wanted, one for each output, or None where that is no float.
    mode: how gradients are taken, as in `Case.mode`. With MICRO_BATCHES they add up over runs.
    initial_gradients: by input, what its gradient holds at first (ACCUMULATE), the upstream
        gradient of its gradient (SECOND), or its tangent (JVP, which has no `upstream`).
    two_devices: the call is invalid, since its operands are to lie on different devices.
    kernel: which of the backend's kernels for this op, if it has several.
    identity: the other way by which to compute the op. helpers: the ops which that may call.
    form: OUT or INPLACE, to call that form of the op. into: the buffers, which are state, that
        then get its results. One that is no operand is among the arguments, under OUT.
    setting: the toggles to set. Their state is read back, and with None they are only read.
    fresh: run it in a process other than the backend's usual one.
    contract: says what each pass needs fresh copies of, and whether a graph may be kept.

    A call makes one run, unless it has one of these:
    steps: a scenario's sequence of runs, in which the calls in `others` may take part.
    tiling: repeat the tensors on the device. With `timed`, time the passes too.
    poison: fill all memory that the kernel gets with this byte, and read every buffer back.
    """

    op: OpSpec
    dtype: str
    arguments: Arguments
    upstream: tuple[Buffer | None, ...] = ()
    two_devices: bool = False
    mode: str = ON
    initial_gradients: Mapping[str, Buffer] = field(default_factory=dict)
    kernel: str | None = None
    identity: str | None = None
    helpers: Mapping[str, OpSpec] = field(default_factory=dict)
    form: str | None = None
    into: tuple[str, ...] = ()
    setting: Mapping[str, str | None] = field(default_factory=dict)
    fresh: bool = False
    contract: Contract = NO_CONTRACT
    steps: Steps = ()
    others: Mapping[str, "Call"] = field(default_factory=dict)
    tiling: Tiling | None = None
    timed: bool = False
    poison: int | None = None

    @property
    def buffers(self) -> dict[str, Buffer]:
        return dict(find_leaves(self.arguments, Buffer))

    @property
    def device(self) -> Device | None:
        """Where the buffers of a large case lie, and its results belong. None means the host."""
        devices = (get_device(buffer.base) for _, buffer in find_leaves(self.arguments, Buffer))
        return next(filter(None, devices), None)

    def find_owners(self) -> dict[str, str]:
        """Map each argument that lies in the memory of an earlier one to that one."""
        first: dict[int, str] = {}
        owners = {name: first.setdefault(id(b.base), name) for name, b in self.buffers.items()}
        return {name: owner for name, owner in owners.items() if name != owner}

    @property
    def graph(self) -> Graph | None:
        return self.arguments.get(GRAPH)

    @property
    def is_plain(self) -> bool:
        """True for one ordinary run with no toggles."""
        return self.mode == ON and not (self.steps or self.setting or self.poison)

    @property
    def is_seeded(self) -> bool:
        return any(isinstance(step, Seed) for step in self.steps)

    @property
    def is_multi_device(self) -> bool:
        """True if the call's tensors lie on several devices."""
        return any(buffer.shard for buffer in self.buffers.values())

    @property
    def all_buffers(self) -> dict[str, Buffer]:
        """The arguments' buffers, and the upstream gradients named by position: `upstream.0`."""
        return self.buffers | dict(find_leaves({UPSTREAM: list(self.upstream)}, Buffer))

    def with_buffers(self, by_name: Mapping[str, Buffer]) -> "Call":
        upstream = substitute({UPSTREAM: list(self.upstream)}, by_name)[UPSTREAM]
        arguments = substitute(self.arguments, by_name)
        return replace(self, arguments=arguments, upstream=tuple(upstream))

    def with_contract(self, contract: Contract) -> "Call":
        others = {name: replace(call, contract=contract) for name, call in self.others.items()}
        return replace(self, contract=contract, others=others)

    def to_host(self) -> "Call":
        """Return the call with NumPy's arrays alone. Calls that shared a buffer still share it."""
        moved: dict[int, Buffer] = {}

        def move_buffers(buffers: Mapping[str, Buffer]) -> dict[str, Buffer]:
            for buffer in buffers.values():
                if id(buffer) not in moved:
                    moved[id(buffer)] = replace(buffer, base=move_to(None, buffer.base))
            return {name: moved[id(buffer)] for name, buffer in buffers.items()}

        def move(call: Call) -> Call:
            call = call.with_buffers(move_buffers(call.all_buffers))
            return replace(call, initial_gradients=move_buffers(call.initial_gradients))

        return replace(move(self), others={name: move(c) for name, c in self.others.items()})

    def without_gradients(self) -> "Call":
        """Return the forward pass alone. Calls that shared a buffer still share it."""
        buffers = [b for call in (self, *self.others.values()) for b in call.buffers.values()]
        frozen = {id(buffer): replace(buffer, requires_grad=False) for buffer in buffers}

        def freeze(call: Call) -> Call:
            call = call.with_buffers({name: frozen[id(b)] for name, b in call.buffers.items()})
            return replace(call, upstream=(), mode=ON, initial_gradients={})

        return replace(freeze(self), others={name: freeze(c) for name, c in self.others.items()})


@dataclass(frozen=True)
class ExecutionError:
    """Why a call stopped early. "malformed" is a return value that is no tensor on the device."""

    kind: Literal["unsupported", "exception", "malformed", "crash"]
    message: str
    stage: Literal["forward", "backward"] = "forward"


FORWARD_ONLY = ExecutionError("unsupported", "the backend lists it in `forward_only`", "backward")


@dataclass(frozen=True)
class GuardBands:
    """The guard bands around what a kernel allocated.

    allocations: a description of each. written: for each, the bytes changed before and after it.
    """

    allocations: list[str]
    written: Array


@dataclass
class Outcome:
    """What a call gave. With steps or a tiling, its tensors are in `runs`.

    gradients: by input, or None where the kernel gave none.
    second: second derivatives, by input and by the position of an upstream gradient.
    tangents: forward-mode derivatives, by the position of the output.
    state: the whole memory of each buffer that the op updates.
    memory, bands: after a call with poison, the other buffers' memory, and the guard bands.
    runs: each run's outcome by name. `error` is then the first among theirs.
    toggle_states: the state of the call's toggles, where the backend can tell.
    timings: for a timed call, the seconds on the device of the FORWARD pass and of BOTH passes.
    counts: what a block's runs did, as docs/blocks.md lists it.
    seconds: how long the call took. sanitizer_report: what a sanitizer reported meanwhile.
    """

    # One run's results.
    precision: Precision = field(default_factory=Precision)
    outputs: list[Returned] = field(default_factory=list)
    gradients: dict[str, Returned | None] = field(default_factory=dict)
    second: dict[str | int, Returned | None] = field(default_factory=dict)
    tangents: dict[int, Returned] = field(default_factory=dict)
    state: dict[str, Array] = field(default_factory=dict)
    memory: dict[str, Array] = field(default_factory=dict)
    bands: GuardBands | None = None
    error: ExecutionError | None = None
    # Facts about the call as a whole.
    runs: dict[str, "Outcome"] = field(default_factory=dict)
    toggle_states: dict[str, str] = field(default_factory=dict)
    timings: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    seconds: float = 0
    sanitizer_report: str = ""

    @property
    def is_crash(self) -> bool:
        return self.error is not None and self.error.kind == "crash"

    @property
    def all_runs(self) -> list["Outcome"]:
        """The named runs, or this outcome itself if it has none."""
        return [*self.runs.values()] or [self]

    @staticmethod
    def combine(runs: dict[str, "Outcome"]) -> "Outcome":
        """Gather a call's runs into one outcome. A crash stands for them all."""
        crash = next((run for run in runs.values() if run.is_crash), None)
        errors = (run.error for run in runs.values() if run.error)
        return crash or Outcome(error=next(errors, None), runs=runs)

    def set_precision(self, precision: Precision) -> None:
        for outcome in (self, *self.runs.values()):
            outcome.precision = precision


class Executor(Protocol):
    """A kernel as a check sees it, whichever process it runs in."""

    @property
    def toggles(self) -> Mapping[str, Toggle]: ...

    @property
    def may_vary(self) -> bool:
        """True if the kernel is declared non-deterministic."""

    @property
    def timeout(self) -> float:
        """The seconds that all of a case's calls may take together."""

    def execute(self, call: Call) -> Outcome: ...
