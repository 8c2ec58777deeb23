"""Sends PyTorch's tensors, custom ops, compiled functions and settings to another process."""

import inspect
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from operator import attrgetter
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch._library import custom_ops
from torch.nn.utils.parametrize import is_parametrized

from opcheck.backends.torch.variants import override_attribute
from opcheck.backends.transfer import Reduced, Transfer
from opcheck.core.torch.array import BITS, TorchArray, wrap
from opcheck.core.torch.tf32 import hold_tf32

# Of a tensor with more elements only a sample is sent, since a pipe takes seconds for each GB.
MAX_SENT = 2**22
_SAMPLE = 2**16
_PRECISIONS = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv")
# Attributes of `torch.backends`.
_FLAGS = (
    *("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "mkldnn.enabled"),
    "cuda.matmul.allow_fp16_accumulation",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    *(f"{switch}.fp32_precision" for switch in _PRECISIONS),
)
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")
_OP_CALLBACKS = ("_abstract_fn", "_setup_context_fn", "_backward_fn")


class TorchTransfer(Transfer):
    preload = "opcheck.backends.torch.function"

    def reduce(self, value: Any, is_imported: Callable[[ModuleType], bool]) -> Reduced | None:
        if isinstance(value, TorchArray):
            x = value.tensor
            return wrap, (x if _is_sampled(x) else x.clone(),)  # a view would send all its storage
        if isinstance(value, Tensor):
            return _reduce_to_sample(value) if _is_sampled(value) else _reduce_codes(value)
        if isinstance(value, nn.Module) and is_parametrized(value):  # it refuses to be pickled
            return _make_blank, (type(value),), dict(vars(value)), None, None, _set_attributes
        if isinstance(value, custom_ops.CustomOpDef):
            return _reduce_custom_op(value, is_imported)
        if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            definition = custom_ops.OPDEFS.get("::".join(str(value).split(".")[:2]))
            return _find_op, (str(value), definition)
        return _reduce_compiled(value) if "torch._dynamo" in sys.modules else None

    def capture_settings(self) -> Callable[[], AbstractContextManager[object]]:
        flags = {path: attrgetter(path)(torch.backends) for path in _FLAGS}
        values = [getter() for getter, _ in _list_accessors()]
        casts = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
        autocast = {kind: torch.get_autocast_dtype(kind) for kind in casts}
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        libraries = sorted(torch.ops.loaded_libraries)
        places = torch.get_default_device(), gpu
        return partial(_hold_settings, flags, values, autocast, *places, libraries)

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def measure_held_memory(self) -> int:
        return torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0


def _list_accessors() -> list[tuple[Callable[[], Any], Callable[[Any], object]]]:
    """List the getter and the setter of each setting that is no attribute."""
    cuda = torch.backends.cuda
    return [
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        *(
            (getattr(cuda, f"{name}_sdp_enabled"), getattr(cuda, f"enable_{name}_sdp"))
            for name in _ATTENTION_KERNELS
        ),
    ]


@contextmanager
def _hold_settings(
    flags: dict[str, object],
    values: list[object],
    autocast: dict[str, torch.dtype],
    default_device: torch.device,
    gpu: int | None,
    libraries: list[str],
) -> Iterator[None]:
    """Change only what differs, since some of PyTorch's flags cannot be set back."""
    for path in libraries:
        torch.ops.load_library(path)
    with ExitStack() as restore:
        on_gpu = [f"{switch}.fp32_precision" for switch in _PRECISIONS[:3]]
        if any(attrgetter(path)(torch.backends) != flags[path] for path in on_gpu):
            restore.enter_context(hold_tf32(flags[on_gpu[0]] == "tf32"))
        for path, value in flags.items():
            if attrgetter(path)(torch.backends) != value:
                owner, _, name = path.rpartition(".")
                switch = attrgetter(owner)(torch.backends)
                restore.enter_context(override_attribute(switch, name, value))
        for (getter, setter), value in zip(_list_accessors(), values, strict=True):
            if getter() != value:
                restore.callback(setter, getter())
                setter(value)
        if gpu is not None:
            torch.cuda.set_device(gpu)
        if default_device.type != "cpu":
            restore.enter_context(default_device)
        for kind, dtype in autocast.items():
            restore.enter_context(torch.autocast(kind, dtype))
        restore.enter_context(_skip_triton_timing())
        yield


def _skip_triton_timing() -> AbstractContextManager[None]:
    """Have Triton's autotuners run each config just once, since the parent will time them too."""
    if not (module := sys.modules.get("triton.runtime.autotuner")):
        return nullcontext()
    bench = module.Autotuner._bench

    def run_once(launch: Callable[[], object], **_: object) -> list[float]:
        launch()
        return [0.0] * 3

    def bench_briefly(tuner: Any, *args: Any, **kwargs: Any) -> object:
        if not getattr(tuner, "cache_results", False):  # else the parent will read these timings
            tuner.do_bench = run_once
        return bench(tuner, *args, **kwargs)

    return override_attribute(module.Autotuner, "_bench", bench_briefly)


def _is_sampled(x: Tensor) -> bool:
    """True for a large tensor of numbers or bytes. Indices and masks must stay as they are."""
    is_plain = type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided and not x.is_meta
    is_data = x.is_floating_point() or x.dtype in (torch.int8, torch.uint8)
    return is_plain and is_data and x.numel() > MAX_SENT


def _reduce_to_sample(x: Tensor) -> Reduced:
    extent = 1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
    first = x.detach().as_strided((min(extent, _SAMPLE),), (1,)).cpu()
    # The gaps of a view hold NaN, which must not come to lie in its elements.
    bits = first.view(BITS[x.itemsize])
    is_number = ~(bits if x.dtype is torch.float4_e2m1fn_x2 else first).float().isnan()
    sample = bits[is_number] if is_number.any() else bits.clone()
    geometry = extent, tuple(x.shape), x.stride()
    facts = x.dtype, x.device, type(x), x.requires_grad
    return _repeat_sample, (sample, geometry, *facts), vars(x), None, None, _set_attributes


def _reduce_codes(x: Tensor) -> Reduced | None:
    """Send float8 as bytes. PyTorch pickles such a tensor, but cannot load it again."""
    if type(x) not in (Tensor, nn.Parameter) or not (x.is_floating_point() and x.itemsize == 1):
        return None
    facts = x.dtype, type(x), x.requires_grad
    return _view_as, (x.detach().view(torch.uint8), *facts), vars(x), None, None, _set_attributes


def _view_as(bits: Tensor, dtype: torch.dtype, kind: type[Tensor], requires_grad: bool) -> Tensor:
    x = bits.view(dtype).requires_grad_(requires_grad)
    return nn.Parameter(x, requires_grad) if kind is nn.Parameter else x


def _make_blank(cls: type) -> object:
    return object.__new__(cls)


def _set_attributes(owner: object, attributes: dict[str, object]) -> None:
    vars(owner).update(attributes)


def _repeat_sample(
    sample: Tensor,
    geometry: tuple[int, tuple[int, ...], tuple[int, ...]],
    dtype: torch.dtype,
    device: torch.device,
    kind: type[Tensor],
    requires_grad: bool,
) -> Tensor:
    extent, shape, strides = geometry
    memory = sample.to(device).repeat(math.ceil(extent / len(sample))).view(dtype)
    x = memory.as_strided(shape, strides).detach().requires_grad_(requires_grad)
    return nn.Parameter(x, requires_grad) if kind is nn.Parameter else x


def _find_op(path: str, _definition: object) -> object:
    """Look an op up. Its definition, if it has one, was sent only to be registered first."""
    return attrgetter(path)(torch.ops)


def _reduce_custom_op(op: Any, is_imported: Callable[[ModuleType], bool]) -> Reduced:
    module = inspect.getmodule(op._init_fn)
    if module and "<locals>" not in op._init_fn.__qualname__ and is_imported(module):
        return _find_custom_op, (op._qualname, module)
    kernels = {
        kind: inspect.getclosurevars(wrapper.__wrapped__).nonlocals["fn"]
        for kind, wrapper in op._backend_fns.items()
    }
    state = kernels, {name: getattr(op, name) for name in _OP_CALLBACKS}
    definition = op._namespace, op._name, op._schema, op._init_fn
    return type(op), definition, state, None, None, _register_kernels


def _find_custom_op(name: str, _module: ModuleType) -> object:
    return custom_ops.OPDEFS[name]


def _register_kernels(op: Any, state: tuple[dict[str | None, Any], dict[str, Any]]) -> None:
    kernels, callbacks = state
    for kind, kernel in kernels.items():
        op.register_kernel(kind, kernel)
    vars(op).update(callbacks)


def _reduce_compiled(value: Any) -> Reduced | None:
    """Have what `torch.compile` or `torch.compiler.disable` returned made anew."""
    from torch._dynamo.eval_frame import DisableContext, OptimizedModule

    context: Any
    original: Any
    if isinstance(value, OptimizedModule):
        context, original = value.dynamo_ctx, value._orig_mod
    elif isinstance(value, FunctionType) and value.__globals__ is _get_dynamo_globals():
        context = inspect.getclosurevars(value).nonlocals.get("self")
        if (original := getattr(value, "_torchdynamo_orig_callable", None)) is None:
            return None
    else:
        return None
    if isinstance(context, DisableContext):
        return torch.compiler.disable, (original,)
    compiler = context.callback
    while hasattr(compiler, "_torchdynamo_orig_backend"):
        compiler = compiler._torchdynamo_orig_backend
    return _compile, (original, compiler, context.fullgraph, context._dynamic)


def _get_dynamo_globals() -> dict[str, Any]:
    return vars(sys.modules["torch._dynamo.eval_frame"])


def _compile(original: Any, compiler: Any, fullgraph: bool, dynamic: bool | None) -> object:
    return torch._dynamo.optimize(compiler, nopython=fullgraph, dynamic=dynamic)(original)
