"""Calls a kernel with an op's arguments, whatever names the kernel gives its parameters."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from inspect import Parameter, Signature
from typing import Any

from opcheck.backends.base import Backend, Kernel
from opcheck.core.call import Call
from opcheck.core.case import OUT, Arguments
from opcheck.core.identities import IDENTITIES
from opcheck.core.spec import OpSpec

Function = Callable[[Arguments], Any]
Invoker = Callable[[Kernel, OpSpec, Arguments], Any]

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_ANYTHING = [
    Parameter("args", Parameter.VAR_POSITIONAL),
    Parameter("kwargs", Parameter.VAR_KEYWORD),
]
_last: tuple[object, list[Parameter]] = (None, [])


def bind_kernel(
    backend: Backend,
    call: Call,
    kernel: Kernel,
    stand_ins: Mapping[str, Kernel],
    invoker: Invoker | None = None,
) -> Function:
    """Return a function of the op's arguments that calls the kernel, its form or an identity.

    stand_ins: kernels for the ops that the identity needs and the backend lacks.
    """
    invoker = invoker or (lambda kernel, op, arguments: invoke(kernel, op.signature, arguments))
    if call.form:
        return partial(_invoke_form, partial(invoker, kernel), call)
    if call.identity is None:
        return partial(invoker, kernel, call.op)
    route, ops = IDENTITIES[call.identity].route, _Ops(backend, call, kernel, stand_ins, invoker)
    return lambda arguments: route(ops, call.op.name, **arguments)


def arrange_form(call: Call, arguments: Arguments) -> tuple[OpSpec, Arguments, list[Any]]:
    """Return the signature and the arguments of a call's form, and the tensors that it writes."""
    out = arguments.get(OUT) if call.form == OUT else None
    written = [arguments[name] for name in call.into] if out is None else flatten(out)
    if call.form != OUT:
        return call.op, arguments, written
    signature = call.op.signature
    parameters = [*signature.parameters.values(), Parameter(OUT, Parameter.KEYWORD_ONLY)]
    op = replace(call.op, signature=signature.replace(parameters=parameters))
    return op, arguments | {OUT: written if written[1:] else written[0]}, written


def _invoke_form(invoke: Callable[..., Any], call: Call, arguments: Arguments) -> list[Any]:
    """Call a form, and return the tensors that it is to write, whatever it returns itself."""
    op, arguments, written = arrange_form(call, arguments)
    invoke(op, arguments)
    return written


def flatten(returned: Any) -> list[Any]:
    if isinstance(returned, tuple | list):
        return [leaf for item in returned for leaf in flatten(item)]
    return [returned]


@dataclass(frozen=True)
class _Ops:
    """The backend's ops as attributes, for an identity to call."""

    _backend: Backend
    _call: Call
    _kernel: Kernel
    _stand_ins: Mapping[str, Kernel]
    _invoker: Invoker

    def __getattr__(self, name: str) -> Kernel:
        # A list of kernels ends with the most general one.
        kernel = next(reversed(self._backend.kernels(name).values()), self._stand_ins.get(name))
        if kernel is None:
            raise NotImplementedError(f"this identity needs the op {name} too")
        if name == self._call.op.name:
            return partial(self._invoke, self._kernel, self._call.op)
        return partial(self._invoke, kernel, self._call.helpers[name])

    def _invoke(self, kernel: Kernel, op: OpSpec, /, *args: Any, **kwargs: Any) -> Any:
        return self._invoker(kernel, op, op.signature.bind(*args, **kwargs).arguments)


def invoke(kernel: Kernel, signature: Signature, arguments: Arguments) -> Any:
    args, kwargs = bind_arguments(kernel, signature, arguments)
    return kernel(*args, **kwargs)


def bind_arguments(
    kernel: Kernel, signature: Signature, arguments: Arguments
) -> tuple[list[Any], Arguments]:
    """Arrange an op's arguments as the kernel's positional and keyword arguments.

    Required ones go by position, and optional ones by name if the kernel takes that name. One that
    the case leaves out stays out, so that the kernel's own default is checked, if it has one.
    """
    ours, theirs = list(signature.parameters.values()), get_parameters(kernel)
    values = {
        parameter.name: arguments.get(parameter.name, parameter.default) for parameter in ours
    }
    kinds = {parameter.kind for parameter in theirs}
    named = {p.name: p for p in theirs if p.kind in (*_POSITIONAL, Parameter.KEYWORD_ONLY)}
    positional, passed = 0, []
    for index, parameter in enumerate(ours):
        name = parameter.name
        match = named.get(name) or _find_renamed(index, ours, theirs)
        if match is not None:
            needed = name in arguments or match.default is Parameter.empty
            by_name = match.name == name and match.kind is not Parameter.POSITIONAL_ONLY
        else:
            # A kernel with no `bias` parameter at all need not be told that there is no bias.
            by_name = Parameter.VAR_KEYWORD in kinds or Parameter.VAR_POSITIONAL not in kinds
            is_default = values[name] is parameter.default
            needed = name in arguments and (Parameter.VAR_KEYWORD in kinds or not is_default)
        if needed:
            passed.append(name)
            keyword_only = Parameter.KEYWORD_ONLY in (parameter.kind, match and match.kind)
            if not keyword_only and (not by_name or parameter.default is Parameter.empty):
                positional = index + 1
    by_position = list(values)[:positional]
    by_keyword = {name: values[name] for name in passed if name not in by_position}
    return [values[name] for name in by_position], by_keyword


def _find_renamed(index: int, ours: list[Parameter], theirs: list[Parameter]) -> Parameter | None:
    """Return the kernel's parameter in the same position, if its name is none of the op's."""
    if index < len(theirs) and {ours[index].kind, theirs[index].kind} <= set(_POSITIONAL):
        return None if theirs[index].name in (p.name for p in ours) else theirs[index]
    return None


def get_parameters(kernel: Callable[..., Any]) -> list[Parameter]:
    """Return a kernel's parameters. Only the last kernel is cached, as it may be unhashable."""
    global _last
    last = _last
    if last[0] is not kernel:
        last = _last = kernel, _inspect_parameters(kernel)
    return last[1]


def forget_kernel() -> None:
    """Let go of the last kernel, which may hold a module's weights."""
    global _last
    _last = None, []


def _inspect_parameters(kernel: Callable[..., Any]) -> list[Parameter]:
    try:
        # A module's own signature is only (*args, **kwargs).
        return list(inspect.signature(getattr(kernel, "forward", kernel)).parameters.values())
    except (TypeError, ValueError):  # built-in functions have no signature
        return _ANYTHING
