"""What a script is to do, whatever its library. It is sent to the backend's process."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from opcheck.core.call import Buffer, Call
from opcheck.core.case import JVP, UPSTREAM
from opcheck.core.steps import Steps

# A script's first line. Only a file that has it is overwritten.
MARK = "# Written by `opcheck repro --script`, which may overwrite it."
REPORT_INSTEAD = "Report the rerun command instead"

# How a script decides. With "checks", it applies the spec's checks to each run. With "raises", the
# call must raise. The others compare bits: of many runs, of one run before and after later calls,
# of two processes, and of two processes of which only the second has the toggles.
Method = Literal["checks", "raises", "repeats", "rereads", "processes", "toggles"]


class NoScript(Exception):
    """Why no script can show the failure, and what to do instead."""


class TensorCheck(NamedTuple):
    """A call of one of the templates' `check_` functions."""

    function: str
    tensor: str
    arguments: tuple[object, ...] = ()


@dataclass(frozen=True)
class ReproSpec:
    summary: list[str]
    call: Call
    outputs: list[str]
    # The scenario's steps that a script can take. Only the runs that are to be judged are read.
    steps: Steps
    runs_backward: bool
    method: Method
    checks: list[TensorCheck]
    # The tensors that were wrong. A method that compares bits compares these.
    tensors: list[str]
    # The environment's variables, beside the call's toggles.
    variables: Mapping[str, str]
    may_crash: bool
    # For a hang, the seconds after which the script ends itself.
    timeout: float | None

    @property
    def calls(self) -> dict[str, Call]:
        """The scenario's calls, by the prefix that their functions have in the script."""
        return {"": self.call} | {f"{name}_": other for name, other in self.call.others.items()}

    def name_buffers(self, call: Call) -> dict[str, Buffer]:
        """Return the tensors that the script makes for a call, by their names there."""
        if call.mode == JVP:
            return call.buffers | {f"tangent.{n}": b for n, b in call.initial_gradients.items()}
        if not self.runs_backward:
            return call.buffers
        upstream = zip(self.outputs, call.upstream, strict=False)
        return (
            call.buffers
            | {f"{UPSTREAM}.{name}": buffer for name, buffer in upstream if buffer}
            | {f"initial.{name}": buffer for name, buffer in call.initial_gradients.items()}
        )


def name_data(prefix: str, tensor: str) -> str:
    """Return a tensor's key in the .npz file. No argument's name has a colon, so none can clash."""
    return f"{prefix.removesuffix('_')}:{tensor}" if prefix else tensor
