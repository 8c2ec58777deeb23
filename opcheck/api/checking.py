"""`opcheck.check`: one function against the catalogue, in the caller's process."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from os import PathLike
from pkgutil import resolve_name
from typing import Any

from opcheck.api.block import Block
from opcheck.api.forms import add_forms
from opcheck.api.options import CallOptions, parse_names
from opcheck.api.progress import show_progress
from opcheck.api.reporting import reported
from opcheck.api.running import get_source_name, run_checks
from opcheck.api.schedule import Results
from opcheck.backends.base import Backend, Kernel
from opcheck.core.case import INPLACE, OUT, Case
from opcheck.core.contract import Contract
from opcheck.core.dtypes import DEFAULT_FLOATS
from opcheck.core.errors import UsageError, require
from opcheck.core.precision import Precision
from opcheck.core.spec import OpSpec
from opcheck.core.toggles import Toggle
from opcheck.reference.definition import ALL_OPS, USERS_OPS
from opcheck.reference.frontends.blocks import load_user_blocks
from opcheck.runner.catalogue import load_op_packages

_LIBRARIES = {
    "numpy": "opcheck.backends:NumpyBackend",
    "cupy": "opcheck.backends.cupy:CupyBackend",
    "jax": "opcheck.backends.jax:JaxBackend",
}


@reported
def check(
    op: str | Block | Callable[..., Any],
    kernel: Callable[..., Any] | None = None,
    *,
    arrays: str = "torch",
    backward: Callable[..., Any] | None = None,
    out: Callable[..., Any] | None = None,
    inplace: Callable[..., Any] | None = None,
    device: Any = None,
    dtypes: Iterable[Any] | str | None = None,
    level: str = "standard",
    seed: int = 0,
    precision: Precision | None = None,
    contract: Contract | None = None,
    deterministic: bool = True,
    toggles: Iterable[Toggle] = (),
    known: str | PathLike[str] | None = None,
    where: Callable[[Case], object] | str | None = None,
    gradients: bool = True,
    checks: Iterable[str] | str | None = None,
    extensions: bool = False,
    strict: bool = False,
) -> Results:
    """Check a function, called as `op` is, against the reference.

    A block takes no function: its nodes run on PyTorch's own.
    Raises CheckFailed if a case fails or if anything that was asked for went unjudged, and
    UsageError on bad arguments.

    arrays: what the function takes and returns: those of "torch", "numpy", "cupy" or "jax".
    backward: a hand-written backward pass. It takes the upstream gradient, then the same arguments.
    out: the form that also takes `out=`. By default the function, if it has that parameter.
    inplace: the form that writes its results over its first operands. By default the function
        with `inplace=True`, if it has that parameter.
    device: by default the CPU for PyTorch, and otherwise the library's own default.
    dtypes: by name or as a library's own. By default the floating-point types that it takes.
    precision: the kernel's arithmetic. By default it is read from PyTorch's flags.
    deterministic: False for a kernel whose bits may vary outside PyTorch's deterministic mode.
    toggles: environment variables that the kernel reads on each call, so with fresh=False.
    known: a known-issues file.
    where: keeps the cases for which it is true, or whose id matches it as a glob.
    gradients: False for a kernel that has no backward pass.
    checks: by default those that are safe in the caller's process, which leaves out "invalid"
        and "large".
    extensions: also make the calls that go beyond PyTorch's signature.
    strict: `imprecise` results fail too.
    level: "quick", "standard" or "full".
    seed: seeds the data.
    contract: an `opcheck.Contract`, which says what the kernel demands and may destroy.
    """
    __tracebackhide__ = True
    require("library for arrays=", arrays, ["torch", *_LIBRARIES])
    if not (backward is None or (callable(backward) and gradients)):
        raise UsageError("backward= takes a function, and does not go with gradients=False")
    options = CallOptions.parse(
        level=level,
        seed=seed,
        precision=precision,
        contract=contract,
        deterministic=deterministic,
        toggles=toggles,
        known=known,
        where=where,
        gradients=gradients,
        checks=checks,
        extensions=extensions,
        strict=strict,
    )
    given = {form: own for form, own in {OUT: out, INPLACE: inplace}.items() if own is not None}
    if isinstance(op, Block) and kernel is None:
        if arrays != "torch" or backward or given:
            raise UsageError("a block is checked on PyTorch's functions. Use `opcheck run --block`")
        chosen = parse_names("dtypes", op.dtypes if dtypes is None else dtypes)
        plan = options.make_plan(own_ops=load_user_blocks([op]), dtypes=chosen)
        words = [op.name]
    else:
        spec = _find_spec(op, kernel)
        floats = [name for name in DEFAULT_FLOATS if name in spec.dtypes]
        chosen = parse_names("dtypes", floats if dtypes is None else dtypes)
        plan = options.make_plan(ops=[spec.name], dtypes=chosen)
        words = [repr(spec.name), get_source_name(kernel, "kernel")]
    words += [] if arrays == "torch" else [f"arrays={arrays!r}"]
    words += [f"backward={get_source_name(backward, 'backward')}"] if backward else []
    words += [f"{form}={get_source_name(own, form)}" for form, own in given.items()]
    words += [] if device is None else [f"device={str(device)!r}"]
    spec = plan.ops[plan.items[0].op].spec
    place = None if device is None else str(device)
    backend = _make_backend(arrays, spec, kernel, backward, place, options)
    plan = add_forms(plan, backend, kernel if arrays != "jax" else None, given)
    if dtypes is None:  # the default asks only for those that the kernel takes
        plan = replace(plan, request=replace(plan.request, dtypes=()))
    with _watch_compiles(arrays), show_progress("opcheck.check"):
        call = f"opcheck.check({', '.join(words)}"
        stock = (
            _find_stock(spec.name, place or "cpu", precision)
            if arrays == "torch" and kernel
            else None
        )
        return run_checks(plan, backend, options, call, make_stock=stock)


def _find_stock(op: str, device: str, declared: Precision | None) -> Callable[[], Backend] | None:
    """Return what makes PyTorch's own backend on a device, if that has the op."""
    from opcheck.backends.torch.shipped import TorchCpu, TorchCuda

    shipped = {"cpu": TorchCpu, "cuda": TorchCuda}.get(device.partition(":")[0])
    if not (shipped and op in shipped.ops):
        return None

    def make() -> Backend:
        backend: Any = shipped()
        backend.device = device
        if declared:
            backend.precision = lambda op, dtype: declared
        return backend

    return make


