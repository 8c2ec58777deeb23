"""Plants a fault in the gradient that reaches one tensor."""

from collections.abc import Callable

from torch import Tensor


def hooked(x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """A view takes the hook, so that it does not outlive the call."""
    view = x.view_as(x)
    if view.requires_grad:
        view.register_hook(lambda grad: None if grad is None else change(grad))
    return view
