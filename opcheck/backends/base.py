"""The interface that a backend implements."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from fnmatch import fnmatchcase
from os import PathLike
from typing import Any

from opcheck.core.call import FORWARD_ONLY, Call, ExecutionError, Outcome
from opcheck.core.case import JVP, OUT
from opcheck.core.contract import Contract
from opcheck.core.precision import Precision
from opcheck.core.spec import OpSpec
from opcheck.core.toggles import Toggle

Kernel = Callable[..., Any]

HOST = "host"
# If this variable is 0, each tensor of the backend `cupy` gets an allocation of its own.
POOL_VARIABLE = "OPCHECK_MEMORY_POOL"
_LONGEST_MESSAGE = 2000
_RAN_OUT = "it ran out of memory: "
_OUT_OF_MEMORY = re.compile(
    r"^OutOfMemory|^\w*Error: .*([Oo]ut of memory|can't allocate memory|bad_alloc)"
)


class LibraryCorrupted(RuntimeError):
    """The kernel left its library unfit for further calls in this process."""


class MalformedResult(Exception):
    """The kernel returned something other than tensors on its device."""


class Backend(ABC):
    """A set of kernels under test, and the way to run them.

    name: what results call it: letters, digits, "-", "_" and ".".
    ops: the kernels by op name. An op that is not listed is `unsupported`. For an op
        with several kernels, a mapping of them by name.
    out_ops: by op, the kernel that also takes `out=`, and writes its results there.
    inplace_ops: by op, the kernel that writes its results over its first operands.
    extensions: whether the kernels take calls beyond PyTorch's signatures.
    known_issues: the path of a known-issues file, relative to the file that defines the class.
    nondeterministic: the ops whose bits may vary outside deterministic mode, as globs on `op`
        or on `op/kernel`.
    toggles: its own environment variables.
    forward_only: the ops that have no backward pass, as globs on `op` or on `op/kernel`.
    missing_dtypes: by a glob on `op`, the dtypes that its kernels are not meant for.
    contracts: by a glob on `op`, what its kernels demand and may destroy.
    takes_torch_arrays: whether `execute` takes the buffers of a large case, which lie in PyTorch's
        memory. If not, they are copied to the host first.
    """

    name: str
    ops: Mapping[str, Kernel | Mapping[str, Kernel]] = {}
    out_ops: Mapping[str, Kernel] = {}
    inplace_ops: Mapping[str, Kernel] = {}
    extensions: bool = False
    known_issues: str | PathLike[str] | None = None
    nondeterministic: Sequence[str] = ()
    toggles: Sequence[Toggle] = ()
    forward_only: Sequence[str] = ()
    missing_dtypes: Mapping[str, Sequence[str]] = {}
    contracts: Mapping[str, Contract] = {}
    takes_torch_arrays: bool = False

    def missing(self) -> str | None:
        """Say why the backend cannot run on this machine and what would help, or return None."""
        return None

    def setup(self) -> None:  # noqa: B027
        """Set process-wide flags. Called once, in a process that the backend has to itself."""

    def environment(self) -> dict[str, str]:
        """Return library versions and the device. Known issues are matched against these."""
        return {}

    def precision(self, op: OpSpec, dtype: str) -> Precision:
        """Return the arithmetic that the op uses under the flags now in force."""
        return Precision()

    def compile(self, program: Kernel) -> Kernel:
        """Return what runs in place of a program: an op or a block as a function of tensors."""
        return program

    def common_toggles(self) -> Sequence[Toggle]:
        """Return the shipped toggles that apply to this backend's device."""
        return ()

    def switched(self, name: str, value: str) -> AbstractContextManager[object]:
        """Hold the flags that a toggle stands for. Its environment variable is already set."""
        return nullcontext()

    def toggle_state(self, name: str) -> str | None:
        """Read back what a toggle controls, or return None if that cannot be done."""
        return None

    def captures(self) -> Sequence[str] | None:
        """List the values of OPCHECK_CUDA_GRAPHS to try, or return None to run no blocks."""
        return None

    def card(self) -> str:
        """Name the device on this machine. Large cases take turns on each device."""
        return HOST

    def measure_free_memory(self) -> int | None:
        """Return the bytes that are free on its card, or None if that is unknown."""
        return None

    def kernels(self, op: str) -> dict[str | None, Kernel]:
        """Return an op's kernels by name. The name of an op's only kernel is None."""
        entry = self.ops.get(op, {})
        return {None: entry} if callable(entry) else dict(entry.items())

    @abstractmethod
    def execute(self, call: Call) -> Outcome:
        """Run forward, and backward if the call has upstream gradients."""


def execute_call(backend: Backend, call: Call) -> Outcome:
    """Execute a call under its toggles, and then restore the environment and the flags."""
    if not call.setting:
        return _execute_declared_passes(backend, call)
    with ExitStack() as restore:
        try:
            restore.enter_context(apply_setting(backend, call.setting))
            states = {name: backend.toggle_state(name) for name in call.setting}
        except Exception as error:
            return Outcome(error=classify_exception(error, in_backward=False))
        outcome = _execute_declared_passes(backend, call)
    outcome.toggle_states = {name: str(s) for name, s in states.items() if s is not None}
    return outcome


@contextmanager
def apply_setting(backend: Backend, setting: Mapping[str, str | None]) -> Iterator[None]:
    """Hold the variables and the backend's flags of the toggles that have a value."""
    with ExitStack() as restore:
        for name, value in setting.items():
            if value is not None:
                restore.enter_context(_set_variable(name, value))
                restore.enter_context(backend.switched(name, value))
        yield


def _execute_declared_passes(backend: Backend, call: Call) -> Outcome:
    """Execute a call, and leave out the derivatives where the backend declares none."""
    if not ((call.upstream or call.mode == JVP) and backend.forward_only):
        return backend.execute(call)
    ops = [node.op.name for node in call.graph.nodes] if call.graph else [call.op.name]
    names = [*ops, f"{call.op.name}/{call.kernel}"] if call.kernel else ops
    if not any(fnmatchcase(name, glob) for name in names for glob in backend.forward_only):
        return backend.execute(call)
    outcome = backend.execute(call.without_gradients())
    for run in (outcome, *outcome.runs.values()):
        run.error = run.error or FORWARD_ONLY
    return outcome


def list_general_kernels(backend: Backend) -> dict[str, Kernel]:
    """Return each op's most general kernel, which is the last one that the backend lists."""
    return {op: [*backend.kernels(op).values()][-1] for op in backend.ops}


def get_form_kernels(backend: Backend, form: str) -> Mapping[str, Kernel]:
    return backend.out_ops if form == OUT else backend.inplace_ops


def classify_exception(error: Exception, in_backward: bool) -> ExecutionError:
    text = f"{type(error).__name__}: {error}"[:_LONGEST_MESSAGE]
    text = "\n".join([text, *getattr(error, "__notes__", ())[:1]])
    stage: Any = "backward" if in_backward else "forward"
    if isinstance(error, MalformedResult):
        return ExecutionError("malformed", str(error), stage)
    if isinstance(error, NotImplementedError):
        return ExecutionError("unsupported", text, stage)
    if isinstance(error, LibraryCorrupted):
        return ExecutionError("crash", text, stage)
    # This counts as a crash, since the process may well be holding on to what it took.
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(text):
        return ExecutionError("crash", _RAN_OUT + text, stage)
    return ExecutionError("exception", text, stage)


def is_out_of_memory(error: ExecutionError | None) -> bool:
    return error is not None and error.message.startswith(_RAN_OUT)


@contextmanager
def _set_variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before
