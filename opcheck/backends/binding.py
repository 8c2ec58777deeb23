"""Calls a kernel with an op's arguments, whatever names the kernel gives its parameters."""

import inspect
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from opcheck.case import Arguments

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def invoke(kernel: Callable[..., Any], signature: Signature, arguments: Arguments) -> Any:
    """Required arguments go by position, and optional ones by name if the kernel has that name.

    An argument that the case leaves out stays out, so that the kernel's own default is checked,
    unless the kernel has no default for it.
    """
    theirs = _parameters(kernel)
    slots = [parameter for parameter in theirs if parameter.kind in _POSITIONAL]
    by_name = {p.name: p for p in theirs if p.kind is not Parameter.POSITIONAL_ONLY}
    takes_any = not theirs or any(parameter.kind is Parameter.VAR_KEYWORD for parameter in theirs)
    ours = list(signature.parameters.values())
    values = {p.name: arguments.get(p.name, p.default) for p in ours}

    positional, keywords = 0, []
    for index, parameter in enumerate(ours):
        match = by_name.get(parameter.name)
        renamed = match is None and index < len(slots) and slots[index].name not in values
        match = slots[index] if renamed else match
        # A kernel with no `bias` parameter at all need not be told that there is no bias.
        idle = match is None and not takes_any and values[parameter.name] is parameter.default
        given = parameter.name in arguments and not idle
        if given or (match is not None and match.default is Parameter.empty):
            if renamed or parameter.default is Parameter.empty:
                positional = index + 1
            else:
                keywords.append((index, parameter.name))
    for index, parameter in enumerate(ours[:positional]):
        if parameter.name in by_name and by_name[parameter.name].kind is Parameter.KEYWORD_ONLY:
            keywords += [(i, ours[i].name) for i in range(index, positional)]
            positional = index
            break
    return kernel(
        *(values[parameter.name] for parameter in ours[:positional]),
        **{name: values[name] for index, name in keywords if index >= positional},
    )


def _parameters(kernel: Callable[..., Any]) -> list[Parameter]:
    try:
        return list(inspect.signature(kernel).parameters.values())
    except (TypeError, ValueError):  # built-in functions have no signature
        return []
