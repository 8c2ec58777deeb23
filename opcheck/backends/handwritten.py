"""Calls a hand-written backward pass, and matches its results to the op's arguments."""

from collections.abc import Mapping, Sequence
from inspect import Parameter
from typing import Any

from opcheck.backends.base import Kernel, MalformedResult
from opcheck.backends.binding import bind_arguments, flatten, get_parameters
from opcheck.core.case import Arguments
from opcheck.core.spec import OpSpec

_GRADIENT, _OUTPUT = "_gradient", "output"


def call_backward(
    backward: Kernel,
    op: OpSpec,
    arguments: Arguments,
    floats: Sequence[str],
    outputs: list[Any],
    upstream: Sequence[Any],
) -> dict[str, Any]:
    """Call a hand-written backward pass, and return its gradients by the tensors' names.

    floats: the floating-point tensors that are no state. outputs: those of the forward pass.
    """
    returned = outputs if outputs[1:] else outputs[0]
    gradient = tuple(upstream) if upstream[1:] else upstream[0]
    args, kwargs = bind_backward(backward, op, arguments, returned, gradient)
    found = backward(*args, **kwargs)
    if isinstance(found, Mapping):
        return _spread_lists(found, op)
    gradients = flatten(found)
    if len(gradients) > len(floats):  # those of the arguments that this call leaves out
        gradients = [gradient for gradient in gradients if gradient is not None]
    if len(gradients) > len(floats):
        raise MalformedResult(
            f"the backward pass returned {len(gradients)} gradients, for {', '.join(floats)}. "
            "Return None for an argument that is absent, or a dict by the arguments' names"
        )
    return dict(zip(floats, gradients, strict=False))


def bind_backward(
    backward: Kernel, op: OpSpec, arguments: Arguments, returned: Any, gradient: Any
) -> tuple[list[Any], Arguments]:
    """Arrange the upstream gradient, the op's arguments and, if it is wanted, the output."""
    ours = [Parameter(_GRADIENT, Parameter.POSITIONAL_ONLY), *op.signature.parameters.values()]
    given = {_GRADIENT: gradient, **arguments}
    if any(parameter.name == _OUTPUT for parameter in get_parameters(backward)):
        ours.append(Parameter(_OUTPUT, Parameter.KEYWORD_ONLY))
        given[_OUTPUT] = returned
    return bind_arguments(backward, op.signature.replace(parameters=ours), given)


def _spread_lists(found: Mapping[str, Any], op: OpSpec) -> dict[str, Any]:
    gradients: dict[str, Any] = {}
    for name, given in found.items():
        if name not in op.signature.parameters:
            raise MalformedResult(
                f"the backward pass returned a gradient for {name!r}. The arguments of {op.name} "
                f"are {', '.join(op.signature.parameters)}"
            )
        several = isinstance(given, list | tuple)
        gradients |= {f"{name}.{i}": g for i, g in enumerate(given)} if several else {name: given}
    return gradients
