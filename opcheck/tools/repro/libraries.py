"""How a script speaks to each library. These run in the backend's process, and read its state."""

import sys
from collections.abc import Iterator
from functools import reduce
from typing import Any

from opcheck.backends.arrays.adapter import list_dtypes
from opcheck.backends.arrays.backend import ArrayBackend
from opcheck.core.call import Buffer, Call
from opcheck.core.dtypes import get_dtype_name
from opcheck.core.operand import CSR
from opcheck.tools.repro.source import Code, Source, quoted
from opcheck.tools.repro.spec import NoScript

PARTS = "opcheck.tools.repro.parts."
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
_ATTENTION = ("flash", "mem_efficient", "cudnn", "math")


class Library:
    """NumPy. parts: the modules in which a helper is looked for, in order."""

    parts: tuple[str, ...] = ("on_numpy", "on_arrays", "common")
    has_strides = True
    # The variables that its backends set for themselves.
    variables: tuple[str, ...] = ()

    def __init__(self, backend: Any) -> None:
        self.backend = backend

    def flags(self, source: Source, call: Call) -> Iterator[str]:
        """The lines that bring the library into the state that it now has."""
        yield f'{source.imported("numpy", alias="np")}.seterr(all="ignore")'

    def dtype(self, source: Source, name: str) -> Code:
        if name == "bfloat16":
            return Code(f"{source.imported('ml_dtypes')}.bfloat16")
        return Code(f"{source.imported('numpy', alias='np')}.{name}")

    def tensor(self, source: Source, name: str, buffer: Buffer) -> str:
        args = [name, self.dtype(source, get_dtype_name(buffer.base.dtype)), buffer.shape]
        return self._made(source, args, _geometry(buffer) if self.has_strides else {})

    def seeding(self, source: Source, seed: int) -> str:
        return f"{source.imported('numpy', alias='np')}.random.seed({seed})"

    def detached(self, source: Source, x: str) -> str:
        return x

    def waiting(self, source: Source) -> Iterator[str]:
        """Until the device is done with the tensors in `found`, or shows that it was lost."""
        yield from ()

    def compiler(self, source: Source) -> str | None:
        """The decorator with which the backend's class in opcheck compiles a kernel."""
        return None

    def _made(self, source: Source, args: list[Any], kwargs: dict[str, Any]) -> str:
        words = [*map(source.of, args), *(f"{k}={source.of(v)}" for k, v in kwargs.items())]
        return f"{source.copied(PARTS + self.parts[0], 'tensor')}({', '.join(words)})"


class Cupy(Library):
    parts = ("on_cupy", "on_arrays", "common")

    def flags(self, source: Source, call: Call) -> Iterator[str]:
        if index := (self.backend.device or "").partition(":")[2]:
            yield f"{source.imported('cupy')}.cuda.Device({int(index)}).use()"

    def seeding(self, source: Source, seed: int) -> str:
        return f"{source.imported('cupy')}.random.seed({seed})"

    def waiting(self, source: Source) -> Iterator[str]:
        yield f"{source.imported('cupy')}.cuda.Device().synchronize()"


class Jax(Library):
    parts = ("on_jax", "on_arrays", "common")
    has_strides = False
    variables = ("XLA_FLAGS",)

    def flags(self, source: Source, call: Call) -> Iterator[str]:
        jax, name = sys.modules["jax"], source.imported("jax")
        with self.backend.scope(call.op, list_dtypes(call)):
            state = {"jax_enable_x64": jax.enable_x64.value}
            state["jax_default_matmul_precision"] = jax.default_matmul_precision.value
            device = jax.default_device.value
        index = jax.local_devices(backend=device.platform).index(device)
        state["jax_default_device"] = Code(f"{name}.devices({quoted(device.platform)})[{index}]")
        for option, value in state.items():
            if value:
                yield f"{name}.config.update({quoted(option)}, {source.of(value)})"

    def tensor(self, source: Source, name: str, buffer: Buffer) -> str:
        array = super().tensor(source, name, buffer)
        return f"{source.imported('jax')}.new_ref({array})" if buffer.is_state else array

    def seeding(self, source: Source, seed: int) -> str:
        raise NoScript("its random keys come from opcheck. Report the case's id instead")

    def detached(self, source: Source, x: str) -> str:
        return f"{source.imported('jax')}.lax.stop_gradient({x}[...])"

    def waiting(self, source: Source) -> Iterator[str]:
        yield f"{source.imported('jax')}.block_until_ready(found)"

    def compiler(self, source: Source) -> str | None:
        return f"{source.imported('jax')}.jit"


