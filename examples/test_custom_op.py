"""A PyTorch custom op. Run it with: pytest examples/test_custom_op.py"""

import torch

import opcheck


@torch.library.custom_op("example::softsign", mutates_args=())
def softsign(x: torch.Tensor) -> torch.Tensor:
    return x / (1 + x.abs())


@softsign.register_fake
def _(x):
    return torch.empty_like(x)


def backward(context, grad):
    [x] = context.saved_tensors
    return grad / (1 + x.abs()) / (1 + x.abs())


softsign.register_autograd(
    backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


def test_its_registration():
    """The schema, the fake kernel and autograd's wiring. A wrong formula would pass this."""
    torch.library.opcheck(softsign, (torch.randn(5, 3, requires_grad=True),))


def test_its_values():
    opcheck.check("softsign", softsign, dtypes=["float32", "bfloat16"])
