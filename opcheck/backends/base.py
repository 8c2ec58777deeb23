"""The interface that a backend implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any

from opcheck.call import Call, Outcome, Trouble
from opcheck.precision import Precision
from opcheck.spec import OpSpec

Kernel = Callable[..., Any]

_LONGEST_MESSAGE = 2000


class Backend(ABC):
    """name: what results call it: letters, digits, "-", "_" and ".".

    ops: the kernels by op name. An op that is not listed is `unsupported`. For an op
        with several kernels, a mapping of them by name.
    extensions: whether the kernels take calls beyond PyTorch's signatures.
    known_issues: the path of a known-issues file, relative to the file that defines the class.
    """

    name: str
    ops: Mapping[str, Kernel | Mapping[str, Kernel]] = {}
    extensions: bool = False
    known_issues: str | PathLike[str] | None = None

    def missing(self) -> str | None:
        """Why the backend cannot run on this machine and what would help, or None if it can."""
        return None

    def setup(self) -> None:  # noqa: B027
        """Set process-wide flags. Called once, in a process that the backend has to itself."""

    def environment(self) -> dict[str, str]:
        """Library versions and the device. Known issues are matched against these."""
        return {}

    def precision(self, op: OpSpec, dtype: str) -> Precision:
        """The arithmetic that the op uses under the flags now in force."""
        return Precision()

    def card(self) -> str:
        """Names the device's memory on this machine. Large cases take turns on each."""
        return "host"

    def kernels(self, op: str) -> dict[str | None, Kernel]:
        """An op's kernels by name. A lone one has none."""
        entry = self.ops.get(op, {})
        return {None: entry} if callable(entry) else dict(entry.items())

    @abstractmethod
    def execute(self, call: Call) -> Outcome:
        """Run forward, and backward if the call has upstream gradients."""


def trouble_from(error: Exception, in_backward: bool) -> Trouble:
    return Trouble(
        "unsupported" if isinstance(error, NotImplementedError) else "exception",
        f"{type(error).__name__}: {error}"[:_LONGEST_MESSAGE],
        "backward" if in_backward else "forward",
    )