class Torch(Library):
    parts = ("on_torch", "common")

    def flags(self, source: Source, call: Call) -> Iterator[str]:
        torch, name = sys.modules["torch"], source.imported("torch")
        kind, backends = torch.device(self.backend.device).type, torch.backends
        yield f"DEVICE = {quoted(str(self.backend.device))}"
        for flag, usual in _TORCH_FLAGS.get(kind, {}).items():
            value = reduce(getattr, flag.split("."), backends)
            if value not in usual:
                yield f"{name}.backends.{flag} = {source.of(value)}"
        if kind == "cuda":
            # The older flags, since a kernel that reads those raises once only the newer are set.
            switches = {"cuda.matmul": backends.cuda.matmul, "cudnn": backends.cudnn.conv}
            for owner, switch in switches.items():
                yield f"{name}.backends.{owner}.allow_tf32 = {switch.fp32_precision == 'tf32'}"
        if kind == "cpu" and not torch._C._get_nnpack_enabled():
            yield f"{name}.backends.nnpack.set_flags(False)"
        for kernel in _ATTENTION:
            if not getattr(backends.cuda, f"{kernel}_sdp_enabled")():
                yield f"{name}.backends.cuda.enable_{kernel}_sdp(False)"
        if torch.are_deterministic_algorithms_enabled():
            yield f"{name}.use_deterministic_algorithms(True)"
        if self.compiler(source) and call.upstream:
            functorch = source.imported("torch._functorch", "config", "functorch_config")
            yield f"{functorch}.donated_buffer = False  # a backward pass may run twice"

    def dtype(self, source: Source, name: str) -> Code:
        return Code(f"{source.imported('torch')}.{name}")

    def tensor(self, source: Source, name: str, buffer: Buffer) -> str:
        args = [name, self.dtype(source, get_dtype_name(buffer.base.dtype)), buffer.shape]
        if buffer.entries:
            sparse = source.copied(PARTS + self.parts[0], "sparse")
            made = str(source.call(sparse, args, {"is_csr": buffer.entries.storage == CSR}))
        else:
            made = self._made(
                source, args, _geometry(buffer) | ({"on": "cpu"} if buffer.on_host else {})
            )
        return made + ".requires_grad_()" * buffer.requires_grad

    def seeding(self, source: Source, seed: int) -> str:
        return f"{source.imported('torch')}.manual_seed({seed})"

    def detached(self, source: Source, x: str) -> str:
        return f"{x}.detach()"

    def waiting(self, source: Source) -> Iterator[str]:
        if str(self.backend.device).startswith("cuda"):
            yield f"{source.imported('torch')}.cuda.synchronize(DEVICE)"

    def compiler(self, source: Source) -> str | None:
        if not is_a(self.backend, "TorchCompile"):
            return None
        return f"{source.imported('torch')}.compile(fullgraph=True, dynamic=False)"


def library_of(backend: Any) -> Library:
    for name, library in {"TorchBackend": Torch, "JaxBackend": Jax, "CupyBackend": Cupy}.items():
        if is_a(backend, name):
            return library(backend)
    if is_a(backend, "NumpyBackend"):
        return Library(backend)
    if type(backend).__module__.startswith("opcheck."):
        raise NoScript(
            f"the kernels of the backend {backend.name} are part of opcheck. Report the case's "
            "rerun command to opcheck instead"
        )
    base = "ArrayBackend" if isinstance(backend, ArrayBackend) else "Backend"
    raise NoScript(
        f"{backend.name} derives from {base} directly, so opcheck makes its calls. Scripts are for "
        "TorchBackend, NumpyBackend, JaxBackend and CupyBackend. Report the rerun command instead"
    )


def is_a(backend: object, name: str) -> bool:
    """By name, since importing the class would import its library."""
    classes = type(backend).__mro__
    return any(c.__name__ == name and c.__module__.startswith("opcheck.") for c in classes)


def _geometry(buffer: Buffer) -> dict[str, Any]:
    return {"strides": buffer.strides} | ({"offset": buffer.offset} if buffer.offset else {})
