"""What differs between libraries, beside their templates. This reads the backend's live state."""

import sys
from collections.abc import Iterator
from functools import reduce
from typing import Any

from opcheck.backends.arrays.adapter import list_dtypes
from opcheck.backends.arrays.backend import ArrayBackend
from opcheck.core.call import Buffer, Call
from opcheck.core.dtypes import ML_DTYPES, get_dtype_name
from opcheck.tools.repro.source import is_shipped, quote
from opcheck.tools.repro.spec import NoScript

# The flags under torch.backends that choose kernels or their precision, with PyTorch's defaults.
_TORCH_FLAGS: dict[str, dict[str, list[object]]] = {
    "cpu": {
        "mkldnn.enabled": [True],
        **{f"mkldnn.{op}.fp32_precision": ["none", "ieee"] for op in ("matmul", "conv", "rnn")},
    },
    "cuda": {
        "cudnn.enabled": [True],
        "cudnn.benchmark": [False],
        "cudnn.deterministic": [False],
        "cuda.matmul.allow_fp16_accumulation": [False],
        "cuda.matmul.allow_fp16_reduced_precision_reduction": [True],
        "cuda.matmul.allow_bf16_reduced_precision_reduction": [True],
    },
}
_ATTENTION_KERNELS = ("flash", "mem_efficient", "cudnn", "math")


class Library:
    """How a script uses NumPy. The other libraries override what differs."""

    # The template whose helpers are added to the common ones, or replace them.
    template = "numpy"
    has_autograd = False
    # The environment variables that its backends set for themselves.
    variables: tuple[str, ...] = ()
    # The expression for a tensor without its history.
    detach = "{}"
    # The statement that waits for a run's tensors, and so notices a lost device.
    synchronize = ""
    # The decorator with which opcheck's base class compiles a kernel.
    compiler = ""

    def __init__(self, backend: Any) -> None:
        self.backend = backend

    def has_backward_kernel(self, call: Call) -> bool:
        """True if the call's backward pass is written by hand."""
        return call.op.name in getattr(self.backend, "backward", {}) and not call.identity

    def list_settings(self, call: Call) -> Iterator[str]:
        """Yield the statements that put the library into the state that it now has."""
        yield 'np.seterr(all="ignore")'

    def format_tensor(self, name: str, buffer: Buffer) -> str:
        """Return the expression that builds a tensor from the data stored under `name`."""
        return f"tensor({self._format_arguments(name, buffer)})"

    def _format_dtype(self, name: str) -> str:
        return f"ml_dtypes.{name}" if name in ML_DTYPES else f"np.{name}"

    def _format_arguments(self, name: str, buffer: Buffer) -> str:
        dtype = self._format_dtype(get_dtype_name(buffer.base.dtype))
        words = [quote(name), dtype, str(tuple(map(int, buffer.shape)))]
        if not buffer.entries:
            words += [f"strides={tuple(map(int, buffer.strides))}"]
            words += [f"offset={buffer.offset}"] if buffer.offset else []
        return ", ".join(words)


class Cupy(Library):
    template = "cupy"
    synchronize = "cupy.cuda.Device().synchronize()"

    def list_settings(self, call: Call) -> Iterator[str]:
        if index := (self.backend.device or "").partition(":")[2]:
            yield f"cupy.cuda.Device({int(index)}).use()"


class Jax(Library):
    template = "jax"
    has_autograd = True
    variables = ("XLA_FLAGS",)
    detach = "jax.lax.stop_gradient({}[...])"
    synchronize = "jax.block_until_ready(vars({run}))"
    compiler = "jax.jit"

    def list_settings(self, call: Call) -> Iterator[str]:
        if call.is_seeded:
            raise NoScript("its random keys come from opcheck. Report the case's id instead")
        jax = sys.modules["jax"]
        with self.backend.scope(call.op, list_dtypes(call)):
            if jax.enable_x64.value:
                yield 'jax.config.update("jax_enable_x64", True)'
            if precision := jax.default_matmul_precision.value:
                yield f'jax.config.update("jax_default_matmul_precision", {quote(precision)})'
            device = jax.default_device.value
        platform, index = device.platform, jax.local_devices(backend=device.platform).index(device)
        yield f'jax.config.update("jax_default_device", jax.devices({quote(platform)})[{index}])'

    def format_tensor(self, name: str, buffer: Buffer) -> str:
        array = f"jnp.array({super().format_tensor(name, buffer)})"
        return f"jax.new_ref({array})" if buffer.is_state else array


class Torch(Library):
    template = "torch"
    has_autograd = True
    detach = "{}.detach()"

    def __init__(self, backend: Any) -> None:
        super().__init__(backend)
        if str(backend.device).startswith("cuda"):
            self.synchronize = "torch.cuda.synchronize(DEVICE)"
        if is_a(backend, "TorchCompile"):
            self.compiler = "torch.compile(fullgraph=True, dynamic=False)"

    def list_settings(self, call: Call) -> Iterator[str]:
        torch = sys.modules["torch"]
        kind, backends = torch.device(self.backend.device).type, torch.backends
        yield f"DEVICE = {quote(str(self.backend.device))}"
        for flag, defaults in _TORCH_FLAGS.get(kind, {}).items():
            if (value := reduce(getattr, flag.split("."), backends)) not in defaults:
                yield f"torch.backends.{flag} = {value!r}"
        if kind == "cuda":
            # The older flags, since a kernel that reads those raises once only the newer are set.
            switches = {"cuda.matmul": backends.cuda.matmul, "cudnn": backends.cudnn.conv}
            for owner, switch in switches.items():
                yield f"torch.backends.{owner}.allow_tf32 = {switch.fp32_precision == 'tf32'}"
        if kind == "cpu" and not torch._C._get_nnpack_enabled():
            yield "torch.backends.nnpack.set_flags(False)"
        for kernel in _ATTENTION_KERNELS:
            if not getattr(backends.cuda, f"{kernel}_sdp_enabled")():
                yield f"torch.backends.cuda.enable_{kernel}_sdp(False)"
        if torch.are_deterministic_algorithms_enabled():
            yield "torch.use_deterministic_algorithms(True)"
        if self.compiler and call.upstream:
            yield "functorch_config.donated_buffer = False  # a backward pass may run twice"

    def format_tensor(self, name: str, buffer: Buffer) -> str:
        function = "sparse_tensor" if buffer.entries else "tensor"
        arguments = self._format_arguments(name, buffer) + ', device="cpu"' * buffer.on_host
        return f"{function}({arguments})" + ".requires_grad_()" * buffer.requires_grad

    def _format_dtype(self, name: str) -> str:
        return f"torch.{name}"


def choose_library(backend: Any) -> Library:
    libraries = {"Torch": Torch, "Jax": Jax, "Cupy": Cupy, "Numpy": Library}
    for name, library in libraries.items():
        if is_a(backend, f"{name}Backend"):
            return library(backend)
    if is_shipped(type(backend)):
        raise NoScript(
            f"the kernels of the backend {backend.name} are part of opcheck. Report the case's "
            "rerun command to opcheck instead"
        )
    base = "ArrayBackend" if isinstance(backend, ArrayBackend) else "Backend"
    raise NoScript(
        f"{backend.name} derives from {base} directly, so opcheck makes its calls. Scripts are for "
        "TorchBackend, NumpyBackend, JaxBackend and CupyBackend. Report the rerun command instead"
    )


def is_a(value: object, name: str) -> bool:
    """Test for one of opcheck's classes by name, since importing it would import its library."""
    return any(kind.__name__ == name and is_shipped(kind) for kind in type(value).__mro__)
