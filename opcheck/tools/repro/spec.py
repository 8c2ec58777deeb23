"""What a script is to do, whatever its library. It goes to the backend's process."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from opcheck.core.call import Buffer, Call
from opcheck.core.case import UPSTREAM

# A script's first line. Only a file that has it is overwritten.
MARK = "# Written by `opcheck repro --script`, which may overwrite it."
COMPANION, OTHER = "companion", "other."

# once: a plain run. raises: one that must raise. repeats: the same run many times.
# processes: the same run in another process. toggled: likewise, with the setting only there.
# held: a run whose results are read again after the other call. interleaved: the other call
# between the two passes. after: the other call first, in the same memory.
Course = Literal[
    "once", "raises", "repeats", "processes", "toggled", "held", "interleaved", "after"
]


class NoScript(Exception):
    """Why no script shows the failure, and what to do."""


class Test(NamedTuple):
    """kind: values, logits, overall, storage, written, or bits for a comparison of two runs."""

    kind: str
    tensor: str
    details: tuple[object, ...] = ()


@dataclass(frozen=True)
class Scene:
    """variables: the environment's, beside those of the call's setting.

    timeout: after which the script is to end itself, if the fault is a hang.
    """

    summary: str
    call: Call
    outputs: list[str]
    course: Course
    tests: list[Test]
    runs_backward: bool
    variables: Mapping[str, str] = field(default_factory=dict)
    may_crash: bool = False
    timeout: float | None = None

    def buffers(self, call: Call) -> dict[str, Buffer]:
        """By the names that the script has for them."""
        upstream = zip(self.outputs, call.upstream if self.runs_backward else (), strict=False)
        initial_gradients = call.initial_gradients.items() if self.runs_backward else ()
        return (
            call.buffers
            | {f"{UPSTREAM}.{name}": buffer for name, buffer in upstream if buffer}
            | {f"{COMPANION}.{name}": buffer for name, buffer in initial_gradients}
        )
