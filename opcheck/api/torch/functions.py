"""Intercepts the calls of every `torch.autograd.Function`, which no torch function mode sees."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.checkpoint import CheckpointFunction


@contextmanager
def intercept_functions(handle: Callable[..., Any]) -> Iterator[None]:
    """Pass each `Function.apply` to `handle`, also through an alias that was taken earlier."""
    function: Any = torch.autograd.Function
    apply = vars(function)["apply"]
    if isinstance(apply, classmethod):  # it is written in Python, and calls that of its base
        wrapped = _wrap_apply(handle, vars(torch._C._FunctionBase)["apply"])
        with patch.object(torch.autograd.function._SingleLevelFunction, "apply", wrapped):
            yield
        return
    # An earlier alias of a built-in `apply` bypasses the class, but it still looks `forward` up.
    subclasses = _list_subclasses(function) - {CheckpointFunction}
    forwards = {cls: _wrap_forward(handle, cls, cls.forward) for cls in subclasses}
    with patch.object(function, "apply", _wrap_apply(handle, apply)), ExitStack() as patches:
        for cls, forward in forwards.items():
            patches.enter_context(patch.object(cls, "forward", forward))
        yield


def _wrap_apply(handle: Callable[..., Any], built_in: Any) -> object:
    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        return handle(cls, built_in.__get__(None, cls), *args, **kwargs)

    return classmethod(apply)


def _wrap_forward(handle: Callable[..., Any], cls: type, forward: Callable[..., Any]) -> object:
    @wraps(forward)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        context = [ctx for ctx in args[:1] if isinstance(ctx, torch.autograd.function.FunctionCtx)]
        was_enabled = torch.is_grad_enabled()

        def run(*args: Any, **kwargs: Any) -> Any:
            with torch.set_grad_enabled(was_enabled):
                return forward(*context, *args, **kwargs)

        with torch.enable_grad():  # `apply` has turned it off, which would hide the gradients
            return handle(cls, run, *args[len(context) :], **kwargs)

    return staticmethod(intercepted)


def _list_subclasses(cls: type) -> set[Any]:
    direct: list[type] = cls.__subclasses__()
    return {found for sub in direct for found in (sub, *_list_subclasses(sub))}