def _watch_compiles(arrays: str) -> AbstractContextManager[None]:
    if arrays != "torch":
        return nullcontext()
    from opcheck.backends.torch.dynamo import compile_watch

    return compile_watch.scope()


def _find_spec(op: object, kernel: object) -> OpSpec:
    name = getattr(op, "__name__", None)
    if callable(op) and isinstance(name, str) and name in USERS_OPS:
        op = name
    if not (isinstance(op, str) and callable(kernel)):
        raise UsageError(
            "give the op's name and then the function, as in check('relu', my_relu), or a block"
        )
    load_op_packages()
    return ALL_OPS[require("op", op, ALL_OPS)].spec


def _make_backend(
    arrays: str,
    op: OpSpec,
    kernel: Kernel | None,
    backward: Kernel | None,
    device: str | None,
    options: CallOptions,
) -> Backend:
    declared = options.precision
    if arrays == "torch":
        from opcheck.backends.torch.function import FunctionBackend, with_backward

        kernel = with_backward(op, kernel, backward) if kernel and backward else kernel
        return FunctionBackend(op.name, kernel, device or "cpu", declared, options.deterministic)
    if arrays == "numpy" and device not in (None, "cpu"):
        raise UsageError(f"NumPy has no device {device!r}. For a GPU, use arrays='cupy'")
    backend = resolve_name(_LIBRARIES[arrays])()
    backend.name, backend.device, backend.ops = "function", device, {op.name: kernel}
    backend.backward = {op.name: backward} if backward else {}
    backend.nondeterministic = [] if options.deterministic else [op.name]
    if declared:
        backend.precision = lambda op, dtype: declared
    return backend
