"""The shipped backend `cupy`: opcheck's own CUDA kernels, which CuPy loads and launches."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property

from opcheck.backends import driver
from opcheck.backends.base import Backend, list_general_kernels
from opcheck.backends.cupy import compiler, device, flags
from opcheck.backends.cupy.adapter import CupyAdapter
from opcheck.backends.cupy.arrays import fill
from opcheck.backends.cupy.blocks import CupyBlocks
from opcheck.backends.cupy.ops import KERNELS
from opcheck.backends.cupy.staging import staging
from opcheck.backends.cupy.tensor import empty
from opcheck.backends.execution import execute
from opcheck.backends.overlap import Overlapping
from opcheck.blocks.passes import parse_block_toggle
from opcheck.core import toggles
from opcheck.core.arrays import Array
from opcheck.core.call import Call, Outcome
from opcheck.core.errors import require
from opcheck.core.installation import explain_cupy
from opcheck.core.precision import Precision
from opcheck.core.spec import OpSpec

_LEAST_CAPABILITY = 80
_FLAGS = (toggles.TF32.name, toggles.TRUE_FP16.name)
_PROBE_SECONDS = 0.05


class Cupy(Backend, Overlapping):
    name = "cupy"
    ops = KERNELS
    extensions = True

    def missing(self) -> str | None:
        if device.cupy is None:
            return device.explain_absence()
        try:
            compiler.get_nvrtc_version()
        except (ImportError, RuntimeError):
            return explain_cupy(has_nvrtc=False)
        try:
            capability = int(device.cupy.cuda.Device().compute_capability)
            if capability < _LEAST_CAPABILITY:
                return f"its kernels need compute capability 8.0, and the GPU has {capability / 10}"
            staging.read(fill(empty((), "int32"), 1))
        except compiler.CompileError as error:
            return f"NVRTC {compiler.get_nvrtc_version()} fails: {error}"
        except Exception as error:
            return device.explain_unusable(error)
        return None

    def setup(self) -> None:
        device.set_up()

    def environment(self) -> dict[str, str]:
        return {
            "cupy": device.cupy.__version__,
            "nvrtc": compiler.get_nvrtc_version(),
            "device": device.get_properties()["name"].decode(),
        }

    def precision(self, op: OpSpec, dtype: str) -> Precision:
        return flags.read_precision(op.family, dtype)

    def common_toggles(self) -> Sequence[toggles.Toggle]:
        """Include deterministic mode, in which this backend always is."""
        for_ops = toggles.TF32, toggles.TRUE_FP16, toggles.DETERMINISTIC, toggles.LAUNCH_BLOCKING
        return *for_ops, *toggles.FOR_BLOCKS.values()

    def captures(self) -> Sequence[str]:
        return ["1"]

    def switched(self, name: str, value: str) -> AbstractContextManager[object]:
        """Only validate the value, since kernels read their flags on each call."""
        if name == toggles.CUDA_GRAPHS.name:
            require(f"value of {name}", value, ["0", *self.captures()])
        if name in toggles.FOR_BLOCKS:
            return nullcontext(parse_block_toggle(name, value))
        return nullcontext(name in _FLAGS and flags.is_on(name))

    def toggle_state(self, name: str) -> str | None:
        if name in _FLAGS:
            return "on" if flags.is_on(name) else "off"
        if name == toggles.DETERMINISTIC.name:
            return "on"
        return _probe_launch_mode() if name == toggles.LAUNCH_BLOCKING.name else None

    def card(self) -> str:
        return device.read_card_uuid()

    def execute(self, call: Call) -> Outcome:
        return execute(self._adapter, call)

    @cached_property
    def block_runner(self) -> CupyBlocks:
        return CupyBlocks(self, list_general_kernels(self))

    @cached_property
    def _adapter(self) -> CupyAdapter:
        return CupyAdapter(self, self.block_runner)

    def mark(self) -> Array | None:
        try:
            host, mapped = staging.reserve((), "int8")
            host[...] = 0
            fill(mapped, 1)
        except RuntimeError:  # the device is lost already
            return None
        return None if staging.is_full else host


@cache
def _probe_launch_mode() -> str:
    x = fill(empty((), "int32"), 1)
    driver.hold_up(device.get_stream().ptr, _PROBE_SECONDS)
    fill(x, 1)
    return "blocking" if device.get_stream().done else "asynchronous"
