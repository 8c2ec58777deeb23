"""Finding the tensors that would get a gradient."""

import torch

from opcheck.api.torch.tensors import find_grad_leaves


def test_the_search_stops_at_known_tensors():
    x, weight, unused = (torch.ones(2, requires_grad=True) for _ in range(3))
    known = weight * 2
    outputs = [x * known, unused.detach(), None]
    assert find_grad_leaves(outputs) == {x, weight}
    assert find_grad_leaves(outputs, [known]) == {x, known}


def test_what_a_function_keeps_on_its_context_is_no_leaf():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.variable = 2.0  # autograd's own nodes hold their leaf under this name
            return x * ctx.variable

    x = torch.ones(2, requires_grad=True)
    assert find_grad_leaves([Scale.apply(x)]) == {x}
